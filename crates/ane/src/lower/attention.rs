//! RoPE and attention, with an explicit mask (R19).
//!
//! The query heads that share a key/value head are stacked as extra rows of one product. So keys
//! are never repeated, and their gradients sum over the group inside the contraction.

use std::f32::consts::SQRT_2;

use anetrain_ir::{Heads, Rotation, Type};

use super::ports::{Geometry, Lowered, Span, Table};
use super::scaled::{Lowering, ScaledNode};
use crate::graph::{Binary, Id, Kind, padded};
use crate::scaling::{Exponent, PRODUCT_TARGET, TARGET};

/// Attention's weights are multiplied by 2 to this power before their product with the values. A
/// pretrained model often gives nearly all of the weight to a first token whose value is about zero.
/// The result then comes from tiny weights, which an M1 would flush to zero as subnormal (R36).
const WEIGHTS_EXPONENT: i32 = 6;
const VALUES_TARGET: i32 = TARGET - WEIGHTS_EXPONENT;

const SWAP_LAST: [usize; 4] = [0, 1, 3, 2];
const SWAP_MIDDLE: [usize; 4] = [0, 2, 1, 3];

/// Attention of one chunk of queries on a cache of `length` positions. Its operands are the
/// queries, then the keys and values as `[1, heads, padded size, length]` at their true size.
pub fn cached_attention(heads: Heads, length: usize, geometry: Geometry) -> Lowered {
    let mut lowering = Lowering::new(geometry, 3);
    let q = lowering.operand(0, Type::Activation(heads.query * heads.size));
    let shape = [1, heads.key_value, padded(heads.size), length];
    let [k, v] =
        [1, 2].map(|index| lowering.true_size_operand(index, shape, Span::Whole, -1.0..1.0));
    let weights = lowering.attention_weights(&q, k.node, heads, Table::CacheMask(length));
    let v = lowering.rescale(&v, 1.0, VALUES_TARGET);
    let y = lowering.attend(weights, &v, heads);
    lowering.result(&y);
    lowering.finish()
}

impl Lowering {
    /// `[1, C, 1, T]` as `[1, count, padded size, T]`.
    pub fn split_heads(&mut self, mut x: Id, count: usize, size: usize) -> Id {
        if size != padded(size) {
            let spread = self.table(Table::Spread { count, size });
            x = self.apply(spread, x, false);
        }
        self.graph.reshape(x, [1, count, padded(size), self.geometry.tokens()])
    }

    pub fn join_heads(&mut self, x: Id, count: usize, size: usize) -> Id {
        let x = self.graph.reshape(x, [1, count * padded(size), 1, self.geometry.tokens()]);
        if size == padded(size) {
            return x;
        }
        let spread = self.table(Table::Spread { count, size });
        self.apply(spread, x, true)
    }

    /// `[1, C, 1, B · S]` as `[B, count, padded size, S]`.
    fn split_sequences(&mut self, x: Id, count: usize, size: usize) -> Id {
        let Geometry { sequences, seq } = self.geometry;
        let mut x = self.split_heads(x, count, size);
        if sequences > 1 {
            x = self.graph.reshape(x, [1, count * padded(size), sequences, seq]);
            x = self.graph.transpose(x, SWAP_MIDDLE);
        }
        self.graph.reshape(x, [sequences, count, padded(size), seq])
    }

    fn join_sequences(&mut self, mut x: Id, count: usize, size: usize) -> Id {
        let Geometry { sequences, seq } = self.geometry;
        if sequences > 1 {
            x = self.graph.reshape(x, [1, sequences, count * padded(size), seq]);
            x = self.graph.transpose(x, SWAP_MIDDLE);
        }
        self.join_heads(x, count, size)
    }

    /// `[1, C, 1, B · S]` as `[B, key/value heads, group · S, padded size]`.
    fn split_queries(&mut self, x: Id, heads: Heads) -> Id {
        let Geometry { sequences, seq } = self.geometry;
        let x = self.split_sequences(x, heads.query, heads.size);
        let x = self.graph.transpose(x, SWAP_LAST);
        self.graph.reshape(x, [sequences, heads.key_value, heads.group() * seq, padded(heads.size)])
    }

    fn join_queries(&mut self, x: Id, heads: Heads) -> Id {
        let Geometry { sequences, seq } = self.geometry;
        let x = self.graph.reshape(x, [sequences, heads.query, seq, padded(heads.size)]);
        let x = self.graph.transpose(x, SWAP_LAST);
        self.join_sequences(x, heads.query, heads.size)
    }

    fn split_keys(&mut self, x: &ScaledNode, heads: Heads) -> Id {
        self.split_sequences(x.node, heads.key_value, heads.size)
    }

    pub fn rope(
        &mut self,
        x: &ScaledNode,
        width: usize,
        rotation: &Rotation,
        inverse: bool,
    ) -> ScaledNode {
        self.turn(x, width, rotation, Table::Cosines(rotation.clone()), inverse)
    }

    /// `rope(biased) - bias`, where `biased` is `unbiased + bias`.
    ///
    /// Softmax ignores what is common to a query's scores, so any one vector can be taken from all
    /// keys. Large biases sit in slow pairs, which hardly turn, so this leaves small keys and small
    /// scores. The vector depends on no token, so nothing crosses examples or comes from the future.
    /// It is computed as `unbiased + (rope - 1)(biased)`, in which nothing large has to cancel.
    pub fn centred_keys(
        &mut self,
        unbiased: &ScaledNode,
        biased: &ScaledNode,
        width: usize,
        rotation: &Rotation,
    ) -> ScaledNode {
        self.scaling.has_biased_scores = true;
        let change =
            self.turn(biased, width, rotation, Table::CosinesLessOne(rotation.clone()), false);
        self.add(unbiased, &change)
    }

    /// `x · cosines`, plus or minus its quarter turn times the sines.
    fn turn(
        &mut self,
        x: &ScaledNode,
        width: usize,
        rotation: &Rotation,
        cosines: Table,
        inverse: bool,
    ) -> ScaledNode {
        // The largest that the two tables' magnitudes add up to.
        let growth = if let Table::CosinesLessOne(_) = cosines { 1.0 + SQRT_2 } else { SQRT_2 };
        let is_adjustable = self.scaling.is_adjustable(&x.exponent);
        let x = if is_adjustable { self.bounded(x) } else { self.rescale(x, 1.0, PRODUCT_TARGET) };
        let (size, count) = (rotation.head_size(), width / rotation.head_size());
        let heads = self.split_heads(x.node, count, size);
        let cosines = self.table(cosines);
        let sines = self.table(Table::Sines(rotation.clone()));
        let quarter_turn = self.table(Table::QuarterTurn { count, size });
        let graph = &mut self.graph;
        let turned = graph.matmul(quarter_turn, heads, [false, false]);
        let (along, across) = (graph.mul(heads, cosines), graph.mul(turned, sines));
        let y = if inverse { graph.sub(along, across) } else { graph.add(along, across) };
        let y =
            x.viewed(self.join_heads(y, count, size)).within(x.bound.map(|it| it.times(growth)));
        self.limit(&y, PRODUCT_TARGET)
    }

    /// The softmax of the scores, `[B, key/value heads, group · S, keys]`.
    fn attention_weights(&mut self, q: &ScaledNode, keys: Id, heads: Heads, mask: Table) -> Id {
        let q = self.unscale(q, (heads.size as f32).sqrt().recip(), TARGET);
        let queries = self.split_queries(q.node, heads);
        let scores = self.graph.matmul(queries, keys, [false, false]);
        let grouped = self.graph.shape(scores);
        let scores =
            self.graph.reshape(scores, [grouped[0], heads.query, self.geometry.seq, grouped[3]]);
        let mask = self.table(mask);
        let scores = self.masked(scores, mask);
        // Only the scores near a query's largest have any weight, so only those must be precise. The
        // limit also keeps them far from the mask's penalty.
        let largest =
            ScaledNode::new(self.graph.max(scores, &[3]), Exponent::default(), Span::Rows);
        let largest = self.limit(&largest, TARGET);
        self.scaling.scores.extend(largest.bound);
        let weights = self.graph.map(Kind::Softmax(3), scores);
        self.graph.reshape(weights, grouped)
    }

    fn causal_weights(&mut self, q: &ScaledNode, k: &ScaledNode, heads: Heads) -> Id {
        let k = self.unscale(k, 1.0, TARGET);
        let keys = self.split_keys(&k, heads);
        self.attention_weights(q, keys, heads, Table::Mask)
    }

    /// The weights, raised for use in a product.
    fn raised(&mut self, weights: Id) -> Id {
        self.graph.with_scalar(Binary::Mul, weights, 2f32.powi(WEIGHTS_EXPONENT))
    }

    /// The weighted mean of `values`, which must be stored at [`VALUES_TARGET`].
    fn attend(&mut self, weights: Id, values: &ScaledNode, heads: Heads) -> ScaledNode {
        let weights = self.raised(weights);
        let y = self.graph.matmul(weights, values.node, [false, true]);
        let exponent = &values.exponent + &Exponent::constant(WEIGHTS_EXPONENT);
        // A mean stays within the bound of its terms.
        ScaledNode::new(self.join_queries(y, heads), exponent, Span::Columns).within(values.bound)
    }

    pub fn attention(
        &mut self,
        q: &ScaledNode,
        k: &ScaledNode,
        v: &ScaledNode,
        heads: Heads,
    ) -> ScaledNode {
        let weights = self.causal_weights(q, k, heads);
        let v = self.rescale(v, 1.0, VALUES_TARGET);
        let values = v.viewed(self.split_keys(&v, heads));
        self.attend(weights, &values, heads)
    }

    /// The weights are computed again, since saving them would cost `S` times the memory.
    pub fn attention_grad(
        &mut self,
        dy: &ScaledNode,
        [q, k, v]: [&ScaledNode; 3],
        heads: Heads,
    ) -> [ScaledNode; 3] {
        let weights = self.causal_weights(q, k, heads);
        let dv = {
            let dy = self.rescale(dy, 1.0, PRODUCT_TARGET);
            let (rows, weights) = (self.split_queries(dy.node, heads), self.raised(weights));
            let dv = self.graph.matmul(rows, weights, [true, false]);
            let exponent = &dy.exponent + &Exponent::constant(WEIGHTS_EXPONENT);
            dy.derived(self.join_sequences(dv, heads.key_value, heads.size), exponent)
        };
        let dv = self.limit(&dv, PRODUCT_TARGET);

        // q, k and v are stored small, which leaves the range to the gradients. Those spread far wider.
        let root = (heads.size as f32).sqrt().recip();
        let (q, k, v) =
            (self.rescale(q, root, 0), self.rescale(k, root, 0), self.rescale(v, 1.0, 2));
        let dy = self.rescale(dy, 1.0, PRODUCT_TARGET);
        let (queries, keys) = (self.split_queries(q.node, heads), self.split_keys(&k, heads));
        let (rows, values) = (self.split_queries(dy.node, heads), self.split_keys(&v, heads));
        let node = self.graph.matmul(rows, values, [false, false]);
        let d_weights = ScaledNode::new(node, &dy.exponent + &v.exponent, Span::Rows);
        self.limit(&d_weights, PRODUCT_TARGET);

        let graph = &mut self.graph;
        let mean = graph.mul(weights, d_weights.node);
        let mean = graph.sum(mean, &[3]);
        let centred = graph.sub(d_weights.node, mean);
        let d_scores = d_weights.viewed(graph.mul(weights, centred));
        let dq = self.graph.matmul(d_scores.node, keys, [false, true]);
        let dk = self.graph.matmul(queries, d_scores.node, [true, false]);
        let dq = dy.derived(self.join_queries(dq, heads), &d_scores.exponent + &k.exponent);
        let dk = self.join_sequences(dk, heads.key_value, heads.size);
        let dk = dy.derived(dk, &d_scores.exponent + &q.exponent);
        [self.limit(&dq, PRODUCT_TARGET), self.limit(&dk, PRODUCT_TARGET), dv]
    }
}
