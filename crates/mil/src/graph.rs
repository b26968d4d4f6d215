//! What a well-typed program means: names resolved, arguments decoded, one result a node.
//!
//! Ops that differ only in spelling share a variant. Axes are never negative.

use std::ops::Index;

use crate::{Data, Literal, Name, Span, Type};

/// A tensor in one [`Graph`] or [`crate::Builder`], defined exactly once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value(pub(crate) usize);

impl Value {
    /// Its position in [`Graph::values`].
    pub fn index(self) -> usize {
        self.0
    }
}

/// A program that passed the type check.
#[derive(Clone, Debug, Default)]
pub struct Graph {
    /// Every value, each after those that it is computed from.
    pub values: Vec<Definition>,
    /// The input ports, as declared.
    pub inputs: Vec<Value>,
    /// The output ports, as returned.
    pub outputs: Vec<Value>,
}

/// A value with its name, type and origin.
#[derive(Clone, Debug)]
pub struct Definition {
    /// The variable; for a literal written in place, the argument's key.
    pub name: Name,
    /// Its type.
    pub ty: Type,
    /// The place of the type.
    pub type_span: Span,
    /// Where it comes from.
    pub origin: Origin,
    /// Whether it is known at compile time: a literal, or the result of a `constexpr_` op.
    pub constant: bool,
}

/// Where a value comes from.
#[derive(Clone, Debug)]
pub enum Origin {
    /// An input port.
    Input,
    /// A `const`, or a literal written in place.
    Literal(Literal),
    /// An op.
    Node(Node),
}

/// An op applied to operands.
#[derive(Clone, Debug)]
pub struct Node {
    /// The op as the text spells it.
    pub spelling: Name,
    /// What it computes.
    pub op: Op,
    /// Every tensor that `op` names.
    pub operands: Vec<Value>,
}

impl Graph {
    /// Every value with its definition, in order.
    pub fn definitions(&self) -> impl DoubleEndedIterator<Item = (Value, &Definition)> {
        self.values.iter().enumerate().map(|(index, definition)| (Value(index), definition))
    }

    /// Every computed value with its node, in order.
    pub fn nodes(&self) -> impl DoubleEndedIterator<Item = (Value, &Node)> {
        self.definitions().filter_map(|(value, _)| Some((value, self.node(value)?)))
    }

    /// The node that computes a value, if any does.
    pub fn node(&self, value: Value) -> Option<&Node> {
        if let Origin::Node(node) = &self[value].origin { Some(node) } else { None }
    }

    /// A value's elements, if it is a literal.
    pub fn data(&self, value: Value) -> Option<&Data> {
        if let Origin::Literal(literal) = &self[value].origin { Some(&literal.data) } else { None }
    }

    /// The sizes of a value's axes.
    pub fn shape(&self, value: Value) -> &[usize] {
        &self[value].ty.shape
    }

    /// For each value, whether an output needs its elements.
    pub fn live(&self) -> Vec<bool> {
        let mut live = vec![false; self.values.len()];
        self.outputs.iter().for_each(|output| live[output.0] = true);
        for (value, node) in self.nodes().rev() {
            if live[value.0] {
                node.operands.iter().for_each(|operand| live[operand.0] = true);
            }
        }
        live
    }
}

impl Index<Value> for Graph {
    type Output = Definition;

    fn index(&self, value: Value) -> &Definition {
        &self.values[value.0]
    }
}

/// What a node computes. Its result's shape is in its [`Definition`].
#[derive(Clone, Debug, PartialEq)]
#[expect(missing_docs, reason = "the fields are named as MIL's arguments are")]
pub enum Op {
    /// A function of each element.
    Unary { function: Unary, x: Value },
    /// A function of each pair of elements, with broadcasting.
    Binary { function: Binary, x: Value, y: Value },
    /// `a` where `cond` holds and `b` elsewhere, with broadcasting.
    Select { cond: Value, a: Value, b: Value },
    /// The same numbers in the result's type.
    Cast { x: Value },
    /// Folds the axes that `reduced` marks.
    Reduce { function: Reduction, x: Value, reduced: Vec<bool> },
    /// Normalises along one axis.
    Softmax { x: Value, axis: usize },
    /// Normalises over the axes that `reduced` marks.
    LayerNorm {
        x: Value,
        reduced: Vec<bool>,
        gamma: Option<Value>,
        beta: Option<Value>,
        epsilon: f32,
    },
    /// `x / sqrt(Σ x² + epsilon)`, summing over the last three axes.
    L2Norm { x: Value, epsilon: f32 },
    /// The largest element under each position of a kernel, on `[N, C, H, W]`.
    MaxPool { x: Value, kernel: [usize; 2], window: Window },
    /// `[.., C, H, K]` with `[.., K, H, W]` gives `[.., C, H, W]`, the one equation that MIL has.
    Einsum { x: Value, y: Value },
    /// A product over the last two axes. The others broadcast.
    Matmul { x: Value, y: Value, transpose_x: bool, transpose_y: bool },
    /// `x · weightᵀ + bias`.
    Linear { x: Value, weight: Value, bias: Option<Value> },
    /// A convolution of `[N, C, H, W]` with `[O, C / groups, KH, KW]`.
    Conv { x: Value, weight: Value, bias: Option<Value>, window: Window },
    /// `softmax(query · keyᵀ / √D + mask) · value`. A `bool` mask is true where a key counts.
    Attention { query: Value, key: Value, value: Value, mask: Option<Value> },
    /// The same elements in the same order: also `identity`, `squeeze` and `expand_dims`.
    Reshape { x: Value },
    /// Axis `i` of the result is axis `perm[i]` of `x`.
    Transpose { x: Value, perm: Vec<usize> },
    /// One run of indices for each axis of `x`: also `reverse`, and each result of `split`.
    Slice { x: Value, runs: Vec<Run> },
    /// `x` repeated whole along each axis.
    Tile { x: Value },
    /// The slices of `x` along `axis` that `indices` names. Only Core ML can run it (R24).
    Gather { x: Value, indices: Value, axis: usize },
    /// Joins values along an axis of the result: also `stack`.
    Concat { values: Vec<Value>, axis: usize, interleave: bool },
    /// `round(x / scale) + zero_point`, clamped to the result's type.
    Quantize(Affine),
    /// `(x - zero_point) · scale`: also the `constexpr_` ops of that form.
    Dequantize(Affine),
    /// Looks each index up in the table of its block. `lut` is `[blocks.., entries, 1]`.
    Lookup { indices: Value, lut: Value },
    /// Puts `nonzero_data` where `mask` is set, and zero elsewhere.
    Scatter { mask: Value, nonzero_data: Value },
}

/// The functions of one element.
#[derive(Clone, Copy, Debug, PartialEq, strum::EnumString)]
#[strum(serialize_all = "snake_case")]
#[expect(missing_docs, reason = "the names are MIL's")]
pub enum Unary {
    Abs,
    Atan,
    Ceil,
    Clip { low: f32, high: f32 },
    Cos,
    Erf,
    Exp,
    Exp2,
    Floor,
    Gelu,
    GeluSigmoid,
    GeluTanh,
    Inverse { epsilon: f32 },
    LeakyRelu { alpha: f32 },
    Log { epsilon: f32 },
    Relu,
    Relu6,
    Round,
    Rsqrt { epsilon: f32 },
    Sigmoid,
    Sign,
    Silu,
    Sin,
    Softplus,
    Softsign,
    Sqrt,
    Square,
    Tanh,
}

/// The functions of two elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString)]
#[strum(serialize_all = "snake_case")]
#[expect(missing_docs, reason = "the names are MIL's")]
pub enum Binary {
    Add,
    Sub,
    Mul,
    RealDiv,
    Pow,
    Maximum,
    Minimum,
    Equal,
    NotEqual,
    Less,
    LessEqual,
    Greater,
    GreaterEqual,
}

/// The ways to fold an axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString)]
#[strum(serialize_all = "snake_case")]
#[expect(missing_docs, reason = "the names are MIL's")]
pub enum Reduction {
    Sum,
    Mean,
    Max,
    Min,
    SumSquare,
    L1Norm,
    L2Norm,
    LogSumExp,
}

/// The indices `start + i · step` for `i` below `count`, all inside their axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    /// The first index.
    pub start: usize,
    /// From one index to the next.
    pub step: isize,
    /// How many.
    pub count: usize,
}

/// How a convolution's kernel moves, along the height and then the width.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    /// From one position to the next.
    pub strides: [usize; 2],
    /// From one tap to the next.
    pub dilations: [usize; 2],
    /// The zeros before the first element.
    pub pad: [usize; 2],
    /// Into how many independent parts the channels fall.
    pub groups: usize,
}

/// The map between numbers and integer codes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Affine {
    /// The numbers to quantise, or the codes.
    pub x: Value,
    /// One number, or one for each block.
    pub scale: Value,
    /// One number, or one for each block. Zero if absent.
    pub zero_point: Option<Value>,
    /// Into how many equal blocks each axis of `x` falls.
    pub blocks: Vec<usize>,
}
