//! Cuts a whole model at its attention ops.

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
        let name = |node: usize| program.calls[inlined.origins[node]].name.clone();
        let mut start = 0;
        for end in 0..=model.nodes().len() {
            let attention = match model.nodes().get(end).map(|node| (&node.op, node.results[0])) {
                Some((&Op::Attention { q, k, v, heads }, output)) => {
                    Some((heads, [q, k, v], output))
                }
                Some(_) => continue,
                None => None,
            };
            if start < end {
                script.lines.extend(part(
                    inlined,
                    start..end,
                    format!("{} to {}", name(start), name(end - 1)),
                ));
            }
            if let Some((heads, operands, output)) = attention {
                let shape =
                    script.head_shapes.iter().position(|&other| other == heads).unwrap_or_else(
                        || {
                            script.head_shapes.push(heads);
                            script.head_shapes.len() - 1
                        },
                    );
                script.lines.push(Line::Attend { name: name(end), shape, operands, output });
            }
            start = end + 1;
        }
        script
    }
}

/// `None` if the nodes compute only weights, which each part that reads them computes for itself.
fn part(inlined: &Inlined, nodes: std::ops::Range<usize>, name: String) -> Option<Line> {
    let model = &inlined.function;
    let mut read_later: Vec<Value> =
        model.nodes()[nodes.end..].iter().flat_map(|node| node.op.operands()).collect();
    read_later.extend(model.outputs());
    let defined = model.nodes()[nodes]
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
    Some(Line::Part { name, function, inputs, params, outputs })
}
