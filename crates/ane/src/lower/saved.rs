//! Tensors that a forward kernel has anyway, and saves so that later kernels need not make them again.

use anetrain_ir::{Activation, Function, Heads, Op, Type, Value};

use super::heads::by_token_shape;
use super::ports::{Geometry, Span, port_shape};
use super::tiles::Tiling;
use crate::graph::{Shape, padded};

/// A tensor that follows from some values of a function, and is not itself one of them.
#[derive(Clone, Debug, PartialEq)]
pub struct Saved<V> {
    pub kind: SavedKind,
    pub of: Vec<V>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SavedKind {
    /// Of a norm's input: each run of `size` channels over its length. It is never scaled.
    Unit {
        size: usize,
        epsilon: f32,
    },
    /// Likewise: one over each run's root mean square.
    InverseRms {
        size: usize,
        epsilon: f32,
    },
    /// Of a gate and any up: `activation(gate) · up`.
    Gated(Activation),
    /// The slopes of that result, in the gate and in up.
    GateSlope(Activation),
    UpSlope(Activation),
    /// Of attention's operands, token by token. Queries, which are divided by the root of the head
    /// size, and keys are at their true size.
    Queries(Heads),
    Keys(Heads),
    Values(Heads),
    /// Of its queries and keys: the weights of the tile with this index, which are never scaled. The
    /// shape is that of one sequence's.
    Weights {
        tile: usize,
        shape: [usize; 3],
    },
}

impl<V: Copy> Saved<V> {
    pub fn new(kind: SavedKind, of: &[V]) -> Self {
        Self { kind, of: of.to_vec() }
    }

    pub fn try_map<W>(&self, map: impl Fn(V) -> Option<W>) -> Option<Saved<W>> {
        Some(Saved {
            kind: self.kind,
            of: self.of.iter().copied().map(map).collect::<Option<_>>()?,
        })
    }
}

impl Saved<Value> {
    /// What the lowering of `op` can use in place of its operands.
    pub fn useful_to(function: &Function, op: &Op) -> Vec<Self> {
        use SavedKind::*;
        let size_of = |gain| function.ty(gain).width();
        match *op {
            Op::RmsNorm { x, gain, epsilon } => {
                vec![Self::new(Unit { size: size_of(gain), epsilon }, &[x])]
            }
            Op::RmsNormGainGrad { x, size, epsilon, .. } => {
                vec![Self::new(Unit { size, epsilon }, &[x])]
            }
            Op::RmsNormInputGrad { x, gain, epsilon, .. } => {
                let size = size_of(gain);
                let kinds = [Unit { size, epsilon }, InverseRms { size, epsilon }];
                kinds.map(|kind| Self::new(kind, &[x])).into()
            }
            Op::Fused { kind, ref operands } => {
                kind.activation().iter().map(|&it| Self::new(Gated(it), operands)).collect()
            }
            Op::FusedGrad { kind, ref operands, .. } => {
                let slopes =
                    kind.activation().into_iter().flat_map(|it| [GateSlope(it), UpSlope(it)]);
                slopes.take(operands.len()).map(|kind| Self::new(kind, operands)).collect()
            }
            Op::Attention { q, k, v, heads } | Op::AttentionGrad { q, k, v, heads, .. } => {
                let parts = [(Queries(heads), q), (Keys(heads), k), (Values(heads), v)];
                parts.map(|(kind, of)| Self::new(kind, &[of])).into()
            }
            _ => Vec::new(),
        }
    }

    /// The weights of each tile, if `op` is attention or its gradient.
    pub fn weights_of(op: &Op, tiling: Tiling, seq: usize) -> Vec<Self> {
        let (Op::Attention { q, k, heads, .. } | Op::AttentionGrad { q, k, heads, .. }) = *op
        else {
            return Vec::new();
        };
        let tiles = tiling.tiles(seq, heads).into_iter().flatten();
        let shapes = tiles
            .map(|it| [it.heads.len(), it.tokens.len() * heads.group(), it.keys().tokens.len()]);
        shapes
            .enumerate()
            .map(|(tile, shape)| Self::new(SavedKind::Weights { tile, shape }, &[q, k]))
            .collect()
    }
}

impl SavedKind {
    /// Whether it has an activation's layout and meaning, so that a layer on the host can give it.
    pub fn is_activation(self) -> bool {
        matches!(self, Self::Unit { .. } | Self::Gated(_))
    }

    /// An activation with room for it, if its first value has `width` channels.
    pub fn room(self, width: usize, seq: usize) -> Type {
        Type::Activation(match self {
            Self::Weights { shape, .. } => shape.iter().product::<usize>().div_ceil(seq),
            Self::InverseRms { size, .. } => width / size,
            Self::Unit { .. } | Self::Gated(_) | Self::GateSlope(_) | Self::UpSlope(_) => width,
            Self::Queries(heads) | Self::Keys(heads) | Self::Values(heads) => {
                width / heads.size * padded(heads.size)
            }
        })
    }

    pub fn shape_and_span(self, width: usize, geometry: Geometry) -> (Shape, Span) {
        match self {
            Self::Weights { shape: [heads, rows, keys], .. } => {
                ([geometry.sequences, heads, rows, keys], Span::Rows)
            }
            Self::InverseRms { size, .. } => {
                ([1, width / size, 1, geometry.tokens()], Span::Columns)
            }
            Self::Unit { .. } | Self::Gated(_) | Self::GateSlope(_) | Self::UpSlope(_) => {
                (port_shape(Type::Activation(width), geometry), Span::Columns)
            }
            Self::Queries(heads) | Self::Keys(heads) | Self::Values(heads) => {
                (by_token_shape(width, heads, geometry), Span::Rows)
            }
        }
    }
}
