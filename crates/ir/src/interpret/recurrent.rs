//! The ops that carry a state from token to token: the causal convolution and the gated delta rule.

use super::{Rows, add_scaled, dot};
use crate::DeltaHeads;

/// Calls `term` with the places in `y`, in the weight and in `x` of each term of a convolution.
fn each_term(width: usize, taps: usize, positions: &[u32], mut term: impl FnMut([usize; 3])) {
    for (token, &position) in positions.iter().enumerate() {
        for back in 0..taps.min(position as usize + 1) {
            for channel in 0..width {
                let tap = channel * taps + taps - 1 - back;
                term([token * width + channel, tap, (token - back) * width + channel]);
            }
        }
    }
}

pub(super) fn convolve(
    x: Rows<'_>,
    weight: Rows<'_>,
    reversed: bool,
    positions: &[u32],
) -> Vec<f64> {
    let mut y = vec![0.0; x.data.len()];
    each_term(x.width, weight.width, positions, |[later, tap, earlier]| {
        let (to, from) = if reversed { (earlier, later) } else { (later, earlier) };
        y[to] += weight.data[tap] * x.data[from];
    });
    y
}

pub(super) fn weight_grad(dy: Rows<'_>, x: Rows<'_>, taps: usize, positions: &[u32]) -> Vec<f64> {
    let mut sums = vec![0.0; x.width * taps];
    each_term(x.width, taps, positions, |[later, tap, earlier]| {
        sums[tap] += dy.data[later] * x.data[earlier];
    });
    sums
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

/// What one value head does with one token. A state has a row for each channel of the values.
struct Step {
    query: Vec<f64>,
    key: Vec<f64>,
    log_decay: f64,
    strength: f64,
    /// The state after its decay, and after its update.
    decayed: Vec<f64>,
    updated: Vec<f64>,
    /// The value, less what the decayed state recalls for the key.
    error: Vec<f64>,
}

fn steps(operands: &[Rows<'_>], heads: DeltaHeads, head: usize, positions: &[u32]) -> Vec<Step> {
    let [q, k, v, step, log_rate, strength] = std::array::from_fn(|index| operands[index]);
    let (size, mut all) = (heads.key_size, Vec::<Step>::new());
    for (token, &position) in positions.iter().enumerate() {
        let of_head = |x: Rows<'_>, divisor: f64| -> Vec<f64> {
            x.data[x.head(token, head / heads.group(), size)].iter().map(|x| x / divisor).collect()
        };
        let (query, key) = (of_head(q, size as f64), of_head(k, (size as f64).sqrt()));
        let [step, log_rate, strength] =
            [step, log_rate, strength].map(|x| x.data[token * heads.value + head]);
        let softplus = step.max(0.0) + (-step.abs()).exp().ln_1p();
        let (log_decay, strength) = (-log_rate.exp() * softplus, sigmoid(strength));
        let decayed: Vec<f64> = match all.last().filter(|_| position > 0) {
            Some(last) => last.updated.iter().map(|x| x * log_decay.exp()).collect(),
            None => vec![0.0; size * heads.value_size],
        };
        let value = &v.data[v.head(token, head, heads.value_size)];
        let error: Vec<f64> =
            value.iter().zip(decayed.chunks(size)).map(|(x, row)| x - dot(row, &key)).collect();
        let mut updated = decayed.clone();
        for (row, error) in updated.chunks_mut(size).zip(&error) {
            add_scaled(row, strength * error, &key);
        }
        all.push(Step { query, key, log_decay, strength, decayed, updated, error });
    }
    all
}

pub(super) fn delta_rule(operands: &[Rows<'_>], heads: DeltaHeads, positions: &[u32]) -> Vec<f64> {
    let (v, mut y) = (operands[2], vec![0.0; operands[2].data.len()]);
    for head in 0..heads.value {
        for (token, step) in steps(operands, heads, head, positions).iter().enumerate() {
            let rows = step.updated.chunks(heads.key_size);
            for (y, row) in y[v.head(token, head, heads.value_size)].iter_mut().zip(rows) {
                *y = dot(row, &step.query);
            }
        }
    }
    y
}

/// `operands` are the result's gradient, and then those of the forward op.
pub(super) fn delta_rule_grad(
    operands: &[Rows<'_>],
    heads: DeltaHeads,
    positions: &[u32],
) -> Vec<Vec<f64>> {
    let (dy, operands, size) = (operands[0], &operands[1..], heads.key_size);
    let [mut dq, mut dk, mut dv, mut d_step, mut d_log_rate, mut d_strength] =
        std::array::from_fn(|index| vec![0.0; operands[index].data.len()]);
    for head in 0..heads.value {
        let mut d_state = vec![0.0; size * heads.value_size];
        for (token, step) in steps(operands, heads, head, positions).iter().enumerate().rev() {
            let keys = operands[0].head(token, head / heads.group(), size);
            let (gate, root) = (token * heads.value + head, (size as f64).sqrt());
            let places = dy.head(token, head, heads.value_size);
            for (channel, (d_row, place)) in d_state.chunks_mut(size).zip(places).enumerate() {
                let [decayed, updated] =
                    [&step.decayed, &step.updated].map(|state| &state[channel * size..][..size]);
                add_scaled(&mut dq[keys.clone()], dy.data[place] / size as f64, updated);
                add_scaled(d_row, dy.data[place], &step.query);
                let (d_update, error) = (dot(d_row, &step.key), step.error[channel]);
                d_strength[gate] += d_update * error * step.strength * (1.0 - step.strength);
                dv[place] = d_update * step.strength;
                add_scaled(&mut dk[keys.clone()], step.strength * error / root, d_row);
                add_scaled(&mut dk[keys.clone()], -dv[place] / root, decayed);
                add_scaled(d_row, -dv[place], &step.key);
            }
            let d_log_decay = dot(&d_state, &step.decayed);
            let (step_size, log_rate) = (operands[3].data[gate], operands[4].data[gate]);
            d_step[gate] = -d_log_decay * log_rate.exp() * sigmoid(step_size);
            d_log_rate[gate] = d_log_decay * step.log_decay;
            let decay = if positions[token] > 0 { step.log_decay.exp() } else { 0.0 };
            d_state.iter_mut().for_each(|x| *x *= decay);
        }
    }
    vec![dq, dk, dv, d_step, d_log_rate, d_strength]
}
