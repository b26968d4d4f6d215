//! One token's step of the ops that carry a state, on plain vectors.

use anetrain_ir::DeltaHeads;

/// The last inputs of a causal convolution, for decoding.
#[derive(Clone)]
pub struct ConvState {
    /// By channel: the weight's taps.
    weight: Vec<f32>,
    /// By channel: as many inputs, the newest last.
    inputs: Vec<f32>,
    taps: usize,
}

impl ConvState {
    /// `weight` is `[channels, taps]`.
    pub fn new(weight: Vec<f32>, taps: usize) -> Self {
        Self { inputs: vec![0.0; weight.len()], weight, taps }
    }

    /// Replaces the channels of the token at this position with their convolution.
    pub fn step(&mut self, x: &mut [f32], position: usize) {
        if position == 0 {
            self.inputs.fill(0.0);
        }
        let channels = self.inputs.chunks_mut(self.taps).zip(self.weight.chunks(self.taps));
        for (x, (inputs, weight)) in x.iter_mut().zip(channels) {
            let (mut newer, mut sum) = (*x, 0.0);
            for (input, weight) in inputs.iter_mut().zip(weight).rev() {
                sum += newer * weight;
                newer = std::mem::replace(input, newer);
            }
            *x = sum;
        }
    }
}

/// What the delta rule makes of one head's three numbers for a token.
#[derive(Clone, Copy)]
pub struct Gates {
    /// What the state is multiplied by. It is zero at the start of an example.
    pub decay: f32,
    /// The share of the error that is written.
    pub strength: f32,
    /// The slopes of the decay's logarithm in the step and in the logarithm of the rate.
    pub slopes: [f32; 2],
}

impl Gates {
    /// From the rule's last three operands.
    pub fn new([step, log_rate, strength]: [f32; 3], position: usize) -> Self {
        let sigmoid = |x: f32| 1.0 / (1.0 + (-x).exp());
        let rate = log_rate.exp().min(f32::MAX);
        let log_decay = (-rate * (step.max(0.0) + (-step.abs()).exp().ln_1p())).max(f32::MIN);
        // A smaller decay would only make subnormal numbers, which are slow.
        let decay = if position == 0 || log_decay < -50.0 { 0.0 } else { log_decay.exp() };
        Self { decay, strength: sigmoid(strength), slopes: [-rate * sigmoid(step), log_decay] }
    }
}

/// One token of the gated delta rule. `state` has a row of value channels for each head and key channel.
pub fn delta_rule_step(
    heads: DeltaHeads,
    state: &mut [f32],
    operands: [&[f32]; 6],
    position: usize,
) -> Vec<f32> {
    let ([q, k, v, numbers @ ..], DeltaHeads { key_size, value_size, .. }) = (operands, heads);
    let (mut y, root) = (vec![0.0; v.len()], (key_size as f32).sqrt());
    let each_head = state.chunks_mut(key_size * value_size).zip(y.chunks_mut(value_size));
    for (head, (state, y)) in each_head.enumerate() {
        let [q, k] = [q, k].map(|x| &x[head / heads.group() * key_size..][..key_size]);
        let Gates { decay, strength, .. } = Gates::new(numbers.map(|x| x[head]), position);
        let mut error = v[head * value_size..][..value_size].to_vec();
        for (row, key) in state.chunks(value_size).zip(k) {
            let factor = decay * key / root;
            error.iter_mut().zip(row).for_each(|(error, x)| *error -= factor * x);
        }
        for ((row, key), query) in state.chunks_mut(value_size).zip(k).zip(q) {
            let (write, read) = (strength * key / root, query / key_size as f32);
            for ((x, error), y) in row.iter_mut().zip(&error).zip(&mut *y) {
                *x = decay * *x + write * error;
                *y += read * *x;
            }
        }
    }
    y
}
