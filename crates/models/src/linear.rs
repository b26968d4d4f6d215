//! The seven linears of a Llama layer, and the four tensors that they read.

/// One of a layer's linears.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[expect(missing_docs, reason = "`name` gives the field's word for each")]
pub enum Linear {
    Query,
    Key,
    Value,
    Output,
    Gate,
    Up,
    Down,
}

impl Linear {
    /// In the order that a layer runs them.
    pub const ALL: [Self; 7] =
        [Self::Query, Self::Key, Self::Value, Self::Output, Self::Gate, Self::Up, Self::Down];

    /// Its module's name, such as `q_proj`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Query => "q_proj",
            Self::Key => "k_proj",
            Self::Value => "v_proj",
            Self::Output => "o_proj",
            Self::Gate => "gate_proj",
            Self::Up => "up_proj",
            Self::Down => "down_proj",
        }
    }

    /// Its module's path, such as `model.layers.3.self_attn.q_proj`.
    pub fn path(self, layer: usize) -> String {
        let block = if self <= Self::Output { "self_attn" } else { "mlp" };
        format!("model.layers.{layer}.{block}.{}", self.name())
    }

    /// The name of its weight.
    pub fn weight(self, layer: usize) -> String {
        self.path(layer) + ".weight"
    }

    /// The name of its weight's int8 scale.
    pub fn weight_scale(self, layer: usize) -> String {
        self.path(layer) + ".weight_scale"
    }
}

/// A tensor that linears read. It and their weights are rounded to int8 together, or not at all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Site {
    /// The normed input of attention.
    AttentionInput,
    /// The heads' results.
    AttentionOutput,
    /// The normed input of the feed-forward block.
    FfnInput,
    /// The result of SwiGLU.
    FfnHidden,
}

impl Site {
    /// In the order that a layer computes them.
    pub const ALL: [Self; 4] =
        [Self::AttentionInput, Self::AttentionOutput, Self::FfnInput, Self::FfnHidden];

    /// The linears that read it.
    pub fn linears(self) -> &'static [Linear] {
        match self {
            Self::AttentionInput => &[Linear::Query, Linear::Key, Linear::Value],
            Self::AttentionOutput => &[Linear::Output],
            Self::FfnInput => &[Linear::Gate, Linear::Up],
            Self::FfnHidden => &[Linear::Down],
        }
    }

    /// The name of its int8 scale, which sits on the first linear that reads it.
    pub fn input_scale(self, layer: usize) -> String {
        self.linears()[0].path(layer) + ".input_scale"
    }
}
