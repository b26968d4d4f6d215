//! The host's side of the classifier: which tokens it takes, their targets, and the joining of shards.
//!
//! The gradient of a token's logits is its probabilities, less one at its target. The engine takes
//! all but the target's, and the host adds that one's part, which is a row of the classifier.

use anetrain_ir::{Batch, Error, Result};
use half::f16;

use super::forward::MainLane;
use crate::buffer::{Buffer, ScaledBuffer};
use crate::kernel::CallSite;
use crate::lower::{LOGIT_GRADIENT_SCALE, cap_slope};
use crate::scaling::{Scale, TARGET};

/// What the classifier's forward pass found.
pub struct Scores {
    /// An index into the schedule's classifiers.
    pub classifier: usize,
    /// The tokens that have a target.
    pub targets: Vec<Target>,
    /// What the classifier read.
    pub hidden: ScaledBuffer,
    /// By shard and target: what turns the shard's exponentials into probabilities.
    pub shares: Vec<Vec<f32>>,
}

pub struct Target {
    /// Its place in the group, and in the classifier's calls.
    pub token: usize,
    pub column: usize,
    pub id: u32,
    pub log_probability: f64,
    /// The slope of any cap at its logit.
    pub cap_slope: f32,
}

impl Target {
    /// The slope of its loss in its own logit.
    fn slope(&self) -> f32 {
        self.log_probability.exp_m1().min(0.0) as f32 * self.cap_slope
    }
}

pub fn site(shard: usize) -> CallSite<'static> {
    CallSite { index: shard, name: "the classifier" }
}

impl MainLane<'_, '_> {
    /// The targets in one shard, each with its index and its logit's place in a buffer of `tokens` columns.
    fn in_shard<'t>(
        &self,
        targets: &'t [Target],
        shard: usize,
        tokens: usize,
    ) -> impl Iterator<Item = (usize, usize)> + use<'t> {
        let rows = self.schedule.vocabulary.rows_of(shard);
        targets.iter().enumerate().filter_map(move |(index, target)| {
            let id = target.id as usize;
            rows.contains(&id).then(|| (index, (id - rows.start) * tokens + target.column))
        })
    }

    fn run_on_shard(
        &mut self,
        kernel: usize,
        shard: usize,
        operands: &[ScaledBuffer],
        into: &[Buffer],
    ) -> Result<Vec<ScaledBuffer>> {
        let [now, next] = [shard, shard + 1].map(|shard| self.shards_of_classifier(shard));
        self.with_weights(&now, &next, |lane| lane.kernels[kernel].run(site(shard), operands, into))
    }

    /// Takes the narrowest classifier that has a column for each target, and gathers its input.
    fn gather(&self, hidden: &ScaledBuffer) -> Result<Scores> {
        let ids = self.group.targets.iter().enumerate().filter(|(_, id)| **id != Batch::UNTRAINED);
        let (all, count) = (&self.schedule.classifiers, ids.clone().count());
        let classifier =
            all.iter().rposition(|it| it.tokens >= count).expect("the first takes all");
        let target = |(index, (token, &id))| {
            let column = if classifier == 0 { token } else { index };
            Target { token, column, id, log_probability: 0.0, cap_slope: 1.0 }
        };
        let (targets, mut hidden): (Vec<Target>, _) =
            (ids.enumerate().map(target).collect(), hidden.clone());
        if classifier > 0 {
            let gathered = self.buffers.gathered[0].narrowed(all[classifier].tokens);
            gathered
                .take_columns(&hidden.buffer, targets.iter().map(|it| [it.column, it.token]))?;
            hidden.buffer = gathered;
        }
        Ok(Scores { classifier, targets, hidden, shares: Vec::new() })
    }

    /// Classifies a shard of the vocabulary at a time, and joins the shards' softmaxes.
    pub fn score(&mut self, hidden: &ScaledBuffer) -> Result<Scores> {
        let (Self { schedule, buffers, .. }, mut scores) = (&*self, self.gather(hidden)?);
        let (kernels, buffers) = (&schedule.classifiers[scores.classifier], *buffers);
        // By shard and target: the largest logit, and the log-sum-exp of all.
        let mut by_shard: Vec<Vec<[f64; 2]>> = Vec::new();
        let mut logits = vec![0.0; scores.targets.len()];
        for (shard, weight) in
            self.parameters[&schedule.program.classifier].shards()?.into_iter().enumerate()
        {
            let into: Vec<Buffer> =
                buffers.classified.iter().chain(buffers.exponentials.get(shard)).cloned().collect();
            let operands = [scores.hidden.clone(), weight];
            let results =
                self.run_on_shard(kernels.forward_by_shard[shard], shard, &operands, &into)?;
            let (largest, sums) = (results[0].to_vec()?, results[1].to_vec()?);
            let of_target = |&Target { column, .. }: &Target| {
                let largest = f64::from(largest[column]);
                [largest, largest + f64::from(sums[column]).ln()]
            };
            by_shard.push(scores.targets.iter().map(of_target).collect());
            results[2].buffer.read(|data| {
                let places = self.in_shard(&scores.targets, shard, kernels.tokens);
                places.for_each(|(index, place)| logits[index] = data[place].to_f64());
            })?;
        }
        let logit_cap = self.schedule.program.logit_cap;
        scores.shares = vec![Vec::new(); by_shard.len()];
        for (index, target) in scores.targets.iter_mut().enumerate() {
            let log_sums = || by_shard.iter().map(|shard| shard[index][1]);
            let largest = log_sums().fold(f64::NEG_INFINITY, f64::max);
            let total = largest + log_sums().map(|part| (part - largest).exp()).sum::<f64>().ln();
            for (shares, shard) in scores.shares.iter_mut().zip(&by_shard) {
                shares.push((shard[index][0] - total).exp() as f32);
            }
            target.log_probability = logits[index] - total;
            target.cap_slope = logit_cap.map_or(1.0, |cap| cap_slope(logits[index] as f32, cap));
        }
        if !scores.targets.iter().all(|target| target.log_probability.is_finite()) {
            return Err(Error::Numeric(
                "the logits of the classifier overflow fp16; lower --lr if the run is diverging, or \
                 use --device cpu"
                    .into(),
            ));
        }
        Ok(scores)
    }

    /// Writes the targets' part of the hidden state's gradient, at a scale that suits the whole of it.
    fn targets_gradient(
        &self,
        scores: &Scores,
        weights: &[f32],
        into: &Buffer,
    ) -> Result<ScaledBuffer> {
        let (table, width) =
            (&self.parameters[&self.schedule.program.classifier], self.schedule.program.width());
        let (mut ids, mut slopes) = (vec![0; into.width], vec![0.0; into.width]);
        for target in &scores.targets {
            (ids[target.column], slopes[target.column]) =
                (target.id, target.slope() * weights[target.token]);
        }
        // A token's gradients add up to at most 2 in size, whichever shards have been added so far.
        let amax = table.shards()?.iter().map(|shard| shard.scale.amax).fold(0.0, f32::max);
        let scale = Scale::fitting(2.0 * amax * crate::buffer::amax_of(weights), TARGET);
        slopes.iter_mut().for_each(|slope| *slope *= scale.factor());
        into.store_columns(&table.embed(&ids)?, width, &slopes)?;
        Ok(ScaledBuffer { buffer: into.clone(), scale })
    }

    /// Writes the gradient of the hidden state, with a weight of at most 1 in size for each token. If
    /// the classifier trains, `with_logits` gets each shard's index and the gradient of its logits.
    pub fn score_grad(
        &mut self,
        scores: &Scores,
        weights: &[f32],
        into: &Buffer,
        mut with_logits: impl FnMut(usize, ScaledBuffer) -> Result<()>,
    ) -> Result<ScaledBuffer> {
        let Self { schedule, buffers, parameters, .. } = *self;
        let (kernels, targets) = (&schedule.classifiers[scores.classifier], &scores.targets);
        let (shards, tokens) = (parameters[&schedule.program.classifier].shards()?, kernels.tokens);
        // Two buffers take turns, so that the last shard writes to the first.
        let last = if scores.classifier == 0 { into } else { &buffers.gathered[1] };
        let sums = [last, &buffers.partial_sum].map(|buffer| buffer.narrowed(tokens));
        let mut gradient = self.targets_gradient(scores, weights, &sums[shards.len() % 2])?;
        let stored = |x: f32, target: &Target| {
            f16::from_f32(x * weights[target.token] * LOGIT_GRADIENT_SCALE.factor())
        };
        for (shard, weight) in shards.iter().enumerate() {
            let (exponentials, shares) =
                (buffers.exponentials[shard].narrowed(tokens), buffers.shares.narrowed(tokens));
            let places: Vec<(usize, usize)> = self.in_shard(targets, shard, tokens).collect();
            exponentials.write(|data| {
                // A narrower call may have left numbers where this one has padding.
                data[schedule.vocabulary.rows_of(shard).len() * tokens..].fill(f16::ZERO);
                places.iter().for_each(|&(_, place)| data[place] = f16::ZERO)
            })?;
            shares.write(|data| {
                data.fill(f16::ZERO);
                for (target, &share) in targets.iter().zip(&scores.shares[shard]) {
                    data[target.column] = stored(share, target);
                }
            })?;
            let shares = shares.unscaled(LOGIT_GRADIENT_SCALE.factor());
            let operands = [exponentials.unscaled(1.0), shares, weight.clone(), gradient];
            let sum = &sums[(shards.len() - 1 - shard) % 2];
            let into: Vec<Buffer> =
                [sum].into_iter().chain(buffers.d_logits.get(shard % 2)).cloned().collect();
            let kernel = kernels.backward.expect("the workload trains");
            let mut results = self.run_on_shard(kernel, shard, &operands, &into)?.into_iter();
            gradient = results.next().expect("the first result is the sum");
            if let Some(d_logits) = results.next() {
                d_logits.buffer.write(|data| {
                    for &(index, place) in &places {
                        data[place] = stored(targets[index].slope(), &targets[index]);
                    }
                })?;
                with_logits(shard, d_logits)?;
            }
        }
        if scores.classifier > 0 {
            into.take_columns(&gradient.buffer, targets.iter().map(|it| [it.token, it.column]))?;
        }
        Ok(ScaledBuffer { buffer: into.clone(), ..gradient })
    }
}
