//! One step of next-token training, as both a run and a benchmark take it.

use anetrain_events::Step;
use anetrain_ir::Batch;

use crate::{Ranks, Result, Session};

/// Steps on the mean loss of the micro-batches that `micro_batch` gives by index, each rank taking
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
        session.accumulate(&micro_batch(index)?, weight)?;
    }
    // A rank with nothing to train on still has to take part in the sum.
    let last = last.map_or_else(|| session.batch(&[]), micro_batch)?;
    session.accumulate_and_sum(&last, weight, ranks.gradient_sum())?;
    session.step_on(ranks)
}
