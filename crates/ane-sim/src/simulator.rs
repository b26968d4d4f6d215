//! The simulated driver: what it refuses, and what it counts.

use std::any::Any;
use std::sync::{Arc, Mutex, PoisonError};

use anetrain_ane_sys::{
    Chip, CompiledProgram, Driver, DriverError, DriverInfo, ErrorKind, MemorySurface, Result,
    Surface, Surfaces, failed,
};
use anetrain_mil::{Diagnostic, Limits, Program, check, parse, resolve};
use anetrain_mil_eval::{Evaluator, refusal};

use crate::chips::numerics;
use crate::wrapped::{Hooks, wrap};

/// What a simulator has done, and what it holds now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// The calls of `load`, refused ones included.
    pub compiles: usize,
    /// The programs that a model or a request keeps loaded.
    pub loaded_programs: usize,
    /// The calls of `evaluate`.
    pub evaluations: usize,
    /// The calls of `purge`.
    pub purges: usize,
    /// The surfaces that have not been dropped.
    pub live_surfaces: usize,
    /// Their total size.
    pub surface_bytes: usize,
}

#[derive(Clone, Default)]
struct Ledger(Arc<Mutex<Counters>>);

impl Ledger {
    fn update<T>(&self, change: impl FnOnce(&mut Counters) -> T) -> T {
        change(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

/// One chip's engine, on the CPU. Its clones are the same engine, with the same counters.
#[derive(Clone)]
pub struct Simulator {
    chip: Chip,
    applies_rules: bool,
    evaluator: Evaluator,
    ledger: Ledger,
}

impl Simulator {
    /// The engine of this chip.
    pub fn new(chip: Chip) -> Self {
        let evaluator = Evaluator::new(numerics(chip));
        Self { chip, applies_rules: true, evaluator, ledger: Ledger::default() }
    }

    /// The engine as Core ML offers it. It computes like the chip but takes any well-typed
    /// program, since Core ML runs on the CPU what the engine refuses.
    pub fn behind_core_ml(chip: Chip) -> Self {
        Self { applies_rules: false, ..Self::new(chip) }
    }

    /// The counts as they stand.
    pub fn counters(&self) -> Counters {
        self.ledger.update(|counters| *counters)
    }

    fn apply_rules(&self, program: &Program) -> Result<()> {
        match check(program, self.chip).into_iter().find(Diagnostic::is_refusal) {
            Some(crash) if crash.rule.id == "R22" => {
                let message = format!("the connection to the compiler service broke: {crash}");
                Err(DriverError::new(ErrorKind::CompilerCrashed, message))
            }
            Some(error) => Err(refusal(&error)),
            None => Ok(()),
        }
    }

    fn take_slot(&self) -> Result<Slot> {
        let limit = Limits::of(self.chip).loaded_programs;
        self.ledger.update(|counters| {
            if counters.loaded_programs == limit {
                let message = format!("no ANE resources: {limit} programs are loaded (R10)");
                return Err(DriverError::new(ErrorKind::OutOfResources, message));
            }
            counters.loaded_programs += 1;
            Ok(Slot(self.ledger.clone()))
        })
    }
}

impl Driver for Simulator {
    fn info(&self) -> DriverInfo {
        let chip_name = format!("simulated {}", self.chip.to_string().to_uppercase());
        DriverInfo { chip: self.chip, chip_name, os: std::env::consts::OS.into(), simulated: true }
    }

    fn load(&self, text: &str, blob: Option<&[u8]>) -> Result<Box<dyn CompiledProgram>> {
        self.ledger.update(|counters| counters.compiles += 1);
        let program = parse(text).map_err(|error| refusal(&error))?;
        if self.applies_rules {
            self.apply_rules(&program)?;
        }
        let graph = resolve(&program).map_err(|errors| refusal(&errors[0]))?;
        Ok(wrap(self.evaluator.load(graph, blob)?, self.take_slot()?))
    }

    fn surface(&self, bytes: usize) -> Result<Arc<dyn Surface>> {
        let memory = MemorySurface::new(bytes)?;
        self.ledger.update(|counters| {
            counters.live_surfaces += 1;
            counters.surface_bytes += memory.size();
        });
        Ok(Arc::new(CountedSurface { memory, ledger: self.ledger.clone() }))
    }
}

/// One of the engine's places for a loaded program.
struct Slot(Ledger);

impl Hooks for Slot {
    fn bind(&self, inputs: &mut Surfaces, outputs: &mut Surfaces) -> Result<()> {
        let own = |surface: &Arc<dyn Surface>| (&**surface as &dyn Any).is::<CountedSurface>();
        if inputs.iter().chain(&*outputs).all(own) {
            return Ok(());
        }
        Err(failed("a surface comes from another driver"))
    }

    fn evaluate(&self, run: &mut dyn FnMut() -> Result<()>, _: &Surfaces) -> Result<()> {
        self.0.update(|counters| counters.evaluations += 1);
        run()
    }

    fn purge(&self) {
        self.0.update(|counters| counters.purges += 1);
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.0.update(|counters| counters.loaded_programs -= 1);
    }
}

struct CountedSurface {
    memory: MemorySurface,
    ledger: Ledger,
}

impl Surface for CountedSurface {
    fn size(&self) -> usize {
        self.memory.size()
    }

    fn read(&self, view: &mut dyn FnMut(&[u8])) -> Result<()> {
        self.memory.read(view)
    }

    fn write(&self, fill: &mut dyn FnMut(&mut [u8])) -> Result<()> {
        self.memory.write(fill)
    }
}

impl Drop for CountedSurface {
    fn drop(&mut self) {
        self.ledger.update(|counters| {
            counters.live_surfaces -= 1;
            counters.surface_bytes -= self.memory.size();
        });
    }
}
