//! One step of training, as both a run and a benchmark take it.

use anetrain_events::Step;
use anetrain_ir::Batch;

use crate::objective::{self, Measured, Work};
use crate::store::scores::Scores;
use crate::{Ranks, Result, Session};

/// Steps on the mean next-token loss of the micro-batches that `micro_batch` gives by index, each rank taking
/// its share of them.
pub(crate) fn take(
    session: &mut Session,
    micro_batch: &dyn Fn(usize) -> Result<Batch>,
    ranks: &mut Ranks,
) -> Result<Step> {
    session.begin_step();
    // A batch is made twice rather than kept: the step may have any number of them.
    let (mut mine, mut trained) = (Vec::new(), [0.0]);
    for index in ranks.share(session.settings.accum) {
        let tokens = micro_batch(index)?.trained_tokens();
        trained[0] += tokens as f64;
        mine.extend((tokens > 0).then_some(index));
    }
    ranks.sum(&mut trained)?;
    let (weight, last) = ((1.0 / trained[0]) as f32, mine.pop());
    for index in mine {
        session.at_micro_batch(index).accumulate(&micro_batch(index)?, weight)?;
    }
    // A rank with nothing to train on still has to take part in the sum.
    let batch = last.map_or_else(|| session.batch(&[]), micro_batch)?;
    session.at_micro_batch(last.unwrap_or(0)).accumulate_and_sum(
        &batch,
        weight,
        ranks.gradient_sum(),
    )?;
    session.step_on(ranks)
}

/// Steps on another objective's loss.
pub(crate) fn take_with_objective(
    session: &mut Session,
    work: &Work,
    scores: Option<&Scores>,
    ranks: &mut Ranks,
) -> Result<Step> {
    session.begin_step();
    let Measured { loss, metrics, .. } = objective::measure(work, session, scores, ranks)?;
    let mut step = session.step_on(ranks)?;
    (step.loss, step.metrics) = (loss, metrics);
    Ok(step)
}
