//! Cuts a whole model at its attention ops.

use std::ops::Range;

use anetrain_ir::{Function, Heads, Op, ParamId, Program, Value};

use crate::inline::Inlined;

/// What to run for a chunk of tokens. Values are those of the inlined model.
pub struct Script {
    pub input: Value,
    pub output: Value,
    pub lines: Vec<Line>,
    /// Each distinct shape of attention.
    pub head_shapes: Vec<Heads>,
}

pub enum Line {
    /// All that lies between two attention ops. `function` takes `inputs`, then `params`.
    Part {
        name: String,
        function: Function,
        inputs: Vec<Value>,
        params: Vec<ParamId>,
        outputs: Vec<Value>,
    },
    /// `shape` is an index into [`Script::head_shapes`].
    Attend { name: String, shape: usize, operands: [Value; 3], output: Value },
}

impl Script {
    pub fn new(program: &Program, inlined: &Inlined) -> Self {
        let model = &inlined.function;
        let mut script = Self {
            input: model.inputs()[0],
            output: model.outputs()[0],
            lines: Vec::new(),
            head_shapes: Vec::new(),
        };
        let mut start = 0;
        for (index, node) in model.nodes().iter().enumerate() {
            if let Op::Attention { q, k, v, heads } = node.op {
                script.lines.extend(part(program, inlined, start..index));
                let (name, shape) = (origin(program, inlined, index).into(), script.shape(heads));
                let (operands, output) = ([q, k, v], node.results[0]);
                script.lines.push(Line::Attend { name, shape, operands, output });
                start = index + 1;
            }
        }
        script.lines.extend(part(program, inlined, start..model.nodes().len()));
        script
    }

    fn shape(&mut self, heads: Heads) -> usize {
        self.head_shapes.iter().position(|&other| other == heads).unwrap_or_else(|| {
            self.head_shapes.push(heads);
            self.head_shapes.len() - 1
        })
    }
}

/// The name of the call that a node came from.
fn origin<'a>(program: &'a Program, inlined: &Inlined, node: usize) -> &'a str {
    &program.calls[inlined.origins[node]].name
}

/// `None` if the nodes compute only weights, which each part that reads them computes for itself.
fn part(program: &Program, inlined: &Inlined, nodes: Range<usize>) -> Option<Line> {
    let model = &inlined.function;
    let mut read_later: Vec<Value> =
        model.nodes()[nodes.end..].iter().flat_map(|node| node.op.operands()).collect();
    read_later.extend(model.outputs());
    let defined = model.nodes()[nodes.clone()]
        .iter()
        .map(|node| node.results[0])
        .filter(|&value| model.ty(value).is_activation());
    let first = defined.clone().next()?;
    let outputs: Vec<Value> = defined.filter(|value| read_later.contains(value)).collect();

    let is_earlier = |value: Value| value < first && model.ty(value).is_activation();
    // In the order of first use, so that the parts of like layers come out equal.
    let mut read = Vec::new();
    for value in
        model.nodes_needed(&outputs, is_earlier).into_iter().flat_map(|node| node.op.operands())
    {
        if !read.contains(&value) && (is_earlier(value) || model.inputs().contains(&value)) {
            read.push(value);
        }
    }
    let (inputs, weights): (Vec<Value>, Vec<Value>) =
        read.into_iter().partition(|&value| is_earlier(value));
    let function = model.extract("part", &[&inputs[..], &weights].concat(), &outputs);
    let params = weights.iter().map(|weight| inlined.params[weight.index() - 1]).collect();
    let name = [nodes.start, nodes.end - 1].map(|node| origin(program, inlined, node)).join(" to ");
    Some(Line::Part { name, function, inputs, params, outputs })
}
