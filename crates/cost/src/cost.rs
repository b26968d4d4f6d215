//! An estimated time, divided by kind of op.

use std::array;
use std::iter::Sum;
use std::ops::Add;

use strum::VariantArray;

use crate::OpKind;

/// Estimated seconds, by kind of op.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cost {
    seconds: [f64; OpKind::VARIANTS.len()],
}

impl Cost {
    pub(crate) fn of(kind: OpKind, seconds: f64) -> Self {
        let mut cost = Self::default();
        cost.seconds[kind as usize] = seconds;
        cost
    }

    /// The seconds of all kinds together.
    pub fn total(&self) -> f64 {
        self.seconds.iter().sum()
    }

    /// Every kind with its seconds, in the order of [`OpKind`].
    pub fn by_kind(&self) -> impl Iterator<Item = (OpKind, f64)> + use<> {
        OpKind::VARIANTS.iter().copied().zip(self.seconds)
    }

    /// The cost of doing the same work `count` times.
    #[must_use]
    pub fn times(&self, count: f64) -> Self {
        Self { seconds: self.seconds.map(|seconds| seconds * count) }
    }
}

impl Add for Cost {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { seconds: array::from_fn(|kind| self.seconds[kind] + other.seconds[kind]) }
    }
}

impl Sum for Cost {
    fn sum<I: Iterator<Item = Self>>(costs: I) -> Self {
        costs.fold(Self::default(), Add::add)
    }
}
