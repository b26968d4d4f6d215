//! Rank-4 tensors on the host, and how far apart two are.

use half::f16;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

/// Batch, channel, height and width: a shape, or a place in one.
pub type Index = [usize; 4];

#[derive(Clone, Debug)]
pub struct ProbeValues {
    pub shape: Index,
    /// Row-major.
    pub data: Vec<f32>,
}

impl ProbeValues {
    pub fn from_fn(shape: Index, mut element: impl FnMut(Index) -> f32) -> Self {
        let [_, channels, height, width] = shape;
        let index = |at: usize| {
            let (row, plane) = (at / width, at / width / height);
            [plane / channels, plane % channels, row % height, at % width]
        };
        Self { shape, data: (0..shape.iter().product()).map(|at| element(index(at))).collect() }
    }

    /// Uniform between -1 and 1, on the fp16 grid.
    pub fn noise(shape: Index, seed: usize) -> Self {
        let mut random = ChaCha8Rng::seed_from_u64(seed as u64);
        Self::from_fn(shape, |_| round(random.random_range(-1.0..1.0)))
    }

    /// An element. Axes of size 1 broadcast.
    pub fn at(&self, index: Index) -> f32 {
        let step =
            |at, (size, place): (&usize, usize)| at * size + if *size == 1 { 0 } else { place };
        self.data[self.shape.iter().zip(index).fold(0, step)]
    }

    pub fn halves(&self) -> Vec<f16> {
        self.data.iter().map(|&value| f16::from_f32(value)).collect()
    }
}

/// The nearest fp16 number.
pub fn round(value: f32) -> f32 {
    f16::from_f32(value).to_f32()
}

/// The sum of `term` from 0 up to `count`, in double precision.
pub fn sum(count: usize, term: impl Fn(usize) -> f32) -> f32 {
    (0..count).map(|at| f64::from(term(at))).sum::<f64>() as f32
}

/// The norm of the difference over the norm of `expected`. Equal infinities, and two NaNs, agree;
/// any other value that is not finite makes the error infinite.
pub fn relative_error(actual: &[f32], expected: &[f32]) -> f64 {
    assert_eq!(actual.len(), expected.len());
    let (mut difference, mut size) = (0.0, 0.0);
    for (&actual, &expected) in actual.iter().zip(expected) {
        if actual.is_finite() && expected.is_finite() {
            difference += (f64::from(actual) - f64::from(expected)).powi(2);
            size += f64::from(expected).powi(2);
        } else if actual != expected && !(actual.is_nan() && expected.is_nan()) {
            return f64::INFINITY;
        }
    }
    if difference == 0.0 { 0.0 } else { (difference / size).sqrt() }
}
