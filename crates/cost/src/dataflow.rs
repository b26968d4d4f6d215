//! A program as memory sees it: which ops do work, and which stored tensors each of them reads.
//!
//! A reshape only renames a tensor, so everything here looks through reshapes.

use anetrain_mil::Value;
use anetrain_mil::graph::{Graph, Op};

/// A constant up to this size is a setting of its op, such as a factor, and is not fetched.
const MAX_SETTING_BYTES: u64 = 64;

/// The tensors that a program stores, and who reads them.
pub(crate) struct Dataflow<'a> {
    graph: &'a Graph,
    uses: Vec<Uses>,
}

#[derive(Clone, Default)]
struct Uses {
    operands: Vec<Value>,
    readers: Vec<Value>,
    returned: bool,
}

impl<'a> Dataflow<'a> {
    pub fn new(graph: &'a Graph) -> Self {
        let mut flow = Self { graph, uses: vec![Uses::default(); graph.values.len()] };
        let mut stored_as: Vec<_> = graph.definitions().map(|(value, _)| value).collect();
        for (value, node) in graph.nodes().filter(|&(value, _)| !graph[value].constant) {
            if let Op::Reshape { x } = node.op {
                stored_as[value.index()] = stored_as[x.index()];
                continue;
            }
            for operand in &node.operands {
                flow.note_read(value, stored_as[operand.index()]);
            }
        }
        for output in &graph.outputs {
            flow.uses[stored_as[output.index()].index()].returned = true;
        }
        flow
    }

    fn note_read(&mut self, reader: Value, tensor: Value) {
        let is_setting = self.graph[tensor].constant && self.bytes(tensor) <= MAX_SETTING_BYTES;
        let is_noted = self.readers(tensor).last() == Some(&reader);
        if !is_setting && !is_noted {
            self.uses[tensor.index()].readers.push(reader);
            self.uses[reader.index()].operands.push(tensor);
        }
    }

    /// The number of values, which bounds every `Value::index`.
    pub fn value_count(&self) -> usize {
        self.uses.len()
    }

    /// The results of the ops that do work in a call, in order.
    pub fn results(&self) -> impl DoubleEndedIterator<Item = Value> {
        self.graph.nodes().map(|(value, _)| value).filter(|&value| self.op(value).is_some())
    }

    /// The op that works a value out in each call. Inputs, constants and reshapes have none.
    pub fn op(&self, value: Value) -> Option<&'a Op> {
        let op = &self.graph.node(value)?.op;
        (!self.graph[value].constant && !matches!(op, Op::Reshape { .. })).then_some(op)
    }

    /// The distinct tensors that the op of `result` reads.
    pub fn operands(&self, result: Value) -> &[Value] {
        &self.uses[result.index()].operands
    }

    /// The results of the ops that read a tensor.
    pub fn readers(&self, tensor: Value) -> &[Value] {
        &self.uses[tensor.index()].readers
    }

    pub fn is_output(&self, tensor: Value) -> bool {
        self.uses[tensor.index()].returned
    }

    /// Whether a tensor outlives the call, as inputs, constants and outputs do.
    pub fn is_external(&self, tensor: Value) -> bool {
        self.op(tensor).is_none() || self.is_output(tensor)
    }

    pub fn is_slice(&self, value: Value) -> bool {
        matches!(self.op(value), Some(Op::Slice { .. }))
    }

    pub fn shape(&self, value: Value) -> &'a [usize] {
        self.graph.shape(value)
    }

    pub fn elements(&self, value: Value) -> usize {
        self.graph[value].ty.elements()
    }

    pub fn bytes(&self, value: Value) -> u64 {
        (self.elements(value) as u64 * self.graph[value].ty.dtype.bits() as u64).div_ceil(8)
    }

    /// How many terms are summed into each element, if the value is the result of a product.
    pub fn contraction(&self, value: Value) -> Option<usize> {
        match *self.op(value)? {
            Op::Matmul { x, transpose_x, .. } => {
                self.shape(x).iter().nth_back(usize::from(transpose_x)).copied()
            }
            Op::Einsum { x, .. } => self.shape(x).last().copied(),
            Op::Conv { weight, .. } | Op::Linear { weight, .. } => {
                Some(self.shape(weight)[1..].iter().product())
            }
            _ => None,
        }
    }
}
