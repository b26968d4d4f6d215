//! Runs each program on probe inputs before it is trusted, and compares it with the CPU.
//!
//! A program that is refused or that disagrees goes down the ladder of [`Form`]s, and failing
//! those stays on the CPU. Each form is compiled at most once (R46).

use std::sync::Arc;
use std::time::{Duration, Instant};

use anetrain_ane_sys::{DriverError, ErrorKind};
use anetrain_ir::{Error, Result};
use half::f16;

use crate::buffer::{Buffer, ScaledBuffer, amax_of};
use crate::compare::relative_error;
use crate::engine::Engine;
use crate::form::Form;
use crate::kernel::{CallSite, Kernel, Ports};
use crate::kernel_spec::KernelSpec;
use crate::lower::{Feed, Input, Lowered, Span};
use crate::partition::Partition;
use crate::runner::{Failure, Runner};
use crate::scaling::Range;
use crate::tables::Tables;

/// The relative error allowed in a result. Rounding to fp16 gives about 0.1%, int8 codes that
/// round the other way about 1%, and a fault about 100%.
const TOLERANCE: f64 = 0.03;
/// How often a kernel is called in a trial of its speed.
const TIMED_CALLS: usize = 5;

/// Builds a kernel in the first form that gives the right numbers. It keeps the CPU's as its spare.
pub fn checked_kernel(
    engine: &Arc<Engine>,
    spec: KernelSpec,
    tables: &mut Tables,
) -> Result<Kernel> {
    let mut on_cpu = |spec: KernelSpec| -> Result<(Kernel, Lowered, Probe)> {
        let lowered = spec.lower();
        let mut kernel = Kernel::on_cpu(engine, spec, &lowered, tables)?;
        let probe = Probe::new(engine, &mut kernel, &lowered)?;
        Ok((kernel, lowered, probe))
    };
    let (mut kernel, mut lowered, mut probe) = on_cpu(spec.in_form(engine.options.form))?;
    let mut rejections: Vec<(Partition, String)> = Vec::new();
    for form in engine.options.form.ladder() {
        let in_form = spec.in_form(form);
        if in_form.rewrites != kernel.spec.rewrites {
            (kernel, lowered, probe) = on_cpu(in_form)?;
        }
        let mut runner = Runner::new(Partition::new(&kernel.spec, &lowered, Some(form)));
        let verdict = runner.load(engine).and_then(|()| probe.compare(&kernel, &mut runner));
        let error = match verdict {
            Ok(time) => {
                kernel.engine_time = time;
                engine.note_form(form);
                kernel.spare = Some(std::mem::replace(&mut kernel.runner, runner));
                break;
            }
            Err(Failure::Program(error)) => error,
            Err(Failure::Fatal(error)) => return Err(error),
        };
        runner.purge();
        rejections.push((runner.partition, error.message));
        // A plainer form is more programs, which helps neither a full engine nor a dead compiler.
        if matches!(error.kind, ErrorKind::OutOfResources | ErrorKind::CompilerCrashed) {
            break;
        }
    }
    report(engine, &kernel.spec.name, &rejections, kernel.runner.partition.form)?;
    Ok(kernel)
}

/// What one call of the fused form takes on random inputs, unless the engine will not run it. Its
/// numbers are not checked, so the kernel must still pass the self-check.
pub fn time_of_call(
    engine: &Engine,
    spec: &KernelSpec,
    tables: &mut Tables,
) -> Result<Option<Duration>> {
    let lowered = spec.lower();
    let (ports, operands) =
        (Ports::new(engine, &lowered, tables)?, random_operands(engine, &lowered)?);
    let results = engine.buffers(&lowered.result_shapes())?;
    ports.set_factors(&vec![1.0; lowered.scaling.factor_count()])?;
    let mut runner = Runner::new(Partition::new(spec, &lowered, Some(Form::Fused)));
    let time = runner
        .load(engine)
        .and_then(|()| fastest_call(TIMED_CALLS, || ports.call(&mut runner, &operands, &results)));
    match time {
        Ok(time) => Ok(Some(time)),
        Err(Failure::Program(_)) => Ok(None),
        Err(Failure::Fatal(error)) => Err(error),
    }
}

/// The hardware's first call is slow (R49), and other work can only lengthen the others.
fn fastest_call(
    calls: usize,
    mut call: impl FnMut() -> Result<(), Failure>,
) -> Result<Duration, Failure> {
    (0..calls).try_fold(Duration::MAX, |fastest, _| {
        let start = Instant::now();
        call().map(|()| fastest.min(start.elapsed()))
    })
}

/// Tells of the forms that failed, or fails under `--strict` if none is `accepted`.
fn report(
    engine: &Engine,
    name: &str,
    rejections: &[(Partition, String)],
    accepted: Option<Form>,
) -> Result<()> {
    if rejections.is_empty() {
        return Ok(());
    }
    let describe = |(partition, why): &(Partition, String)| {
        format!("{} form: {why}", partition.form.unwrap_or_default())
    };
    let reasons = rejections.iter().map(describe).collect::<Vec<_>>().join("; ");
    let saved = engine.save_sources(name, rejections.iter().map(|(partition, _)| partition));
    let failed =
        format!("program {name} failed its self-check on {} ({reasons})", engine.machine());
    match accepted {
        Some(form) => {
            engine.notify(format!("{failed}. It runs in the {form} form instead. {saved}"))
        }
        None if engine.options.strict => {
            return Err(Error::Device(format!(
                "{failed}. {saved}. Without --strict it would run on the CPU"
            )));
        }
        None => engine.notify(format!("{failed}. It runs on the CPU instead. {saved}")),
    }
    Ok(())
}

/// Inputs for one program, and what the CPU made of them.
struct Probe {
    operands: Vec<ScaledBuffer>,
    results: Vec<Buffer>,
    expected: Vec<Vec<f32>>,
    expected_amaxes: Vec<f32>,
}

impl Probe {
    /// Leaves the kernel's factors at values that suit the probe, in every form.
    fn new(engine: &Engine, kernel: &mut Kernel, lowered: &Lowered) -> Result<Self> {
        let operands = random_operands(engine, lowered)?;
        let results = engine.buffers(&lowered.result_shapes())?;
        let site = CallSite { index: 0, name: "the self-check's probe" };
        kernel.run_in_range(Range::Narrow, site, &operands, &results)?;
        if !engine.info.simulated {
            let start = Instant::now();
            kernel.run_in_range(Range::Narrow, site, &operands, &results)?;
            kernel.cpu_time = start.elapsed();
        }
        kernel.history.clear();
        kernel.runner.forget_requests();
        let expected = kernel.spec.comparable(&results)?;
        Ok(Self { expected, expected_amaxes: kernel.ports.amaxes()?, operands, results })
    }

    /// Returns the time of a call, if the runner gives the expected results.
    fn compare(&self, kernel: &Kernel, runner: &mut Runner) -> Result<Duration, Failure> {
        let Kernel { engine, ports, spec, .. } = kernel;
        // Otherwise a program that wrote nothing would pass.
        self.results.iter().chain(&ports.amax_outputs).try_for_each(Buffer::clear)?;
        let calls = if engine.info.simulated { 1 } else { 2 };
        let time = fastest_call(calls, || ports.call(runner, &self.operands, &self.results))?;
        runner.forget_requests();
        let mismatch =
            |what: String| Err(Failure::Program(DriverError::new(ErrorKind::Failed, what)));
        let results = spec.comparable(&self.results)?;
        for (index, (result, expected)) in results.iter().zip(&self.expected).enumerate() {
            let error = relative_error(result, expected);
            if error > TOLERANCE {
                let percent = 100.0 * error;
                return mismatch(format!("result {index} differs from the CPU's by {percent:.0}%"));
            }
        }
        let spans = &runner.partition.lowered.spans[self.results.len()..];
        for ((amax_output, &expected), &span) in
            ports.amax_outputs.iter().zip(&self.expected_amaxes).zip(spans)
        {
            // A form that runs one sequence at a time adds up a weight gradient's amaxes, which may cancel.
            let is_summed = span == Span::Whole && runner.partition.rounds > 1;
            let (actual, most) =
                (amax_output.amax()?, if is_summed { f32::MAX } else { 1.25 * expected });
            // A product drops what is subnormal (R36).
            let subnormal = f16::MIN_POSITIVE.to_f32();
            if !(0.8 * expected - subnormal..=most + subnormal).contains(&actual) {
                return mismatch(format!(
                    "it reports a magnitude of {actual} where the CPU finds {expected}"
                ));
            }
        }
        Ok(time)
    }
}

fn random_operands(engine: &Engine, lowered: &Lowered) -> Result<Vec<ScaledBuffer>> {
    let operands = lowered.inputs.iter().filter(|input| matches!(input.feed, Feed::Operand(_)));
    operands.zip(1..).map(|(input, seed)| random(engine, input, seed)).collect()
}

fn random(engine: &Engine, input: &Input, seed: u64) -> Result<ScaledBuffer> {
    let buffer = engine.buffer(input.shape)?;
    let (low, high, width) = (input.probe.start, input.probe.end, buffer.width);
    buffer.fill(|row, column| {
        if row >= input.extent[0] || column >= input.extent[1] {
            return 0.0;
        }
        // A hash of the place, so that rows fill in parallel. The constant is 2⁶⁴ / φ.
        let mix = |x: u64| (x ^ (x >> 32)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let bits = mix(mix(mix((seed << 48) + (row * width + column) as u64))) >> 40;
        low + (high - low) * bits as f32 / (1 << 24) as f32
    })?;
    Ok(buffer.unscaled(f16::from_f32(amax_of(&[low, high])).to_f32()))
}
