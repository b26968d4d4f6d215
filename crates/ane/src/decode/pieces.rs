//! Cuts a whole model at the ops in which tokens meet.

use std::ops::Range;

use anetrain_ir::{
    Callee, DeltaHeads, Function, Heads, Op, ParamId, Program, Rotation, Schedule, Step, Value,
    ValueId,
};

use crate::lower::decompose;

/// What to run for a chunk of tokens. Values are those of the inlined model.
pub struct CutModel {
    /// Each input, with the table that its rows come from. The embedding is first.
    pub lookups: Vec<(Value, ParamId)>,
    pub output: Value,
    pub pieces: Vec<Piece>,
    /// Each distinct shape of attention.
    pub head_shapes: Vec<Heads>,
}

pub enum Piece {
    /// All that lies between two cuts. `function` takes `inputs`, then `params`.
    Weighted {
        name: String,
        function: Function,
        inputs: Vec<Value>,
        params: Vec<ParamId>,
        outputs: Vec<Value>,
    },
    /// `shape` is an index into [`CutModel::head_shapes`]. With `biases`, the queries and keys among
    /// the `operands` have had neither their bias nor RoPE.
    Attention {
        name: String,
        shape: usize,
        operands: [Value; 3],
        biases: Option<[BiasAndRope; 2]>,
        output: Value,
    },
    /// `weight` computes the convolution's taps from `params`.
    Conv {
        x: Value,
        weight: Function,
        params: Vec<ParamId>,
        output: Value,
    },
    DeltaRule {
        operands: [Value; 6],
        heads: DeltaHeads,
        output: Value,
    },
}

/// What the host does to queries or keys, since fp16 would lose them beside a large bias.
pub struct BiasAndRope {
    pub bias: ParamId,
    pub rotation: Rotation,
}

/// If an attention op's queries and keys each get a bias and then RoPE, returns its operands from before
/// those steps, and the steps themselves. `operands` are the values of the schedule that `model` takes.
fn before_biases(
    model: &Function,
    operands: &[ValueId],
    attention: &Op,
) -> Option<([Value; 3], [BiasAndRope; 2])> {
    let &Op::Attention { q, k, v, .. } = attention else { return None };
    let undo = |value| {
        let Op::Rope { x, rotation, inverse: false } = model.maker(value)? else { return None };
        let &Op::AddBias { x, bias } = model.maker(*x)? else { return None };
        Some((
            x,
            BiasAndRope { bias: ParamId(*operands.get(bias.index())?), rotation: rotation.clone() },
        ))
    };
    let ((q, of_queries), (k, of_keys)) = (undo(q)?, undo(k)?);
    Some(([q, k, v], [of_queries, of_keys]))
}

impl CutModel {
    pub fn new(program: &Program) -> Self {
        let schedule = Schedule::forward(program).map_functions(decompose);
        let callees = schedule.steps.iter().filter_map(|step| step.callee());
        let nodes_of = |callee: &Callee| {
            vec![callee.name.clone(); schedule.functions[callee.function].nodes().len()]
        };
        let layer_of_node: Vec<String> = callees.flat_map(nodes_of).collect();
        let joined = schedule.join(1, "decode");
        let (model, operands) = (&joined.functions[0], &joined.steps[joined.first_call()].operands);
        let part = |nodes| part(model, operands, &layer_of_node, nodes);
        let lookup = |step: &Step| {
            let input = operands.iter().position(|&operand| operand == step.results[0]);
            (model.inputs()[input.expect("a layer reads it")], ParamId(step.operands[0]))
        };
        let lookups = joined.steps[..joined.first_call()].iter().map(lookup).collect();
        let mut cut = Self {
            lookups,
            output: model.outputs()[0],
            pieces: Vec::new(),
            head_shapes: Vec::new(),
        };
        let mut start = 0;
        for (index, node) in model.nodes().iter().enumerate() {
            let output = node.results[0];
            let piece = match node.op {
                Op::Attention { q, k, v, heads } => {
                    let (name, shape) = (layer_of_node[index].clone(), cut.shape(heads));
                    let (unbiased, biases) = before_biases(model, operands, &node.op).unzip();
                    Piece::Attention {
                        name,
                        shape,
                        operands: unbiased.unwrap_or([q, k, v]),
                        biases,
                        output,
                    }
                }
                Op::Conv { x, weight, .. } => {
                    let inputs = model.inputs_of(weight);
                    let params =
                        inputs.iter().map(|input| ParamId(operands[input.index()])).collect();
                    Piece::Conv {
                        x,
                        weight: model.extract("taps", &inputs, &[weight]),
                        params,
                        output,
                    }
                }
                Op::DeltaRule { operands, heads } => Piece::DeltaRule { operands, heads, output },
                _ => continue,
            };
            cut.pieces.extend(part(start..index).into_iter().chain([piece]));
            start = index + 1;
        }
        cut.pieces.extend(part(start..model.nodes().len()));
        cut
    }

    fn shape(&mut self, heads: Heads) -> usize {
        self.head_shapes.iter().position(|&other| other == heads).unwrap_or_else(|| {
            self.head_shapes.push(heads);
            self.head_shapes.len() - 1
        })
    }
}

/// `None` if the nodes compute only weights, which each part that reads them computes for itself.
/// `operands` are the values of the schedule that `model` takes.
fn part(
    model: &Function,
    operands: &[ValueId],
    layer_of_node: &[String],
    nodes: Range<usize>,
) -> Option<Piece> {
    let reads =
        |op: &Op| before_biases(model, operands, op).map_or(op.operands(), |it| it.0.into());
    let mut read_later: Vec<Value> =
        model.nodes()[nodes.end..].iter().flat_map(|node| reads(&node.op)).collect();
    read_later.extend(model.outputs());
    let defined = model.nodes()[nodes.clone()].iter().map(|node| node.results[0]);
    let defined = defined.filter(|&value| model.ty(value).is_activation());
    let first = defined.clone().next()?;
    let outputs: Vec<Value> = defined.filter(|value| read_later.contains(value)).collect();

    let is_earlier = |value: Value| value < first && model.ty(value).is_activation();
    // In the order of first use, so that the parts of like layers come out equal.
    let mut read = Vec::new();
    let needed = model.nodes_needed(&outputs, is_earlier);
    for value in needed.into_iter().flat_map(|node| node.op.operands()) {
        if !read.contains(&value) && (is_earlier(value) || model.inputs().contains(&value)) {
            read.push(value);
        }
    }
    let (inputs, weights): (Vec<Value>, Vec<Value>) =
        read.into_iter().partition(|&value| is_earlier(value));
    let function = model.extract("part", &[&inputs[..], &weights].concat(), &outputs);
    let params = weights.iter().map(|weight| ParamId(operands[weight.index()])).collect();
    let name = [nodes.start, nodes.end - 1].map(|node| layer_of_node[node].as_str()).join(" to ");
    Some(Piece::Weighted { name, function, inputs, params, outputs })
}
