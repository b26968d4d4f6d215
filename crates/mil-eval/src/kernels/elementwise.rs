//! Ops on each element, or on each pair.

use std::f32::consts::{FRAC_1_SQRT_2, PI};

use anetrain_mil::DType;
use anetrain_mil::graph::{Binary, Unary};
use half::f16;
use half::slice::HalfFloatSliceExt;

use super::walk::Walk;
use super::{Kernels, View};
use crate::Table;
use crate::loops::{CHUNK, chunks, exp, map, vectorized};
use crate::pool::Buffer;

/// What an M1 gives for log(0) (R39).
const LOG_OF_ZERO: f32 = -45440.0;

/// Each operand is as long as `out`, or is one number for all of it.
#[inline(always)]
fn zip(x: &[f32], y: &[f32], out: &mut [f32], f: impl Fn(f32, f32) -> f32) {
    vectorized(
        #[inline(always)]
        move || match (x, y) {
            (_, &[y]) => out.iter_mut().zip(x).for_each(|(out, &x)| *out = f(x, y)),
            (&[x], _) => out.iter_mut().zip(y).for_each(|(out, &y)| *out = f(x, y)),
            _ => out.iter_mut().zip(x).zip(y).for_each(|((out, &x), &y)| *out = f(x, y)),
        },
    );
}

/// The larger number, or NaN if either is, so that a fault cannot hide behind a maximum.
#[inline(always)]
pub(super) fn larger(x: f32, y: f32) -> f32 {
    if x > y || x.is_nan() { x } else { y }
}

#[inline(always)]
pub(super) fn smaller(x: f32, y: f32) -> f32 {
    if x < y || x.is_nan() { x } else { y }
}

fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

pub(super) fn apply(function: Unary, values: &mut [f32]) {
    match function {
        Unary::Abs => map(values, f32::abs),
        Unary::Atan => map(values, f32::atan),
        Unary::Ceil => map(values, f32::ceil),
        Unary::Clip { low, high } => map(values, move |x| smaller(larger(x, low), high)),
        Unary::Cos => map(values, f32::cos),
        Unary::Erf => map(values, libm::erff),
        Unary::Exp => exp(values),
        Unary::Exp2 => map(values, f32::exp2),
        Unary::Floor => map(values, f32::floor),
        Unary::Gelu => map(values, |x| 0.5 * x * libm::erfcf(-x * FRAC_1_SQRT_2)),
        Unary::GeluSigmoid => map(values, |x| x * sigmoid(1.702 * x)),
        Unary::GeluTanh => {
            map(values, |x| x * sigmoid((8.0 / PI).sqrt() * (x + 0.044715 * x * x * x)))
        }
        Unary::Inverse { epsilon } => map(values, move |x| 1.0 / (x + epsilon)),
        Unary::LeakyRelu { alpha } => map(values, move |x| if x < 0.0 { alpha * x } else { x }),
        Unary::Log { epsilon } => map(values, move |x| (x + epsilon).ln()),
        Unary::Relu => map(values, |x| larger(x, 0.0)),
        Unary::Relu6 => map(values, |x| smaller(larger(x, 0.0), 6.0)),
        Unary::Round => map(values, f32::round),
        Unary::Rsqrt { epsilon } => map(values, move |x| 1.0 / (x + epsilon).sqrt()),
        Unary::Sigmoid => map(values, sigmoid),
        Unary::Sign => map(values, |x| if x == 0.0 { 0.0 } else { x.signum() }),
        Unary::Silu => map(values, |x| x * sigmoid(x)),
        Unary::Sin => map(values, f32::sin),
        Unary::Softplus => map(values, |x| larger(x, 0.0) + (-x.abs()).exp().ln_1p()),
        Unary::Softsign => map(values, |x| x / (1.0 + x.abs())),
        Unary::Sqrt => map(values, f32::sqrt),
        Unary::Square => map(values, |x| x * x),
        Unary::Tanh => map(values, f32::tanh),
    }
}

fn combine(function: Binary, x: &[f32], y: &[f32], out: &mut [f32]) {
    match function {
        Binary::Add => zip(x, y, out, |x, y| x + y),
        Binary::Sub => zip(x, y, out, |x, y| x - y),
        Binary::Mul => zip(x, y, out, |x, y| x * y),
        Binary::RealDiv => zip(x, y, out, |x, y| x / y),
        Binary::Pow if y == [-1.0] => zip(x, y, out, |x, _| 1.0 / x),
        Binary::Pow if y == [-0.5] => zip(x, y, out, |x, _| 1.0 / x.sqrt()),
        Binary::Pow => zip(x, y, out, f32::powf),
        Binary::Maximum => zip(x, y, out, larger),
        Binary::Minimum => zip(x, y, out, smaller),
        Binary::Equal => zip(x, y, out, |x, y| f32::from(x == y)),
        Binary::NotEqual => zip(x, y, out, |x, y| f32::from(x != y)),
        Binary::Less => zip(x, y, out, |x, y| f32::from(x < y)),
        Binary::LessEqual => zip(x, y, out, |x, y| f32::from(x <= y)),
        Binary::Greater => zip(x, y, out, |x, y| f32::from(x > y)),
        Binary::GreaterEqual => zip(x, y, out, |x, y| f32::from(x >= y)),
    }
}

/// `values` holds at most a chunk of fp16 numbers.
fn look_up(table: &Table, values: &mut [f32]) {
    let halves = &mut [f16::ZERO; CHUNK][..values.len()];
    halves.convert_from_f32_slice(values);
    for (value, half) in values.iter_mut().zip(halves) {
        *value = table[usize::from(half.to_bits())];
    }
}

impl Kernels {
    /// A copy of `x` that `change` has gone over, a chunk at a time.
    pub(super) fn mapped(&self, x: &[f32], change: impl Fn(&mut [f32]) + Sync) -> Buffer {
        self.fill(x.len(), CHUNK, |at, chunk| {
            chunk.copy_from_slice(&x[at..at + chunk.len()]);
            change(chunk);
        })
    }

    /// Turns an input's numbers into what the engine sees.
    pub fn admit(&self, input: &mut [f32]) {
        if self.numerics.without_nan {
            chunks(input, CHUNK, |_, chunk| {
                map(chunk, |x| if x.is_nan() { f32::INFINITY } else { x })
            });
        }
    }

    pub(super) fn unary(&self, function: Unary, x: &[f32]) -> Buffer {
        let table = (self.numerics.table)(function);
        self.mapped(x, |chunk| {
            match table {
                Some(table) => look_up(table, chunk),
                None => apply(function, chunk),
            }
            if self.numerics.without_nan && matches!(function, Unary::Log { .. }) {
                map(chunk, |x| larger(x, LOG_OF_ZERO));
            }
            self.numerics.round(chunk);
        })
    }

    pub(super) fn binary(&self, function: Binary, x: View, y: View, shape: &[usize]) -> Buffer {
        let walk = Walk::broadcast(shape, [x.shape, y.shape]);
        self.fill(shape.iter().product(), CHUNK, |at, chunk| {
            walk.runs(at, chunk, |offsets, run| {
                let [x, y] = [(0, x), (1, y)].map(|(side, operand)| {
                    let length = if walk.steps()[side] == 0 { 1 } else { run.len() };
                    &operand.data[offsets[side] as usize..][..length]
                });
                combine(function, x, y, run);
            });
            self.numerics.round(chunk);
        })
    }

    /// The operands are the condition, the value where it holds, and the value elsewhere.
    pub(super) fn select(&self, operands: [View; 3], shape: &[usize]) -> Buffer {
        let walk = Walk::broadcast(shape, operands.map(|operand| operand.shape));
        let steps = walk.steps();
        self.fill(shape.iter().product(), CHUNK, |at, chunk| {
            walk.runs(at, chunk, |offsets, run| {
                for (index, out) in (0..).zip(run) {
                    let of = |one: usize| {
                        operands[one].data[(offsets[one] + index * steps[one]) as usize]
                    };
                    *out = if of(0) != 0.0 { of(1) } else { of(2) };
                }
            });
        })
    }

    pub(super) fn cast(&self, x: &[f32], dtype: DType) -> Buffer {
        self.mapped(x, |chunk| match (dtype, dtype.range()) {
            (_, Some(range)) => {
                map(chunk, |x| (x as i64).clamp(*range.start(), *range.end()) as f32);
            }
            (DType::Bool, _) => map(chunk, |x| f32::from(x != 0.0)),
            (DType::Fp16, _) => self.numerics.round(chunk),
            _ => {}
        })
    }
}
