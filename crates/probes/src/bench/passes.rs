//! A chain of elementwise ops, whose time is that of moving its tensors.
//!
//! It adds the difference of its two inputs to the first, again and again. The numbers lie on a
//! coarse grid, so fp16 is exact and one missing sum shows in the output.

use crate::tensor::{Index, ProbeValues};
use crate::trial::{Draft, Trial};

/// Elements repeat with this prime period, so the host computes only so many.
const DISTINCT_ELEMENTS: usize = 1021;
/// The inputs are multiples of this. Such numbers are exact in fp16 up to 128.
const GRID: f32 = 1.0 / 16.0;

#[derive(Clone, Copy, Debug)]
pub struct Passes {
    pub channels: usize,
    pub tokens: usize,
    /// At most 63, to stay exact.
    pub sums: usize,
    /// Whether an `abs` follows each sum, which is free if the compiler fuses. An op with a scalar
    /// would not tell, as a compiler may fold scalars and fuse nothing.
    pub with_abs: bool,
}

impl Passes {
    fn exact(&self, first: f32, second: f32) -> f32 {
        (0..self.sums).fold(first, |x, _| {
            let sum = x + (first - second);
            if self.with_abs { sum.abs() } else { sum }
        })
    }

    pub fn trial(&self) -> Trial {
        let shape = [1, self.channels, 1, self.tokens];
        let place = |[_, c, _, t]: Index| (c * self.tokens + t) % DISTINCT_ELEMENTS;
        let [firsts, seconds] = [0, 1].map(|seed| -> Vec<f32> {
            let noise = ProbeValues::noise([1, 1, 1, DISTINCT_ELEMENTS], seed);
            noise.data.iter().map(|value| (value / GRID).round() * GRID).collect()
        });
        let mut d = Draft::new();
        let [first, second] = [&firsts, &seconds]
            .map(|values| d.given(ProbeValues::from_fn(shape, |at| values[place(at)])).0);
        // The sums read this and not a port, so that small tensors need never leave the chip.
        let difference = d.mil.sub(first, second);
        let mut x = first;
        for _ in 0..self.sums {
            x = d.mil.add(x, difference);
            if self.with_abs {
                x = d.mil.abs(x);
            }
        }
        let exact: Vec<_> = firsts.iter().zip(&seconds).map(|(&a, &b)| self.exact(a, b)).collect();
        d.expect(x, |at| exact[place(at)]);
        d.finish()
    }
}
