//! Straight-line functions, and the verifier that every node passes on its way in.
//!
//! A [`Function`] cannot be ill-formed: each value is defined once and before its uses, and each
//! op's operands have the types that it needs.

use crate::{DeltaHeads, Error, Heads, Op, Result};

/// A tensor in one [`Function`], defined exactly once. Prints as `%7`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Value(u32);

impl Value {
    /// The value's place in a table of [`Function::value_count`] entries. Inputs come first.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// The shape of a value. The number of tokens is left open until a device loads the program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Type {
    /// `[tokens, width]`.
    Activation(usize),
    /// `[rows, columns]`: a weight, or its gradient.
    Matrix(usize, usize),
    /// `[length]`: a gain, a bias or a scale, or its gradient.
    Vector(usize),
}

impl Type {
    /// Rows and columns in row-major order. A vector is one row.
    pub fn dims(self, tokens: usize) -> (usize, usize) {
        match self {
            Type::Activation(width) => (tokens, width),
            Type::Matrix(rows, columns) => (rows, columns),
            Type::Vector(length) => (1, length),
        }
    }

    /// The number of elements.
    pub fn elements(self, tokens: usize) -> usize {
        let (rows, columns) = self.dims(tokens);
        rows * columns
    }

    /// The length of the last axis.
    pub fn width(self) -> usize {
        self.dims(0).1
    }

    /// Whether the value has a row for each token.
    pub fn is_activation(self) -> bool {
        matches!(self, Type::Activation(_))
    }
}

/// One op and the values that it defines.
#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    /// What is computed.
    pub op: Op,
    /// One value, except for the gradients of attention, the delta rule and fused ops.
    pub results: Vec<Value>,
}

/// A named list of nodes, with inputs and outputs.
#[derive(Clone, Debug, PartialEq)]
pub struct Function {
    name: String,
    types: Vec<Type>,
    inputs: Vec<Value>,
    nodes: Vec<Node>,
    outputs: Vec<Value>,
}

impl Function {
    /// A function with these inputs and no nodes yet.
    pub fn new(name: impl Into<String>, inputs: &[Type]) -> Self {
        let (types, inputs) = (inputs.to_vec(), (0..inputs.len() as u32).map(Value).collect());
        Self { name: name.into(), types, inputs, nodes: Vec::new(), outputs: Vec::new() }
    }

    /// The function of one op on two inputs, whose types must fit it.
    pub fn binary(name: &str, inputs: [Type; 2], op: impl FnOnce(Value, Value) -> Op) -> Self {
        let mut function = Self::new(name, &inputs);
        function.outputs = function.push(op(Value(0), Value(1))).expect("the types fit the op");
        function
    }

    /// Verifies `op`, appends it and returns its results.
    pub fn push(&mut self, op: Op) -> Result<Vec<Value>> {
        let operands = op.operands();
        if let Some(unknown) = operands.iter().find(|value| value.index() >= self.types.len()) {
            let (function, op) = (&self.name, op.name());
            return Err(Error::Invalid(format!(
                "{op} in {function} reads {unknown}, which is not defined"
            )));
        }
        let operands = self.types_of(&operands);
        let Some(types) = self.result_types(&op, &operands) else {
            let shapes: Vec<String> = operands.iter().map(Type::to_string).collect();
            let (function, shapes) = (&self.name, shapes.join(" and "));
            return Err(Error::Invalid(format!("in {function}, `{op}` cannot take {shapes}")));
        };
        let first = self.types.len() as u32;
        let results: Vec<Value> = (first..first + types.len() as u32).map(Value).collect();
        self.types.extend(types);
        self.nodes.push(Node { op, results: results.clone() });
        Ok(results)
    }

    /// Appends the nodes of `callee`, reading `arguments` for its inputs, and returns its outputs.
    ///
    /// # Panics
    /// If the arguments do not have the types of those inputs.
    pub fn inline(&mut self, callee: &Function, arguments: &[Value]) -> Vec<Value> {
        let mut values = arguments.to_vec();
        for node in &callee.nodes {
            let op = node.op.map_operands(|value| values[value.index()]);
            values.extend(self.push(op).expect("the node was verified in the callee"));
        }
        callee.outputs.iter().map(|output| values[output.index()]).collect()
    }

    /// Gives a node another op, which must read only earlier values and give the same types.
    pub(crate) fn replace(&mut self, node: usize, op: Op) {
        self.nodes[node].op = op;
    }

    /// A function that computes `outputs` from `inputs`, which may be any of this one's values.
    /// Nodes that the outputs do not need are left out.
    ///
    /// # Panics
    /// If an output depends on an input of this function that `inputs` leaves out.
    pub fn extract(&self, name: impl Into<String>, inputs: &[Value], outputs: &[Value]) -> Self {
        let mut part = Self::new(name, &self.types_of(inputs));
        let mut renamed = vec![None; self.types.len()];
        for (old, &new) in inputs.iter().zip(&part.inputs) {
            renamed[old.index()] = Some(new);
        }
        for node in self.nodes_needed(outputs, |value| inputs.contains(&value)) {
            let op = node.op.map_operands(|old| renamed[old.index()].expect("an extracted input"));
            let results = part.push(op).expect("the node was verified in the whole function");
            for (old, new) in node.results.iter().zip(results) {
                renamed[old.index()].get_or_insert(new);
            }
        }
        part.outputs =
            outputs.iter().map(|old| renamed[old.index()].expect("an extracted output")).collect();
        part
    }

    /// The inputs that a value depends on.
    pub fn inputs_of(&self, value: Value) -> Vec<Value> {
        let nodes = self.nodes_needed(&[value], |_| false);
        let read: Vec<Value> = nodes.iter().flat_map(|node| node.op.operands()).collect();
        let inputs = self.inputs.iter().copied();
        inputs.filter(|input| *input == value || read.contains(input)).collect()
    }

    /// The nodes, in order, that compute `outputs` from the values that are `given`.
    pub fn nodes_needed(&self, outputs: &[Value], given: impl Fn(Value) -> bool) -> Vec<&Node> {
        let mut needed = vec![false; self.types.len()];
        outputs.iter().for_each(|value| needed[value.index()] = true);
        let mut nodes = Vec::new();
        for node in self.nodes.iter().rev() {
            if node.results.iter().any(|&value| needed[value.index()] && !given(value)) {
                node.op.operands().iter().for_each(|value| needed[value.index()] = true);
                nodes.push(node);
            }
        }
        nodes.reverse();
        nodes
    }

    /// The name, for messages and plans.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The inputs, whose indices count from 0.
    pub fn inputs(&self) -> &[Value] {
        &self.inputs
    }

    /// The nodes, each after those that it reads.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// The outputs. One may be an input, or appear twice.
    pub fn outputs(&self) -> &[Value] {
        &self.outputs
    }

    /// The type of a value of this function.
    pub fn ty(&self, value: Value) -> Type {
        self.types[value.index()]
    }

    /// The type of each of these values.
    pub fn types_of(&self, values: &[Value]) -> Vec<Type> {
        values.iter().map(|&value| self.ty(value)).collect()
    }

    /// The op that defines a value, unless that is an input.
    pub fn maker(&self, value: Value) -> Option<&Op> {
        self.nodes.iter().find(|node| node.results.contains(&value)).map(|node| &node.op)
    }

    /// How often a value is an operand or an output.
    pub fn use_count(&self, value: Value) -> usize {
        let operands = self.nodes.iter().flat_map(|node| node.op.operands());
        operands.chain(self.outputs.iter().copied()).filter(|&used| used == value).count()
    }

    /// The number of inputs and results.
    pub fn value_count(&self) -> usize {
        self.types.len()
    }

    /// Multiplies and adds in the function's products, for `tokens` tokens in rows of `seq`.
    /// Attention counts only the scores that its mask keeps.
    pub fn flops(&self, tokens: usize, seq: usize) -> u64 {
        let elements = |value| self.ty(value).elements(tokens) as u64;
        // Twice the keys that a query sees on average.
        let keys = |heads: Heads| {
            let window = heads.window.map_or(seq, |window| window.min(seq));
            (2 * window - window * window / seq.max(1)) as u64
        };
        let of_node = |node: &Node| match node.op {
            Op::MatMul { a, .. } => 2 * elements(a) * self.ty(node.results[0]).width() as u64,
            Op::Fused { .. } | Op::FusedGrad { .. } => {
                self.decomposition(&node.op).map_or(0, |parts| parts.flops(tokens, seq))
            }
            Op::Attention { q, heads, .. } => 2 * elements(q) * keys(heads),
            Op::AttentionGrad { q, heads, .. } => 4 * elements(q) * keys(heads),
            Op::DeltaRule { heads, .. } => 6 * (tokens * heads.state_elements()) as u64,
            Op::DeltaRuleGrad { heads, .. } => 12 * (tokens * heads.state_elements()) as u64,
            Op::ScaleBy { .. } | Op::Conv { .. } | Op::ConvWeightGrad { .. } => 0,
            Op::Add(..) | Op::Mul(..) | Op::Scale { .. } | Op::AddBias { .. } | Op::Glu { .. } => 0,
            Op::RmsNorm { .. } | Op::RmsNormInputGrad { .. } | Op::RmsNormGainGrad { .. } => 0,
            Op::Rope { .. } | Op::FakeQuant { .. } | Op::SumTokens(..) => 0,
        };
        self.nodes.iter().map(of_node).sum()
    }

    /// The types of `op`'s results, or `None` if it cannot take these operands.
    fn result_types(&self, op: &Op, operands: &[Type]) -> Option<Vec<Type>> {
        use Type::{Activation, Matrix, Vector};
        let activation = |i: usize| operands[i].is_activation().then(|| operands[i].width());
        // An operand's rows and columns in a product. `None` stands for the number of tokens.
        let axes = |i: usize, transposed: bool| {
            let (rows, columns) = match operands[i] {
                Activation(width) => (None, Some(width)),
                Matrix(rows, columns) => (Some(rows), Some(columns)),
                Vector(_) => return None,
            };
            Some(if transposed { (columns, rows) } else { (rows, columns) })
        };
        let vector =
            |i: usize| (operands[i] == Vector(operands[i].width())).then(|| operands[i].width());
        let divides = |part: usize, whole: usize| part > 0 && whole.is_multiple_of(part);
        let attends = |heads: Heads, first: usize| {
            let (query, key_value) = (heads.query * heads.size, heads.key_value * heads.size);
            divides(heads.key_value, heads.query)
                && heads.window != Some(0)
                && operands[first..first + 3] == [query, key_value, key_value].map(Activation)
        };
        let follows_rule = |heads: DeltaHeads, first: usize| {
            divides(heads.key, heads.value) && operands[first..] == heads.widths().map(Activation)
        };
        let first = *operands.first()?;
        let all_equal = operands.iter().all(|&ty| ty == first);
        let (legal, results) = match *op {
            Op::Add(..) | Op::Mul(..) => (all_equal, vec![first]),
            Op::Scale { factor, .. } => (factor.is_finite(), vec![first]),
            Op::AddBias { .. } => (activation(0)? == vector(1)?, vec![first]),
            Op::Glu { .. } => (first.is_activation() && all_equal, vec![first]),
            Op::MatMul { transpose_a, transpose_b, .. } => {
                let (rows, depth) = axes(0, transpose_a)?;
                let (b_depth, Some(columns)) = axes(1, transpose_b)? else { return None };
                let result = rows.map_or(Activation(columns), |rows| Matrix(rows, columns));
                (depth == b_depth, vec![result])
            }
            Op::RmsNorm { epsilon, .. } => {
                (epsilon > 0.0 && divides(vector(1)?, activation(0)?), vec![first])
            }
            Op::Rope { ref rotation, .. } => {
                let has_pairs = (1..=rotation.head_size / 2).contains(&rotation.pairs());
                (has_pairs && divides(rotation.head_size, activation(0)?), vec![first])
            }
            Op::ScaleBy { .. } => (first.is_activation() && vector(1)? == 1, vec![first]),
            Op::Conv { .. } => {
                (operands[1] == Matrix(activation(0)?, operands[1].width()), vec![first])
            }
            Op::DeltaRule { heads, .. } => (follows_rule(heads, 0), vec![operands[2]]),
            Op::Attention { heads, .. } => (attends(heads, 0), vec![first]),
            Op::FakeQuant { .. } => (vector(0).is_none() && vector(1)? == 1, vec![first]),

            Op::SumTokens(..) => (true, vec![Vector(activation(0)?)]),
            Op::RmsNormInputGrad { .. } => {
                (first == operands[1] && divides(vector(2)?, activation(0)?), vec![first])
            }
            Op::RmsNormGainGrad { size, .. } => {
                (all_equal && divides(size, activation(0)?), vec![Vector(size)])
            }
            Op::ConvWeightGrad { taps, .. } => (all_equal, vec![Matrix(activation(0)?, taps)]),
            Op::DeltaRuleGrad { heads, .. } => {
                (follows_rule(heads, 1) && first == operands[3], operands[1..].to_vec())
            }
            Op::AttentionGrad { heads, .. } => (
                attends(heads, 1) && first == operands[1] && first == operands[4],
                operands[1..4].to_vec(),
            ),
            Op::Fused { .. } | Op::FusedGrad { .. } => {
                let parts = self.decomposition(op)?;
                (true, parts.types_of(parts.outputs()))
            }
        };
        legal.then_some(results)
    }
}
