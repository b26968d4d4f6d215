//! What a lowered program takes and gives.

use std::fmt;
use std::ops::Range;

use anetrain_ir::{Heads, Rotation, Type};

use super::delta_rule::CHUNK;
use crate::buffer::rows_of;
use crate::graph::{Graph, Shape, matrix_shape, padded};
use crate::scaling::Scaling;

/// The tokens of one call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Geometry {
    pub sequences: usize,
    /// The padded length of each.
    pub seq: usize,
}

impl Geometry {
    pub fn tokens(self) -> usize {
        self.sequences * self.seq
    }
}

/// How a tensor divides among the sequences of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Span {
    /// The sequences lie side by side along the width.
    Columns,
    /// They lie one after another along the batch axis.
    Rows,
    /// An input is the same for all of them, and an output is the sum over them.
    Whole,
}

/// How RoPE turns its operand.
#[derive(Clone, Debug, PartialEq)]
pub struct Turn {
    pub rotation: Rotation,
    pub inverse: bool,
    /// Takes one from each cosine. fp16 holds that precisely for a small angle.
    pub less_one: bool,
}

impl Turn {
    pub fn new(rotation: &Rotation, inverse: bool) -> Self {
        Self { rotation: rotation.clone(), inverse, less_one: false }
    }
}

/// An input that the host computes from sizes and positions. Programs share them.
#[derive(Clone, Debug, PartialEq)]
pub enum Table {
    /// `[1, 1, head, T]`.
    Cosines(Turn),
    /// `[1, 1, head, T]`.
    Sines(Turn),
    /// `[1, 2, head, T]`: what each channel gives to the first and to the second of its pair.
    Turns(Turn),
    /// `[1, count, head, head]`: turns each pair of a head by a quarter (R21). Each head has a
    /// copy, as a product that broadcasts its left operand has no record (R57).
    QuarterTurn {
        count: usize,
        size: usize,
        pairs: usize,
    },
    /// `[1, 1, count · head, C]`: gives each of `count` heads an aligned place of its own.
    Spread {
        count: usize,
        size: usize,
    },
    /// `[B, blocks, 1, S]`: each key's place, as the queries of one block see it. The block's own keys
    /// count from 1. An earlier key has minus the number of queries that it is out of reach of, or
    /// minus `block` if its example does not go on into the block.
    KeyPlaces {
        block: usize,
        heads: Heads,
    },
    /// `[B, S, repeats, 1]`: the middle of the places that each query sees, and how far they reach.
    WindowCentres {
        heads: Heads,
        block: usize,
        repeats: usize,
    },
    WindowRadii {
        heads: Heads,
        block: usize,
        repeats: usize,
    },
    /// `[1, 1, S · group, length]`: one where a query must not see a key of a cache, else zero.
    CacheMask {
        length: usize,
        heads: Heads,
    },
    /// `[B, S, farthest, 1]`: for each distance from 1 on, whether the token that far back is in the same
    /// example. If `reversed`, the token that far ahead.
    Neighbours {
        farthest: usize,
        reversed: bool,
    },
    /// `[1, 1, 1, T]`: whether a token is the first of its example.
    ExampleStarts,
    /// `[1, 1, size, size]`.
    Identity {
        size: usize,
    },
    /// `[1, count, 1, 1]`.
    Ones {
        count: usize,
    },
    /// `[1, 1, chunk, chunk]`, for the delta rule.
    Chunk(ChunkMask),
}

/// Which elements of a square are one. The others are zero.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ChunkMask {
    Lower,
    StrictlyLower,
    StrictlyUpper,
    /// In each diagonal block of twice this size, the lower left quarter.
    BelowBlocks(usize),
}

/// Where an input's data comes from.
#[derive(Clone, Debug, PartialEq)]
pub enum Feed {
    /// The caller's operand with this index.
    Operand(usize),
    /// `[1, N, 1, T]`: each of the scaling's factors, repeated along a row.
    Factors,
    Table(Table),
}

#[derive(Clone, Debug)]
pub struct Input {
    pub feed: Feed,
    pub shape: Shape,
    pub span: Span,
    /// The true values that the self-check draws for an operand.
    pub probe: Range<f32>,
    /// How many rows, and how much of each, are not padding.
    pub extent: [usize; 2],
}

impl Input {
    pub fn new(feed: Feed, shape: Shape, span: Span) -> Self {
        Self { feed, shape, span, probe: 0.0..0.0, extent: [rows_of(shape), shape[3]] }
    }
}

/// A graph, with what the runtime must know to call it.
#[derive(Clone, Debug)]
pub struct Lowered {
    /// Its outputs are the results, then one for each amax output.
    pub graph: Graph,
    /// The operands come first. The graph need not read every one.
    pub inputs: Vec<Input>,
    /// For each output.
    pub spans: Vec<Span>,
    pub scaling: Scaling,
}

impl Lowered {
    pub fn result_shapes(&self) -> Vec<Shape> {
        self.graph.output_shapes()[..self.result_count()].to_vec()
    }

    pub fn amax_shapes(&self) -> Vec<Shape> {
        self.graph.output_shapes()[self.result_count()..].to_vec()
    }

    pub fn result_count(&self) -> usize {
        self.graph.outputs.len() - self.scaling.amax_count()
    }
}

/// The shape that a value of this type has at a port.
pub fn port_shape(ty: Type, geometry: Geometry) -> Shape {
    match ty {
        Type::Activation(width) => [1, padded(width), 1, geometry.tokens()],
        Type::Matrix(rows, columns) => matrix_shape(padded(rows), padded(columns)),
        Type::Vector(length) => [1, padded(length), 1, 1],
    }
}

impl Table {
    pub fn shape_and_span(&self, geometry: Geometry) -> (Shape, Span) {
        let Geometry { sequences, seq } = geometry;
        match *self {
            Table::Cosines(ref turn) | Table::Sines(ref turn) => {
                ([1, 1, padded(turn.rotation.head_size), geometry.tokens()], Span::Columns)
            }
            Table::Turns(ref turn) => {
                ([1, 2, turn.rotation.head_size, geometry.tokens()], Span::Columns)
            }
            Table::QuarterTurn { count, size, .. } => {
                ([1, count, padded(size), padded(size)], Span::Whole)
            }
            Table::Spread { count, size } => {
                ([1, 1, count * padded(size), padded(count * size)], Span::Whole)
            }
            Table::KeyPlaces { block, .. } => {
                ([sequences, seq.div_ceil(block), 1, seq], Span::Rows)
            }
            Table::WindowCentres { repeats, .. } | Table::WindowRadii { repeats, .. } => {
                ([sequences, seq, repeats, 1], Span::Rows)
            }
            Table::CacheMask { length, heads } => ([1, 1, seq * heads.group(), length], Span::Rows),
            Table::Neighbours { farthest, .. } => ([sequences, seq, farthest, 1], Span::Rows),
            Table::ExampleStarts => ([1, 1, 1, geometry.tokens()], Span::Columns),
            Table::Identity { size } => ([1, 1, size, size], Span::Whole),
            Table::Ones { count } => ([1, count, 1, 1], Span::Whole),
            Table::Chunk(_) => ([1, 1, CHUNK, CHUNK], Span::Whole),
        }
    }
}

impl fmt::Display for Lowered {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}\n{}", self.graph, self.scaling)
    }
}
