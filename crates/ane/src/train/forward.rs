//! The forward pass, up to the last hidden state.

use std::collections::{BTreeSet, HashMap};
use std::time::Instant;

use anetrain_ir::{Action, Activity, Callee, Error, ParamId, Result, Step, ValueId};

use super::buffers::Buffers;
use super::classifier::Scores;
use super::group::RowGroup;
use super::saving::kernel_results;
use super::schedule::EngineSchedule;
use crate::buffer::{Buffer, HIGHEST_ACTIVATION_EXPONENT, ScaledBuffer, amax_of};
use crate::engine::Engine;
use crate::host;
use crate::kernel::{CallSite, Kernel};
use crate::lower::SavedKind;
use crate::parameters::{Parameter, Parameters};
use crate::scaling::Scale;

/// What the steps of one group of rows have computed so far.
#[derive(Default)]
pub struct Tape {
    /// Each activation's buffer, with the scale that it was written at.
    pub activations: HashMap<ValueId, ScaledBuffer>,
    /// The last value that a residual block gave, and the index of its remainder's buffer.
    remainder: Option<(ValueId, usize)>,
    /// The activations that the host computed or read, in f32 and token by token.
    unrounded: HashMap<ValueId, Vec<f32>>,
    /// What the classifier found.
    pub scores: Option<Scores>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Pass {
    Forward,
    Backward,
}

/// Runs steps on the calling thread, one after another.
pub struct MainLane<'a, 'k> {
    pub engine: &'a Engine,
    pub schedule: &'a EngineSchedule,
    pub buffers: &'a Buffers<Buffer>,
    pub parameters: &'a Parameters,
    pub group: &'a RowGroup,
    /// Threads for the work beside this lane, if the caller is one of rayon's own.
    pub side_pool: Option<&'a rayon::ThreadPool>,
    pub kernels: &'k mut [Kernel],
    /// The calls of the program whose attention runs on the host.
    pub host_calls: &'k mut BTreeSet<usize>,
    pub tape: &'k mut Tape,
}

/// Runs a forward pass while a second thread, on `pool` if there is one, makes any updates that are
/// due. It takes the parameters in the order of the layers, and the pass waits only for those that it
/// reaches first. Also returns that thread's span of time.
pub fn beside_updates<R>(
    parameters: &Parameters,
    pool: Option<&rayon::ThreadPool>,
    forward: impl FnOnce() -> Result<R>,
) -> Result<(R, Option<Activity>)> {
    if !parameters.values().any(Parameter::has_update_due) {
        return Ok((forward()?, None));
    }
    let update_all = || {
        let start = Instant::now();
        parameters.values().try_for_each(Parameter::finish_update)?;
        Ok(Activity { phase: "optimizer", lane: 1, start, duration: start.elapsed() })
    };
    beside(pool, update_all, forward).map(|(result, span)| (result, Some(span)))
}

/// Does `work` on this thread, and `other` on a second one, on `pool` if there is one.
pub fn beside<R, O: Send>(
    pool: Option<&rayon::ThreadPool>,
    other: impl FnOnce() -> Result<O> + Send,
    work: impl FnOnce() -> Result<R>,
) -> Result<(R, O)> {
    std::thread::scope(|scope| {
        let second = scope.spawn(move || match pool {
            Some(pool) => pool.install(other),
            None => other(),
        });
        let result = work();
        let of_other = second.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        Ok((result?, of_other?))
    })
}

impl MainLane<'_, '_> {
    /// A step's activations, and the surfaces of its weights unless those are compiled in.
    pub fn operands(&self, step: &Step) -> Result<Vec<ScaledBuffer>> {
        let is_param = |value: ValueId| value < self.schedule.program.params.len();
        let fetch = |&value: &ValueId| match self.tape.activations.get(&value) {
            Some(activation) => Ok(activation.clone()),
            None if is_param(value) => Ok(self.parameters[&ParamId(value)].shards()?.remove(0)),
            // The kernel does not read it, as it is given what follows from it.
            None => Ok(ScaledBuffer { buffer: self.buffers.zeros.clone(), scale: Scale::ZERO }),
        };
        let has_a_port = |value: &&ValueId| !(self.schedule.has_constants && is_param(**value));
        step.operands.iter().filter(has_a_port).map(fetch).collect()
    }

    /// Makes a step's call, on the host if its layer's scores are too large for the engine. The
    /// forward pass finds that out, and the layer then stays there.
    pub fn call(&mut self, step: &Step, callee: &Callee, pass: Pass) -> Result<()> {
        if !self.host_calls.contains(&callee.call) {
            let (now, next) = (self.shards_of_call(callee.call), self.shards_after(callee, pass));
            if self.with_weights(&now, &next, |lane| lane.call_on_engine(step, callee, pass))? {
                return Ok(());
            }
            if self.schedule.has_constants {
                return Err(Error::Numeric(format!(
                    "the values of {} are too large for the Neural Engine's fp16; score this int8 \
                     model with --device cpu",
                    callee.name
                )));
            }
            self.engine.allow_attention_on_host(&callee.name)?;
            self.host_calls.insert(callee.call);
        }
        self.call_on_host(step, callee, pass)
    }

    /// Returns false, with no results, if the scores are too large.
    fn call_on_engine(&mut self, step: &Step, callee: &Callee, pass: Pass) -> Result<bool> {
        let mut operands = self.operands(step)?;
        let kernel = &mut self.kernels[self.schedule.kernel_of[&callee.function]];
        let values = kernel_results(step, kernel.spec.function_work().expect("a layer's kernel"));
        let mut buffers: Vec<Buffer> =
            values.iter().map(|&value| self.buffers.of(value).clone()).collect();
        let mut remainder = self.tape.remainder;
        if kernel.spec.has_remainder() {
            let Buffers { remainders, zeros, .. } = self.buffers;
            let earlier = remainder.filter(|&(of, _)| of == step.operands[0]).map(|(_, at)| at);
            let buffer = earlier.map_or(zeros, |at| &remainders[at]).clone();
            operands.push(ScaledBuffer { buffer, scale: operands[0].scale });
            let next = usize::from(earlier == Some(0));
            buffers.push(remainders[next].clone());
            remainder = Some((step.results[0], next));
        }
        let site = CallSite { index: callee.call, name: &callee.name };
        let results = match pass {
            Pass::Forward => kernel.run_if_precise(site, &operands, &buffers)?,
            Pass::Backward => Some(kernel.run(site, &operands, &buffers)?),
        };
        let Some(results) = results else { return Ok(false) };
        self.tape.remainder = remainder;
        self.tape.activations.extend(values.into_iter().zip(results));
        Ok(true)
    }

    fn call_on_host(&mut self, step: &Step, callee: &Callee, pass: Pass) -> Result<()> {
        let Self { schedule, parameters, .. } = *self;
        let read = |value: &ValueId| match (
            self.tape.unrounded.get(value),
            self.tape.activations.get(value),
        ) {
            (Some(unrounded), _) => Ok(unrounded.clone()),
            (None, Some(stored)) => stored.load_tokens(schedule.ir.types[*value].width()),
            (None, None) => parameters[&ParamId(*value)].values(),
        };
        let kernel = &schedule.main[schedule.kernel_of[&callee.function]];
        let work = kernel.function_work().expect("a layer's kernel");
        let operands = &step.operands[..work.function.inputs().len()];
        let inputs: Vec<Vec<f32>> = operands.iter().map(read).collect::<Result<_>>()?;
        let results = host::run(&work.function, inputs.clone(), &self.group.positions);
        if results.iter().any(|values| !amax_of(values).is_finite()) {
            let name = &callee.name;
            return Err(Error::Numeric(format!("the values of {name} are not finite; lower --lr")));
        }
        // The weight gradients stay on the engine, and read some of what its forward kernel would save.
        let ports: Vec<&[f32]> = inputs.iter().chain(&results).map(Vec::as_slice).collect();
        for (saved, &value) in work.saves.iter().zip(&step.results[results.len()..]) {
            let of: Vec<&[f32]> = saved.of.iter().map(|&port| ports[port]).collect();
            if let Some(rows) = host::saved(saved.kind, &of) {
                let is_unscaled = matches!(saved.kind, SavedKind::Unit { .. });
                self.store(value, &rows, if is_unscaled { 0 } else { i32::MAX })?;
            }
        }
        let highest = if pass == Pass::Forward { HIGHEST_ACTIVATION_EXPONENT } else { i32::MAX };
        step.results
            .iter()
            .zip(&results)
            .try_for_each(|(&value, rows)| self.store(value, rows, highest))?;
        if pass == Pass::Forward {
            // The backward pass reads these on the host again, when their buffers may hold others.
            let ports = operands.iter().zip(inputs).chain(step.results.iter().zip(results));
            let activations = ports.filter(|&(&value, _)| schedule.ir.types[value].is_activation());
            self.tape.unrounded.extend(activations.map(|(&value, rows)| (value, rows)));
        }
        Ok(())
    }

    /// Puts an activation that the host computed in its buffer, if it has one.
    fn store(&mut self, value: ValueId, rows: &[f32], highest_exponent: i32) -> Result<()> {
        if let Some(buffer) = self.buffers.get(value) {
            let width = self.schedule.ir.types[value].width();
            self.tape
                .activations
                .insert(value, buffer.store_tokens(rows, width, highest_exponent)?);
        }
        Ok(())
    }

    /// Writes the dropout mask with this number.
    pub fn write_mask(&mut self, number: usize, value: ValueId) -> Result<()> {
        let (dropout, keys) = (self.group.dropout, self.group.mask_keys(number));
        let (width, buffer) = (self.schedule.ir.types[value].width(), self.buffers.of(value));
        let scale = Scale::unscaled(dropout.gain());
        buffer.fill(|channel, token| match channel < width {
            true => dropout.factor(keys[token], channel),
            false => 0.0,
        })?;
        self.tape.activations.insert(value, ScaledBuffer { buffer: buffer.clone(), scale });
        Ok(())
    }

    /// Runs the steps before the score, and returns the last hidden state.
    pub fn run_layers(&mut self) -> Result<ScaledBuffer> {
        for step @ Step { action, operands, results } in &self.schedule.ir.steps {
            match action {
                Action::Embed => {
                    let rows = self.parameters[&ParamId(operands[0])].embed(&self.group.tokens)?;
                    self.store(results[0], &rows, HIGHEST_ACTIVATION_EXPONENT)?;
                    self.tape.unrounded.insert(results[0], rows);
                }
                &Action::Mask(number) => self.write_mask(number, results[0])?,
                Action::Call(callee) => self.call(step, callee, Pass::Forward)?,
                Action::Score => return Ok(self.tape.activations[&operands[0]].clone()),
                Action::ScoreGrad | Action::EmbedGrad(_) | Action::Finish(_) => break,
            }
        }
        unreachable!("a forward pass ends with the score")
    }
}
