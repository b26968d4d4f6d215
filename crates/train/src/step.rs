//! One optimizer step, as both a run and a benchmark take it.

use std::collections::BTreeMap;
use std::time::Instant;

use anetrain_events::Step;
use anetrain_ir::{Activity, Batch, Executable, Update};

use crate::{Error, Ranks, Result, Settings, memory};

/// Takes step `number`, whose micro-batches `micro_batch` gives by index, and leaves the spans of
/// its work in `activity`. After an error from the data or the backward pass the weights are
/// untouched.
pub(crate) fn take(
    number: u64,
    settings: &Settings,
    micro_batch: &dyn Fn(usize) -> Result<Batch>,
    executable: &mut dyn Executable,
    ranks: &mut dyn Ranks,
    activity: &mut Vec<Activity>,
) -> Result<Step> {
    // Drops the spans of an evaluation or a load.
    executable.take_activity(activity);
    let start = Instant::now();
    let Totals { loss, tokens, input_tokens } =
        gradients(settings, micro_batch, executable, ranks)?;
    let grad_norm = match ranks.gradient_sum() {
        Some(sum) => sum.norm(),
        None => executable.gradient_norm()?,
    };
    for (what, value) in [("loss", loss), ("gradient norm", grad_norm)] {
        if !value.is_finite() {
            return Err(not_finite(what, value, number > 1));
        }
    }
    let lr = settings.learning_rate(number);
    // The constant is that of PyTorch's `clip_grad_norm_`.
    let clipped = (settings.clip / (grad_norm + 1e-6)).min(1.0);
    executable.update(&Update {
        step: number,
        learning_rate: lr as f32,
        weight_decay: settings.weight_decay as f32,
        gradient_scale: if settings.clip > 0.0 { clipped as f32 } else { 1.0 },
    })?;

    let mut step = Step::default();
    step.ms = start.elapsed().as_secs_f64() * 1e3;
    (step.step, step.loss, step.grad_norm, step.lr) = (number, loss, grad_norm, lr);
    (step.tokens, step.input_tokens) = (tokens, Some(input_tokens));
    step.loss_scale = executable.loss_scale();
    step.memory_bytes = memory::peak_resident();
    executable.take_activity(activity);
    step.phase_ms = phases(activity);
    Ok(step)
}

pub(crate) fn not_finite(what: &str, value: f64, has_trained: bool) -> Error {
    let remedy = match has_trained {
        true => "training has diverged, so use a lower --lr",
        false => "the model overflows on this data, so check its weights",
    };
    Error(format!("the {what} is not finite ({value}): {remedy}"))
}

/// What a step's micro-batches come to, over all ranks.
struct Totals {
    /// The mean over the trained tokens.
    loss: f64,
    tokens: u64,
    input_tokens: u64,
}

/// Leaves the gradient of the step's mean loss in the slots.
fn gradients(
    settings: &Settings,
    micro_batch: &dyn Fn(usize) -> Result<Batch>,
    executable: &mut dyn Executable,
    ranks: &mut dyn Ranks,
) -> Result<Totals> {
    // A batch is made twice rather than kept: the step may have any number of them.
    let (mut mine, mut trained, mut inputs) = (Vec::new(), 0, 0);
    for index in ranks.share(settings.accum) {
        let batch = micro_batch(index)?;
        if batch.trained_tokens() > 0 {
            trained += batch.trained_tokens();
            inputs += (0..batch.tokens.len()).filter(|&at| !is_padding(&batch, at)).count();
            mine.push(index);
        }
    }
    let mut counts = [trained as f64, inputs as f64];
    ranks.sum(&mut counts)?;
    let [trained, inputs] = counts;
    let weight = (1.0 / trained) as f32;

    let (last, mut loss) = (mine.pop(), [0.0]);
    for index in mine {
        loss[0] += executable.accumulate(&micro_batch(index)?, weight, None)?;
    }
    // A rank with nothing to train on still has to take part in the sum.
    let last = last.map_or_else(|| Ok(padding(settings.batch * settings.seq)), micro_batch)?;
    loss[0] += executable.accumulate(&last, weight, ranks.gradient_sum())?;
    ranks.sum(&mut loss)?;
    Ok(Totals { loss: loss[0] / trained, tokens: trained as u64, input_tokens: inputs as u64 })
}

/// Padding is an example of one token that does not train.
pub(crate) fn is_padding(batch: &Batch, at: usize) -> bool {
    batch.targets[at] == Batch::UNTRAINED
        && batch.positions[at..].iter().take(2).all(|&position| position == 0)
}

fn padding(tokens: usize) -> Batch {
    let (zeros, targets) = (vec![0; tokens], vec![Batch::UNTRAINED; tokens]);
    Batch { tokens: zeros.clone(), targets, positions: zeros }
}

/// Milliseconds by phase on the calling thread, to the microsecond.
fn phases(activity: &[Activity]) -> BTreeMap<String, f64> {
    let mut totals = BTreeMap::<_, std::time::Duration>::new();
    for span in activity.iter().filter(|span| span.lane == 0) {
        *totals.entry(span.phase).or_default() += span.duration;
    }
    totals.into_iter().map(|(phase, time)| (phase.into(), time.as_micros() as f64 / 1e3)).collect()
}
