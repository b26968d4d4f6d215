//! The optimizers, and which of them takes each parameter.

use crate::{Call, Op, ParamId, Program, Type};

/// How gradients become updates, as in PyTorch.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Optimizer {
    /// `w ← w − lr · (g + decay · w)`.
    Sgd,
    /// Adam with decoupled weight decay.
    AdamW {
        /// The decay rates of the first and second moments.
        betas: [f32; 2],
        /// Added to the root of the second moment.
        epsilon: f32,
    },
    /// Nesterov's momentum, with the singular values of each matrix's update made nearly equal. The
    /// update then has the size of AdamW's, so one rate serves both: see [`Program::optimizer_of`].
    Muon {
        /// The decay rate of the mean gradient.
        momentum: f32,
        /// AdamW's, for the other parameters.
        betas: [f32; 2],
        /// Likewise.
        epsilon: f32,
    },
}

impl Optimizer {
    /// Muon takes `X ← a·X + (b·XXᵀ + c·(XXᵀ)²)·X` with these `a`, `b` and `c`.
    pub const NEWTON_SCHULZ: [f32; 3] = [3.4445, -4.775, 2.0315];
    /// How often it does so.
    pub const NEWTON_SCHULZ_STEPS: usize = 5;
    /// `X` starts as the update over its norm, or over this if that is more.
    pub const SMALLEST_NORM: f64 = 1e-7;

    /// The factor on Muon's last `X`, which gives its elements a root mean square of about 0.2.
    pub fn muon_gain(rows: usize, columns: usize) -> f64 {
        0.2 * (rows.max(columns) as f64).sqrt()
    }

    /// The names of what it keeps for each parameter that it takes, each a tensor of that shape.
    pub fn state_names(self) -> &'static [&'static str] {
        match self {
            Optimizer::Sgd => &[],
            Optimizer::AdamW { .. } => &["first_moment", "second_moment"],
            Optimizer::Muon { .. } => &["momentum"],
        }
    }

    /// The one for parameters that are not a layer's matrices.
    pub fn for_the_rest(self) -> Self {
        match self {
            Optimizer::Muon { betas, epsilon, .. } => Optimizer::AdamW { betas, epsilon },
            other => other,
        }
    }
}

/// The settings of one optimizer step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Update {
    /// Counts from 1, for AdamW's bias correction.
    pub step: u64,
    /// The learning rate.
    pub learning_rate: f32,
    /// Applies to matrices only, and not to token rows.
    pub weight_decay: f32,
    /// Multiplies every gradient first. This is how the norm is clipped.
    pub gradient_scale: f32,
}

impl Program {
    /// Whether a parameter is a matrix that a layer multiplies by. Tables and the taps of a
    /// convolution are not.
    pub fn is_layer_matrix(&self, id: ParamId) -> bool {
        let multiplies = |call: &Call| {
            let Some(index) = call.params.iter().position(|&param| param == id) else {
                return false;
            };
            let function = &self.functions[call.function];
            let input = function.inputs()[1 + index];
            let mut ops = function.nodes().iter().map(|node| &node.op);
            !ops.any(|op| matches!(*op, Op::Conv { weight, .. } if weight == input))
        };
        matches!(self.param(id).ty, Type::Matrix(..))
            && ![self.embedding, self.classifier].contains(&id)
            && self.calls.iter().any(multiplies)
    }

    /// What updates one parameter in a run with `optimizer`.
    pub fn optimizer_of(&self, id: ParamId, optimizer: Optimizer) -> Optimizer {
        let rest = optimizer.for_the_rest();
        if rest != optimizer && self.is_layer_matrix(id) { optimizer } else { rest }
    }
}
