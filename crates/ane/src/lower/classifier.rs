//! The classifier and its loss, for one shard of the vocabulary (R11, R56).
//!
//! Each shard takes `exp(logit - largest)` with a largest logit of its own. From two numbers a token
//! the host finds what turns those into probabilities, which the backward program multiplies in.
//! Targets concern one logit a token, so the host deals with them, and no program sees them.

use anetrain_ir::Type;

use super::ports::{Geometry, Lowered, Span};
use super::rewrites::Rewrites;
use super::scaled::{Lowering, ScaledNode};
use crate::graph::{Binary, Id, Kind, Product, padded};
use crate::scaling::{
    Bound, Exponent, PRODUCT_TARGET, Scale, TABLE_TARGET, TARGET, TRUE_SIZE_TARGET,
};

/// How the gradient of the logits is stored, no element of which exceeds 1. Its product with the
/// weights cannot overflow, as a token's probabilities add up to at most 1.
///
/// It is as high as that allows, because the unlikely tokens all push one way. Dropping their terms
/// (R52) biases the gradient: at an eighth of this, it doubles SmolLM2's median error.
pub const LOGIT_GRADIENT_SCALE: Scale = Scale { exponent: 14 - TABLE_TARGET, amax: 1.0 };

/// A capped logit is stored less the cap, which fp16 rounds too coarsely if the cap is larger.
pub const LARGEST_LOGIT_CAP: f32 = 64.0;

/// The slope of the cap at a logit that is `capped`, less the cap.
pub fn cap_slope(capped: f32, cap: f32) -> f32 {
    -capped * (capped + 2.0 * cap) / (cap * cap)
}

/// One shard of the classifier.
#[derive(Clone, Copy)]
pub struct Shard {
    /// With any padding.
    pub rows: usize,
    pub width: usize,
    pub logit_cap: Option<f32>,
}

/// Operands: the hidden state, and a shard whose first `words` rows are not padding.
///
/// Results: for each token the largest logit, and the sum of `exp(logit - largest)`; then the
/// logits; then, if `training`, those exponentials. With a cap, the logits are the capped ones less the
/// cap, and the exponentials are multiplied by [`cap_slope`].
pub fn classifier_forward(
    shard: Shard,
    words: usize,
    training: bool,
    geometry: Geometry,
) -> Lowered {
    let mut lowering = Lowering::new(geometry, Rewrites::default(), 2);
    let hidden = lowering.operand(0, Type::Activation(shard.width));
    let weight = lowering.operand(1, Type::Matrix(shard.rows, shard.width));

    // Unscaling the hidden state instead of the logits saves a pass over the largest tensor.
    let hidden = lowering.stored_at(&hidden, 1.0, &-&weight.exponent);
    let hidden = lowering.limit(&hidden, PRODUCT_TARGET);
    let product = lowering.apply(weight.node, hidden.node, false);
    let logits = shard.logit_cap.map_or(product.node, |cap| lowering.capped(product, cap));
    let graph = &mut lowering.graph;
    let of_words = graph.slice(logits, [0; 4], [1, words, 1, geometry.tokens()]);
    let largest = graph.max(of_words, &[1]);
    let mut exponentials =
        graph.push(Kind::ExpOfDifference, &[of_words, largest], graph.shape(of_words));
    let sums = graph.sum(exponentials, &[1]);
    if let Some(cap) = shard.logit_cap {
        let [above_lowest, below_highest] = [
            graph.with_scalar(Binary::Add, of_words, 2.0 * cap),
            graph.with_scalar(Binary::Mul, of_words, -cap.powi(-2)),
        ];
        let slopes = graph.mul(above_lowest, below_highest);
        exponentials = graph.mul(exponentials, slopes);
    }

    let unscaled = |node| ScaledNode::new(node, Exponent::default(), Span::Columns);
    let largest = lowering.limit(&unscaled(largest), TARGET);
    lowering.result(&largest);
    lowering.result(&unscaled(sums).within(Bound::constant(words as f32)));
    // Only the host reads the logits. It checks those that it takes.
    lowering.result(&unscaled(logits).within(Bound::constant(f32::MAX)));
    if training {
        lowering.result(&unscaled(exponentials).within(Bound::constant(1.0)));
    }
    lowering.finish()
}

/// Operands: the forward program's exponentials; for each token, what turns those into the gradient
/// of the logits; the shard; and the gradient of the hidden state so far, whose amax must bound the
/// sum over all shards.
///
/// Results: that gradient with this shard's part added; then, if `trained`, that of the logits.
pub fn classifier_backward(shard: Shard, trained: bool, geometry: Geometry) -> Lowered {
    let Shard { rows, width, .. } = shard;
    let mut lowering = Lowering::new(geometry, Rewrites::default(), 4);
    let exponentials = lowering.per_token(0, padded(rows), 1.0);
    let shares = lowering.per_token(1, 1, LOGIT_GRADIENT_SCALE.factor() / rows as f32);
    let weight = lowering.operand(2, Type::Matrix(rows, width));
    let earlier = lowering.operand(3, Type::Activation(width));
    // In the self-check, a larger earlier gradient would hide an error in the product added to it.
    let size = ((rows * width) as f32).sqrt().recip();
    lowering.inputs[3].probe = -size..size;

    let exponent = Exponent::constant(LOGIT_GRADIENT_SCALE.exponent);
    let d_logits =
        ScaledNode::new(lowering.graph.mul(exponentials, shares), exponent, Span::Columns);
    let part = lowering.apply(weight.node, d_logits.node, true).node;
    let part = d_logits.derived(part, &d_logits.exponent + &weight.exponent).within(weight.bound);
    let part = lowering.stored_at(&part, 1.0, &earlier.exponent);
    let sum = earlier.viewed(lowering.graph.add(part.node, earlier.node));
    lowering.result(&sum);
    if trained {
        lowering.result(&d_logits.within(Bound::constant(LOGIT_GRADIENT_SCALE.amax)));
    }
    lowering.finish()
}

impl Lowering {
    /// `cap · tanh(logit / cap) - cap`, as `-2 · cap / (1 + exp(2 · logit / cap))`. The engine's own
    /// `tanh` is a coarse table (R40), and this form is most precise for the likeliest tokens.
    fn capped(&mut self, logits: Product, cap: f32) -> Id {
        let logits = self.measured(logits, Exponent::default(), Span::Columns);
        self.limit(&logits, TRUE_SIZE_TARGET);
        let graph = &mut self.graph;
        let doubled = graph.with_scalar(Binary::Mul, logits.node, 2.0 / cap);
        let (dividend, divisor) =
            (graph.scalar(-2.0 * cap), graph.map(Kind::OnePlusExp { negated: false }, doubled));
        graph.binary(Binary::Div, dividend, divisor)
    }

    /// An unscaled operand `[1, rows, 1, T]`, which the self-check fills with values up to `probe`.
    fn per_token(&mut self, index: usize, rows: usize, probe: f32) -> Id {
        let shape = [1, rows, 1, self.geometry.tokens()];
        self.true_size_operand(index, shape, Span::Columns, 0.0..probe).node
    }
}
