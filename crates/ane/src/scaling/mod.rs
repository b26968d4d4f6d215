//! Keeps every fp16 tensor of a program inside a safe range, with powers of two.
//!
//! A tensor is stored as its true value times `2^exponent`. Its exponent is a sum of variables:
//! those of the program's inputs, and *knobs*, which the host sets for each call through a row of
//! factors. *Gauges* report the largest magnitude of tensors. From the last readings the host
//! sets each knob as high as its *limits* allow. If the new readings break a limit, or leave much
//! of the range unused, it makes the call again. Nothing is ever clamped.

mod exponent;
mod settle;

pub use exponent::Exponent;
pub use settle::{OutOfRange, Readings};

/// The usual target for a tensor's largest stored magnitude, as a power of two.
pub const TARGET: i32 = 9;

/// How a buffer holds its values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Scale {
    /// The stored numbers are the true ones times `2^exponent`.
    pub exponent: i32,
    /// No true value has a larger magnitude.
    pub peak: f32,
}

impl Scale {
    /// Zeros fit any exponent. A fixed one cannot drift from layer to layer, and a high one does
    /// not hold down a sum that they are added to.
    pub const ZERO: Self = Self { exponent: 14, peak: 0.0 };

    /// Stored as it is.
    pub fn unscaled(peak: f32) -> Self {
        Self { exponent: 0, peak }
    }

    /// Puts `peak` just under `2^target`.
    pub fn fitting(peak: f32, target: i32) -> Self {
        room(peak, target).map_or(Self::ZERO, |room| Self { exponent: room.clamp(-100, 100), peak })
    }

    /// What a true value is multiplied by.
    pub fn factor(self) -> f32 {
        2f32.powi(self.exponent)
    }
}

/// The largest exponent that keeps `peak` at or under `2^target`. Zero has none.
fn room(peak: f32, target: i32) -> Option<i32> {
    (peak > 0.0).then(|| target - f64::from(peak).log2().ceil().min(200.0) as i32)
}

/// An upper bound on a tensor's true magnitudes: a known peak, times a constant.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bound {
    peak: Peak,
    times: f32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Peak {
    One,
    Input(usize),
    Gauge(usize),
}

impl Bound {
    pub fn constant(peak: f32) -> Self {
        Self { peak: Peak::One, times: peak }
    }

    pub fn times(self, factor: f32) -> Self {
        Self { times: self.times * factor, ..self }
    }
}

/// What a factor holds beside its power of two.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mantissa {
    Constant(f32),
    /// The value of a one-element input, which is its peak.
    Of(Bound),
    /// The reciprocal of that, rounded as `quantize` rounds it.
    InverseOf(Bound),
}

/// One row of the factors that the host supplies.
#[derive(Clone, Debug, PartialEq)]
struct Factor {
    mantissa: Mantissa,
    exponent: Exponent,
}

#[derive(Clone, Debug, PartialEq)]
struct Limit {
    bound: Bound,
    exponent: Exponent,
    target: i32,
}

/// See [`Scaling::share`].
#[derive(Clone, Debug, PartialEq)]
struct Share {
    knob: Exponent,
    bounds: [Bound; 3],
    target: i32,
}

/// What the knobs aim for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Aim {
    /// The top of the range, to lose the least to underflow.
    #[default]
    Precision,
    /// True values wherever they fit, so that a program with fixed factors needs few of them.
    FewFactors,
}

/// The knobs, gauges and limits of one program.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Scaling {
    /// Variables below this are the exponents of inputs.
    inputs: usize,
    /// For each knob, the exponents of the tensors that it rescales.
    knobs: Vec<Vec<Exponent>>,
    /// For each gauge, the exponent of the tensor that it reads.
    gauges: Vec<Exponent>,
    limits: Vec<Limit>,
    shares: Vec<Share>,
    factors: Vec<Factor>,
    results: Vec<(Exponent, Bound)>,
    /// The bounds of attention's scores, whose precision no scale can improve.
    pub scores: Vec<Bound>,
    pub aim: Aim,
}

impl Scaling {
    pub fn new(inputs: usize) -> Self {
        Self { inputs, ..Self::default() }
    }

    pub fn input(&self, index: usize) -> (Exponent, Bound) {
        (Exponent::variable(index), Bound { peak: Peak::Input(index), times: 1.0 })
    }

    /// A new free exponent, which tensors at `sources` will be brought to.
    pub fn knob(&mut self, sources: Vec<Exponent>) -> Exponent {
        self.knobs.push(sources);
        Exponent::variable(self.inputs + self.knobs.len() - 1)
    }

    /// Whether a limit on this exponent has a knob to act on.
    pub fn is_adjustable(&self, exponent: &Exponent) -> bool {
        exponent.last_variable().is_some_and(|last| last >= self.inputs)
    }

    pub fn gauge(&mut self, exponent: Exponent) -> Bound {
        self.gauges.push(exponent);
        Bound { peak: Peak::Gauge(self.gauges.len() - 1), times: 1.0 }
    }

    /// Asks that a tensor with this bound and exponent be stored at about `2^target` at most.
    pub fn limit(&mut self, bound: Bound, exponent: Exponent, target: i32) {
        self.limits.push(Limit { bound, exponent, target });
    }

    /// Keeps the knob of a product's earlier operand from taking more than half of the room that
    /// the result's target leaves. Two wide operands then lose equally little to underflow (R36).
    /// `bounds` are those of that operand, of the other, and of the result.
    pub fn share(&mut self, knob: Exponent, bounds: [Bound; 3], target: i32) {
        self.shares.push(Share { knob, bounds, target });
    }

    /// The row that holds `mantissa · 2^exponent`.
    pub fn factor(&mut self, mantissa: Mantissa, exponent: Exponent) -> usize {
        let factor = Factor { mantissa, exponent };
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

    pub fn gauge_count(&self) -> usize {
        self.gauges.len()
    }
}
