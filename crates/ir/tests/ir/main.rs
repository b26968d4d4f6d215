//! The IR's tests. The interpreter is every device's oracle, so here it answers to other ones:
//! finite differences, values worked out from the definitions, and a search of the fp16 numbers.

mod autodiff;
mod int8;
mod meaning;
mod passes;
mod program;
mod typing;

use anetrain_ir::{Builder, Expr, Function, Rotation, Type};

/// A function of these inputs.
fn build(inputs: &[Type], body: impl for<'b> FnOnce(&[Expr<'b>]) -> Expr<'b>) -> Function {
    let builder = Builder::new("layer");
    let inputs: Vec<_> = inputs.iter().map(|&ty| builder.input(ty)).collect();
    builder.finish(body(&inputs)).unwrap()
}

fn rotation(frequencies: &[f32]) -> Rotation {
    Rotation::new(frequencies.into())
}

/// Irregular values between -1 and 1.
fn noise(count: usize, seed: usize) -> Vec<f64> {
    (0..count).map(|index| ((index * index + 31 * index + 977 * seed) as f64).sin()).collect()
}
