//! A small model of the Llama family, with each feature that its relatives add.

use anetrain_ir::{Expr, Heads, Program};

use crate::layers::{Layer, Params, assemble, rotation};

const EPSILON: f32 = 1e-5;

/// The shape of a test model. Change a field of [`Llama::ODD`] or [`Llama::ALIGNED`] to get another.
#[derive(Clone, Copy, Debug)]
pub struct Llama {
    /// The number of token ids.
    pub vocabulary: usize,
    /// The width of the hidden state.
    pub width: usize,
    /// The width inside the feed-forward block.
    pub hidden: usize,
    /// The number of attention and feed-forward pairs.
    pub layers: usize,
    /// The head size must be even.
    pub heads: Heads,
    /// Whether the classifier is the embedding.
    pub tied: bool,
    /// Biases on queries, keys and values, as in Qwen2.
    pub biases: bool,
    /// A norm over each head of the queries and keys, as in Qwen3.
    pub head_norms: bool,
    /// The rank of an adapter on every projection. All else is then frozen.
    pub lora: Option<usize>,
}

impl Llama {
    /// No size is a multiple of a vector or a tile, and the heads do not add up to the width.
    pub const ODD: Self = Self {
        vocabulary: 53,
        width: 27,
        hidden: 43,
        layers: 2,
        heads: Heads::new(6, 2, 6),
        tied: false,
        biases: false,
        head_norms: false,
        lora: None,
    };

    /// Every size is a multiple of 32.
    pub const ALIGNED: Self =
        Self { vocabulary: 128, width: 64, hidden: 96, heads: Heads::new(2, 1, 32), ..Self::ODD };

    /// Three functions: `attention`, `mlp` and the final `norm`.
    pub fn program(&self) -> Program {
        let layers = vec![
            Layer::new("attention", self.width, |x, params| self.attention(x, params)),
            Layer::new("mlp", self.width, |x, params| self.mlp(x, params)),
            Layer::new("norm", self.width, |x, params| norm(params, "gain", x, self.width)),
        ];
        let pair = |i| [(format!("layers.{i}.attention"), 0), (format!("layers.{i}.mlp"), 1)];
        let calls = (0..self.layers).flat_map(pair).chain([("norm".into(), 2)]);
        let mut program = assemble(self.vocabulary, self.tied, layers, calls);
        if self.lora.is_some() {
            for param in &mut program.params {
                param.trainable = param.name.contains("lora");
            }
        }
        program
    }

    fn attention<'b>(&self, x: Expr<'b>, params: &Params<'b>) -> Expr<'b> {
        let Heads { query, key_value, size, .. } = self.heads;
        let normed = norm(params, "gain", x, self.width);
        let heads = |name: &str, count: usize| {
            let y = self.project(params, name, normed, count * size);
            let bias = || params.vector(&format!("{name}_bias"), count * size);
            if self.biases { y.add_bias(bias()) } else { y }
        };
        let turned = |name: &str, count: usize| {
            let y = heads(name, count);
            let y =
                if self.head_norms { norm(params, &format!("{name}_gain"), y, size) } else { y };
            y.rope(&rotation(size))
        };
        let (q, k, v) = (turned("q", query), turned("k", key_value), heads("v", key_value));
        x + self.project(params, "o", q.attention(k, v, self.heads), self.width)
    }

    fn mlp<'b>(&self, x: Expr<'b>, params: &Params<'b>) -> Expr<'b> {
        let normed = norm(params, "gain", x, self.width);
        let [gate, up] = ["gate", "up"].map(|name| self.project(params, name, normed, self.hidden));
        x + self.project(params, "down", gate.swiglu(up), self.width)
    }

    fn project<'b>(
        &self,
        params: &Params<'b>,
        name: &str,
        x: Expr<'b>,
        outputs: usize,
    ) -> Expr<'b> {
        let y = params.linear(name, x, outputs);
        let Some(rank) = self.lora else { return y };
        let narrow = params.linear(&format!("{name}_lora_a"), x, rank);
        y + params.linear(&format!("{name}_lora_b"), narrow, outputs).scale(0.4)
    }
}

fn norm<'b>(params: &Params<'b>, name: &str, x: Expr<'b>, size: usize) -> Expr<'b> {
    x.rms_norm(params.vector(name, size), EPSILON)
}
