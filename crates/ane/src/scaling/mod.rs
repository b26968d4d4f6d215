//! Keeps every fp16 tensor of a program inside a safe range, with powers of two.
//!
//! Every tensor is stored as its true value times `2^exponent`. That exponent is a sum of variables:
//! the exponents of the program's inputs, and *free exponents*, which the host chooses for each
//! call and passes in as factors to multiply by.
//!
//! Beside its results, a program has *amax outputs*, each the largest magnitude of one tensor. Other
//! tensors have a bound that follows from those and from the inputs' amaxes. From the last call's, the host sets each free exponent as high as the tensors' *limits* allow. If the
//! new ones break a limit, or leave much of the range unused, it makes the call again. Nothing is
//! ever clamped.

mod choose;
mod exponent;

use std::fmt;

pub use choose::{Amaxes, OutOfRange};
pub use exponent::Exponent;

/// The usual target for a tensor's largest stored magnitude, as a power of two.
pub const TARGET: i32 = 9;

/// The target for a product's operands and result. Its terms are rounded to steps of 2⁻¹⁶ (R52), and
/// one outlying token can be 2¹⁴ times the size of the others, so it needs all of the range. With
/// the headroom over it, that reaches just under 32,768 (R35).
pub const PRODUCT_TARGET: i32 = 12;

/// Gains, biases and compiled-in weights are stored with their largest magnitude under 1/2.
pub const WEIGHT_TARGET: i32 = -1;
/// The embedding, the classifier and the layers' matrices are stored under 8. Much lower, and an M1
/// flushes too many weights as subnormal beside an outlier (R36).
pub const TABLE_TARGET: i32 = 3;
/// The target for a tensor that must keep its true size. With the headroom over it, that allows
/// just under 32,768 (R35).
pub const TRUE_SIZE_TARGET: i32 = 12;

/// How a buffer holds its values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Scale {
    /// The stored numbers are the true ones times `2^exponent`.
    pub exponent: i32,
    /// No true value has a larger magnitude.
    pub amax: f32,
}

impl Scale {
    /// The scale of a tensor of zeros. Any exponent would do. A fixed one cannot drift from layer to
    /// layer, and a high one does not lower the exponent of a sum that the zeros are added to.
    pub const ZERO: Self = Self { exponent: 14, amax: 0.0 };

    /// Stored as it is.
    pub fn unscaled(amax: f32) -> Self {
        Self { exponent: 0, amax }
    }

    /// Puts `amax` just under `2^target`.
    pub fn fitting(amax: f32, target: i32) -> Self {
        room(amax, target).map_or(Self::ZERO, |room| Self { exponent: room.clamp(-100, 100), amax })
    }

    /// What a true value is multiplied by.
    pub fn factor(self) -> f32 {
        2f32.powi(self.exponent)
    }
}

/// The largest exponent that keeps `amax` at or under `2^target`. Zero has none.
fn room(amax: f32, target: i32) -> Option<i32> {
    (amax > 0.0).then(|| target - f64::from(amax).log2().ceil().min(200.0) as i32)
}

/// An upper bound on a tensor's true magnitudes: a known amax, times a constant.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bound {
    amax: Amax,
    times: f32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Amax {
    One,
    Input(usize),
    Measured(usize),
    Combined(usize),
}

/// A bound that is proven from two others, so that its tensor needs no amax output.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Combined {
    Sum([Bound; 2]),
    Product([Bound; 2]),
}

impl Bound {
    pub fn constant(amax: f32) -> Self {
        Self { amax: Amax::One, times: amax }
    }

    pub fn times(self, factor: f32) -> Self {
        Self { times: self.times * factor, ..self }
    }
}

/// What a factor holds beside its power of two.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mantissa {
    Constant(f32),
    /// The value of a one-element input, which is its amax.
    Of(Bound),
    /// The reciprocal of that, rounded as `quantize` rounds it.
    InverseOf(Bound),
}

/// One row of the factors that the host supplies.
#[derive(Clone, Debug, PartialEq)]
struct Factor {
    mantissa: Mantissa,
    exponent: Exponent,
    /// The bound of the tensor that it multiplies. Any factor will do for a tensor of zeros.
    of: Option<Bound>,
}

#[derive(Clone, Debug, PartialEq)]
struct Limit {
    bound: Bound,
    exponent: Exponent,
    target: i32,
}

/// What the free exponents aim for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Aim {
    /// The top of the range, to lose the least to underflow.
    #[default]
    Precision,
    /// True values wherever they fit, so that a program with fixed factors needs few of them.
    FewFactors,
}

/// How much of fp16's range products may use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Range {
    /// Up to [`TARGET`], where every tensor survives a slice (R37) and has a margin over it.
    #[default]
    Narrow,
    /// Up to [`PRODUCT_TARGET`].
    Wide,
}

/// The free exponents, amax outputs and limits of one program.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Scaling {
    /// Variables below this are the exponents of inputs.
    inputs: usize,
    /// For each free exponent, the exponents of the tensors that it rescales.
    free_exponents: Vec<Vec<Exponent>>,
    /// For each amax output, the exponent of the tensor that it reads.
    amax_outputs: Vec<Exponent>,
    limits: Vec<Limit>,
    combined: Vec<Combined>,
    factors: Vec<Factor>,
    results: Vec<(Exponent, Bound)>,
    /// The bounds of each query's largest score, whose precision no scale can improve.
    pub scores: Vec<Bound>,
    /// Whether those scores come from queries and keys with biases.
    pub has_biased_scores: bool,
    pub aim: Aim,
    pub range: Range,
}

impl Scaling {
    pub fn new(inputs: usize) -> Self {
        Self { inputs, ..Self::default() }
    }

    pub fn input(&self, index: usize) -> (Exponent, Bound) {
        (Exponent::variable(index), Bound { amax: Amax::Input(index), times: 1.0 })
    }

    /// A new free exponent, which tensors at `sources` will be brought to.
    pub fn free_exponent(&mut self, sources: Vec<Exponent>) -> Exponent {
        self.free_exponents.push(sources);
        Exponent::variable(self.inputs + self.free_exponents.len() - 1)
    }

    /// Whether a limit on this exponent has a free exponent to act on.
    pub fn is_adjustable(&self, exponent: &Exponent) -> bool {
        exponent.last_variable().is_some_and(|last| last >= self.inputs)
    }

    pub fn amax_output(&mut self, exponent: Exponent) -> Bound {
        self.amax_outputs.push(exponent);
        Bound { amax: Amax::Measured(self.amax_outputs.len() - 1), times: 1.0 }
    }

    /// Asks that a tensor with this bound and exponent be stored at about `2^target` at most.
    pub fn limit(&mut self, bound: Bound, exponent: Exponent, target: i32) {
        self.limits.push(Limit { bound, exponent, target });
    }

    /// The bound of a sum of two tensors.
    pub fn sum_of(&mut self, bounds: [Bound; 2]) -> Bound {
        self.combine(Combined::Sum(bounds))
    }

    /// The bound of an elementwise product of two tensors.
    pub fn product_of(&mut self, bounds: [Bound; 2]) -> Bound {
        self.combine(Combined::Product(bounds))
    }

    fn combine(&mut self, combined: Combined) -> Bound {
        self.combined.push(combined);
        Bound { amax: Amax::Combined(self.combined.len() - 1), times: 1.0 }
    }

    /// The row that holds `mantissa · 2^exponent`. `of` is the bound of what it multiplies, if known.
    pub fn factor(&mut self, mantissa: Mantissa, exponent: Exponent, of: Option<Bound>) -> usize {
        let factor = Factor { mantissa, exponent, of };
        self.factors.iter().position(|other| *other == factor).unwrap_or_else(|| {
            self.factors.push(factor);
            self.factors.len() - 1
        })
    }

    pub fn result(&mut self, exponent: Exponent, bound: Bound) {
        self.results.push((exponent, bound));
    }

    pub fn factor_count(&self) -> usize {
        self.factors.len()
    }

    pub fn amax_count(&self) -> usize {
        self.amax_outputs.len()
    }
}

impl fmt::Display for Scaling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let count = self.inputs;
        writeln!(f, "the first {count} exponents are the operands'; the host chooses the rest")?;
        for (row, Factor { mantissa, exponent, .. }) in self.factors.iter().enumerate() {
            writeln!(f, "factor {row} = {mantissa:?} · 2^({exponent})")?;
        }
        for (index, combined) in self.combined.iter().enumerate() {
            writeln!(f, "combined bound {index} = {combined:?}")?;
        }
        self.limits.iter().try_for_each(|Limit { bound, exponent, target }| {
            writeln!(f, "limit {:?} · {} · 2^({exponent}) to 2^{target}", bound.amax, bound.times)
        })
    }
}
