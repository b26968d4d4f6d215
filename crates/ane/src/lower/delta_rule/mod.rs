//! The gated delta rule, a chunk of tokens at a time, since the engine has no scan (R24).
//!
//! Tensors are `[sequences · value heads, chunks, rows, columns]`. In a chunk that starts from the
//! state `S`, the updates `U = strength · (v - Sᵀk)` of all tokens solve a triangular system:
//!
//! ```text
//! U  = (I + strength · strict(D ⊙ KKᵀ))⁻¹ · strength · (V - from_start · K S)
//! O  = from_start · Q S + (D ⊙ QKᵀ) U
//! S' = across · S + (to_end · K)ᵀ U
//! ```
//!
//! `D` has the decay from each token to each later one. Only `U` and `S'` go chunk by chunk. Queries,
//! keys, decays and the inverse are at most 1, so they keep their true size, and all else has the
//! exponent of the values.

mod gates;
mod gradients;

use anetrain_ir::{DeltaHeads, Heads};

use super::ports::{ChunkMask, Span, Table};
use super::scaled::{Lowering, ScaledNode};
use super::tiles::MOST_PARTS;
use crate::graph::{ALIGN, Graph, Id, padded};
use crate::scaling::{Bound, Exponent, PRODUCT_TARGET, TARGET};
use gates::Gates;

/// The tokens in a chunk.
pub const CHUNK: usize = ALIGN;
/// Queries are multiplied by 2 to this power, as the result is often far smaller than the values.
const QUERY_EXPONENT: i32 = 4;

/// What follows from the operands with no state.
struct Chunks {
    heads: DeltaHeads,
    gates: Gates,
    /// Both of unit length at most.
    queries: Id,
    keys: Id,
    /// The keys times their strengths, and the products of those with the keys.
    strong_keys: Id,
    overlaps: Id,
    inverse: Id,
    /// The keys times `from_start`, and times `to_end`.
    reading_keys: Id,
    writing_keys: Id,
}

/// Each chunk's first state, and its updates.
struct Scan {
    states: ScaledNode,
    updates: ScaledNode,
    /// One state of zeros.
    zeros: Id,
}

/// Joins chunks as they come, so that few tensors cross from one program to the next.
#[derive(Default)]
struct Pile {
    /// Each part with the number of joins that it has been through, in the order of their coming.
    parts: Vec<(Id, usize)>,
    is_reversed: bool,
}

impl Pile {
    fn push(&mut self, graph: &mut Graph, chunk: Id) {
        self.parts.push((chunk, 0));
        while let Some(&[(_, first), .., (_, last)]) = self.parts.last_chunk::<MOST_PARTS>()
            && first == last
        {
            self.join_last(graph, MOST_PARTS, last + 1);
        }
    }

    fn join_last(&mut self, graph: &mut Graph, count: usize, joins: usize) {
        let mut parts: Vec<Id> =
            self.parts.drain(self.parts.len() - count..).map(|(part, _)| part).collect();
        if self.is_reversed {
            parts.reverse();
        }
        self.parts.push((graph.concat(&parts, 1), joins));
    }

    fn whole(mut self, graph: &mut Graph) -> Id {
        while self.parts.len() > 1 {
            self.join_last(graph, self.parts.len().min(MOST_PARTS), 0);
        }
        self.parts[0].0
    }
}

fn chunk_of(graph: &mut Graph, x: Id, index: usize) -> Id {
    let [batches, _, rows, columns] = graph.shape(x);
    graph.slice(x, [0, index, 0, 0], [batches, 1, rows, columns])
}

const PLAIN: [bool; 2] = [false, false];
const FIRST_TRANSPOSED: [bool; 2] = [true, false];
const SECOND_TRANSPOSED: [bool; 2] = [false, true];

/// What is left of the queries' factor once they have unit length, and the keys' whole factor.
fn shrink(heads: DeltaHeads) -> f32 {
    (heads.key_size as f32).sqrt().recip()
}

impl Lowering {
    /// The result, and a factor that it is yet to be multiplied by.
    pub fn delta_rule(
        &mut self,
        operands: &[ScaledNode; 6],
        heads: DeltaHeads,
    ) -> (ScaledNode, f32) {
        let chunks = self.chunks(operands, heads);
        let Scan { states, updates, .. } = self.scan(&chunks, &operands[2], TARGET);
        let graph = &mut self.graph;
        let raise = graph.scalar(2f32.powi(QUERY_EXPONENT));
        let queries = graph.mul(chunks.queries, raise);
        let scores = graph.matmul(queries, chunks.keys, SECOND_TRANSPOSED);
        let (weights, reading) =
            (graph.mul(scores, chunks.gates.between), graph.mul(queries, chunks.gates.from_start));
        let [earlier, within] = [(reading, &states), (weights, &updates)]
            .map(|(a, b)| graph.contract(graph.matrices(a), graph.matrices(b.node)));
        let (y, amax) =
            (graph.add(earlier.node, within.node), graph.add(earlier.amax, within.amax));
        let exponent = &states.exponent + &Exponent::constant(QUERY_EXPONENT);
        let bound = self.report(amax, exponent.clone(), Span::Rows);
        let y = ScaledNode::new(
            self.unchunked(y, heads.value, heads.value_size),
            exponent,
            Span::Columns,
        );
        (self.limit(&y.within(bound), PRODUCT_TARGET), shrink(heads))
    }

    /// An activation of `count` heads, with a row for each token of a chunk.
    fn chunked(&mut self, x: Id, count: usize, size: usize) -> Id {
        let x = self.by_token(x, count, Heads::new(count, count, size));
        self.graph.reshape(
            x,
            [self.geometry.sequences * count, self.geometry.seq / CHUNK, CHUNK, padded(size)],
        )
    }

    fn unchunked(&mut self, x: Id, count: usize, size: usize) -> Id {
        let x = self
            .graph
            .reshape(x, [self.geometry.sequences, count, self.geometry.seq, padded(size)]);
        self.by_channel(x, count, Heads::new(count, count, size))
    }

    /// Queries or keys at unit length, with a copy for each value head.
    fn unit_heads(&mut self, x: &ScaledNode, heads: DeltaHeads) -> Id {
        let x = self.unscale(x, shrink(heads), TARGET);
        let x = self.chunked(x.node, heads.key, heads.key_size);
        let ([batches, chunks, rows, size], group) = (self.graph.shape(x), heads.group());
        if group == 1 {
            return x;
        }
        let ones = self.table(Table::Ones { count: group });
        let x = self.graph.reshape(x, [batches, 1, chunks * rows, size]);
        let copies = self.graph.mul(x, ones);
        self.graph.reshape(copies, [batches * group, chunks, rows, size])
    }

    fn chunks(
        &mut self,
        [q, k, _, step, log_rate, strength]: &[ScaledNode; 6],
        heads: DeltaHeads,
    ) -> Chunks {
        let gates = self.gates([step, log_rate, strength], heads.value);
        let [queries, keys] = [q, k].map(|x| self.unit_heads(x, heads));
        let graph = &mut self.graph;
        let [strong_keys, reading_keys, writing_keys] =
            [gates.strength, gates.from_start, gates.to_end].map(|it| graph.mul(keys, it));
        let overlaps = graph.matmul(strong_keys, keys, SECOND_TRANSPOSED);
        let system = graph.mul(overlaps, gates.between);
        let inverse = self.invert(system);
        Chunks {
            heads,
            gates,
            queries,
            keys,
            strong_keys,
            overlaps,
            inverse,
            reading_keys,
            writing_keys,
        }
    }

    /// `(I + strict(system))⁻¹`, from the inverses of diagonal blocks that double in size. Each is the
    /// rule on a few tokens, so its elements are at most 1. The powers of a series would not be.
    fn invert(&mut self, system: Id) -> Id {
        let mut inverse = self.table(Table::Identity { size: CHUNK });
        for size in (0..CHUNK.ilog2()).map(|power| 1 << power) {
            let mask = self.table(Table::Chunk(ChunkMask::BelowBlocks(size)));
            let mut change = self.graph.mul(system, mask);
            if size > 1 {
                change = self.graph.matmul(change, inverse, PLAIN);
                change = self.graph.matmul(inverse, change, PLAIN);
            }
            inverse = self.graph.sub(inverse, change);
        }
        inverse
    }

    /// Stores the values, states and updates at about `2^target`.
    fn scan(&mut self, chunks: &Chunks, values: &ScaledNode, target: i32) -> Scan {
        let (Chunks { heads, gates, .. }, stored) = (chunks, self.rescale(values, 1.0, target));
        let values = self.chunked(stored.node, heads.value, heads.value_size);
        let graph = &mut self.graph;
        let [batches, count, ..] = graph.shape(values);
        let by_column = graph.reshape(gates.strength, [batches, count, 1, CHUNK]);
        let solver = graph.mul(chunks.inverse, by_column);
        // A row starts an example, so nothing decays into its first chunk.
        let [no_keys, first_values] = [chunks.reading_keys, values].map(|x| chunk_of(graph, x, 0));
        let zeros = graph.matmul(no_keys, first_values, FIRST_TRANSPOSED);
        let (mut state, mut states, mut updates) = (zeros, Pile::default(), Pile::default());
        for index in 0..count {
            let [reading, writing, values, solver, across] =
                [chunks.reading_keys, chunks.writing_keys, values, solver, gates.across]
                    .map(|x| chunk_of(graph, x, index));
            let recalled = graph.matmul(reading, state, PLAIN);
            let errors = graph.sub(values, recalled);
            let update = graph.matmul(solver, errors, PLAIN);
            states.push(graph, state);
            updates.push(graph, update);
            let (kept, written) =
                (graph.mul(state, across), graph.matmul(writing, update, FIRST_TRANSPOSED));
            state = graph.add(kept, written);
        }
        let [states, updates] =
            [states, updates].map(|pile| self.piled(pile, &stored.exponent, target));
        self.limit_recall(&states, *heads, stored.bound);
        Scan { states, updates, zeros }
    }

    fn piled(&mut self, pile: Pile, exponent: &Exponent, target: i32) -> ScaledNode {
        let whole = ScaledNode::new(pile.whole(&mut self.graph), exponent.clone(), Span::Rows);
        self.limit(&whole, target)
    }

    /// Guards the product of keys and `states`, plus an addend. A key has at most unit length.
    fn limit_recall(&mut self, states: &ScaledNode, heads: DeltaHeads, addend: Option<Bound>) {
        let recalled = self.bound(states).times(shrink(heads).recip());
        let sum = self.scaling.sum_of([recalled, addend.expect("it has been limited")]);
        self.scaling.limit(sum, states.exponent.clone(), PRODUCT_TARGET);
    }
}
