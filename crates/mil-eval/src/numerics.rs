//! The ways in which an engine's arithmetic departs from plain f32.

use anetrain_mil::graph::Unary;

use crate::loops::map;

/// The largest finite fp16 number.
const FP16_MAX: f32 = 65504.0;
/// The smallest normal fp16 number, 2⁻¹⁴.
pub(crate) const FP16_NORMAL: f32 = 1.0 / 16384.0;

/// A function's value at every fp16 number, indexed by that number's bits.
pub type Table = [f32; 1 << 16];

/// How ops compute.
#[derive(Clone, Copy, Debug)]
pub struct Numerics {
    /// How each op's result is rounded to fp16, if it is.
    pub ties: Option<Ties>,
    /// How `matmul`, `linear` and `conv` compute.
    pub products: Products,
    /// Whether a NaN result becomes 0, a NaN input infinity, and log(0) a finite number (R39).
    pub without_nan: bool,
    /// Whether a slice that starts past 0 on the last axis damages its values (R37).
    pub lossy_slices: bool,
    /// Whether fused attention ignores a constant mask (R19).
    pub ignores_constant_masks: bool,
    /// The table that stands in for a function, if any does (R40).
    pub table: fn(Unary) -> Option<&'static Table>,
}

/// Where a result goes that lies exactly between two fp16 numbers (R38).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ties {
    /// To the one whose last bit is 0.
    Even,
    /// Away from zero.
    Away,
    /// Towards positive infinity.
    Up,
}

/// How a product sums its terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Products {
    /// In f32.
    Exact,
    /// On the engine's fixed-point grid, which ends at 32,768 (R35, R52).
    FixedPoint,
    /// The same, and subnormal operands and results become zero (R36).
    FlushedFixedPoint,
}

impl Numerics {
    /// Plain f32, with no rounding between ops and no traps.
    pub const EXACT: Self = Self {
        ties: None,
        products: Products::Exact,
        without_nan: false,
        lossy_slices: false,
        ignores_constant_masks: false,
        table: |_| None,
    };

    /// Turns the exact results of an op into the engine's.
    pub(crate) fn round(&self, values: &mut [f32]) {
        let nan = if self.without_nan { 0.0 } else { f32::NAN };
        let round = move |x: f32, ties| {
            let rounded = to_fp16(x, ties);
            if x.is_nan() { nan } else { rounded }
        };
        match self.ties {
            Some(Ties::Even) => map(values, move |x| round(x, Ties::Even)),
            Some(Ties::Away) => map(values, move |x| round(x, Ties::Away)),
            Some(Ties::Up) => map(values, move |x| round(x, Ties::Up)),
            None => {}
        }
    }
}

/// The nearest fp16 number, without a branch so that loops over it vectorise. NaN gives infinity.
#[inline(always)]
pub(crate) fn to_fp16(x: f32, ties: Ties) -> f32 {
    const SIGN: u32 = 1 << 31;
    const EXPONENT: u32 = 0xff << 23;
    let sign = x.to_bits() & SIGN;
    // A tie ends in zeros. Setting the last bit moves it outwards, and taking one off first moves
    // it inwards. Neither moves any other number across a tie.
    let inwards = u32::from(ties == Ties::Up) & sign >> 31;
    let bits = (x.to_bits() & !SIGN).min(65536f32.to_bits()).saturating_sub(inwards);
    let bits = bits | u32::from(ties != Ties::Even);
    // Beside 2¹³ times its own power of two, an f32 keeps only the bits that fp16 has.
    let shift = f32::from_bits((bits & EXPONENT).max(FP16_NORMAL.to_bits()) + (13 << 23));
    let rounded = (f32::from_bits(bits) + shift) - shift;
    f32::from_bits(if rounded > FP16_MAX { EXPONENT } else { rounded.to_bits() } | sign)
}

/// What a slice makes of `x` when it starts at `start`, past 0, on the last axis (R37).
#[inline(always)]
pub(crate) fn after_lossy_slice(x: f32, start: usize) -> f32 {
    // The reports fit a fixed-point step of 2⁻¹¹, which is 3% of 2⁻⁶.
    const STEPS: f32 = 2048.0;
    if x.abs() > FP16_MAX / 16.0 {
        x * f32::INFINITY
    } else if start.is_multiple_of(32) {
        x
    } else if x.abs() < 1.0 / 64.0 {
        0.0
    } else {
        (x * STEPS).trunc() / STEPS
    }
}

#[cfg(test)]
mod tests {
    use half::f16;

    use super::*;

    #[test]
    fn rounding_picks_the_nearer_neighbour_and_breaks_every_tie_as_asked() {
        for bits in 0..f16::INFINITY.to_bits() {
            let [low, high] = [bits, bits + 1].map(|bits| f16::from_bits(bits).to_f32());
            let tie = (low + high.min(65536.0)) / 2.0;
            let even = if bits % 2 == 0 { low } else { high };
            let cases = [(Ties::Even, even, even), (Ties::Away, high, high), (Ties::Up, high, low)];
            for (ties, positive, negative) in cases {
                assert_eq!([to_fp16(tie, ties), -to_fp16(-tie, ties)], [positive, negative]);
                for (x, near) in [(low, low), (tie.next_down(), low), (tie.next_up(), high)] {
                    assert_eq!([to_fp16(x, ties), -to_fp16(-x, ties)], [near, near], "{x}");
                }
                assert_eq!(to_fp16(f32::NEG_INFINITY, ties), f32::NEG_INFINITY);
            }
        }
    }
}
