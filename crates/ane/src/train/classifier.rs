//! The host's side of the classifier: which tokens it takes, their targets, and the joining of shards.
//!
//! The gradient of a token's logits is its probabilities, less one at its target. The engine takes
//! all but the target's, and the host adds that one's part, which is a row of the classifier. A token
//! may have several targets, each with its own weight.

use anetrain_ir::{Batch, Error, Highest, Result};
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
    pub tokens: Vec<Classified>,
    /// As many for each of those.
    pub targets: Vec<Target>,
    /// What the classifier read.
    pub hidden: ScaledBuffer,
    /// By shard and token: what turns the shard's exponentials into probabilities.
    pub shares: Vec<Vec<f32>>,
    /// Each token's likeliest ids, if the group asks for them.
    pub likeliest: Vec<(u32, f32)>,
}

/// A token's place in the group, and in the classifier's calls.
pub struct Classified {
    pub token: usize,
    pub column: usize,
}

pub struct Target {
    /// Its place among the group's choices, and its token's in the classifier's calls.
    pub choice: usize,
    pub column: usize,
    pub id: u32,
    pub log_probability: f64,
    /// The slope of any cap at its logit.
    pub cap_slope: f32,
}

impl Scores {
    /// The targets of each token.
    fn by_token(&self) -> impl Iterator<Item = &[Target]> {
        self.targets.chunk_by(|a, b| a.column == b.column)
    }

    /// By token: the sum of the weights of its targets.
    pub fn token_weights(&self, weights: &[f32]) -> Vec<f32> {
        self.by_token().map(|own| own.iter().map(|it| weights[it.choice]).sum()).collect()
    }

    /// By target: the slope of its token's loss in its logit.
    fn slopes(&self, weights: &[f32]) -> Vec<f32> {
        let slope = |target: &Target, total: f32| {
            let shortfall = target.log_probability.exp_m1().min(0.0) as f32;
            (total * shortfall + (total - weights[target.choice])) * target.cap_slope
        };
        let tokens = self.by_token().zip(self.token_weights(weights));
        tokens.flat_map(|(own, total)| own.iter().map(move |it| slope(it, total))).collect()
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
        let group = self.group;
        let trained = (0..group.targets.len()).filter(|&it| group.targets[it] != Batch::UNTRAINED);
        let (all, count) = (&self.schedule.classifiers, trained.clone().count());
        let classifier =
            all.iter().rposition(|it| it.tokens >= count).expect("the first takes all");
        let place = |(index, token)| Classified {
            token,
            column: if classifier == 0 { token } else { index },
        };
        let tokens: Vec<Classified> = trained.enumerate().map(place).collect();
        let targets = tokens.iter().flat_map(|&Classified { token, column }| {
            (token * group.count..(token + 1) * group.count).map(move |choice| {
                let id = group.choices[choice];
                Target { choice, column, id, log_probability: 0.0, cap_slope: 1.0 }
            })
        });
        let (targets, mut hidden) = (targets.collect(), hidden.clone());
        if classifier > 0 {
            let gathered = self.buffers.gathered[0].narrowed(all[classifier].tokens);
            gathered.take_columns(&hidden.buffer, tokens.iter().map(|it| [it.column, it.token]))?;
            hidden.buffer = gathered;
        }
        Ok(Scores {
            classifier,
            tokens,
            targets,
            hidden,
            shares: Vec::new(),
            likeliest: Vec::new(),
        })
    }

    /// Classifies a shard of the vocabulary at a time, and joins the shards' softmaxes.
    pub fn score(&mut self, hidden: &ScaledBuffer) -> Result<Scores> {
        let (Self { schedule, buffers, .. }, mut scores) = (&*self, self.gather(hidden)?);
        let (kernels, buffers) = (&schedule.classifiers[scores.classifier], *buffers);
        // By shard and token: the largest logit, and the log-sum-exp of all.
        let mut by_shard: Vec<Vec<[f64; 2]>> = Vec::new();
        let mut logits = vec![0.0; scores.targets.len()];
        let search = |wanted| vec![Highest::new(wanted); scores.tokens.len()];
        let mut likeliest = self.group.likeliest.map(search).unwrap_or_default();
        for (shard, weight) in
            self.parameters[&schedule.program.classifier].shards()?.into_iter().enumerate()
        {
            let into: Vec<Buffer> =
                buffers.classified.iter().chain(buffers.exponentials.get(shard)).cloned().collect();
            let operands = [scores.hidden.clone(), weight];
            let results =
                self.run_on_shard(kernels.forward_by_shard[shard], shard, &operands, &into)?;
            let (largest, sums) = (results[0].to_vec()?, results[1].to_vec()?);
            let of_token = |&Classified { column, .. }: &Classified| {
                let largest = f64::from(largest[column]);
                [largest, largest + f64::from(sums[column]).ln()]
            };
            by_shard.push(scores.tokens.iter().map(of_token).collect());
            results[2].buffer.read(|data| {
                let places = self.in_shard(&scores.targets, shard, kernels.tokens);
                places.for_each(|(index, place)| logits[index] = data[place].to_f64());
                let ids = self.schedule.vocabulary.rows_of(shard);
                for (id, row) in ids.zip(data.chunks(kernels.tokens)) {
                    for (highest, token) in likeliest.iter_mut().zip(&scores.tokens) {
                        highest.offer(id, row[token.column].to_f32());
                    }
                }
            })?;
        }
        let logit_cap = self.schedule.program.logit_cap;
        scores.shares = vec![Vec::new(); by_shard.len()];
        let mut totals = Vec::new();
        for index in 0..scores.tokens.len() {
            let log_sums = || by_shard.iter().map(|shard| shard[index][1]);
            let largest = log_sums().fold(f64::NEG_INFINITY, f64::max);
            let total = largest + log_sums().map(|part| (part - largest).exp()).sum::<f64>().ln();
            for (shares, shard) in scores.shares.iter_mut().zip(&by_shard) {
                shares.push((shard[index][0] - total).exp() as f32);
            }
            totals.push(total);
        }
        for (index, target) in scores.targets.iter_mut().enumerate() {
            target.log_probability = logits[index] - totals[index / self.group.count];
            target.cap_slope = logit_cap.map_or(1.0, |cap| cap_slope(logits[index] as f32, cap));
        }
        if !scores.targets.iter().all(|target| target.log_probability.is_finite()) {
            return Err(Error::Numeric(
                "the logits of the classifier overflow fp16; lower --lr if the run is diverging, or \
                 use --device cpu"
                    .into(),
            ));
        }
        for (highest, total) in likeliest.into_iter().zip(totals) {
            let probability = |(id, logit)| (id, (f64::from(logit) - total).exp() as f32);
            scores.likeliest.extend(highest.finish()?.into_iter().map(probability));
        }
        Ok(scores)
    }

    /// Writes the targets' part of the hidden state's gradient, at a scale that suits the whole of it.
    fn targets_gradient(
        &self,
        scores: &Scores,
        slopes: &[f32],
        has_weights: bool,
        into: &Buffer,
    ) -> Result<ScaledBuffer> {
        let (table, width) =
            (&self.parameters[&self.schedule.program.classifier], self.schedule.program.width());
        let (mut sums, mut slopes) = (vec![0.0; into.width * width], slopes.iter());
        for own in scores.by_token() {
            let rows = table.embed(&own.iter().map(|it| it.id).collect::<Vec<_>>())?;
            let sum = &mut sums[own[0].column * width..][..width];
            for (row, slope) in rows.chunks(width).zip(&mut slopes) {
                sum.iter_mut().zip(row).for_each(|(sum, x)| *sum += slope * x);
            }
        }
        // A token's gradients add up to at most 2 in size, whichever shards have been added so far.
        let amax = table.shards()?.iter().map(|shard| shard.scale.amax).fold(0.0, f32::max);
        let scale = Scale::fitting(2.0 * amax * f32::from(has_weights), TARGET);
        into.store_columns(&sums, width, &vec![scale.factor(); into.width])?;
        Ok(ScaledBuffer { buffer: into.clone(), scale })
    }

    /// Writes the gradient of the hidden state, with weights that add up to at most 1 in size for each
    /// token. If the classifier trains, `with_logits` gets each shard's index and its logits' gradient.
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
        let (slopes, token_weights) = (scores.slopes(weights), scores.token_weights(weights));
        let has_weights = weights.iter().any(|&weight| weight != 0.0);
        let mut gradient =
            self.targets_gradient(scores, &slopes, has_weights, &sums[shards.len() % 2])?;
        let stored = |x: f32| f16::from_f32(x * LOGIT_GRADIENT_SCALE.factor());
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
                for (index, token) in scores.tokens.iter().enumerate() {
                    data[token.column] = stored(scores.shares[shard][index] * token_weights[index]);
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
                        data[place] = stored(slopes[index]);
                    }
                })?;
                with_logits(shard, d_logits)?;
            }
        }
        if scores.classifier > 0 {
            into.take_columns(
                &gradient.buffer,
                scores.tokens.iter().map(|it| [it.token, it.column]),
            )?;
        }
        Ok(ScaledBuffer { buffer: into.clone(), ..gradient })
    }
}
