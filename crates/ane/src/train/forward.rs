//! The forward pass, up to each target's log-probability.

use std::collections::{BTreeSet, HashMap};

use anetrain_ir::{Action, Batch, Callee, Error, ParamId, Result, Step, ValueId};

use super::buffers::Buffers;
use super::group::RowGroup;
use super::schedule::EngineSchedule;
use crate::buffer::{Buffer, HIGHEST_ACTIVATION_EXPONENT, ScaledBuffer, amax_of};
use crate::engine::Engine;
use crate::host;
use crate::kernel::{CallSite, Kernel};
use crate::parameters::Parameters;

/// What the steps of one group of rows have computed so far.
#[derive(Default)]
pub struct Tape {
    /// Each activation's buffer, with the scale that it was written at.
    pub activations: HashMap<ValueId, ScaledBuffer>,
    /// The last value that a residual block gave, and the index of its remainder's buffer.
    remainder: Option<(ValueId, usize)>,
    /// The activations that the host computed, in f32 and token by token.
    unrounded: HashMap<ValueId, Vec<f32>>,
    /// By shard and token: the shard's share of the probability, or zero for an untrained token.
    pub shares: Vec<Vec<f32>>,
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
    pub kernels: &'k mut [Kernel],
    /// The calls of the program whose attention runs on the host.
    pub host_calls: &'k mut BTreeSet<usize>,
    pub tape: &'k mut Tape,
}

impl MainLane<'_, '_> {
    /// A step's activations, and the surfaces of its weights unless those are compiled in.
    pub fn operands(&self, step: &Step) -> Vec<ScaledBuffer> {
        let fetch = |value: &ValueId| match self.tape.activations.get(value) {
            None if self.schedule.has_constants => None,
            None => Some(self.parameters[&ParamId(*value)].shards[0].clone()),
            activation => activation.cloned(),
        };
        step.operands.iter().filter_map(fetch).collect()
    }

    /// Makes a step's call, on the host if its layer's scores are too large for the engine. The
    /// forward pass finds that out, and the layer then stays there.
    pub fn call(&mut self, step: &Step, callee: &Callee, pass: Pass) -> Result<()> {
        if !self.host_calls.contains(&callee.call) {
            if self.call_on_engine(step, callee, pass)? {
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
        let mut operands = self.operands(step);
        let mut buffers: Vec<Buffer> =
            step.results.iter().map(|&value| self.buffers.of(value).clone()).collect();
        let kernel = &mut self.kernels[self.schedule.kernel_of[&callee.function]];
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
        self.tape.activations.extend(step.results.iter().copied().zip(results));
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
        let inputs = step.operands.iter().map(read).collect::<Result<_>>()?;
        let results =
            host::run(&schedule.ir.functions[callee.function], inputs, &self.group.positions);
        if results.iter().any(|values| !amax_of(values).is_finite()) {
            let name = &callee.name;
            return Err(Error::Numeric(format!("the values of {name} are not finite; lower --lr")));
        }
        step.results
            .iter()
            .zip(results)
            .try_for_each(|(&value, rows)| self.store(value, rows, pass))
    }

    /// Puts an activation that the host computed in its buffer. The backward pass's are not read on
    /// the host again.
    fn store(&mut self, value: ValueId, rows: Vec<f32>, pass: Pass) -> Result<()> {
        let highest = if pass == Pass::Forward { HIGHEST_ACTIVATION_EXPONENT } else { i32::MAX };
        let width = self.schedule.ir.types[value].width();
        self.tape
            .activations
            .insert(value, self.buffers.of(value).store_tokens(&rows, width, highest)?);
        if pass == Pass::Forward {
            self.tape.unrounded.insert(value, rows);
        }
        Ok(())
    }

    /// Runs the steps before the score, and returns the last hidden state.
    pub fn run_layers(&mut self) -> Result<ScaledBuffer> {
        for step @ Step { action, operands, results } in &self.schedule.ir.steps {
            match action {
                Action::Embed => {
                    let rows = self.parameters[&ParamId(operands[0])].embed(&self.group.tokens)?;
                    self.store(results[0], rows, Pass::Forward)?;
                }
                Action::Call(callee) => self.call(step, callee, Pass::Forward)?,
                Action::Score => return Ok(self.tape.activations[&operands[0]].clone()),
                Action::ScoreGrad | Action::EmbedGrad(_) | Action::Finish(_) => break,
            }
        }
        unreachable!("a forward pass ends with the score")
    }

    /// Classifies a shard of the vocabulary at a time, and joins the shards' softmaxes on the host.
    /// Returns the log-probability of each token's target, or zero.
    pub fn score(&mut self, hidden: &ScaledBuffer) -> Result<Vec<f64>> {
        let Self { schedule, buffers, group, .. } = *self;
        // By token: the target's logit. By shard and token: the log-sum-exp of the shard's logits.
        let (mut scores, mut log_sums) = (vec![0.0; group.tokens.len()], Vec::new());
        let (kernel, ones) =
            (&mut self.kernels[schedule.classifier.forward], vec![1.0; scores.len()]);
        let table = &self.parameters[&schedule.program.classifier];
        for (index, weight) in table.shards.iter().enumerate() {
            let site = CallSite { index, name: "the classifier" };
            let run = |targets| {
                let padding = buffers.padding[index].unscaled(1.0);
                let operands = [hidden.clone(), weight.clone(), padding, targets];
                kernel.run(site, &operands, &buffers.classified[index])
            };
            let results = group.with_targets(&buffers.targets, index, &ones, run)?;
            let (largest, likeliest) = (results[0].to_vec()?, results[1].to_vec()?);
            // The likeliest token has probability `exp(largest - log_sum)`.
            let log_sum = |(&logit, p): (&f32, f32)| f64::from(logit) - f64::from(p).ln();
            log_sums.push(largest.iter().zip(likeliest).map(log_sum).collect::<Vec<f64>>());
            // The target's logit reads zero in every shard but its own.
            for (sum, logit) in scores.iter_mut().zip(results[2].to_vec()?) {
                *sum += f64::from(logit);
            }
        }
        self.tape.shares = vec![vec![0.0; scores.len()]; log_sums.len()];
        for token in (0..scores.len()).filter(|&token| group.targets[token] != Batch::UNTRAINED) {
            let parts = || log_sums.iter().map(|shard| shard[token]);
            let largest = parts().fold(f64::NEG_INFINITY, f64::max);
            let total = largest + parts().map(|part| (part - largest).exp()).sum::<f64>().ln();
            for (shares, part) in self.tape.shares.iter_mut().zip(parts()) {
                shares[token] = (part - total).exp() as f32;
            }
            scores[token] -= total;
        }
        Ok(scores)
    }
}
