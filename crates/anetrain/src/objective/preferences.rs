//! DPO, ORPO and KTO, on micro-batches of whole pairs or of labelled answers.

use anetrain_data::{Feedback, Sequence};
use anetrain_events::Metrics;
use anetrain_ir::{Batch, Executable};

use super::{Measured, Objective, Work, losses};
use crate::options::Settings;
use crate::store::scores::{Additions, Scores};
use crate::{Ranks, Result, Session};

/// Sums over answers. Index 0 is for the good ones, and 1 for the bad ones.
#[derive(Default)]
struct Tally {
    loss: f64,
    tokens: f64,
    right: f64,
    rewards: [f64; 2],
    answers: [f64; 2],
}

impl Tally {
    fn add_answer(&mut self, reward: f64, is_good: bool) {
        self.rewards[usize::from(!is_good)] += reward;
        self.answers[usize::from(!is_good)] += 1.0;
    }

    fn add_pair(&mut self, [chosen, rejected]: [f64; 2]) {
        self.add_answer(chosen, true);
        self.add_answer(rejected, false);
        self.right += f64::from(chosen > rejected);
    }

    /// Joins the tallies of all ranks.
    fn finish(self, feedback: Feedback, ranks: &mut Ranks) -> Result<Measured> {
        let Self { loss, tokens, right, rewards, answers } = self;
        let mut sums = [loss, tokens, right, rewards[0], rewards[1], answers[0], answers[1]];
        ranks.sum(&mut sums)?;
        let [loss, tokens, right, chosen, rejected, good, bad] = sums;
        let (mut metrics, examples) =
            (Metrics::default(), (good + bad) / feedback.sequences() as f64);
        metrics.chosen_reward = (good > 0.0).then(|| chosen / good);
        metrics.rejected_reward = (bad > 0.0).then(|| rejected / bad);
        metrics.margin = metrics.chosen_reward.zip(metrics.rejected_reward).map(|(a, b)| a - b);
        (metrics.examples, metrics.accuracy) = (Some(examples as u64), Some(right / examples));
        Ok(Measured { loss, tokens: tokens as u64, metrics })
    }
}

/// An answer's tokens in a batch.
struct Answer {
    tokens: Vec<usize>,
    is_good: bool,
}

impl Answer {
    fn all(batch: &Batch, sequences: &[Sequence]) -> Vec<Self> {
        let of = |Sequence { tokens, is_good }: &Sequence| {
            let trained = tokens.clone().filter(|&token| batch.targets[token] != Batch::UNTRAINED);
            Self { tokens: trained.collect(), is_good: *is_good }
        };
        sequences.iter().map(of).collect()
    }

    fn sum(&self, log_probabilities: &[f64]) -> f64 {
        self.tokens.iter().map(|&token| log_probabilities[token]).sum()
    }

    fn mean(&self, log_probabilities: &[f64]) -> f64 {
        self.sum(log_probabilities) / self.tokens.len() as f64
    }

    fn weigh(&self, weight: f64, weights: &mut [f32]) {
        self.tokens.iter().for_each(|&token| weights[token] += weight as f32);
    }
}

/// What ORPO imitates. As in TRL, that is all of each better sequence, its prompt included, so this
/// gives the prompt targets too.
fn imitated(batch: &mut Batch, sequences: &[Sequence]) -> Answer {
    let mut tokens = Vec::new();
    for Sequence { tokens: own, .. } in sequences.iter().filter(|it| it.is_good) {
        batch.targets[own.start..own.end - 1]
            .copy_from_slice(&batch.tokens[own.start + 1..own.end]);
        tokens.extend(own.clone().filter(|&token| batch.targets[token] != Batch::UNTRAINED));
    }
    Answer { tokens, is_good: true }
}

/// For each sequence of these rows, the log-probability of another example's answer after its prompt.
fn score_mismatched(
    work: &Work,
    rows: &[usize],
    executable: &mut dyn Executable,
) -> Result<Vec<f64>> {
    let mut sums = vec![0.0; rows.iter().map(|&row| work.rows.sequence_count(row)).sum()];
    for mismatched in work.rows.mismatched(rows, work.batch)? {
        let log_probabilities = executable.score(&mismatched.batch)?;
        for (index, tokens) in mismatched.sequences {
            sums[index] = log_probabilities[tokens].iter().sum();
        }
    }
    Ok(sums)
}

/// Scores the work with the reference. It makes the calls that [`measure`] makes, in their order, so
/// that a device in fp16 rounds the first step alike and finds margins of exactly zero.
pub(crate) fn score_reference(work: &Work, executable: &mut dyn Executable) -> Result<Additions> {
    let has_labels = work.rows.feedback() == Feedback::Labels;
    let of_others =
        |rows| if has_labels { score_mismatched(work, rows, executable) } else { Ok(Vec::new()) };
    let mismatched = work.each().map(of_others).collect::<Result<Vec<_>>>()?;
    let mut additions = Additions::default();
    for (rows, mismatched) in work.each().zip(mismatched) {
        let (batch, sequences) = work.rows.batch_of(rows, work.batch)?;
        let scored = if work.is_held_out {
            executable.score(&batch)?
        } else {
            executable.forward(&batch)?
        };
        let (answers, mut mismatched) = (Answer::all(&batch, &sequences), mismatched.into_iter());
        let mut own = answers.iter().map(|answer| answer.sum(scored));
        for &row in rows {
            let count = work.rows.sequence_count(row);
            let sums: Vec<f64> =
                own.by_ref().take(count).chain(mismatched.by_ref().take(count)).collect();
            additions.add(work.key(row), &sums);
        }
    }
    Ok(additions)
}

/// What [`score_reference`] found for these rows: for their own answers, and for the mismatched ones.
fn reference(work: &Work, rows: &[usize], scores: Option<&Scores>) -> Result<[Vec<f64>; 2]> {
    let (mut own, mut mismatched) = (Vec::new(), Vec::new());
    for (scores, &row) in scores.iter().flat_map(|scores| rows.iter().map(move |row| (scores, row)))
    {
        let mut sums = scores.read::<f64>(work.key(row))?;
        mismatched.extend(sums.drain(work.rows.sequence_count(row)..));
        own.extend(sums);
    }
    Ok([own, mismatched])
}

/// What the loss of any one answer needs to know of the whole step.
struct Totals {
    examples: f64,
    imitated_tokens: f64,
    kl: f64,
}

impl Totals {
    fn of(
        work: &Work,
        session: &mut Session,
        scores: Option<&Scores>,
        ranks: &mut Ranks,
    ) -> Result<Self> {
        let mut sums = [0.0; 3];
        for rows in work.each() {
            let (mut batch, sequences) = work.rows.batch_of(rows, work.batch)?;
            sums[0] += (sequences.len() / work.rows.feedback().sequences()) as f64;
            sums[1] += imitated(&mut batch, &sequences).tokens.len() as f64;
            if session.settings.objective == Objective::Kto {
                let now = score_mismatched(work, rows, &mut *session.executable)?;
                let [_, then] = reference(work, rows, scores)?;
                sums[2] += now.iter().zip(then).map(|(now, then)| now - then).sum::<f64>();
            }
        }
        ranks.sum(&mut sums)?;
        Ok(Self { examples: sums[0], imitated_tokens: sums[1], kl: (sums[2] / sums[0]).max(0.0) })
    }
}

/// See [`super::measure`]. The loss is the mean over pairs, or over labelled answers.
pub(super) fn measure(
    work: &Work,
    session: &mut Session,
    scores: Option<&Scores>,
    ranks: &mut Ranks,
) -> Result<Measured> {
    let Settings { objective, beta, desirable_weight, undesirable_weight, .. } = session.settings;
    let beta = beta.expect("a run's settings have their defaults");
    let Totals { examples, imitated_tokens, kl } = Totals::of(work, session, scores, ranks)?;
    let mut tally = Tally::default();
    for pass in work.passes() {
        let (mut batch, sequences) = work.rows.batch_of(pass.rows, work.batch)?;
        let (answers, [reference, _]) =
            (Answer::all(&batch, &sequences), reference(work, pass.rows, scores)?);
        let imitated = (objective == Objective::Orpo).then(|| imitated(&mut batch, &sequences));
        tally.tokens += batch.trained_tokens() as f64;
        pass.run((&batch, &batch.targets), session, ranks, |scored, weights| {
            let log_ratio = |index: usize| answers[index].sum(scored) - reference[index];
            if let Some(imitated) = imitated {
                tally.loss -= imitated.sum(scored) / imitated_tokens;
                imitated.weigh(imitated_tokens.recip(), weights);
            }
            for (index, answer) in answers.iter().enumerate() {
                if objective == Objective::Kto {
                    let factor = if answer.is_good { desirable_weight } else { undesirable_weight };
                    let (share, excess) = (factor.unwrap_or(1.0) / examples, log_ratio(index) - kl);
                    let (loss, weight) = losses::kto(beta, excess, answer.is_good);
                    answer.weigh(share * weight, weights);
                    tally.loss += share * loss;
                    tally.add_answer(beta * log_ratio(index), answer.is_good);
                    tally.right +=
                        f64::from(if answer.is_good { excess > 0.0 } else { excess < 0.0 });
                } else if answer.is_good {
                    let (sides, is_dpo) = ([index, index + 1], objective == Objective::Dpo);
                    let values = sides.map(|side| {
                        if is_dpo { log_ratio(side) } else { answers[side].mean(scored) }
                    });
                    let (loss, of_sides) = if is_dpo {
                        losses::dpo(beta, values)
                    } else {
                        losses::odds_ratio(beta, values)
                    };
                    for (side, weight) in sides.map(|side| &answers[side]).into_iter().zip(of_sides)
                    {
                        let tokens = if is_dpo { 1 } else { side.tokens.len() };
                        side.weigh(weight / tokens as f64 / examples, weights);
                    }
                    tally.loss += loss / examples;
                    tally.add_pair(values.map(|value| beta * value));
                }
            }
        })?;
    }
    let mut measured = tally.finish(work.rows.feedback(), ranks)?;
    measured.metrics.kl = (objective == Objective::Kto).then_some(kl);
    Ok(measured)
}

/// How a model ranks answers by itself: each one's reward is the mean log-probability of its tokens.
/// The loss is that of next-token prediction on the good ones. `progress` is as in [`Work::mean_loss`].
pub(crate) fn rank(
    work: &Work,
    executable: &mut dyn Executable,
    progress: &mut dyn FnMut(usize, usize),
) -> Result<Measured> {
    let (mut tally, feedback) = (Tally::default(), work.rows.feedback());
    for (done, rows) in (1..).zip(work.each()) {
        let (batch, sequences) = work.rows.batch_of(rows, work.batch)?;
        let (scored, answers) = (executable.score(&batch)?, Answer::all(&batch, &sequences));
        for example in answers.chunks(feedback.sequences()) {
            match example {
                [chosen, rejected] => tally.add_pair([chosen.mean(scored), rejected.mean(scored)]),
                _ => tally.add_answer(example[0].mean(scored), example[0].is_good),
            }
            if example[0].is_good {
                tally.loss -= example[0].sum(scored);
                tally.tokens += example[0].tokens.len() as f64;
            }
        }
        progress(done, work.micro_batches.len());
    }
    tally.loss /= tally.tokens;
    let mut measured = tally.finish(feedback, &mut Ranks::alone())?;
    measured.metrics.accuracy.take_if(|_| feedback != Feedback::Pairs);
    Ok(measured)
}
