//! Joins a program's calls into one function, for programs that have their weights compiled in.

use std::ops::Range;

use anetrain_ir::{Function, ParamId, Program, Result, Type, Weights};

use crate::lower::Known;
use crate::parameters::{Sharding, read_param};

pub struct Inlined {
    /// Takes the hidden state, then `params`.
    pub function: Function,
    pub params: Vec<ParamId>,
    /// For each node, the call that it came from.
    pub origins: Vec<usize>,
}

pub fn inline(program: &Program, calls: Range<usize>, name: &str) -> Inlined {
    let mut params: Vec<ParamId> =
        program.calls[calls.clone()].iter().flat_map(|call| call.params.clone()).collect();
    params.sort();
    params.dedup();
    let types = std::iter::once(Type::Activation(program.width()))
        .chain(params.iter().map(|&id| program.param(id).ty));
    let mut function = Function::new(name, &types.collect::<Vec<_>>());
    let (inputs, mut origins) = (function.inputs().to_vec(), Vec::new());
    let mut hidden = inputs[0];
    for index in calls {
        let call = &program.calls[index];
        let layer = &program.functions[call.function];
        let mut renamed = vec![hidden];
        renamed.extend(
            call.params.iter().map(|id| inputs[1 + params.partition_point(|other| other < id)]),
        );
        let needed = layer.extract(name, layer.inputs(), layer.outputs());
        for node in needed.nodes() {
            let op = node.op.map_operands(|value| renamed[value.index()]);
            renamed.extend(function.push(op).expect("the program was verified"));
            origins.push(index);
        }
        hidden = renamed[needed.outputs()[0].index()];
    }
    Inlined { function: function.extract(name, &inputs, &[hidden]), params, origins }
}

/// The inputs of a function that takes the hidden state and then these parameters.
pub fn known_params(
    program: &Program,
    params: &[ParamId],
    weights: &dyn Weights,
) -> Result<Vec<Option<Known>>> {
    let known = params.iter().map(|&id| Ok(Some(Known::new(read_param(program, id, weights)?))));
    std::iter::once(Ok(None)).chain(known).collect()
}

/// A function of the hidden state and the classifier's shards that gives each shard's logits.
pub fn logits_function(sharding: Sharding) -> Function {
    let shards = vec![Type::Matrix(sharding.shard_rows, sharding.columns); sharding.count()];
    let mut function =
        Function::new("logits", &[vec![Type::Activation(sharding.columns)], shards].concat());
    let inputs = function.inputs().to_vec();
    let project = |&w| {
        function.push(anetrain_ir::Op::Linear { x: inputs[0], w }).expect("the widths agree")[0]
    };
    let logits: Vec<_> = inputs[1..].iter().map(project).collect();
    function.extract("logits", &inputs, &logits)
}

/// The inputs of [`logits_function`].
pub fn known_shards(sharding: Sharding, classifier: &[f32]) -> Vec<Option<Known>> {
    let shards = classifier
        .chunks(sharding.shard_rows * sharding.columns)
        .map(|rows| Some(Known::new(rows.to_vec())));
    std::iter::once(None).chain(shards).collect()
}
