//! The gradients of attention, in the tiles of its forward pass.

use super::attention::Operands;
use super::ports::Span;
use super::scaled::{Lowering, ScaledNode};
use super::tiles::Blocks;
use crate::graph::{ALIGN, Binary, Id, Kind, Product, padded};
use crate::scaling::{Exponent, PRODUCT_TARGET};

impl Lowering {
    /// The values, less the mean of the first few of their row.
    ///
    /// Softmax's gradient takes away whatever a query's weights have in common, so any one vector can be
    /// taken from all values. Early in training they are nearly equal, and what fp16 rounds off their
    /// common part would drown the gradients of the queries and keys.
    fn centred_values(&mut self, values: &ScaledNode) -> Id {
        let ([sequences, heads, _, size], graph) = (self.graph.shape(values.node), &mut self.graph);
        let first = graph.slice(values.node, [0; 4], [sequences, heads, ALIGN, size]);
        let shares = graph.with_scalar(Binary::Mul, first, (ALIGN as f32).recip());
        let mean = graph.sum(shares, &[2]);
        graph.sub(values.node, mean)
    }

    /// The gradients of the `operands` as they are given, so that of the queries is yet to be divided
    /// by the root of the head size. `weights` has those of each tile, if they were saved.
    pub fn attention_grad(
        &mut self,
        operands: &Operands,
        weights: Option<Vec<Id>>,
        dy: &ScaledNode,
    ) -> [ScaledNode; 3] {
        let (values, heads, size) = (&operands.values, operands.heads, padded(operands.heads.size));
        // Raised weights need a lower gradient than the values do.
        let dy_for_values =
            (!self.rewrites.unraised_weights).then(|| self.rescale(dy, 1.0, PRODUCT_TARGET));
        let dy = self.rescale(dy, 1.0, PRODUCT_TARGET);
        let dy_for_values = dy_for_values.unwrap_or(dy.clone());
        let (exponent, values) = (&dy.exponent + &values.exponent, self.centred_values(values));
        let [rows, rows_for_values] =
            [&dy, &dy_for_values].map(|dy| self.by_token(dy.node, heads.query, heads));

        let (mut parts, mut d_weights_amax) = ([(); 3].map(|()| Vec::new()), None);
        let mut saved = weights.into_iter().flatten();
        for tiles in self.begin_tiles(heads) {
            let [mut dq, mut dk, mut dv] = [(); 3].map(|()| Blocks::default());
            for tile in &tiles {
                let weights = saved.next().unwrap_or_else(|| {
                    let scores = self.scores(operands, tile);
                    self.graph.map(Kind::Softmax(3), scores)
                });
                let raised = self.raised(weights);
                let graph = &mut self.graph;
                let [queries, rows, rows_for_values] =
                    [operands.queries, rows, rows_for_values].map(|x| tile.of(graph, x, size));
                let [keys, values] =
                    [operands.keys, values].map(|x| tile.keys().of(graph, x, size));
                let d_weights = graph.matmul(rows, values, [false, true]);
                let amax = graph.amax(d_weights, &[1, 2, 3]);
                d_weights_amax = Some(graph.join_with(Binary::Maximum, d_weights_amax, amax));
                // `dy · y` is the same mean with less work, but its error would not cancel over the keys.
                let terms = graph.mul(weights, d_weights);
                let means = graph.sum(terms, &[3]);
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
