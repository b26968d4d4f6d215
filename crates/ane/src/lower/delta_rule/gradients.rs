//! The delta rule's gradients: its forward scan again, a scan back, and products of the two.

use anetrain_ir::DeltaHeads;

use super::gates::{STRONGEST_DECAY, by_channel};
use super::{
    CHUNK, Chunks, FIRST_TRANSPOSED, PLAIN, Pile, SECOND_TRANSPOSED, Scan, chunk_of, shrink,
};
use crate::graph::{Binary, Graph, Id, padded};
use crate::lower::ports::{ChunkMask, Geometry, Span, Table};
use crate::lower::scaled::{Lowering, ScaledNode, split_factor};
use crate::scaling::{Exponent, PRODUCT_TARGET, TARGET};

/// The states and updates are stored low, which leaves half of the range to the gradients that
/// multiply them.
const FORWARD_TARGET: i32 = 6;

/// Sums the amaxes of some tensors. That bounds each, and any sum of them with factors up to 1.
struct Guard<'a> {
    graph: &'a mut Graph,
    amax: Option<Id>,
}

impl Guard<'_> {
    fn watch(&mut self, x: Id) -> Id {
        let amax = self.graph.amax(x, &[1, 2, 3]);
        self.amax = Some(self.graph.join_with(Binary::Add, self.amax, amax));
        x
    }

    fn matmul(&mut self, a: Id, b: Id, transposed: [bool; 2]) -> Id {
        let product = self.graph.matmul(a, b, transposed);
        self.watch(product)
    }

    /// The same, times a `factor` of at most 1.
    fn scaled_matmul(&mut self, [a, b]: [Id; 2], transposed: [bool; 2], factor: Id) -> Id {
        let product = self.matmul(a, b, transposed);
        self.graph.mul(product, factor)
    }

    fn dot(&mut self, a: Id, b: Id, axes: &[usize]) -> Id {
        let terms = self.graph.mul(a, b);
        let sum = self.graph.sum(terms, axes);
        self.watch(sum)
    }
}

impl Lowering {
    /// The gradient of each chunk's last state, and that of its updates through the system's inverse.
    /// `weights` and `dy` are those of the result's part within a chunk.
    fn scan_back(
        &mut self,
        chunks: &Chunks,
        zeros: Id,
        weights: Id,
        dy: &ScaledNode,
    ) -> [ScaledNode; 2] {
        let (Chunks { gates, .. }, graph) = (chunks, &mut self.graph);
        let [queries, strong_keys] =
            [chunks.queries, chunks.strong_keys].map(|x| graph.mul(x, gates.from_start));
        let from_result = graph.matmul(weights, dy.node, FIRST_TRANSPOSED);
        let [mut d_states, mut d_solved] =
            [(); 2].map(|()| Pile { is_reversed: true, ..Pile::default() });
        let mut d_state = zeros;
        for index in (0..graph.shape(dy.node)[1]).rev() {
            let [writing, from_result, inverse, across, queries, strong_keys, dy] = [
                chunks.writing_keys,
                from_result,
                chunks.inverse,
                gates.across,
                queries,
                strong_keys,
                dy.node,
            ]
            .map(|x| chunk_of(graph, x, index));
            let from_state = graph.matmul(writing, d_state, PLAIN);
            let d_update = graph.add(from_result, from_state);
            let solved = graph.matmul(inverse, d_update, FIRST_TRANSPOSED);
            d_states.push(graph, d_state);
            d_solved.push(graph, solved);
            let (kept, read) =
                (graph.mul(d_state, across), graph.matmul(queries, dy, FIRST_TRANSPOSED));
            let (direct, recalled) =
                (graph.add(kept, read), graph.matmul(strong_keys, solved, FIRST_TRANSPOSED));
            d_state = graph.sub(direct, recalled);
        }
        let all = [d_states, d_solved].map(|pile| self.piled(pile, &dy.exponent, TARGET));
        self.limit_recall(&all[0], chunks.heads, dy.bound.map(|bound| bound.times(CHUNK as f32)));
        all
    }

    /// A gradient for each operand, with a factor that it is yet to be multiplied by.
    pub fn delta_rule_grad(
        &mut self,
        dy: &ScaledNode,
        operands: &[ScaledNode; 6],
        heads: DeltaHeads,
    ) -> [(ScaledNode, f32); 6] {
        let chunks = self.chunks(operands, heads);
        let Scan { states, updates, zeros } = self.scan(&chunks, &operands[2], FORWARD_TARGET);
        let dy = self.rescale(dy, 1.0, TARGET);
        let dy = dy.viewed(self.chunked(dy.node, heads.value, heads.value_size));
        let Chunks { ref gates, queries, keys, .. } = chunks;
        let scores = self.graph.matmul(queries, keys, SECOND_TRANSPOSED);
        let weights = self.graph.mul(scores, gates.between);
        let [d_states, d_solved] = self.scan_back(&chunks, zeros, weights, &dy);
        let exponent = &states.exponent + &dy.exponent;
        for pair in [[&states, &d_states], [&updates, &d_solved]] {
            let of_terms = self.bound_of_product(pair);
            self.scaling.limit(of_terms, exponent.clone(), PRODUCT_TARGET);
        }
        let [lower, strict, upper] =
            [ChunkMask::Lower, ChunkMask::StrictlyLower, ChunkMask::StrictlyUpper]
                .map(|it| self.table(Table::Chunk(it)));

        let guard = &mut Guard { graph: &mut self.graph, amax: None };
        let (dv, strictly_between) = (
            guard.graph.mul(d_solved.node, gates.strength),
            guard.graph.mul(gates.between, strict),
        );
        // Those of the overlaps, and of the keys that read a state, have the opposite sign.
        let [d_scores, d_overlaps, of_reading_queries, of_reading_keys, of_writing_keys] = [
            ([dy.node, updates.node], gates.between),
            ([d_solved.node, updates.node], strictly_between),
            ([dy.node, states.node], gates.from_start),
            ([dv, states.node], gates.from_start),
            ([updates.node, d_states.node], gates.to_end),
        ]
        .map(|(operands, factor)| guard.scaled_matmul(operands, SECOND_TRANSPOSED, factor));
        let within = guard.matmul(d_scores, keys, PLAIN);
        let dq = guard.graph.add(of_reading_queries, within);
        let added = [guard.matmul(d_scores, queries, FIRST_TRANSPOSED), of_writing_keys];
        let taken = [
            guard.scaled_matmul([d_overlaps, keys], PLAIN, gates.strength),
            guard.matmul(d_overlaps, chunks.strong_keys, FIRST_TRANSPOSED),
            of_reading_keys,
        ];
        let [added, taken] = [&added[..], &taken].map(|terms| guard.graph.fold(Binary::Add, terms));
        let dk = guard.graph.sub(added, taken);

        // A token's decay is in each path from before it to it or past it. Adding up just those paths,
        // with a column for each token, leaves nothing large to cancel.
        let [by_scores, by_overlaps] =
            [(d_scores, scores), (d_overlaps, chunks.overlaps)].map(|(a, b)| guard.graph.mul(a, b));
        let paths = guard.graph.sub(by_scores, by_overlaps);
        let from_tokens = guard.matmul(paths, upper, PLAIN);
        let [read, recalled, written] =
            [(queries, of_reading_queries), (keys, of_reading_keys), (keys, of_writing_keys)]
                .map(|(a, b)| guard.dot(a, b, &[3]));
        let from_state = guard.graph.sub(read, recalled);
        let arriving = guard.graph.add(from_tokens, from_state);
        let through = guard.dot(states.node, d_states.node, &[2, 3]);
        let parts = [
            guard.dot(arriving, lower, &[2]),
            guard.dot(written, upper, &[2]),
            guard.graph.mul(through, gates.across),
        ];
        let d_log_decay = guard.graph.fold(Binary::Add, &parts);
        let d_strength = guard.dot(d_solved.node, updates.node, &[3]);
        let amax = guard.amax.expect("it has watched products");
        let bound = self.report(amax, exponent.clone(), Span::Rows).times(heads.group() as f32);
        self.scaling.limit(bound, exponent.clone(), PRODUCT_TARGET);

        let [dq, dk] = [dq, dk].map(|x| {
            let (Geometry { sequences, seq }, size) = (self.geometry, padded(heads.key_size));
            let by_copy = self.graph.reshape(x, [sequences * heads.key, heads.group(), seq, size]);
            let sum = self.graph.sum(by_copy, &[1]);
            let sum = ScaledNode::new(
                self.unchunked(sum, heads.key, heads.key_size),
                exponent.clone(),
                Span::Columns,
            );
            (sum.within(bound), shrink(heads).powi(2))
        });
        let dv = ScaledNode {
            span: Span::Columns,
            ..d_solved.viewed(self.unchunked(dv, heads.value, heads.value_size))
        };
        let [d_step, d_log_rate, d_strength] =
            [(d_log_decay, 0), (d_log_decay, 1), (d_strength, 2)].map(|(gradient, which)| {
                (
                    self.gate_gradient([gradient, gates.slopes[which]], &exponent, &operands[3]),
                    shrink(heads),
                )
            });
        [dq, dk, (dv, shrink(heads)), d_step, d_log_rate, d_strength]
    }

    /// `gradient · slope` as an activation, which takes its zeros from the padding of `like`.
    fn gate_gradient(
        &mut self,
        [gradient, slope]: [Id; 2],
        exponent: &Exponent,
        like: &ScaledNode,
    ) -> ScaledNode {
        let (graph, (_, power)) = (&mut self.graph, split_factor(STRONGEST_DECAY));
        let (gradient, slope) = (
            by_channel(graph, gradient, self.geometry),
            graph.with_scalar(Binary::Mul, slope, 2f32.powi(-power)),
        );
        let mut product = graph.mul(gradient, slope);
        let [_, heads, _, tokens] = graph.shape(product);
        if heads < padded(heads) {
            let zeros =
                graph.slice(like.node, [0, heads, 0, 0], [1, padded(heads) - heads, 1, tokens]);
            product = graph.concat(&[product, zeros], 1);
        }
        ScaledNode::new(product, exponent - &Exponent::constant(power), Span::Columns)
    }
}
