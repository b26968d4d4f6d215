//! The forward pass, up to each target's log-probability.

use std::collections::HashMap;

use anetrain_ir::{Action, Batch, Callee, ParamId, Result, Step, ValueId};

use super::buffers::Buffers;
use super::group::RowGroup;
use super::schedule::EngineSchedule;
use crate::buffer::{Buffer, ScaledBuffer};
use crate::kernel::{CallSite, Kernel};
use crate::parameters::Parameters;

/// What the steps of one group of rows have computed so far.
#[derive(Default)]
pub struct Tape {
    /// Each activation's buffer, with the scale that it was written at.
    pub activations: HashMap<ValueId, ScaledBuffer>,
    /// By shard and token: the shard's share of the probability, or zero for an untrained token.
    pub shares: Vec<Vec<f32>>,
}

/// Runs steps on the calling thread, one after another.
pub struct MainLane<'a, 'k> {
    pub schedule: &'a EngineSchedule,
    pub buffers: &'a Buffers<Buffer>,
    pub parameters: &'a Parameters,
    pub group: &'a RowGroup,
    pub kernels: &'k mut [Kernel],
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

    pub fn call(&mut self, step: &Step, callee: &Callee) -> Result<()> {
        let operands = self.operands(step);
        let buffers: Vec<Buffer> =
            step.results.iter().map(|&value| self.buffers.of(value).clone()).collect();
        let kernel = self.schedule.kernel_of[&callee.function];
        let site = CallSite { index: callee.call, name: &callee.name };
        let results = self.kernels[kernel].run(site, &operands, &buffers)?;
        self.tape.activations.extend(step.results.iter().copied().zip(results));
        Ok(())
    }

    /// Runs the steps before the score, and returns the last hidden state.
    pub fn run_layers(&mut self) -> Result<ScaledBuffer> {
        for step @ Step { action, operands, results } in &self.schedule.ir.steps {
            match action {
                Action::Embed => {
                    let table = &self.parameters[&ParamId(operands[0])];
                    let embedded = table.embed(&self.group.tokens, self.buffers.of(results[0]))?;
                    self.tape.activations.insert(results[0], embedded);
                }
                Action::Call(callee) => self.call(step, callee)?,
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
