//! A compiled program that is ready to call, with the factors and amax outputs that keep it in range.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anetrain_ir::{Error, Placement, Result};
use half::f16;

use crate::buffer::{Buffer, ScaledBuffer};
use crate::engine::Engine;
use crate::kernel_spec::{KernelSpec, Work};
use crate::lower::{Feed, Lowered};
use crate::partition::Partition;
use crate::runner::{Failure, Runner};
use crate::scaling::{Amaxes, OutOfRange, Scale, Scaling};
use crate::tables::Tables;

/// From here on, fp16 rounds in steps of 0.25 or more.
const LARGEST_PRECISE_SCORE: f32 = 256.0;

/// One of the places that call a kernel, such as a layer. Each has scales of its own.
#[derive(Clone, Copy)]
pub struct CallSite<'a> {
    /// A site that has never run starts from the amaxes of the site with the nearest index.
    pub index: usize,
    pub name: &'a str,
}

/// A kernel's amaxes, by site.
pub type History = BTreeMap<usize, Amaxes>;

pub struct Kernel {
    pub spec: KernelSpec,
    pub history: History,
    pub runner: Runner,
    /// The CPU's runner while the engine's is in use, or the reverse.
    pub spare: Option<Runner>,
    /// What one call took on the engine, in the self-check.
    pub engine_time: Duration,
    /// What it took on the CPU.
    pub cpu_time: Duration,
    pub ports: Ports,
    scaling: Scaling,
    engine: Arc<Engine>,
}

/// The buffers that a kernel adds to its caller's.
pub struct Ports {
    /// The inputs after the operands.
    extras: Vec<Buffer>,
    pub factors: Option<Buffer>,
    pub amax_outputs: Vec<Buffer>,
}

impl Ports {
    pub fn call(
        &self,
        runner: &mut Runner,
        operands: &[ScaledBuffer],
        results: &[Buffer],
    ) -> Result<(), Failure> {
        let inputs: Vec<&Buffer> =
            operands.iter().map(|operand| &operand.buffer).chain(&self.extras).collect();
        runner.run(&inputs, &results.iter().chain(&self.amax_outputs).collect::<Vec<_>>())
    }

    pub fn amaxes(&self) -> Result<Vec<f32>> {
        self.amax_outputs.iter().map(Buffer::amax).collect()
    }

    fn set_factors(&self, factors: &[f32]) -> Result<()> {
        let Some(buffer) = &self.factors else { return Ok(()) };
        buffer.write(|data| {
            let rows = data.chunks_mut(buffer.stride()).zip(factors);
            rows.for_each(|(row, &x)| row.fill(f16::from_f32(x)))
        })
    }
}

impl Kernel {
    /// A kernel that runs on the CPU. The self-check moves it to the engine.
    pub fn on_cpu(
        engine: &Arc<Engine>,
        spec: KernelSpec,
        lowered: &Lowered,
        tables: &mut Tables,
    ) -> Result<Self> {
        let (mut extras, mut factors) = (Vec::new(), None);
        for input in &lowered.inputs {
            match &input.feed {
                Feed::Operand(_) => {}
                Feed::Factors => extras.push(factors.insert(engine.buffer(input.shape)?).clone()),
                Feed::Table(table) => extras.push(tables.get(&*engine.driver, table)?),
            }
        }
        let amax_outputs = engine.buffers(&lowered.amax_shapes())?;
        let mut runner = Runner::new(Partition::new(&spec, lowered, None));
        runner.load(engine).map_err(|failure| match failure {
            Failure::Program(error) => {
                Error::Device(format!("the CPU cannot run {}: {error}", spec.name))
            }
            Failure::Fatal(error) => error,
        })?;
        Ok(Self {
            spec,
            history: History::new(),
            runner,
            spare: None,
            engine_time: Duration::ZERO,
            cpu_time: Duration::ZERO,
            ports: Ports { extras, factors, amax_outputs },
            scaling: lowered.scaling.clone(),
            engine: engine.clone(),
        })
    }

    /// Like [`Kernel::run_in_range`], and tells the user if attention has lost its precision.
    pub fn run(
        &mut self,
        site: CallSite<'_>,
        operands: &[ScaledBuffer],
        results: &[Buffer],
    ) -> Result<Vec<ScaledBuffer>> {
        let results = self.run_in_range(site, operands, results)?;
        let score = self.scaling.largest_score(&self.history[&site.index]);
        if score > LARGEST_PRECISE_SCORE && !self.is_on_cpu() {
            self.engine.notify_once("scores", || {
                format!(
                    "attention scores in {} reach {score:.0}, where fp16 rounds in steps of 0.25 \
                     or more. Results and gradients can be off by 10% or more; --device cpu has \
                     no such error",
                    site.name
                )
            });
        }
        Ok(results)
    }

    /// Fills `results`, as often as it takes to find scales at which every value is sound.
    pub fn run_in_range(
        &mut self,
        site: CallSite<'_>,
        operands: &[ScaledBuffer],
        results: &[Buffer],
    ) -> Result<Vec<ScaledBuffer>> {
        let Self { spec, history, runner, ports, scaling, engine, .. } = self;
        let nearest = history.iter().min_by_key(|(index, _)| index.abs_diff(site.index));
        let mut amaxes = nearest.map(|(_, amaxes)| amaxes.clone()).unwrap_or_default();
        let scales: Vec<Scale> = operands.iter().map(|operand| operand.scale).collect();
        let scales = scaling.run_in_range(&scales, &mut amaxes, |factors| {
            ports.set_factors(factors)?;
            call_or_rebuild(engine, &spec.name, runner, |runner| {
                ports.call(runner, operands, results)
            })?;
            ports.amaxes()
        })?;
        let scales = scales.map_err(|OutOfRange| {
            Error::Numeric(format!(
                "no scale brings the values of {} into the Neural Engine's fp16 range \
                 (program {}); lower --lr if the run is diverging, or use --device cpu",
                site.name, spec.name
            ))
        })?;
        history.insert(site.index, amaxes);
        let scaled = |(buffer, scale)| ScaledBuffer { buffer, scale };
        Ok(results.iter().cloned().zip(scales).map(scaled).collect())
    }

    /// Frees the spare runner, and the f32 values of weights that are now compiled in.
    pub fn free_unused(&mut self) {
        self.spare = None;
        if let Work::Function(_, constants) = &mut self.spec.work {
            constants.clear();
        }
    }

    pub fn is_on_cpu(&self) -> bool {
        self.runner.partition.form.is_none()
    }

    /// Changes to the spare runner, if there is one and it runs where asked.
    pub fn move_to(&mut self, cpu: bool) {
        if self.is_on_cpu() != cpu
            && let Some(spare) = &mut self.spare
        {
            std::mem::swap(&mut self.runner, spare);
        }
    }

    /// Takes the amaxes of an earlier process, unless they are for another program.
    pub fn restore(&mut self, history: History) {
        let is_sound = |amaxes: &Amaxes| {
            amaxes.len() == self.scaling.amax_count()
                && amaxes.iter().flatten().all(|amax| (0.0..=f32::MAX).contains(amax))
        };
        if history.values().all(is_sound) {
            self.history = history;
        }
    }

    pub fn placement(&self) -> Vec<Placement> {
        self.runner.partition.placement(&self.spec)
    }
}

/// A call only writes its outputs, so after a failure it can simply be made again (R47).
fn call_or_rebuild(
    engine: &Engine,
    name: &str,
    runner: &mut Runner,
    call: impl Fn(&mut Runner) -> Result<(), Failure>,
) -> Result<()> {
    let first = match call(runner) {
        Ok(()) => return Ok(()),
        Err(Failure::Fatal(error)) => return Err(error),
        Err(Failure::Program(error)) => error,
    };
    match runner.reload(engine).and_then(|()| call(runner)) {
        Ok(()) => {
            engine.notify(format!(
                "program {name} failed ({first}), so it was rebuilt and its work redone"
            ));
            Ok(())
        }
        Err(Failure::Fatal(error)) => Err(error),
        Err(Failure::Program(second)) => Err(Error::Device(format!(
            "program {name} failed on {} ({first}), and again when rebuilt ({second}); \
             close other programs that use the Neural Engine, set ANETRAIN_RECOMPILE=1 to pass \
             over the system's cache, or use --device cpu",
            engine.machine()
        ))),
    }
}
