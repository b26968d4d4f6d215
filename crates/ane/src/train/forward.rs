//! The forward pass and the loss.

use anetrain_ir::{Batch, Call, Result};
use half::f16;

use super::{Parameters, Trainer};
use crate::buffer::{Buffer, Stored};
use crate::kernel::Site;
use crate::lower::Geometry;

/// One group of a micro-batch's rows, each padded with untrained tokens that see only themselves.
pub struct Pass {
    pub tokens: Vec<u32>,
    pub targets: Vec<u32>,
    positions: Vec<u32>,
}

impl Pass {
    pub fn new(batch: &Batch, seq: usize, geometry: Geometry, index: usize) -> Self {
        let pad = |values: &[u32], filler: u32| {
            let mut padded = vec![filler; geometry.tokens()];
            let rows = values.chunks(seq).skip(index * geometry.sequences);
            padded
                .chunks_mut(geometry.seq)
                .zip(rows)
                .for_each(|(into, row)| into[..seq].copy_from_slice(row));
            padded
        };
        Self {
            tokens: pad(&batch.tokens, batch.tokens[0]),
            targets: pad(&batch.targets, Batch::UNTRAINED),
            positions: pad(&batch.positions, 0),
        }
    }

    /// Runs `work` while `buffer` has a one at each target that lies in this shard.
    pub fn with_targets<R>(
        &self,
        buffer: &Buffer,
        shard: usize,
        work: impl FnOnce(Stored) -> Result<R>,
    ) -> Result<R> {
        let mark = |value: f16| {
            buffer.write(|data| {
                for (token, &target) in self.targets.iter().enumerate() {
                    if target != Batch::UNTRAINED && target as usize / buffer.rows == shard {
                        data[target as usize % buffer.rows * buffer.stride() + token] = value;
                    }
                }
            })
        };
        mark(f16::ONE)?;
        let result = work(buffer.unscaled(1.0));
        mark(f16::ZERO)?;
        result
    }

    /// From each shard's log-sum-exp of each token's logits, finds [`Tape::shares`], and adds that
    /// of the whole vocabulary to `loss`.
    fn join_shards(&self, log_sums: &[Vec<f64>], loss: &mut f64) -> Vec<Vec<f32>> {
        let tokens = self.targets.len();
        let mut shares = vec![vec![0.0; tokens]; log_sums.len()];
        for token in (0..tokens).filter(|&token| self.targets[token] != Batch::UNTRAINED) {
            let parts = || log_sums.iter().map(|shard| shard[token]);
            let largest = parts().fold(f64::NEG_INFINITY, f64::max);
            let total = largest + parts().map(|part| (part - largest).exp()).sum::<f64>().ln();
            for (shard, part) in shares.iter_mut().zip(parts()) {
                shard[token] = (part - total).exp() as f32;
            }
            *loss += total;
        }
        shares
    }
}

/// What the forward pass leaves for the backward pass.
pub struct Tape {
    pub loss: f64,
    /// The input of each call, then that of the classifier.
    pub hidden: Vec<Stored>,
    /// The results of each call.
    pub results: Vec<Vec<Stored>>,
    /// By shard and token: the shard's share of the probability, or zero for an untrained token.
    pub shares: Vec<Vec<f32>>,
}

/// The surfaces of a call's parameters.
pub fn weights_of<'a>(
    call: &'a Call,
    parameters: &'a Parameters,
) -> impl Iterator<Item = Stored> + 'a {
    call.params.iter().map(|id| parameters[id].shards[0].clone())
}

impl Trainer {
    pub(super) fn forward(&mut self, pass: &Pass) -> Result<Tape> {
        let (hidden, results) = self.timed("forward", |trainer| trainer.run_calls(pass))?;
        let last = hidden.last().expect("the embedding is the first hidden state");
        let (loss, shares) = self.timed("classifier", |trainer| trainer.classify(pass, last))?;
        Ok(Tape { loss, hidden, results, shares })
    }

    fn run_calls(&mut self, pass: &Pass) -> Result<(Vec<Stored>, Vec<Vec<Stored>>)> {
        let Self { blueprint, parameters, buffers, chain, tables, .. } = self;
        tables.set_positions(&pass.positions)?;
        let mut hidden =
            vec![parameters[&blueprint.program.embedding].embed(&pass.tokens, &buffers.embedded)?];
        let mut results = Vec::new();
        for (index, call) in blueprint.program.calls.iter().enumerate() {
            let mut operands = vec![hidden[index].clone()];
            if !blueprint.has_constants {
                operands.extend(weights_of(call, parameters));
            }
            let kernel = &mut chain[blueprint.layer_of(call).forward];
            let site = Site { index, name: &call.name };
            let outputs = kernel.run(site, &operands, &buffers.forward[index])?;
            hidden.push(outputs[0].clone());
            results.push(outputs);
        }
        Ok((hidden, results))
    }

    fn classify(&mut self, pass: &Pass, hidden: &Stored) -> Result<(f64, Vec<Vec<f32>>)> {
        let Self { blueprint, parameters, buffers, chain, .. } = self;
        let mut log_sums: Vec<Vec<f64>> = Vec::new();
        let mut loss = 0.0;
        for (index, weight) in parameters[&blueprint.program.classifier].shards.iter().enumerate() {
            let results = pass.with_targets(&buffers.targets, index, |targets| {
                let operands =
                    [hidden.clone(), weight.clone(), buffers.padding[index].unscaled(1.0), targets];
                chain[blueprint.classifier.forward].run(
                    Site { index, name: "the classifier" },
                    &operands,
                    &buffers.classified[index],
                )
            })?;
            let (largest, likeliest, picked) =
                (results[0].to_vec()?, results[1].to_vec()?, results[2].to_vec()?);
            // The likeliest token has probability `exp(largest - log_sum)`.
            log_sums.push(
                largest
                    .iter()
                    .zip(likeliest)
                    .map(|(&logit, p)| f64::from(logit) - f64::from(p).ln())
                    .collect(),
            );
            loss -= picked.into_iter().map(f64::from).sum::<f64>();
        }
        let shares = pass.join_shards(&log_sums, &mut loss);
        Ok((loss, shares))
    }
}
