//! The layouts of a tensor that has heads.

use anetrain_ir::Heads;

use super::ports::{Geometry, Span, Table};
use super::scaled::{Lowering, ScaledNode};
use crate::graph::{Id, Shape, padded};

pub const SWAP_LAST: [usize; 4] = [0, 1, 3, 2];

/// `[B, key/value heads, S, channels]`, for an activation of `width` channels. The query heads of
/// one key/value head lie side by side, so a token's are neighbouring rows of one product. Keys are
/// thus never repeated, and their gradients sum over the group inside the contraction.
pub fn by_token_shape(width: usize, heads: Heads, geometry: Geometry) -> Shape {
    let channels = width / heads.size / heads.key_value * padded(heads.size);
    [geometry.sequences, heads.key_value, geometry.seq, channels]
}

impl Lowering {
    /// `[1, C, 1, T]` as `[1, count, padded size, T]`.
    pub fn split_heads(&mut self, mut x: Id, count: usize, size: usize) -> Id {
        if size != padded(size) {
            let spread = self.table(Table::Spread { count, size });
            x = self.apply(spread, x, false).node;
        }
        self.graph.reshape(x, [1, count, padded(size), self.geometry.tokens()])
    }

    pub fn join_heads(&mut self, x: Id, count: usize, size: usize) -> Id {
        let x = self.graph.reshape(x, [1, count * padded(size), 1, self.geometry.tokens()]);
        if size == padded(size) {
            return x;
        }
        let spread = self.table(Table::Spread { count, size });
        self.apply(spread, x, true).node
    }

    /// An activation of `count` heads, in the layout of [`by_token_shape`].
    pub fn by_token(&mut self, x: Id, count: usize, heads: Heads) -> Id {
        let (Geometry { sequences, seq }, x) =
            (self.geometry, self.split_heads(x, count, heads.size));
        let channels = count / heads.key_value * padded(heads.size);
        let (shape, order) = match sequences {
            1 => ([1, heads.key_value, channels, seq], SWAP_LAST),
            _ => ([heads.key_value, channels, sequences, seq], [2, 0, 3, 1]),
        };
        let x = self.graph.reshape(x, shape);
        self.graph.transpose(x, order)
    }

    pub fn scaled_by_token(&mut self, x: &ScaledNode, count: usize, heads: Heads) -> ScaledNode {
        ScaledNode { span: Span::Rows, ..x.viewed(self.by_token(x.node, count, heads)) }
    }

    /// The reverse of [`Lowering::by_token`].
    pub fn by_channel(&mut self, x: Id, count: usize, heads: Heads) -> Id {
        let order = if self.geometry.sequences == 1 { SWAP_LAST } else { [1, 3, 0, 2] };
        let x = self.graph.transpose(x, order);
        self.join_heads(x, count, heads.size)
    }
}
