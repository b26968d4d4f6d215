//! What a lowered program takes and gives.

use std::fmt;
use std::ops::Range;

use anetrain_ir::{Rotation, Type};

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
    },
    /// `[1, 1, count · head, C]`: gives each of `count` heads an aligned place of its own.
    Spread {
        count: usize,
        size: usize,
    },
    /// `[B, blocks, 1, S]`: each key's place, as the queries of one block see it. The block's own keys
    /// count from 1. An earlier key has 0 if its example goes on into the block, and else -1.
    KeyPlaces {
        block: usize,
    },
    /// `[B, S, repeats, 1]`: the middle of the places that each query sees, and how far they reach.
    WindowCentres {
        block: usize,
        repeats: usize,
    },
    WindowRadii {
        block: usize,
        repeats: usize,
    },
    /// `[1, 1, S · repeats, length]`: one where a query must not see a key of a cache, else zero.
    CacheMask {
        length: usize,
        repeats: usize,
    },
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
                ([1, 1, padded(turn.rotation.head_size()), geometry.tokens()], Span::Columns)
            }
            Table::Turns(ref turn) => {
                ([1, 2, turn.rotation.head_size(), geometry.tokens()], Span::Columns)
            }
            Table::QuarterTurn { count, size } => {
                ([1, count, padded(size), padded(size)], Span::Whole)
            }
            Table::Spread { count, size } => {
                ([1, 1, count * padded(size), padded(count * size)], Span::Whole)
            }
            Table::KeyPlaces { block } => ([sequences, seq.div_ceil(block), 1, seq], Span::Rows),
            Table::WindowCentres { repeats, .. } | Table::WindowRadii { repeats, .. } => {
                ([sequences, seq, repeats, 1], Span::Rows)
            }
            Table::CacheMask { length, repeats } => ([1, 1, seq * repeats, length], Span::Rows),
        }
    }
}

impl fmt::Display for Lowered {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}\n{}", self.graph, self.scaling)
    }
}
