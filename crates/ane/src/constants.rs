//! Weights that are compiled into a program, as generation, int8 and Core ML have them.

use std::sync::Arc;

use anetrain_ir::{
    Function, Op, ParamId, Program, Result, Type, Value, ValueId, Weights, interpret,
};
use rayon::prelude::*;

use crate::graph::{MOST_ROWS, padded};
use crate::sharding::Sharding;

/// The value of a weight that is compiled in, row-major.
#[derive(Clone, Debug)]
pub struct ConstantWeight {
    pub values: Arc<Vec<f32>>,
    /// The scale of the int8 grid on which the weight is to be stored.
    pub int8_scale: Option<f32>,
}

impl ConstantWeight {
    pub fn new(values: Vec<f32>) -> Self {
        Self { values: Arc::new(values), int8_scale: None }
    }

    /// A value that `function` computes from its constant `inputs` alone.
    pub fn of_value(function: &Function, value: Value, inputs: &[Option<Self>]) -> Self {
        let input = |value: Value| inputs[value.index()].clone().expect("a constant input");
        let of = |value| Self::of_value(function, value, inputs);
        match function.maker(value) {
            None => input(value),
            Some(&Op::FakeQuant { x, scale }) => {
                Self { int8_scale: Some(of(scale).values[0]), ..of(x) }
            }
            Some(_) => {
                let read = |value| Ok(input(value).values.to_vec());
                let given = function.inputs_of(value);
                let values = interpret::value_of(function, value, &given, read, &[]);
                Self::new(values.expect("no read can fail"))
            }
        }
    }

    /// The values in another type, with rows and columns padded with zeros.
    pub fn padded<T: Copy + Default + Send>(
        &self,
        ty: Type,
        convert: impl Fn(f32) -> T + Sync,
    ) -> Arc<[T]> {
        let (rows, columns) = ty.dims(0);
        let height = if matches!(ty, Type::Vector(_)) { 1 } else { padded(rows) };
        let mut data = vec![T::default(); height * padded(columns)];
        let rows = data.par_chunks_mut(padded(columns)).zip(self.values.par_chunks(columns));
        rows.for_each(|(into, row)| into.iter_mut().zip(row).for_each(|(to, &x)| *to = convert(x)));
        data.into()
    }
}

/// For each of a step's operands, its value if it is a parameter.
pub fn constant_params(
    program: &Program,
    operands: &[ValueId],
    weights: &dyn Weights,
) -> Result<Vec<Option<ConstantWeight>>> {
    let read = |&value: &ValueId| {
        let values = program.params.get(value).map(|param| weights.values(ParamId(value), param));
        Ok(values.transpose()?.map(ConstantWeight::new))
    };
    operands.iter().map(read).collect()
}

/// A function of the hidden state and the classifier's shards that gives each shard's logits.
pub fn logits_function(sharding: Sharding) -> Function {
    let shards = vec![Type::Matrix(sharding.shard_rows, sharding.columns); sharding.count()];
    let mut function =
        Function::new("logits", &[vec![Type::Activation(sharding.columns)], shards].concat());
    let inputs = function.inputs().to_vec();
    let project = |&w| function.push(Op::linear(inputs[0], w)).expect("the widths agree")[0];
    let logits: Vec<_> = inputs[1..].iter().map(project).collect();
    function.extract("logits", &inputs, &logits)
}

/// The constant inputs of [`logits_function`].
pub fn constant_classifier(
    program: &Program,
    weights: &dyn Weights,
) -> Result<Vec<Option<ConstantWeight>>> {
    let Sharding { shard_rows, columns, .. } = Sharding::of(program, program.classifier, MOST_ROWS);
    let table = weights.values(program.classifier, program.param(program.classifier))?;
    let shards =
        table.chunks(shard_rows * columns).map(|rows| Some(ConstantWeight::new(rows.to_vec())));
    Ok([None].into_iter().chain(shards).collect())
}
