//! Ops that treat each element alone. Any result may be in the place of any operand of its shape.

use anetrain_ir::Activation;
use anetrain_ir::int8::round_half_away;

use anetrain_kernels::Panels;
use anetrain_kernels::pool::Pool;
use anetrain_kernels::simd::{Simd, vectorized};

/// An op with one result.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Elementwise {
    Add,
    Mul,
    /// Ignores its second operand.
    Scale(f32),
    /// The second operand is a vector, with an element for each column.
    AddBias,
    /// The second operand is a vector of one element.
    ScaleBy,
    Glu,
    /// If `gated`, the second operand multiplies the result.
    Activate {
        activation: Activation,
        gated: bool,
    },
    /// The second operand is a vector of one element.
    FakeQuant,
}

/// Runs `$body` for every panel and column of a matrix shaped like `$shape`, in the order of memory.
macro_rules! each_vector {
    ($pool:ident, $shape:ident, |$panel:ident, $column:ident| $body:expr) => {{
        let (runs, floats) = $shape.runs::<S>();
        $pool.split(runs, floats, |runs| {
            vectorized!(S, {
                for run in runs {
                    for index in 0..floats / S::LANES {
                        let ($panel, $column) =
                            if S::COLUMN_MAJOR { (index, run) } else { (run, index) };
                        $body;
                    }
                }
            })
        })
    }};
}

pub(crate) unsafe fn map<S: Simd>(
    pool: &Pool,
    map: Elementwise,
    a: Panels,
    b: Panels,
    out: Panels,
) {
    macro_rules! write {
        (|$panel:ident, $column:ident, $x:ident| $value:expr) => {
            each_vector!(pool, out, |$panel, $column| {
                let $x = a.load::<S>($panel, $column);
                out.store($panel, $column, $value)
            })
        };
    }
    match map {
        Elementwise::Add => write!(|panel, column, x| x + b.load(panel, column)),
        Elementwise::Mul => write!(|panel, column, x| x * b.load(panel, column)),
        Elementwise::Scale(factor) => write!(|panel, column, x| x * S::splat(factor)),
        Elementwise::AddBias => write!(|panel, column, x| x + S::splat(*b.element::<S>(column, 0))),
        Elementwise::Glu => write!(|panel, column, x| x * sigmoid(b.load::<S>(panel, column))),
        Elementwise::ScaleBy => write!(|panel, column, x| x * S::splat(*b.element::<S>(0, 0))),
        Elementwise::Activate { activation, gated } => write!(|panel, column, x| {
            let activated = x * sigmoid(logit_and_slope(activation, x).0);
            if gated { activated * b.load(panel, column) } else { activated }
        }),
        Elementwise::FakeQuant => {
            let scale = *b.data;
            let inverse = round_half_away(1.0 / scale);
            write!(|panel, column, x| fake_quantize(x, S::splat(scale), S::splat(inverse)));
        }
    }
}

/// `up` is the operand that multiplied the activation, and the place for its gradient.
pub(crate) unsafe fn activation_grad<S: Simd>(
    pool: &Pool,
    activation: Activation,
    [dy, x, dx]: [Panels; 3],
    up: Option<[Panels; 2]>,
) {
    each_vector!(pool, dy, |panel, column| {
        let (x, one) = (x.load::<S>(panel, column), S::splat(1.0));
        let (logit, slope) = logit_and_slope(activation, x);
        let open = sigmoid(logit);
        let passed = dy.load::<S>(panel, column) * open;
        let through_up = up.map_or(passed, |[up, _]| passed * up.load(panel, column));
        dx.store(panel, column, through_up * (x * slope).mul_add(one - open, one));
        if let Some([_, d_up]) = up {
            d_up.store(panel, column, passed * x);
        }
    });
}

/// What an activation takes the sigmoid of, and the slope of that in `x`.
#[inline(always)]
fn logit_and_slope<S: Simd>(activation: Activation, x: S) -> (S, S) {
    match activation {
        Activation::Silu => (x, S::splat(1.0)),
        Activation::Gelu => {
            let [linear, cubic] = Activation::GELU_TERMS;
            let (linear, bend) = (S::splat(linear), x * x * S::splat(cubic));
            (x * (linear + bend), bend.mul_add(S::splat(3.0), linear))
        }
    }
}

#[inline(always)]
pub(crate) fn sigmoid<S: Simd>(x: S) -> S {
    S::splat(1.0) / (S::splat(1.0) + (S::zero() - x).exp())
}

/// `anetrain_ir::int8::fake_quantize`, bit for bit. It rounds magnitudes, and then puts the sign back.
#[inline(always)]
fn fake_quantize<S: Simd>(x: S, scale: S, inverse: S) -> S {
    // With its last bit set, a tie rounds away from zero and all else rounds as before.
    let (away, sign) = (S::bits(1), x.and(S::bits(1 << 31)));
    let magnitude = to_half(x.and(S::bits(!(1 << 31))));
    let steps = to_half(S::splat(256.0).min(magnitude * inverse).or(away));
    let limit = x.if_less(S::zero(), S::splat(128.0), S::splat(127.0));
    let rounder = S::splat((1 << 23) as f32);
    let code = limit.min(steps.or(away) + rounder - rounder);
    // A code of 0 has no sign, and NaN has code 0.
    S::zero().if_less(code, to_half((code * scale).or(away)).or(sign), S::zero())
}

/// Rounds a magnitude to the nearest fp16 number, ties to even.
#[inline(always)]
fn to_half<S: Simd>(magnitude: S) -> S {
    let magnitude = S::splat(65_536.0).min(magnitude);
    // Adding 2¹³ times its power of two leaves ten bits of the fraction, or fewer if subnormal.
    let power = S::splat(1.0 / 16_384.0).max(magnitude.and(S::splat(f32::INFINITY)));
    let rounder = power * S::splat(8192.0);
    let rounded = magnitude + rounder - rounder;
    S::splat(65_504.0).if_less(rounded, S::splat(f32::INFINITY), rounded)
}

#[cfg(test)]
mod tests {
    use anetrain_ir::int8;
    use half::f16;

    use super::*;
    use anetrain_kernels::simd::{Isa, with_isa};

    #[test]
    fn fake_quantization_has_the_bits_of_the_definition() {
        // Every fp16 number, the tie above it, and a neighbour of that tie.
        let halves = (0..=u16::MAX).map(|bits| f16::from_bits(bits).to_f32().to_bits());
        let around =
            halves.flat_map(|bits| [bits, bits + 0x1000, bits + 0x0fff].map(f32::from_bits));
        let values: Vec<f32> = around.chain([f32::MAX, 1e-42, -7e4, 3e-8].repeat(4)).collect();
        let pool = Pool::new(1).unwrap();
        for mut scale in [0.0, 0.37, 127.0, 1e9].map(int8::scale_for) {
            let expected: Vec<f32> =
                values.iter().map(|&x| int8::fake_quantize(x, scale)).collect();
            for isa in Isa::available() {
                let mut actual = values.clone();
                let x = Panels::new(actual.as_mut_ptr(), actual.len(), 1, isa.layout());
                let scale = Panels::new(&raw mut scale, 1, 1, isa.layout());
                // SAFETY: the values fill whole vectors, and only one element of the scale is read.
                with_isa!(isa, S => unsafe { map::<S>(&pool, Elementwise::FakeQuant, x, scale, x) });
                let wrong =
                    (0..values.len()).find(|&at| actual[at].to_bits() != expected[at].to_bits());
                assert_eq!(wrong.map(|at| (values[at], actual[at], expected[at])), None, "{isa:?}");
            }
        }
    }
}
