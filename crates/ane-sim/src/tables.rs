//! The 33-point tables behind `sigmoid`, `silu`, `tanh` and `gelu` (R40).
//!
//! The real points are not public. Ours crowd towards zero just so far that the worst error is
//! within a tenth of the reported one.

use std::f32::consts::FRAC_2_PI;
use std::sync::LazyLock;

use anetrain_mil::graph::Unary;
use anetrain_mil_eval::Table;
use half::f16;

/// The points on each side of zero.
const SIDE: i32 = 16;

/// Straight lines through 33 points of `exact`, and flat beyond the last.
fn polyline(exact: fn(f32) -> f32, [low, high]: [f32; 2], crowding: f32) -> impl Fn(f32) -> f32 {
    let point = |index: i32| {
        let even = index.abs() as f32 / SIDE as f32;
        let share = (1.0 - crowding) * even + crowding * even.powi(5);
        let x = share * if index < 0 { low } else { high };
        (x, exact(x))
    };
    let points: Vec<_> = (-SIDE..=SIDE).map(point).collect();
    move |x| {
        let x = x.clamp(low, high);
        let right = points.partition_point(|point| point.0 < x).clamp(1, points.len() - 1);
        let ((x0, y0), (x1, y1)) = (points[right - 1], points[right]);
        y0 + (y1 - y0) * (x - x0) / (x1 - x0)
    }
}

fn sigmoid() -> impl Fn(f32) -> f32 {
    polyline(|x| 1.0 / (1.0 + (-x).exp()), [-9.9, 8.3], 0.14)
}

/// The exact and the `tanh` mode of `gelu` differ by less than the table's error, so they share it.
fn gelu() -> impl Fn(f32) -> f32 {
    let exact = |x: f32| 0.5 * x * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044715 * x * x * x)).tanh());
    let inside = polyline(exact, [-4.0, 4.0], 0.02);
    move |x| if x > 4.0 { x } else { inside(x) }
}

fn tabulate(function: impl Fn(f32) -> f32) -> Box<Table> {
    let values: Box<[f32]> =
        (0..=u16::MAX).map(|bits| function(f16::from_bits(bits).to_f32())).collect();
    values.try_into().expect("one value for each fp16 number")
}

pub(crate) fn table(function: Unary) -> Option<&'static Table> {
    static SIGMOID: LazyLock<Box<Table>> = LazyLock::new(|| tabulate(sigmoid()));
    static SILU: LazyLock<Box<Table>> =
        LazyLock::new(|| tabulate(|x| x * SIGMOID[usize::from(f16::from_f32(x).to_bits())]));
    static TANH: LazyLock<Box<Table>> =
        LazyLock::new(|| tabulate(polyline(f32::tanh, [-3.6, 3.6], 0.42)));
    static GELU: LazyLock<Box<Table>> = LazyLock::new(|| tabulate(gelu()));
    match function {
        Unary::Sigmoid => Some(&SIGMOID),
        Unary::Silu => Some(&SILU),
        Unary::Tanh => Some(&TANH),
        Unary::Gelu | Unary::GeluTanh => Some(&GELU),
        _ => None,
    }
}
