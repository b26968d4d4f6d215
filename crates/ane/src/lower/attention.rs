//! Attention, with an explicit mask (R19), one tile of heads and queries at a time.
//!
//! A tile takes only the keys up to its last query. Its operands are token by token (see `heads`).

use std::ops::Range;

use anetrain_ir::{Heads, Type};

use super::ports::{Geometry, Lowered, Span, Table};
use super::rewrites::Rewrites;
use super::scaled::{Lowering, ScaledNode};
use crate::graph::{ALIGN, Binary, Graph, Id, Kind, MOST_ROWS, Product, padded};
use crate::scaling::{Exponent, PRODUCT_TARGET, TARGET};

/// Attention's weights are multiplied by 2 to this power before their product with the values. A
/// pretrained model often gives nearly all of the weight to a first token whose value is about zero.
/// The result then comes from tiny weights, which an M1 would flush to zero as subnormal (R36).
const WEIGHTS_EXPONENT: i32 = 6;
/// Values are stored low, which leaves the range of their product with a gradient to the gradient.
/// That spreads far wider.
const VALUES_TARGET: i32 = 7;
/// What the mask adds to a score that must be ignored. It is finite (R39).
const PENALTY: f32 = -30000.0;
/// The mask is built from places within a block, which fp16 must hold exactly.
const LONGEST_BLOCK: usize = 1024;
/// The most parts of one `concat`. More branches than this compile slowly (R31).
const MOST_PARTS: usize = 11;

/// Attention's operands, token by token.
pub struct Operands {
    /// At their true size, and divided by the root of the head size.
    pub queries: Id,
    /// At their true size.
    pub keys: Id,
    pub values: ScaledNode,
    pub heads: Heads,
}

/// Some key/value heads, and some tokens of every sequence.
#[derive(Clone)]
struct Tile {
    heads: Range<usize>,
    tokens: Range<usize>,
}

impl Tile {
    /// The keys that this tile's queries may see.
    fn keys(&self) -> Self {
        Self { heads: self.heads.clone(), tokens: 0..self.tokens.end }
    }

    /// Its part of a tensor that lies token by token, as matrices with rows of `width`.
    fn of(&self, graph: &mut Graph, x: Id, width: usize) -> Id {
        let ([sequences, .., channels], heads) = (graph.shape(x), self.heads.len());
        let begin = [0, self.heads.start, self.tokens.start, 0];
        let part = graph.slice(x, begin, [sequences, heads, self.tokens.len(), channels]);
        graph.reshape(part, [sequences, heads, self.tokens.len() * channels / width, width])
    }
}

/// A result that is put together from the last block of tokens to the first.
#[derive(Default)]
struct Blocks {
    /// The finished blocks, in the order of their tokens.
    done: Vec<Id>,
    /// For a sum over blocks: what the keys before the finished ones have got so far.
    open: Option<Id>,
    amax: Option<Id>,
}

impl Blocks {
    fn prepend(&mut self, graph: &mut Graph, block: Id) {
        if self.done.len() == MOST_PARTS {
            self.done = vec![graph.concat(&self.done, 2)];
        }
        self.done.insert(0, block);
    }

    /// Takes a product that has a row for each of the tile's queries.
    fn of_queries(&mut self, graph: &mut Graph, tile: &Tile, part: Product) {
        let ([sequences, heads, rows, size], tokens) = (graph.shape(part.node), tile.tokens.len());
        let block = graph.reshape(part.node, [sequences, heads, tokens, rows / tokens * size]);
        self.prepend(graph, block);
        self.amax = Some(graph.join_with(Binary::Maximum, self.amax, part.amax));
    }

    /// Adds a product that has a row for each key of the tile. No earlier tile sees the last ones.
    fn of_keys(&mut self, graph: &mut Graph, tile: &Tile, part: Product) {
        let sum = graph.join_with(Binary::Add, self.open, part.node);
        let [sequences, heads, _, size] = graph.shape(sum);
        let mut rows = |range: Range<usize>| {
            graph.slice(sum, [0, 0, range.start, 0], [sequences, heads, range.len(), size])
        };
        self.open = (tile.tokens.start > 0).then(|| rows(0..tile.tokens.start));
        let finished = rows(tile.tokens.clone());
        self.prepend(graph, finished);
        self.amax = Some(graph.join_with(Binary::Add, self.amax, part.amax));
    }

    /// Joins the results of the blocks of heads.
    fn join(graph: &mut Graph, by_heads: &[Self]) -> Product {
        let parts: Vec<Id> = by_heads.iter().map(|it| graph.concat(&it.done, 2)).collect();
        let amaxes: Vec<Id> = by_heads.iter().filter_map(|it| it.amax).collect();
        Product { node: graph.concat(&parts, 1), amax: graph.fold(Binary::Maximum, &amaxes) }
    }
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
    let tile = Tile { heads: 0..heads.key_value, tokens: 0..geometry.seq };
    let queries = tile.of(&mut lowering.graph, queries, padded(heads.size));
    let scores = lowering.graph.matmul(queries, k.node, [false, false]);
    let mask = lowering.table(Table::CacheMask { length, repeats: heads.group() });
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

    fn query_block(&self, heads: Heads) -> usize {
        let longest = LONGEST_BLOCK.min(MOST_ROWS / heads.group());
        let block = self.rewrites.query_block.map_or(longest, |block| block.min(longest));
        (block / ALIGN * ALIGN).clamp(ALIGN, padded(self.geometry.seq))
    }

    /// For each block of heads, its tiles from the last to the first.
    fn tiles(&self, heads: Heads) -> Vec<Vec<Tile>> {
        let cut = |length: usize, size: usize| {
            (0..length).step_by(size).map(move |start| start..length.min(start + size))
        };
        let blocks = cut(self.geometry.seq, self.query_block(heads)).rev();
        let of_heads = |heads: Range<usize>| {
            blocks.clone().map(|tokens| Tile { heads: heads.clone(), tokens }).collect()
        };
        let head_block = self.rewrites.head_block.map_or(heads.key_value, |block| block.max(1));
        cut(heads.key_value, head_block).map(of_heads).collect()
    }

    /// One where a query of the tile must not see a key, else zero: `[B, 1, queries, keys]`, with
    /// each query `repeats` times. A table of these would grow with the square of the row.
    fn mask(&mut self, tile: &Tile, heads: Heads, repeats: usize) -> Id {
        let (block, sequences) = (self.query_block(heads), self.geometry.sequences);
        let Range { start, end } = tile.tokens;
        let places = self.table(Table::KeyPlaces { block });
        let places = self.graph.slice(places, [0, start / block, 0, 0], [sequences, 1, 1, end]);
        let windows =
            [Table::WindowCentres { block, repeats }, Table::WindowRadii { block, repeats }];
        let [centres, radii] = windows.map(|table| {
            let all = self.table(table);
            let own = self.graph.slice(all, [0, start, 0, 0], [sequences, end - start, repeats, 1]);
            self.graph.reshape(own, [sequences, 1, (end - start) * repeats, 1])
        });
        let shape = [sequences, 1, (end - start) * repeats, end];
        self.graph.push(Kind::Outside, &[places, centres, radii], shape)
    }

    fn masked(&mut self, scores: Id, mask: Id) -> Id {
        let penalty = self.graph.with_scalar(Binary::Mul, mask, PENALTY);
        self.graph.add(scores, penalty)
    }

    /// A tile's masked scores, `[B, heads, tokens · group, keys]`.
    fn scores(&mut self, operands: &Operands, tile: &Tile) -> Id {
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
    fn weights_exponent(&self) -> Exponent {
        Exponent::constant(if self.rewrites.unraised_weights { 0 } else { WEIGHTS_EXPONENT })
    }

    fn raised(&mut self, weights: Id) -> Id {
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

    pub fn attention(&mut self, operands: &Operands) -> ScaledNode {
        let Operands { values, heads, .. } = operands;
        let (mut parts, mut largest) = (Vec::new(), None);
        for tiles in self.tiles(*heads) {
            let mut y = Blocks::default();
            for tile in &tiles {
                let scores = self.scores(operands, tile);
                let own_largest = self.largest_score(scores);
                let weights = self.graph.map(Kind::Softmax(3), scores);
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
        self.weighted_mean(&parts, values, *heads)
    }

    /// For each query, the mean of the gradients of its weights, token by token and at `exponent`.
    /// That equals `dy · y`, which is far smaller than the scores.
    fn mean_weight_gradient(
        &mut self,
        [dy, y]: [&ScaledNode; 2],
        exponent: &Exponent,
        heads: Heads,
    ) -> Id {
        let [of_dy, of_y] = [dy, y].map(|x| self.split_heads(x.node, heads.query, heads.size));
        let bounds = [dy, y].map(|x| self.bound(x));
        let terms = dy.derived(self.graph.mul(of_dy, of_y), &dy.exponent + &y.exponent);
        let terms = terms.within(self.scaling.product_of(bounds));
        self.limit(&terms, PRODUCT_TARGET);
        let mean = dy.derived(self.graph.sum(terms.node, &[2]), terms.exponent);
        let mean = self.limit(&mean, PRODUCT_TARGET);
        let mean = self.stored_at(&mean, 1.0, exponent);
        self.heads_by_token(mean.node, heads)
    }

    /// The gradients of the `operands` as they are given, so that of the queries is yet to be divided
    /// by the root of the head size. The weights are computed again, since saving them would take
    /// memory that grows with the square of the row.
    pub fn attention_grad(
        &mut self,
        operands: &Operands,
        dy: &ScaledNode,
        y: &ScaledNode,
    ) -> [ScaledNode; 3] {
        let (values, heads, size) = (&operands.values, operands.heads, padded(operands.heads.size));
        // Raised weights leave `y` above the values, and need a lower gradient than the values do.
        let (y, dy_for_values) = match self.rewrites.unraised_weights {
            true => (y.clone(), None),
            false => (
                self.stored_at(y, 1.0, &values.exponent),
                Some(self.rescale(dy, 1.0, PRODUCT_TARGET)),
            ),
        };
        let dy = self.rescale(dy, 1.0, PRODUCT_TARGET);
        let dy_for_values = dy_for_values.unwrap_or(dy.clone());
        let exponent = &dy.exponent + &values.exponent;
        let means = self.mean_weight_gradient([&dy, &y], &exponent, heads);
        let [rows, rows_for_values] =
            [&dy, &dy_for_values].map(|dy| self.by_token(dy.node, heads.query, heads));

        let (mut parts, mut d_weights_amax) = ([(); 3].map(|()| Vec::new()), None);
        for tiles in self.tiles(heads) {
            let [mut dq, mut dk, mut dv] = [(); 3].map(|()| Blocks::default());
            for tile in &tiles {
                let scores = self.scores(operands, tile);
                let weights = self.graph.map(Kind::Softmax(3), scores);
                let raised = self.raised(weights);
                let graph = &mut self.graph;
                let [queries, rows, rows_for_values] =
                    [operands.queries, rows, rows_for_values].map(|x| tile.of(graph, x, size));
                let [keys, values] =
                    [operands.keys, values.node].map(|x| tile.keys().of(graph, x, size));
                let d_weights = graph.matmul(rows, values, [false, true]);
                let amax = graph.amax(d_weights, &[1, 2, 3]);
                d_weights_amax = Some(graph.join_with(Binary::Maximum, d_weights_amax, amax));
                let means = tile.of(graph, means, 1);
                let centred = graph.sub(d_weights, means);
                let d_scores = graph.mul(weights, centred);
                let [of_queries, of_keys, of_values] = [
                    (d_scores, false, keys),
                    (d_scores, true, queries),
                    (raised, true, rows_for_values),
                ]
                .map(|(a, transposed, b)| {
                    graph.contract(graph.matrices(a).transposed_if(transposed), graph.matrices(b))
                });
                dq.of_queries(graph, tile, of_queries);
                dk.of_keys(graph, tile, of_keys);
                dv.of_keys(graph, tile, of_values);
            }
            parts.iter_mut().zip([dq, dk, dv]).for_each(|(parts, part)| parts.push(part));
        }
        let bound =
            self.report(d_weights_amax.expect("a row has a tile"), exponent.clone(), Span::Rows);
        self.scaling.limit(bound, exponent.clone(), PRODUCT_TARGET);

        let of_values = &dy_for_values.exponent + &self.weights_exponent();
        let mut join = |parts: &[Blocks], count, exponent: Exponent| {
            let Product { node, amax } = Blocks::join(&mut self.graph, parts);
            let bound = self.report(amax, exponent.clone(), Span::Rows);
            let gradient = dy.derived(self.by_channel(node, count, heads), exponent).within(bound);
            self.limit(&gradient, PRODUCT_TARGET)
        };
        [
            join(&parts[0], heads.query, exponent.clone()),
            join(&parts[1], heads.key_value, exponent),
            join(&parts[2], heads.key_value, of_values),
        ]
    }
}
