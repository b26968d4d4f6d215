//! The classifier and its loss, for one shard of the vocabulary (R11, R12).
//!
//! Each shard takes a softmax of its own. From a few numbers a token the host finds each shard's
//! share of the whole, which the backward program multiplies in.

use anetrain_ir::Type;

use super::ports::{Geometry, Lowered, Span};
use super::scaled::{Lowering, ScaledNode};
use crate::graph::{Binary, Id, Kind};
use crate::scaling::{Bound, Exponent, Mantissa, PRODUCT_TARGET, Scale, TARGET};

/// How the host stores each token's share of the probability.
pub const SHARE_SCALE: Scale = Scale { exponent: 11, amax: 1.0 };

/// The target for the gradient of the logits, no element of which exceeds 1. Its product with the
/// weights cannot overflow: a token's gradients add up to at most 2, and weights stay under 1/2.
///
/// It is as high as that allows, because the unlikely tokens all push one way. Dropping their terms
/// (R52) biases the gradient: at an eighth of this, it doubles SmolLM2's median error.
const GRADIENT_TARGET: i32 = PRODUCT_TARGET + 2;

/// Operands: the hidden state, `rows` rows of the classifier, a one for each of those rows that
/// is padding, and a one at each token's target.
///
/// Results: for each token the largest logit, its probability within the shard and the target's
/// logit; then, if `training`, all of those probabilities.
pub fn classifier_forward(
    rows: usize,
    width: usize,
    training: bool,
    geometry: Geometry,
) -> Lowered {
    let mut lowering = Lowering::new(geometry, 4);
    let hidden = lowering.operand(0, Type::Activation(width));
    let weight = lowering.operand(1, Type::Matrix(rows, width));
    let padding = lowering.true_size_operand(2, [1, rows, 1, 1], Span::Whole, 0.0..1e-4);
    let targets = lowering.per_token(3, rows, (rows as f32).sqrt().recip());

    // Unscaling the hidden state instead of the logits saves a pass over the largest tensor.
    let hidden = lowering.stored_at(&hidden, 1.0, &-&weight.exponent);
    let hidden = lowering.limit(&hidden, TARGET + 3);
    let logits = lowering.apply(weight.node, hidden.node, false);
    let scores = lowering.masked(logits, padding.node);
    let graph = &mut lowering.graph;
    let probabilities = graph.map(Kind::Softmax(1), scores);
    let picked = graph.mul(logits, targets);
    let (largest, likeliest, picked) =
        (graph.max(scores, &[1]), graph.max(probabilities, &[1]), graph.sum(picked, &[1]));

    let unscaled =
        |node, bound| ScaledNode::new(node, Exponent::default(), Span::Columns).within(bound);
    let at_most_one = Some(Bound::constant(1.0));
    for (node, bound) in [(largest, None), (likeliest, at_most_one), (picked, None)] {
        let result = lowering.limit(&unscaled(node, bound), TARGET);
        lowering.result(&result);
    }
    if training {
        lowering.result(&unscaled(probabilities, at_most_one));
    }
    lowering.finish()
}

/// Operands: the forward program's probabilities, each token's share for this shard times
/// [`SHARE_SCALE`], the targets, the classifier's rows, and the earlier shards' gradient.
///
/// Results: the gradient of the hidden state so far; then, if `trained`, that of the logits.
pub fn classifier_backward(
    rows: usize,
    width: usize,
    trained: bool,
    geometry: Geometry,
) -> Lowered {
    let mut lowering = Lowering::new(geometry, 5);
    let probabilities = lowering.per_token(0, rows, 2.0 / rows as f32);
    let shares = lowering.per_token(1, 1, SHARE_SCALE.factor());
    let targets = lowering.per_token(2, rows, 1.0 / rows as f32);
    let weight = lowering.operand(3, Type::Matrix(rows, width));
    let earlier = lowering.operand(4, Type::Activation(width));
    // In the self-check, a larger earlier gradient would hide an error in the product added to it.
    let size = ((rows * width) as f32).sqrt().recip();
    lowering.inputs[4].probe = -size..size;

    let given = Exponent::constant(SHARE_SCALE.exponent);
    let exponent = lowering.scaling.free_exponent(vec![given.clone()]);
    let raise = lowering.factor(Mantissa::Constant(1.0), &exponent - &given, Span::Columns);
    let graph = &mut lowering.graph;
    let (shares, one) =
        (graph.mul(shares, raise), graph.with_scalar(Binary::Mul, raise, SHARE_SCALE.factor()));
    let (predicted, wanted) = (graph.mul(probabilities, shares), graph.mul(targets, one));
    let d_logits = ScaledNode::new(graph.sub(predicted, wanted), exponent, Span::Columns);
    let d_logits = lowering.limit(&d_logits.within(Bound::constant(1.0)), GRADIENT_TARGET);
    let d_hidden = lowering.apply(weight.node, d_logits.node, true);
    let d_hidden = d_logits.derived(d_hidden, &d_logits.exponent + &weight.exponent);
    let d_hidden = lowering.add(&d_hidden, &earlier);
    lowering.result(&d_hidden);
    if trained {
        lowering.result(&d_logits);
    }
    lowering.finish()
}

impl Lowering {
    /// An unscaled operand `[1, rows, 1, T]`, which the self-check fills with values up to `probe`.
    fn per_token(&mut self, index: usize, rows: usize, probe: f32) -> Id {
        let shape = [1, rows, 1, self.geometry.tokens()];
        self.true_size_operand(index, shape, Span::Columns, 0.0..probe).node
    }
}
