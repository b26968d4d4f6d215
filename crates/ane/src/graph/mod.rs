//! The fp16 dataflow graph between the IR and MIL, on which the passes work.
//!
//! Every tensor has rank 4. At a port, its last axis is 1 or a multiple of [`ALIGN`].

mod matrix;
mod stacking;

use std::fmt;
use std::sync::Arc;

use half::f16;

pub use matrix::{FULL_RATE_DEPTH, Matrices, Product, matrix_shape};

/// Port widths and contractions are padded to this many elements (R4, R14).
pub const ALIGN: usize = 32;

/// The longest axis, and the longest contraction, that every chip takes (R11, R12).
pub const MOST_ROWS: usize = 16384;

/// The largest magnitude that survives a slice of the last axis on M1 and M2 (R37).
pub const LARGEST_SLICED: f32 = 4094.0;

/// Batches, channels, height and width.
pub type Shape = [usize; 4];

/// `length`, rounded up to [`ALIGN`].
pub fn padded(length: usize) -> usize {
    length.next_multiple_of(ALIGN)
}

/// A node of one [`Graph`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(pub usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Binary {
    Add,
    Sub,
    Mul,
    Div,
    Pow,
    Maximum,
}

/// Data that is compiled into a program.
#[derive(Clone, Debug, PartialEq)]
pub enum Constant {
    Scalar(f32),
    Half(Arc<[f16]>),
    Int8 { codes: Arc<[i8]>, scale: f32 },
}

#[derive(Clone, Debug, PartialEq)]
pub enum Kind {
    /// The graph's input with this index.
    Input(usize),
    Constant(Constant),
    /// Elementwise, with broadcasting.
    Binary(Binary),
    Abs,
    Exp,
    /// To a lowest and a highest value.
    Clip(f32, f32),
    /// `1 + exp(x)`, or minus that.
    OnePlusExp {
        negated: bool,
    },
    /// `exp(x - y)`, where `y` broadcasts.
    ExpOfDifference,
    /// Of whole numbers, centres and radii: one where a number is outside the radius, else zero.
    Outside,
    Softmax(usize),
    Sum(Vec<usize>),
    Max(Vec<usize>),
    /// Which of the two operands are transposed.
    MatMul([bool; 2]),
    /// Activations `[1, in, 1, T]`, then a constant `[out, in, 1, 1]`.
    Conv,
    /// `quantize` to int8 and `dequantize` again, both at this scale.
    Requantize(f32),
    Reshape,
    Transpose([usize; 4]),
    /// Starts here, and has the node's shape.
    Slice([usize; 4]),
    /// Joins its arguments along an axis.
    Concat(usize),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub kind: Kind,
    pub args: Vec<Id>,
    pub shape: Shape,
}

/// Nodes in an order in which each follows its arguments. Equal nodes are stored once.
#[derive(Clone, Debug, Default)]
pub struct Graph {
    pub nodes: Vec<Node>,
    pub outputs: Vec<Id>,
    /// See [`Graph::stop_sharing`].
    shared_from: usize,
}

impl Graph {
    pub fn push(&mut self, kind: Kind, args: &[Id], shape: Shape) -> Id {
        let node = Node { kind, args: args.to_vec(), shape };
        let earliest = args.iter().max().map_or(0, |id| id.0.max(self.shared_from));
        let equal = self.nodes[earliest..].iter().position(|other| *other == node);
        Id(equal.map(|offset| earliest + offset).unwrap_or_else(|| {
            self.nodes.push(node);
            self.nodes.len() - 1
        }))
    }

    /// Later ops compute their results afresh, so that those of equal ops so far need not stay alive.
    pub fn stop_sharing(&mut self) {
        self.shared_from = self.nodes.len();
    }

    pub fn node(&self, id: Id) -> &Node {
        &self.nodes[id.0]
    }

    pub fn shape(&self, id: Id) -> Shape {
        self.node(id).shape
    }

    pub fn scalar(&mut self, value: f32) -> Id {
        self.push(Kind::Constant(Constant::Scalar(value)), &[], [1; 4])
    }

    pub fn binary(&mut self, op: Binary, a: Id, b: Id) -> Id {
        let shape = std::array::from_fn(|axis| self.shape(a)[axis].max(self.shape(b)[axis]));
        self.push(Kind::Binary(op), &[a, b], shape)
    }

    pub fn with_scalar(&mut self, op: Binary, x: Id, value: f32) -> Id {
        let value = self.scalar(value);
        self.binary(op, x, value)
    }

    pub fn add(&mut self, a: Id, b: Id) -> Id {
        self.binary(Binary::Add, a, b)
    }

    pub fn sub(&mut self, a: Id, b: Id) -> Id {
        self.binary(Binary::Sub, a, b)
    }

    pub fn mul(&mut self, a: Id, b: Id) -> Id {
        self.binary(Binary::Mul, a, b)
    }

    /// `earlier op next`, or `next` alone.
    pub fn join_with(&mut self, op: Binary, earlier: Option<Id>, next: Id) -> Id {
        earlier.map_or(next, |earlier| self.binary(op, earlier, next))
    }

    /// Joins at least one tensor by `op`, from left to right.
    pub fn fold(&mut self, op: Binary, all: &[Id]) -> Id {
        all[1..].iter().fold(all[0], |earlier, &next| self.binary(op, earlier, next))
    }

    /// An op whose result has the shape of its one argument.
    pub fn map(&mut self, kind: Kind, x: Id) -> Id {
        self.push(kind, &[x], self.shape(x))
    }

    pub fn sum(&mut self, x: Id, axes: &[usize]) -> Id {
        self.reduce(Kind::Sum, x, axes)
    }

    pub fn max(&mut self, x: Id, axes: &[usize]) -> Id {
        self.reduce(Kind::Max, x, axes)
    }

    /// The largest magnitude along `axes`.
    pub fn amax(&mut self, x: Id, axes: &[usize]) -> Id {
        let magnitudes = self.map(Kind::Abs, x);
        self.max(magnitudes, axes)
    }

    fn reduce(&mut self, kind: fn(Vec<usize>) -> Kind, x: Id, axes: &[usize]) -> Id {
        let mut shape = self.shape(x);
        let axes: Vec<usize> = axes.iter().copied().filter(|&axis| shape[axis] > 1).collect();
        axes.iter().for_each(|&axis| shape[axis] = 1);
        if axes.is_empty() { x } else { self.push(kind(axes), &[x], shape) }
    }

    pub fn matmul(&mut self, a: Id, b: Id, transposed: [bool; 2]) -> Id {
        let (left, right) = (self.shape(a), self.shape(b));
        let rows = left[2 + usize::from(transposed[0])];
        let columns = right[3 - usize::from(transposed[1])];
        let shape = [left[0].max(right[0]), left[1].max(right[1]), rows, columns];
        self.push(Kind::MatMul(transposed), &[a, b], shape)
    }

    pub fn reshape(&mut self, x: Id, shape: Shape) -> Id {
        let source = if self.node(x).kind == Kind::Reshape { self.node(x).args[0] } else { x };
        let is_same = self.shape(source) == shape;
        if is_same { source } else { self.push(Kind::Reshape, &[source], shape) }
    }

    pub fn transpose(&mut self, x: Id, order: [usize; 4]) -> Id {
        self.push(Kind::Transpose(order), &[x], order.map(|axis| self.shape(x)[axis]))
    }

    pub fn slice(&mut self, x: Id, begin: [usize; 4], shape: Shape) -> Id {
        if self.shape(x) == shape { x } else { self.push(Kind::Slice(begin), &[x], shape) }
    }

    pub fn concat(&mut self, parts: &[Id], axis: usize) -> Id {
        let mut shape = self.shape(parts[0]);
        shape[axis] = parts.iter().map(|&part| self.shape(part)[axis]).sum();
        if let [only] = *parts { only } else { self.push(Kind::Concat(axis), parts, shape) }
    }

    /// A copy with only what `outputs` need, so no dead op reaches the compiler (R25).
    ///
    /// The copy starts at the nodes for which `is_cut` holds, and at inputs. `start` makes their
    /// stand-ins in the new graph, in the order of this one.
    pub fn copy(
        &self,
        outputs: &[Id],
        is_cut: impl Fn(Id) -> bool,
        mut start: impl FnMut(&mut Graph, Id) -> Id,
    ) -> Graph {
        let starts = |id: Id| is_cut(id) || matches!(self.node(id).kind, Kind::Input(_));
        let mut needed = vec![false; self.nodes.len()];
        outputs.iter().for_each(|id| needed[id.0] = true);
        for index in (0..self.nodes.len()).rev() {
            if needed[index] && !starts(Id(index)) {
                self.nodes[index].args.iter().for_each(|arg| needed[arg.0] = true);
            }
        }
        let mut copy = Graph::default();
        let mut renamed = vec![Id(0); self.nodes.len()];
        for (index, node) in self.nodes.iter().enumerate().filter(|(index, _)| needed[*index]) {
            renamed[index] = if starts(Id(index)) {
                start(&mut copy, Id(index))
            } else {
                let args = node.args.iter().map(|arg| renamed[arg.0]).collect();
                copy.nodes.push(Node { args, ..node.clone() });
                Id(copy.nodes.len() - 1)
            };
        }
        copy.outputs = outputs.iter().map(|id| renamed[id.0]).collect();
        copy
    }

    /// The shape of each input, for a graph whose inputs are numbered in order with no gap.
    pub fn input_shapes(&self) -> Vec<Shape> {
        let inputs = self.nodes.iter().filter(|node| matches!(node.kind, Kind::Input(_)));
        inputs.map(|node| node.shape).collect()
    }

    pub fn output_shapes(&self) -> Vec<Shape> {
        self.outputs.iter().map(|&id| self.shape(id)).collect()
    }

    /// Multiplies and adds in the graph's products, padding included.
    pub fn flops(&self) -> u64 {
        let depth = |node: &Node| match node.kind {
            Kind::MatMul([transposed, _]) => self.shape(node.args[0])[3 - usize::from(transposed)],
            Kind::Conv => self.shape(node.args[0])[1],
            _ => 0,
        };
        let flops = |node: &Node| 2 * (depth(node) * node.shape.iter().product::<usize>()) as u64;
        self.nodes.iter().map(flops).sum()
    }
}

impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = |ids: &[Id]| ids.iter().map(|id| format!(" %{}", id.0)).collect::<String>();
        for (index, Node { kind, args, shape }) in self.nodes.iter().enumerate() {
            write!(f, "%{index}: {shape:?} = ")?;
            match kind {
                Kind::Constant(Constant::Half(_) | Constant::Int8 { .. }) => writeln!(f, "Data")?,
                kind => writeln!(f, "{kind:?}{}", list(args))?,
            }
        }
        writeln!(f, "return{}", list(&self.outputs))
    }
}
