//! Attention, with an explicit mask (R19), one tile of heads and queries at a time.
//!
//! A tile takes only the keys from its window to its last query. Its operands are token by token (see `heads`).

use std::ops::Range;

use anetrain_ir::{Heads, Type};

use super::ports::{Geometry, Lowered, Span, Table};
use super::rewrites::Rewrites;
use super::scaled::{Lowering, ScaledNode};
use super::tiles::{Blocks, Tile, is_short_row};
use crate::graph::{Binary, Id, Kind, padded};
use crate::scaling::{Exponent, TARGET};

/// Attention's weights are multiplied by 2 to this power before their product with the values. A
/// pretrained model often gives nearly all of the weight to a first token whose value is about zero.
/// The result then comes from tiny weights, which an M1 would flush to zero as subnormal (R36).
const WEIGHTS_EXPONENT: i32 = 6;
/// Values are stored low, which leaves the range of their product with a gradient to the gradient.
/// That spreads far wider.
const VALUES_TARGET: i32 = 7;
/// What the mask adds to a score that must be ignored. It is finite (R39).
const PENALTY: f32 = -30000.0;

/// Attention's operands, token by token.
pub struct Operands {
    /// At their true size, and divided by the root of the head size.
    pub queries: Id,
    /// At their true size.
    pub keys: Id,
    pub values: ScaledNode,
    pub heads: Heads,
}

/// Attention of one chunk of queries on a cache of `length` positions. Its operands are the
/// queries, then the keys and values as `[1, heads, padded size, length]` at their true size.
pub fn cached_attention(heads: Heads, length: usize, geometry: Geometry) -> Lowered {
    let mut lowering = Lowering::new(geometry, Rewrites::default(), 3);
    let q = lowering.operand(0, Type::Activation(heads.query * heads.size));
    let shape = [1, heads.key_value, padded(heads.size), length];
    let [k, v] =
        [1, 2].map(|index| lowering.true_size_operand(index, shape, Span::Whole, -1.0..1.0));
    let q = lowering.unscale(&q, (heads.size as f32).sqrt().recip(), TARGET);
    let queries = lowering.by_token(q.node, heads.query, heads);
    let tile = Tile { heads: 0..heads.key_value, tokens: 0..geometry.seq, first_key: 0 };
    let queries = tile.of(&mut lowering.graph, queries, padded(heads.size));
    let scores = lowering.graph.matmul(queries, k.node, [false, false]);
    let mask = lowering.table(Table::CacheMask { length, heads });
    let scores = lowering.masked(scores, mask);
    let largest = lowering.largest_score(scores);
    lowering.limit_scores(largest);
    let weights = lowering.graph.map(Kind::Softmax(3), scores);
    let (weights, v) = (lowering.raised(weights), lowering.attention_values(&v));
    let graph = &mut lowering.graph;
    let part = graph.contract(graph.matrices(weights), graph.matrices(v.node).transposed_if(true));
    let mut y = Blocks::default();
    y.of_queries(graph, &tile, part);
    let y = lowering.weighted_mean(&[y], &v, heads);
    lowering.result(&y);
    lowering.finish()
}

impl Lowering {
    /// The values, stored as attention needs them.
    pub fn attention_values(&mut self, v: &ScaledNode) -> ScaledNode {
        match self.rewrites.unraised_weights {
            true => self.adjustable(v, VALUES_TARGET),
            false => self.rescale(v, 1.0, TARGET - WEIGHTS_EXPONENT),
        }
    }

    /// The tiles of one pass, for each block of heads.
    pub fn begin_tiles(&mut self, heads: Heads) -> Vec<Vec<Tile>> {
        if !is_short_row(self.geometry.seq, heads) {
            // Under `--recompute` both passes are in one graph, and all shared weights would stay alive.
            self.graph.stop_sharing();
        }
        self.rewrites.tiling.tiles(self.geometry.seq, heads)
    }

    /// One where a query of the tile must not see a key, else zero: `[B, 1, queries, keys]`, with
    /// each query `repeats` times. A table of these would grow with the square of the row.
    fn mask(&mut self, tile: &Tile, heads: Heads, repeats: usize) -> Id {
        let Geometry { sequences, seq } = self.geometry;
        let block = self.rewrites.tiling.block(seq, heads);
        let Range { start, end } = tile.tokens;
        let places = self.table(Table::KeyPlaces { block, heads });
        let keys = end - tile.first_key;
        let places = self.graph.slice(
            places,
            [0, start / block, 0, tile.first_key],
            [sequences, 1, 1, keys],
        );
        let windows = [
            Table::WindowCentres { heads, block, repeats },
            Table::WindowRadii { heads, block, repeats },
        ];
        let [centres, radii] = windows.map(|table| {
            let all = self.table(table);
            let own = self.graph.slice(all, [0, start, 0, 0], [sequences, end - start, repeats, 1]);
            self.graph.reshape(own, [sequences, 1, (end - start) * repeats, 1])
        });
        let shape = [sequences, 1, (end - start) * repeats, keys];
        self.graph.push(Kind::Outside, &[places, centres, radii], shape)
    }

    fn masked(&mut self, scores: Id, mask: Id) -> Id {
        let penalty = self.graph.with_scalar(Binary::Mul, mask, PENALTY);
        self.graph.add(scores, penalty)
    }

    /// A tile's masked scores, `[B, heads, tokens · group, keys]`.
    pub fn scores(&mut self, operands: &Operands, tile: &Tile) -> Id {
        let (heads, size) = (operands.heads, padded(operands.heads.size));
        // Sharing takes an axis for the group, and there is none to spare beside the sequences'.
        let shares = self.rewrites.shared_mask && self.geometry.sequences == 1;
        let mask = self.mask(tile, heads, if shares { 1 } else { heads.group() });
        let graph = &mut self.graph;
        let (queries, keys) =
            (tile.of(graph, operands.queries, size), tile.keys().of(graph, operands.keys, size));
        let scores = graph.matmul(queries, keys, [false, true]);
        if !shares {
            return self.masked(scores, mask);
        }
        let (shape, tokens) = (graph.shape(scores), tile.tokens.len());
        let grouped = graph.reshape(scores, [shape[1], tokens, heads.group(), shape[3]]);
        let mask = graph.reshape(mask, [1, tokens, 1, shape[3]]);
        let masked = self.masked(grouped, mask);
        self.graph.reshape(masked, shape)
    }

    /// Only the scores near a query's largest have any weight, so only those must be precise.
    fn largest_score(&mut self, scores: Id) -> Id {
        let by_query = self.graph.max(scores, &[3]);
        self.graph.amax(by_query, &[1, 2])
    }

    /// The limit also keeps the scores far from the mask's penalty.
    fn limit_scores(&mut self, largest: Id) {
        let bound = self.report(largest, Exponent::default(), Span::Rows);
        self.scaling.limit(bound, Exponent::default(), TARGET);
        self.scaling.scores.push(bound);
    }

    /// The exponent of the weights in a product.
    pub fn weights_exponent(&self) -> Exponent {
        Exponent::constant(if self.rewrites.unraised_weights { 0 } else { WEIGHTS_EXPONENT })
    }

    pub fn raised(&mut self, weights: Id) -> Id {
        match self.rewrites.unraised_weights {
            true => weights,
            false => self.graph.with_scalar(Binary::Mul, weights, 2f32.powi(WEIGHTS_EXPONENT)),
        }
    }

    fn weighted_mean(&mut self, parts: &[Blocks], values: &ScaledNode, heads: Heads) -> ScaledNode {
        let y = Blocks::join(&mut self.graph, parts).node;
        let exponent = &values.exponent + &self.weights_exponent();
        // A mean stays within the bound of its terms.
        ScaledNode::new(self.by_channel(y, heads.query, heads), exponent, Span::Columns)
            .within(values.bound)
    }

    /// Also returns the weights of each tile.
    pub fn attention(&mut self, operands: &Operands) -> (ScaledNode, Vec<Id>) {
        let Operands { values, heads, .. } = operands;
        let (mut parts, mut all_weights, mut largest) = (Vec::new(), Vec::new(), None);
        for tiles in self.begin_tiles(*heads) {
            let mut y = Blocks::default();
            for tile in &tiles {
                let scores = self.scores(operands, tile);
                let own_largest = self.largest_score(scores);
                let weights = self.graph.map(Kind::Softmax(3), scores);
                all_weights.push(weights);
                let weights = self.raised(weights);
                let graph = &mut self.graph;
                let values = tile.keys().of(graph, values.node, padded(heads.size));
                let part = graph.contract(graph.matrices(weights), graph.matrices(values));
                y.of_queries(graph, tile, part);
                largest = Some(graph.join_with(Binary::Maximum, largest, own_largest));
            }
            parts.push(y);
        }
        self.limit_scores(largest.expect("a row has a tile"));
        (self.weighted_mean(&parts, values, *heads), all_weights)
    }
}
