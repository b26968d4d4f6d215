//! A compiled program that is ready to call, with the factors and amax outputs that keep it in range.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anetrain_ir::{Error, Placement, Result};
use half::f16;

use crate::buffer::{Buffer, ScaledBuffer};
use crate::compare::{relative_error, typical_token_error};
use crate::engine::Engine;
use crate::graph::Shape;
use crate::kernel_spec::{KernelSpec, Work};
use crate::lower::{Feed, Lowered};
use crate::partition::Partition;
use crate::runner::{Failure, Runner};
use crate::scaling::{Amaxes, OutOfRange, Range, Scale, Scaling};
use crate::tables::Tables;

/// From here on, fp16 rounds a score in steps of 1/16, which moves its weight by up to 3%.
pub const LARGEST_PRECISE_SCORE: f32 = 64.0;
/// A large query bias multiplies every earlier rounding error too. In small Qwen2
/// models, gradients were 2% off with scores of about 35, and 16% with scores of about 50.
const LARGEST_PRECISE_BIASED_SCORE: f32 = 24.0;

/// One of the places that call a kernel, such as a layer. Each has scales of its own.
#[derive(Clone, Copy)]
pub struct CallSite<'a> {
    /// A site that has never run starts from the amaxes of the site with the nearest index.
    pub index: usize,
    pub name: &'a str,
}

/// A kernel's amaxes, by site.
pub type History = BTreeMap<usize, Amaxes>;

/// How far one call's results were from those of the same call on the CPU.
pub struct Sample {
    /// The name of the call's site.
    pub site: String,
    /// The worst result's relative error in norm.
    pub error: f64,
    /// The worst result's error on its median token.
    pub typical_token_error: f64,
}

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
    /// The sites whose next call is repeated on the CPU, and what came of such calls.
    pub sites_to_sample: Vec<usize>,
    pub samples: Vec<Sample>,
    /// Whether it has left the engine for good, as it was wrong on real values.
    pub is_rejected: bool,
    pub ports: Ports,
    scaling: Scaling,
    pub engine: Arc<Engine>,
}

/// The buffers that a kernel adds to its caller's.
pub struct Ports {
    /// The shapes that the kernel sees its caller's buffers as, which may be larger.
    operand_shapes: Vec<Shape>,
    result_shapes: Vec<Shape>,
    /// The inputs after the operands.
    extras: Vec<Buffer>,
    pub factors: Option<Buffer>,
    pub amax_outputs: Vec<Buffer>,
}

impl Ports {
    pub fn new(engine: &Engine, lowered: &Lowered, tables: &mut Tables) -> Result<Self> {
        let (mut operand_shapes, mut extras, mut factors) = (Vec::new(), Vec::new(), None);
        for input in &lowered.inputs {
            match &input.feed {
                Feed::Operand(_) => operand_shapes.push(input.shape),
                Feed::Factors => extras.push(factors.insert(engine.buffer(input.shape)?).clone()),
                Feed::Table(table) => extras.push(tables.get(&*engine.driver, table)?),
            }
        }
        let (result_shapes, amax_outputs) =
            (lowered.result_shapes(), engine.buffers(&lowered.amax_shapes())?);
        Ok(Self { operand_shapes, result_shapes, extras, factors, amax_outputs })
    }

    pub fn call(
        &self,
        runner: &mut Runner,
        operands: &[ScaledBuffer],
        results: &[Buffer],
    ) -> Result<(), Failure> {
        let view = |(operand, &shape): (&ScaledBuffer, &Shape)| operand.buffer.viewed(shape);
        let operands: Vec<Buffer> = operands.iter().zip(&self.operand_shapes).map(view).collect();
        let inputs: Vec<&Buffer> = operands.iter().chain(&self.extras).collect();
        runner.run(&inputs, &results.iter().chain(&self.amax_outputs).collect::<Vec<_>>())
    }

    pub fn amaxes(&self) -> Result<Vec<f32>> {
        self.amax_outputs.iter().map(Buffer::amax).collect()
    }

    pub fn set_factors(&self, factors: &[f32]) -> Result<()> {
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
        let ports = Ports::new(engine, lowered, tables)?;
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
            sites_to_sample: Vec::new(),
            samples: Vec::new(),
            is_rejected: false,
            ports,
            scaling: lowered.scaling.clone(),
            engine: engine.clone(),
        })
    }

    /// Fills `results`, as often as it takes to find scales at which every value is sound.
    pub fn run(
        &mut self,
        site: CallSite<'_>,
        operands: &[ScaledBuffer],
        results: &[Buffer],
    ) -> Result<Vec<ScaledBuffer>> {
        let results = self.run_in_range(self.engine.range(), site, operands, results)?;
        self.sample(site, operands, &results)?;
        Ok(results)
    }

    /// The same, or `None` if the kernel has attention whose scores fp16 cannot hold or resolve.
    pub fn run_if_precise(
        &mut self,
        site: CallSite<'_>,
        operands: &[ScaledBuffer],
        results: &[Buffer],
    ) -> Result<Option<Vec<ScaledBuffer>>> {
        let results = match self.run_in_range(self.engine.range(), site, operands, results) {
            Err(Error::Numeric(_)) if !self.scaling.scores.is_empty() => return Ok(None),
            results => results?,
        };
        let limit = match self.scaling.has_biased_scores {
            true => LARGEST_PRECISE_BIASED_SCORE,
            false => LARGEST_PRECISE_SCORE,
        };
        if self.largest_score(site) > limit {
            self.history.remove(&site.index);
            return Ok(None);
        }
        self.sample(site, operands, &results)?;
        Ok(Some(results))
    }

    /// The largest attention score in the site's last call.
    pub fn largest_score(&self, site: CallSite<'_>) -> f32 {
        self.scaling.largest_score(&self.history[&site.index])
    }

    /// Repeats the last call on the CPU, with the same factors, if its site is to be sampled.
    fn sample(
        &mut self,
        site: CallSite<'_>,
        operands: &[ScaledBuffer],
        results: &[ScaledBuffer],
    ) -> Result<()> {
        let is_due = self.sites_to_sample.contains(&site.index) && !self.is_on_cpu();
        let Some(cpu) = self.spare.as_mut().filter(|_| is_due) else { return Ok(()) };
        self.sites_to_sample.retain(|&index| index != site.index);
        let expected = self.engine.buffers(&cpu.partition.lowered.result_shapes())?;
        let call = |cpu: &mut Runner| self.ports.call(cpu, operands, &expected);
        call_or_rebuild(&self.engine, &self.spec.name, cpu, call)?;
        cpu.forget_requests();
        self.engine.free_scratch();
        let mut sample = Sample { site: site.name.into(), error: 0.0, typical_token_error: 0.0 };
        let actual = self.spec.comparable(results.iter().map(|result| &result.buffer))?;
        let widths = expected.iter().map(|buffer| buffer.width);
        for ((actual, expected), tokens) in
            actual.iter().zip(&self.spec.comparable(&expected)?).zip(widths)
        {
            sample.error = sample.error.max(relative_error(actual, expected));
            let typical = typical_token_error(actual, expected, tokens);
            sample.typical_token_error = sample.typical_token_error.max(typical);
        }
        self.samples.push(sample);
        Ok(())
    }

    /// Like [`Kernel::run`], in a range of the caller's choice and with no sample.
    pub fn run_in_range(
        &mut self,
        range: Range,
        site: CallSite<'_>,
        operands: &[ScaledBuffer],
        results: &[Buffer],
    ) -> Result<Vec<ScaledBuffer>> {
        self.scaling.range = range;
        let Self { spec, history, runner, ports, scaling, engine, .. } = self;
        let view = |(buffer, &shape): (&Buffer, &Shape)| buffer.viewed(shape);
        let results: &[Buffer] =
            &results.iter().zip(&ports.result_shapes).map(view).collect::<Vec<_>>();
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
        if let Work::Function(work) = &mut self.spec.work {
            work.constants.clear();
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

    /// Moves to the CPU for good.
    pub fn reject(&mut self) {
        self.move_to(true);
        if let Some(on_engine) = self.spare.take() {
            on_engine.purge();
        }
        self.is_rejected = true;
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
    runner.purge();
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
             close other programs that use the Neural Engine, or use --device cpu",
            engine.machine()
        ))),
    }
}
