//! Programs with the structure of those that the two trainers of maderix/ANE call in each layer.

use anetrain_mil::graph::Graph;

use crate::layers::{
    attention, attention_weights, constant_linear, flatten, from_heads, matrices, packed_input,
    rms_norm, rope, run_time_linears, stacked_input, swap_last_axes, swiglu, times, to_heads,
};
use crate::program;

/// Both trainers take one sequence of this length in a call.
const TOKENS: usize = 256;

pub struct Sizes {
    pub layers: usize,
    width: usize,
    ffn_width: usize,
    heads: usize,
    kv_heads: usize,
    head_size: usize,
}

pub const STORIES_110M: Sizes =
    Sizes { layers: 12, width: 768, ffn_width: 2048, heads: 12, kv_heads: 12, head_size: 64 };
pub const QWEN3_600M: Sizes =
    Sizes { layers: 28, width: 1024, ffn_width: 3072, heads: 16, kv_heads: 8, head_size: 128 };

/// One linear layer whose activations and weights arrive in one input.
pub fn packed_product(inputs: usize, outputs: usize, tokens: usize) -> Graph {
    program(|mil| {
        let [x, weight] = packed_input(mil, inputs, [tokens, outputs]);
        run_time_linears(mil, x, [weight])
    })
}

/// The sum of two such layers.
fn packed_pair(inputs: usize, outputs: usize) -> Graph {
    program(|mil| {
        let [x, y, x_weight, y_weight] =
            packed_input(mil, inputs, [TOKENS, TOKENS, outputs, outputs]);
        let [first, second] = [(x, x_weight), (y, y_weight)].map(|(input, weight)| {
            let (rows, weight) = (to_heads(mil, input, 1), matrices(mil, weight, 1));
            mil.matmul(rows, weight, false, false)
        });
        let sum = mil.add(first, second);
        [from_heads(mil, sum)]
    })
}

impl Sizes {
    /// A layer's forward calls with constant weights. Each also returns its activations.
    pub fn static_forward(&self) -> Vec<Graph> {
        vec![self.static_attention(), self.static_ffn()]
    }

    /// A layer's forward and backward calls with run-time weights. The norms, the weight
    /// gradients, and the gradients of SwiGLU and RoPE are left to the CPU.
    pub fn dynamic_step(&self) -> Vec<Graph> {
        let Self { width, ffn_width, .. } = *self;
        vec![
            self.dynamic_attention(),
            packed_product(self.q_width(), width, TOKENS),
            self.dynamic_ffn(),
            packed_product(width, ffn_width, TOKENS),
            packed_pair(ffn_width, width),
            packed_product(width, self.q_width(), TOKENS),
            self.value_gradients(),
            self.query_and_key_gradients(),
            packed_product(self.q_width(), width, TOKENS),
            packed_pair(self.kv_width(), width),
        ]
    }

    fn q_width(&self) -> usize {
        self.heads * self.head_size
    }

    fn kv_width(&self) -> usize {
        self.kv_heads * self.head_size
    }

    fn static_attention(&self) -> Graph {
        program(|mil| {
            let x = mil.input("x", &[1, self.width, 1, TOKENS]);
            let normed = rms_norm(mil, x);
            let [q, k, v] = [(); 3].map(|()| constant_linear(mil, normed, self.q_width()));
            let heads = [q, k, v].map(|it| to_heads(mil, it, self.heads));
            let mixed = attention(mil, heads);
            let y = constant_linear(mil, mixed, self.width);
            [mil.concat(&[y, q, k, v, mixed, normed], 1)]
        })
    }

    fn static_ffn(&self) -> Graph {
        program(|mil| {
            let x = mil.input("x", &[1, self.width, 1, TOKENS]);
            let normed = rms_norm(mil, x);
            let [gate, up] = [(); 2].map(|()| constant_linear(mil, normed, self.ffn_width));
            let gated = swiglu(mil, gate, up);
            let y = constant_linear(mil, gated, self.width);
            [mil.concat(&[y, gate, up, gated, normed], 1)]
        })
    }

    fn dynamic_attention(&self) -> Graph {
        program(|mil| {
            let widths = [TOKENS, self.q_width(), self.kv_width(), self.kv_width()];
            let [x, weights @ ..] = packed_input(mil, self.width, widths);
            let [q, k, flat_v] = run_time_linears(mil, x, weights);
            let q = to_heads(mil, q, self.heads);
            let [k, v] = [k, flat_v].map(|it| to_heads(mil, it, self.kv_heads));
            let [q, k] = [q, k].map(|it| rope(mil, it));
            let [all_k, all_v] =
                [k, v].map(|it| mil.concat(&vec![it; self.heads / self.kv_heads], 1));
            let mixed = attention(mil, [q, all_k, all_v]);
            let [flat_q, flat_k] = [q, k].map(|it| from_heads(mil, it));
            [mil.concat(&[mixed, flat_q, flat_k, flat_v, x], 1)]
        })
    }

    fn dynamic_ffn(&self) -> Graph {
        program(|mil| {
            let widths = [TOKENS, TOKENS, self.ffn_width, self.ffn_width, self.ffn_width];
            let [x, residual, weights @ .., down] = packed_input(mil, self.width, widths);
            let [gate, up] = run_time_linears(mil, x, weights);
            let gated = swiglu(mil, gate, up);
            let down = matrices(mil, down, 1);
            let down = swap_last_axes(mil, down);
            let down = flatten(mil, down);
            let [y] = run_time_linears(mil, gated, [down]);
            let y = times(mil, y, (2.0 * self.layers as f32).powf(-0.5));
            let y = mil.add(residual, y);
            [mil.concat(&[y, gate, up, gated], 1)]
        })
    }

    /// Recomputes attention's weights, and gives them with their gradient and that of the values.
    fn value_gradients(&self) -> Graph {
        program(|mil| {
            let inputs = stacked_input(mil, [self.q_width(); 4], TOKENS);
            let [q, k, v, d_mixed] = inputs.map(|it| to_heads(mil, it, self.heads));
            let weights = attention_weights(mil, q, k);
            let d_v = mil.matmul(weights, d_mixed, true, false);
            let d_weights = mil.matmul(d_mixed, v, false, true);
            let results = [from_heads(mil, d_v), flatten(mil, weights), flatten(mil, d_weights)];
            [mil.concat(&results, 1)]
        })
    }

    fn query_and_key_gradients(&self) -> Graph {
        program(|mil| {
            let (scores, q_width) = (self.heads * TOKENS, self.q_width());
            let [weights, d_weights, q, k] =
                stacked_input(mil, [scores, scores, q_width, q_width], TOKENS);
            let [weights, d_weights] = [weights, d_weights].map(|it| matrices(mil, it, self.heads));
            let [q, k] = [q, k].map(|it| to_heads(mil, it, self.heads));
            let terms = mil.mul(weights, d_weights);
            let row_sums = mil.reduce_sum(terms, &[3]);
            let centred = mil.sub(d_weights, row_sums);
            let d_scaled = mil.mul(weights, centred);
            let d_scores = times(mil, d_scaled, (self.head_size as f32).powf(-0.5));
            let d_q = mil.matmul(d_scores, k, false, false);
            let d_k = mil.matmul(d_scores, q, true, false);
            let results = [d_q, d_k].map(|it| from_heads(mil, it));
            [mil.concat(&results, 1)]
        })
    }
}
