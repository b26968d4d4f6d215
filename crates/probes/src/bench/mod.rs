//! Benchmarks of a driver. Each checks its whole output, so no time is that of wrong numbers.

mod chain;
mod cost_model;
mod passes;

use std::time::{Duration, Instant};

use anetrain_ane_sys::{CompiledProgram, Driver, DriverError, Request, Result, failed};
use anetrain_events::Power;
use anetrain_power::Meter;
use serde::Serialize;

use self::chain::{Chain, Layer};
pub use self::cost_model::measure_cost_model;
use crate::buffers::{self, PortBuffers};
use crate::trial::Trial;

/// A family of programs to time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Suite {
    /// A deep chain as `conv` and as `matmul`, with constant and with run-time weights.
    Peak,
    /// A program with next to no work, with one and with two requests in flight.
    Dispatch,
    /// One convolution of growing size, to show where on-chip memory runs out.
    Sram,
    /// The convolution chain in fp16 and in W8A8.
    Int8,
}

/// One program of a suite.
#[derive(Clone, Debug, Serialize)]
pub struct Case {
    /// What sets it apart.
    pub name: String,
    /// The inputs, and the outputs, of each layer.
    pub channels: usize,
    /// The columns that each layer is applied to.
    pub tokens: usize,
    /// The number of layers.
    pub depth: usize,
    /// The bytes of its weights, input and output.
    pub working_set_bytes: usize,
    #[serde(skip)]
    chain: Chain,
    #[serde(skip)]
    in_flight: usize,
    #[serde(skip)]
    duration: Duration,
}

/// The speed of a program whose output was right.
#[derive(Clone, Debug, Serialize)]
pub struct Timing {
    /// The time to compile and load it, or to load it from the system's cache.
    pub load_ms: f64,
    /// The sustained time of a call: the whole run over its calls.
    pub ms: f64,
    /// The fastest call, which a chip that throttles reaches only in a burst (R49).
    pub best_ms: f64,
    /// Billions of multiplies and adds a second, sustained.
    pub gflops: f64,
    /// How far the output is from exact arithmetic.
    pub relative_error: f64,
    /// The machine's power during the run.
    pub power: Option<Power>,
}

/// Why a program has no time.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Failure {
    /// The driver said that it failed.
    #[error(transparent)]
    Driver(#[from] DriverError),
    /// It ran, and its output has this relative error.
    #[error("the output is wrong, by {0:.3} of its size")]
    Wrong(f64),
}

impl Suite {
    /// The programs: at full size for a real engine, and small where the host computes them.
    pub fn cases(self, full_size: bool) -> Vec<Case> {
        let conv = Layer::Conv { constant: true };
        let (channels, area, depth) =
            if full_size { (512, [64, 64], 128) } else { (128, [8, 32], 8) };
        let chain = Chain { layer: conv, channels, area, depth };
        let duration = Duration::from_millis(match self {
            _ if !full_size => 50,
            Suite::Peak | Suite::Int8 => 3000,
            Suite::Dispatch | Suite::Sram => 500,
        });
        let case = |name: &str, chain: Chain| {
            let Chain { channels, depth, .. } = chain;
            let (name, tokens, working_set_bytes) = (name.into(), chain.tokens(), chain.bytes());
            Case { name, channels, tokens, depth, working_set_bytes, chain, in_flight: 1, duration }
        };
        match self {
            Suite::Peak => {
                // Each run-time weight is a port, and 98 inputs are the most on record (R8).
                let chain = Chain { depth: depth.min(64), ..chain };
                let forms = [
                    ("conv, constant weights", conv),
                    ("matmul, constant weights", Layer::Matmul { constant: true }),
                    ("matmul, run-time weights", Layer::Matmul { constant: false }),
                    ("conv, run-time weights", Layer::Conv { constant: false }),
                ];
                forms.map(|(name, layer)| case(name, Chain { layer, ..chain })).into()
            }
            Suite::Dispatch => {
                let layer = Layer::Matmul { constant: false };
                let tiny = Chain { layer, channels: 32, area: [1, 32], depth: 1 };
                let two = Case { in_flight: 2, ..case("two requests in flight", tiny) };
                vec![case("one request", tiny), two]
            }
            Suite::Sram => {
                let (unit, tokens) = if full_size { (512, 512) } else { (64, 64) };
                let sized = |units: usize| {
                    let chain =
                        Chain { channels: units * unit, area: [1, tokens], depth: 1, ..chain };
                    case(&format!("{:.2} MiB", chain.bytes() as f64 / 1_048_576.0), chain)
                };
                [1, 2, 3, 4, 5, 6, 8, 10, 12].map(sized).into()
            }
            Suite::Int8 => {
                vec![case("fp16", chain), case("w8a8", Chain { layer: Layer::W8a8, ..chain })]
            }
        }
    }
}

impl Case {
    /// Compiles the program, checks it, times it, and checks it again.
    pub fn measure(&self, driver: &dyn Driver) -> Result<Timing, Failure> {
        let (trial, info) = (self.chain.trial(), driver.info());
        expect_accepted(driver, &trial)?;
        let start = Instant::now();
        let model = buffers::load(driver, &trial.module)?;
        let load_ms = milliseconds(start.elapsed());
        let mut lanes = Vec::new();
        for _ in 0..self.in_flight {
            lanes.push(checked_request(driver, &*model, &trial)?);
        }
        let meter = Meter::start(if info.simulated { "cpu" } else { "ane" });
        let start = Instant::now();
        let calls = std::thread::scope(|scope| -> Result<Vec<Duration>> {
            let threads: Vec<_> = lanes
                .iter_mut()
                .map(|(_, request)| scope.spawn(|| repeat(self.duration, || request.evaluate())))
                .collect();
            let times =
                threads.into_iter().map(|thread| thread.join().expect("a driver does not panic"));
            Ok(times.collect::<Result<Vec<_>>>()?.concat())
        })?;
        let (ms, power) = (milliseconds(start.elapsed()) / calls.len() as f64, meter.mean(0.0));
        let mut relative_error = 0.0;
        for (buffers, _) in &lanes {
            relative_error = checked_error(&trial, buffers)?.max(relative_error);
        }
        let best_ms = calls.into_iter().map(milliseconds).fold(f64::INFINITY, f64::min);
        let gflops = self.chain.flops() / ms / 1e6;
        Ok(Timing { load_ms, ms, best_ms, gflops, relative_error, power })
    }
}

/// Spares the compiler a program that its chip is known to refuse (R46).
fn expect_accepted(driver: &dyn Driver, trial: &Trial) -> Result<()> {
    match trial.refusal(driver.info().chip) {
        Some(error) => Err(anetrain_mil_eval::refusal(&error)),
        None => Ok(()),
    }
}

/// A request that has given the right output once, which is cleared for the next check.
fn checked_request(
    driver: &dyn Driver,
    model: &dyn CompiledProgram,
    trial: &Trial,
) -> Result<(PortBuffers, Box<dyn Request>), Failure> {
    let buffers = PortBuffers::new(driver, model, &trial.inputs)?;
    let mut request = buffers.bind(model)?;
    // This call is also the warm-up (R49).
    request.evaluate()?;
    checked_error(trial, &buffers)?;
    buffers.outputs[0].clear()?;
    Ok((buffers, request))
}

fn checked_error(trial: &Trial, buffers: &PortBuffers) -> Result<f64, Failure> {
    let error = trial.error(&buffers.read(&trial.expected)?);
    if error <= trial.tolerance { Ok(error) } else { Err(Failure::Wrong(error)) }
}

/// The times of at least three calls that together last at least `duration`.
fn repeat(duration: Duration, mut call: impl FnMut() -> Result<()>) -> Result<Vec<Duration>> {
    let (start, mut times) = (Instant::now(), Vec::new());
    while times.len() < 3 || start.elapsed() < duration {
        let before = Instant::now();
        call()?;
        times.push(before.elapsed());
    }
    Ok(times)
}

pub(crate) fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

/// A driver's sustained GFLOPS on the convolution chain with constant weights, its best case.
/// It compiles one program and takes a few seconds on a real engine.
pub fn peak_gflops(driver: &dyn Driver) -> Result<f64> {
    match Suite::Peak.cases(!driver.info().simulated)[0].measure(driver) {
        Ok(timing) => Ok(timing.gflops),
        Err(failure) => Err(failed(format!("the peak could not be measured: {failure}"))),
    }
}
