//! A driver that fails in the ways that users of other trainers have met, for tests.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anetrain_ane_sys::{
    CompiledProgram, Driver, DriverError, DriverInfo, ErrorKind, Port, Result, Surface, Surfaces,
    stalled,
};
use anetrain_mil_eval::{read_port, write_port};

use crate::wrapped::{Hooks, wrap};

/// What goes wrong. Calls count from 1, over all the programs that the fault applies to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The compiler refuses the program.
    Refuse,
    /// The compiler service crashes on the program.
    CompilerCrash,
    /// Evaluating succeeds, and every output is zero.
    Zeros,
    /// Like `Zeros`, for a program with a port that has an axis of this size.
    ZerosAtSize(usize),
    /// The first two inputs of equal size change places, or else two such outputs do.
    SwapPorts,
    /// This call of `evaluate` fails, and the next ones work.
    FailOnce(usize),
    /// This call of `evaluate` fails, and so do all after it.
    FailFrom(usize),
    /// This call of `evaluate` finds the engine stalled, and so do all after it.
    StallFrom(usize),
    /// From this call of `evaluate` on, each output is half of what it should be.
    HalvesFrom(usize),
    /// Each call of `evaluate` takes this much longer.
    Slow(Duration),
    /// Another process has the engine.
    InUse,
    /// This call of `surface` fails, and so do all after it.
    NullSurfaceFrom(usize),
    /// The system lacks one of the private classes, so nothing loads.
    MissingClass,
}

struct State {
    fault: Fault,
    calls: AtomicUsize,
    injected: AtomicUsize,
}

impl State {
    fn next_call(&self) -> usize {
        self.calls.fetch_add(1, Ordering::Relaxed) + 1
    }

    fn inject(&self) {
        self.injected.fetch_add(1, Ordering::Relaxed);
    }

    fn error(&self, kind: ErrorKind, message: &str) -> DriverError {
        self.inject();
        DriverError::new(kind, format!("{message} (an injected fault)"))
    }
}

/// Another driver with one fault. Its clones share their counts.
#[derive(Clone)]
pub struct Faulty {
    inner: Arc<dyn Driver>,
    picks: Arc<dyn Fn(&str) -> bool + Send + Sync>,
    state: Arc<State>,
}

impl Faulty {
    /// `inner`, with `fault` on every program.
    pub fn new(inner: Arc<dyn Driver>, fault: Fault) -> Self {
        let state = State { fault, calls: AtomicUsize::new(0), injected: AtomicUsize::new(0) };
        Self { inner, picks: Arc::new(|_| true), state: Arc::new(state) }
    }

    /// Keeps the fault to the programs whose text `picks` holds for.
    pub fn only(self, picks: impl Fn(&str) -> bool + Send + Sync + 'static) -> Self {
        Self { picks: Arc::new(picks), ..self }
    }

    /// How often the fault has struck, so that a test can tell that it did.
    pub fn injected(&self) -> usize {
        self.state.injected.load(Ordering::Relaxed)
    }
}

impl Driver for Faulty {
    fn info(&self) -> DriverInfo {
        self.inner.info()
    }

    fn load(&self, text: &str, blob: Option<&[u8]>) -> Result<Box<dyn CompiledProgram>> {
        let (kind, message) = match self.state.fault {
            _ if !(self.picks)(text) => return self.inner.load(text, blob),
            Fault::Refuse => (ErrorKind::Refused, "ANECCompile() FAILED: InvalidMILProgram"),
            Fault::CompilerCrash => {
                (ErrorKind::CompilerCrashed, "the connection to com.apple.ANECompilerService broke")
            }
            Fault::MissingClass => (ErrorKind::Unavailable, "there is no class _ANEInMemoryModel"),
            _ => {
                let model = self.inner.load(text, blob)?;
                let ports = [model.inputs().to_vec(), model.outputs().to_vec()];
                return Ok(wrap(model, Spoiler { state: self.state.clone(), ports }));
            }
        };
        Err(self.state.error(kind, message))
    }

    fn surface(&self, bytes: usize) -> Result<Arc<dyn Surface>> {
        match self.state.fault {
            Fault::NullSurfaceFrom(first) if self.state.next_call() >= first => {
                Err(self.state.error(ErrorKind::OutOfResources, "IOSurfaceCreate gave null"))
            }
            _ => self.inner.surface(bytes),
        }
    }

    fn claim(&self) -> Result<()> {
        match self.state.fault {
            Fault::InUse => Err(self
                .state
                .error(ErrorKind::Unavailable, "process 7 is using the Neural Engine")),
            _ => self.inner.claim(),
        }
    }
}

struct Spoiler {
    state: Arc<State>,
    /// The inputs and the outputs.
    ports: [Vec<Port>; 2],
}

fn first_equal_pair(ports: &[Port]) -> Option<(usize, usize)> {
    let mut pairs = (0..ports.len()).flat_map(|a| (a + 1..ports.len()).map(move |b| (a, b)));
    pairs.find(|&(a, b)| ports[a].bytes() == ports[b].bytes())
}

fn halve(port: &Port, surface: &dyn Surface) -> Result<()> {
    let mut values = vec![0.0; port.shape.iter().product()];
    read_port(port, surface, &mut values)?;
    values.iter_mut().for_each(|x| *x /= 2.0);
    write_port(port, surface, &values)
}

impl Hooks for Spoiler {
    fn bind(&self, inputs: &mut Surfaces, outputs: &mut Surfaces) -> Result<()> {
        for (ports, surfaces) in self.ports.iter().zip([inputs, outputs]) {
            if self.state.fault == Fault::SwapPorts
                && ports.len() == surfaces.len()
                && let Some((a, b)) = first_equal_pair(ports)
            {
                self.state.inject();
                surfaces.swap(a, b);
                break;
            }
        }
        Ok(())
    }

    fn evaluate(&self, run: &mut dyn FnMut() -> Result<()>, outputs: &Surfaces) -> Result<()> {
        let has_axis = |size| self.ports.iter().flatten().any(|port| port.shape.contains(&size));
        let (fails, zeros) = match self.state.fault {
            Fault::FailOnce(call) => (self.state.next_call() == call, false),
            Fault::FailFrom(first) => (self.state.next_call() >= first, false),
            Fault::StallFrom(first) if self.state.next_call() >= first => {
                self.state.inject();
                return Err(stalled("an injected fault"));
            }
            Fault::HalvesFrom(first) if self.state.next_call() >= first => {
                self.state.inject();
                run()?;
                let mut each = self.ports[1].iter().zip(outputs);
                return each.try_for_each(|(port, surface)| halve(port, &**surface));
            }
            Fault::Slow(delay) => {
                self.state.inject();
                std::thread::sleep(delay);
                (false, false)
            }
            Fault::ZerosAtSize(size) => (false, has_axis(size)),
            fault => (false, fault == Fault::Zeros),
        };
        if fails {
            return Err(self.state.error(ErrorKind::Failed, "Program Inference error"));
        }
        if !zeros {
            return run();
        }
        self.state.inject();
        outputs.iter().try_for_each(|surface| surface.write(&mut |bytes| bytes.fill(0)))
    }
}
