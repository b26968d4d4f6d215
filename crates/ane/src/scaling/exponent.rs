//! The power of two at which a tensor is stored, as it is known before a call.

use std::fmt;
use std::ops::{Add, Neg, Sub};

/// A constant plus whole multiples of variables.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Exponent {
    /// By variable, with no zero at the end.
    multiples: Vec<i32>,
    constant: i32,
}

impl Exponent {
    pub fn constant(constant: i32) -> Self {
        Self { multiples: Vec::new(), constant }
    }

    pub(super) fn variable(index: usize) -> Self {
        Self { multiples: (0..=index).map(|at| i32::from(at == index)).collect(), constant: 0 }
    }

    /// The newest variable in the sum. A limit on this exponent is met by lowering that one.
    pub(super) fn last_variable(&self) -> Option<usize> {
        self.multiples.len().checked_sub(1)
    }

    /// Variables that are not set yet count as zero.
    pub(super) fn value(&self, variables: &[i32]) -> i32 {
        self.constant + self.multiples.iter().zip(variables).map(|(a, b)| a * b).sum::<i32>()
    }
}

impl Add<&Exponent> for &Exponent {
    type Output = Exponent;

    fn add(self, other: &Exponent) -> Exponent {
        let at = |exponent: &Exponent, index| exponent.multiples.get(index).copied().unwrap_or(0);
        let length = self.multiples.len().max(other.multiples.len());
        let mut multiples: Vec<i32> =
            (0..length).map(|index| at(self, index) + at(other, index)).collect();
        while multiples.pop_if(|last| *last == 0).is_some() {}
        Exponent { multiples, constant: self.constant + other.constant }
    }
}

impl Neg for &Exponent {
    type Output = Exponent;

    fn neg(self) -> Exponent {
        let multiples = self.multiples.iter().map(|multiple| -multiple).collect();
        Exponent { multiples, constant: -self.constant }
    }
}

impl Sub<&Exponent> for &Exponent {
    type Output = Exponent;

    fn sub(self, other: &Exponent) -> Exponent {
        self + &-other
    }
}

/// Such as `0 +1·e0 -1·e3`.
impl fmt::Display for Exponent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.constant)?;
        let mut terms = self.multiples.iter().enumerate().filter(|(_, multiple)| **multiple != 0);
        terms.try_for_each(|(variable, multiple)| write!(f, " {multiple:+}·e{variable}"))
    }
}
