//! The causal convolution of each channel, as a sum of shifted copies.
//!
//! The tokens go on the channel axis, `[1, T, 1, C]`, since a slice of the last axis is lossy (R37).

use super::heads::SWAP_LAST;
use super::ports::{Span, Table};
use super::scaled::{Lowering, ScaledNode};
use crate::graph::{Binary, Id, padded};
use crate::scaling::{PRODUCT_TARGET, TARGET};

impl Lowering {
    /// Rows of `columns` elements, as a channel for each column.
    fn columns_as_channels(&mut self, x: Id, columns: usize) -> Id {
        let rows = self.graph.shape(x).iter().product::<usize>() / columns;
        let matrix = self.graph.reshape(x, [1, 1, rows, columns]);
        let transposed = self.graph.transpose(matrix, SWAP_LAST);
        self.graph.reshape(transposed, [1, columns, 1, rows])
    }

    /// For each distance under `taps`: the token that far back, or ahead if `reversed`. It is zero
    /// where that lies in another example.
    fn shifted(&mut self, x: Id, taps: usize, reversed: bool) -> Vec<Id> {
        let (tokens, farthest) = (self.geometry.tokens(), taps.min(self.geometry.seq) - 1);
        let x = self.columns_as_channels(x, tokens);
        if farthest == 0 {
            return vec![x];
        }
        let (masks, shape) =
            (self.table(Table::Neighbours { farthest, reversed }), self.graph.shape(x));
        let graph = &mut self.graph;
        let masks = graph.reshape(masks, [1, tokens, farthest, 1]);
        // The tokens that wrap around are masked.
        let wrapped = graph.slice(
            x,
            [0, if reversed { 0 } else { tokens - farthest }, 0, 0],
            [1, farthest, 1, shape[3]],
        );
        let longer = graph.concat(&if reversed { [x, wrapped] } else { [wrapped, x] }, 1);
        let shift = |distance: usize| {
            let first = if reversed { distance } else { farthest - distance };
            let moved = graph.slice(longer, [0, first, 0, 0], shape);
            let mask = graph.slice(masks, [0, 0, distance - 1, 0], [1, tokens, 1, 1]);
            graph.mul(moved, mask)
        };
        [x].into_iter().chain((1..=farthest).map(shift)).collect()
    }

    pub fn conv(
        &mut self,
        x: &ScaledNode,
        weight: &ScaledNode,
        taps: usize,
        reversed: bool,
    ) -> ScaledNode {
        let (x, channels) = (self.bounded(x), self.graph.shape(x.node)[1]);
        let by_tap = weight.viewed(self.columns_as_channels(weight.node, padded(taps)));
        let by_tap = self.rescale(&by_tap, 1.0, TARGET);
        let mut terms = self.shifted(x.node, taps, reversed);
        for (distance, term) in terms.iter_mut().enumerate() {
            let tap =
                self.graph.slice(by_tap.node, [0, taps - 1 - distance, 0, 0], [1, 1, 1, channels]);
            *term = self.graph.mul(*term, tap);
        }
        let sum = self.graph.fold(Binary::Add, &terms);
        let bound = self.bound_of_product([&x, &by_tap]).times(taps as f32);
        let y = x.derived(self.columns_as_channels(sum, channels), &x.exponent + &by_tap.exponent);
        let y = y.within(bound);
        self.limit(&y, PRODUCT_TARGET)
    }

    pub fn conv_weight_grad(&mut self, dy: &ScaledNode, x: &ScaledNode, taps: usize) -> ScaledNode {
        let (x, channels, size) = (self.bounded(x), self.graph.shape(x.node)[1], padded(taps));
        let dy = self.rescale(dy, 1.0, TARGET);
        let (of_terms, exponent) = (self.bound_of_product([&x, &dy]), &x.exponent + &dy.exponent);
        self.scaling.limit(of_terms, exponent.clone(), PRODUCT_TARGET);
        let (dy, identity) = (
            self.columns_as_channels(dy.node, self.geometry.tokens()),
            self.table(Table::Identity { size }),
        );
        let mut columns = self.shifted(x.node, taps, false);
        let graph = &mut self.graph;
        for (distance, column) in columns.iter_mut().enumerate() {
            let terms = graph.mul(*column, dy);
            let sums = graph.sum(terms, &[1]);
            let sums = graph.reshape(sums, [1, 1, channels, 1]);
            let place = graph.slice(identity, [0, 0, taps - 1 - distance, 0], [1, 1, 1, size]);
            *column = graph.mul(sums, place);
        }
        let gradient = ScaledNode::new(graph.fold(Binary::Add, &columns), exponent, Span::Whole);
        self.limit(&gradient, TARGET)
    }
}
