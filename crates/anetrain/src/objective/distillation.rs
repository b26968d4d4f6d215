//! Distillation: the student's probabilities for the teacher's likeliest ids, at each token that trains.

use anetrain_events::Metrics;
use anetrain_ir::{Batch, Executable, TopK};

use super::{Measured, Work, losses};
use crate::store::scores::{Additions, Scores};
use crate::{Ranks, Result, Session};

/// An id, and the bits of its probability in f32.
type Choice = [u32; 2];

/// The bytes that are kept of the teacher for so many tokens.
pub(crate) fn kept_bytes(tokens: u64, top_k: usize) -> u64 {
    tokens.saturating_mul((top_k * size_of::<Choice>()) as u64)
}

/// Scores the work with the teacher.
pub(crate) fn score_teacher(
    work: &Work,
    teacher: &mut dyn Executable,
    wanted: TopK,
) -> Result<Additions> {
    let mut additions = Additions::default();
    for rows in work.each() {
        let (batch, _) = work.rows.batch_of(rows, work.batch)?;
        let mut likeliest = teacher.likeliest(&batch, wanted)?.into_iter();
        for (&row, targets) in rows.iter().zip(batch.targets.chunks(work.rows.row_tokens())) {
            let trained = targets.iter().filter(|&&target| target != Batch::UNTRAINED).count();
            let own = likeliest.by_ref().take(trained * wanted.count);
            additions.add(
                work.key(row),
                &own.map(|(id, it)| [id, it.to_bits()]).collect::<Vec<Choice>>(),
            );
        }
    }
    Ok(additions)
}

/// See [`super::measure`]. The loss is the mean divergence of the tokens that train.
pub(super) fn measure(
    work: &Work,
    session: &mut Session,
    scores: &Scores,
    ranks: &mut Ranks,
) -> Result<Measured> {
    let count = session.settings.teacher_top_k.expect("a run's settings have their defaults");
    let mut tokens = [0.0];
    for rows in work.each() {
        tokens[0] += work.rows.batch_of(rows, work.batch)?.0.trained_tokens() as f64;
    }
    ranks.sum(&mut tokens)?;
    let ([tokens], mut loss, mut agreeing) = (tokens, 0.0, 0.0);
    for pass in work.passes() {
        let (batch, _) = work.rows.batch_of(pass.rows, work.batch)?;
        let kept = pass.rows.iter().map(|&row| scores.read::<Choice>(work.key(row)));
        let kept = kept.collect::<Result<Vec<_>>>()?.concat();
        let trained =
            (0..batch.tokens.len()).filter(|&token| batch.targets[token] != Batch::UNTRAINED);
        let of_tokens =
            trained.map(|token| token * count..(token + 1) * count).zip(kept.chunks(count));

        let mut choices = vec![0; batch.tokens.len() * count];
        for (place, kept) in of_tokens.clone() {
            choices[place].iter_mut().zip(kept).for_each(|(choice, [id, _])| *choice = *id);
        }
        pass.run((&batch, &choices), session, ranks, |scored, weights| {
            let mut own = vec![0.0; count];
            for (place, kept) in of_tokens {
                let teacher: Vec<f64> =
                    kept.iter().map(|it| f32::from_bits(it[1]).into()).collect();
                let student = &scored[place.clone()];
                loss += losses::divergence(&teacher, student, &mut own);
                agreeing += f64::from(student.iter().all(|&other| other <= student[0]));
                weights[place]
                    .iter_mut()
                    .zip(&own)
                    .for_each(|(weight, own)| *weight = (own / tokens) as f32);
            }
        })?;
    }
    let (mut sums, mut metrics) = ([loss, agreeing], Metrics::default());
    ranks.sum(&mut sums)?;
    metrics.agreement = Some(sums[1] / tokens);
    Ok(Measured { loss: sums[0] / tokens, tokens: tokens as u64, metrics })
}
