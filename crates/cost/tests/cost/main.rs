//! The pricing rules on programs small enough to price by hand, and the model's errors against
//! timings that other projects have published.

mod layers;
mod published;
mod rules;
mod trainers;

use anetrain_mil::graph::Graph;
use anetrain_mil::{Builder, Value, output_name, resolve};
use half::f16;

/// The program that `write` builds, with the values that it returns as outputs.
fn program<const N: usize>(write: impl FnOnce(&mut Builder) -> [Value; N]) -> Graph {
    let mut mil = Builder::new();
    for (index, value) in write(&mut mil).into_iter().enumerate() {
        mil.output(&output_name(index), value);
    }
    resolve(&mil.finish().program).expect("the builder has checked the types")
}

/// A constant tensor. Only its size matters to its price.
fn constant(mil: &mut Builder, shape: [usize; 4]) -> Value {
    mil.constant(&shape, &vec![f16::ONE; shape.iter().product()])
}
