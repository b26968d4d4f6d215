//! The evenly spaced values that a group of weights is rounded to, and the choice of them.
//!
//! Only plain sums and products of f32 occur, in a fixed order, so the choice is the same on every
//! processor. The loops are shaped for the compiler to vectorise.

/// The values that the codes `0 ..= top` stand for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Grid {
    /// The step from one code's value to the next one's.
    pub scale: f32,
    /// The value of code 0.
    pub bias: f32,
    /// The highest code.
    pub top: f32,
}

/// The partial sums that are kept side by side. A group is a multiple of this long.
const LANES: usize = 16;

/// Adding 1.5 · 2²³ rounds to an integer, and leaves it in the low bits.
const ROUNDER: f32 = 12_582_912.0;

/// How many more steps than the codes have are tried across a group's range. More steps are finer,
/// and cut off some of the outermost values.
const EXTRA_STEPS: [f32; 4] = [0.0, -0.5, 0.4, 0.8];

impl Grid {
    /// The grid with the least squared error among a few, where a large value's error counts for more.
    #[inline(always)]
    pub fn fit(values: &[f32], top: f32) -> Self {
        Self::fit_among(values, top, &EXTRA_STEPS)
    }

    /// Likewise among those that have so many more steps across the values' range than the codes have.
    #[inline(always)]
    pub fn fit_among(values: &[f32], top: f32, extra_steps: &[f32]) -> Self {
        let values = values.as_chunks::<LANES>().0;
        let (mut lows, mut highs) = (values[0], values[0]);
        for run in values {
            for lane in 0..LANES {
                lows[lane] = if run[lane] < lows[lane] { run[lane] } else { lows[lane] };
                highs[lane] = if run[lane] > highs[lane] { run[lane] } else { highs[lane] };
            }
        }
        let low = fold(lows, |a, b| if a < b { a } else { b });
        let high = fold(highs, |a, b| if a > b { a } else { b });
        let spanning = Self { scale: (high - low) / top, bias: low, top };
        // With 8 bits, the rounding of the scale itself would undo what a search gains.
        if top > 63.0 || !spanning.scale.is_normal() {
            return spanning;
        }

        let [squares] = sums(values, |x| [x * x]);
        let typical = (squares / (values.len() * LANES) as f32).sqrt();
        let middle = (low + high) / 2.0;
        // Values and codes are taken from their middles, which keeps the sums from cancelling.
        let [total, of_values] = sums(values, |x| {
            let importance = typical + x.abs();
            [importance, importance * (x - middle)]
        });
        let (mut best, mut most_explained) = (spanning, 0.0);
        for extra in extra_steps {
            let inverse = (top + extra) / (high - low);
            let [of_codes, of_squares, of_both] = sums(values, |x| {
                let code = nearest((x - middle) * inverse + top / 2.0, top) - top / 2.0;
                let weighed = (typical + x.abs()) * code;
                [weighed, weighed * code, weighed * (x - middle)]
            });
            // The straight line through these codes and values, by least squares.
            let covariance = of_both - of_codes * (of_values / total);
            let scale = covariance / (of_squares - of_codes * (of_codes / total));
            if scale * covariance > most_explained {
                most_explained = scale * covariance;
                let bias = middle + (of_values - scale * of_codes) / total - scale * top / 2.0;
                best = Self { scale, bias, top };
            }
        }
        best
    }

    /// What a code stands for.
    #[inline(always)]
    pub fn value(self, code: f32) -> f32 {
        self.scale * code + self.bias
    }

    /// One over the scale, or 0 where all codes stand for the same value.
    #[inline(always)]
    pub fn steps_a_unit(self) -> f32 {
        if self.scale.is_normal() { self.scale.recip() } else { 0.0 }
    }

    /// Writes the code that is nearest to each value.
    #[inline(always)]
    pub fn nearest_codes(self, values: &[f32], codes: &mut [u8]) {
        let inverse = self.steps_a_unit();
        for (code, value) in codes.iter_mut().zip(values) {
            *code = (nearest((value - self.bias) * inverse, self.top) + ROUNDER).to_bits() as u8;
        }
    }
}

#[inline(always)]
fn nearest(steps: f32, top: f32) -> f32 {
    let steps = if steps > 0.0 { steps } else { 0.0 };
    (if steps < top { steps } else { top }) + ROUNDER - ROUNDER
}

/// The sum of each of a value's `terms` over all values.
#[inline(always)]
fn sums<const N: usize>(values: &[[f32; LANES]], terms: impl Fn(f32) -> [f32; N]) -> [f32; N] {
    let mut sums = [[0.0; LANES]; N];
    for run in values {
        for (lane, &value) in run.iter().enumerate() {
            for (sums, term) in sums.iter_mut().zip(terms(value)) {
                sums[lane] += term;
            }
        }
    }
    sums.map(|lanes| fold(lanes, |a, b| a + b))
}

#[inline(always)]
fn fold(mut lanes: [f32; LANES], join: impl Fn(f32, f32) -> f32) -> f32 {
    for width in [8, 4, 2, 1] {
        for lane in 0..width {
            lanes[lane] = join(lanes[lane], lanes[lane + width]);
        }
    }
    lanes[0]
}
