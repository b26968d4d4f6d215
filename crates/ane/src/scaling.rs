//! Keeps every fp16 tensor of a program inside a safe range, with powers of two.
//!
//! A tensor is stored as its true value times `2^exponent`. Its exponent is a sum of variables:
//! those of the program's inputs, and *knobs*, which the host sets for each call through a row of
//! factors. *Gauges* report the largest magnitude of tensors. From the last readings the host
//! sets each knob as high as its *limits* allow. If the new readings break a limit, or leave much
//! of the range unused, it makes the call again. Nothing is ever clamped.

use std::ops::{Add, Neg, Sub};

use anetrain_ir::int8::round_half_away;

/// The usual target for a tensor's largest stored magnitude, as a power of two.
pub const TARGET: i32 = 9;
/// How far a tensor may outgrow its target. At [`TARGET`] this stays under the 4094 that survives
/// a slice on M1 and M2 (R37), and leaves a factor of 8 for partial sums (R35).
const HEADROOM: f64 = 7.8;
/// A factor must itself survive R37.
const LARGEST_FACTOR: f32 = 4094.0;
/// The range of one knob's factor, as powers of two.
const FACTOR_RANGE: (i32, i32) = (-20, 11);
/// How far a knob backs off while a tensor behind it has never been measured.
const CAUTION: i32 = 6;
/// A call is repeated if a knob could have been this much higher.
const SLACK: i32 = 6;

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

    fn variable(index: usize) -> Self {
        Self { multiples: (0..=index).map(|at| i32::from(at == index)).collect(), constant: 0 }
    }

    /// The variable that was made last, which is the one that limits on this exponent act on.
    fn last_variable(&self) -> Option<usize> {
        self.multiples.len().checked_sub(1)
    }

    /// Variables that are not set yet count as zero.
    fn value(&self, variables: &[i32]) -> i32 {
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
        Exponent {
            multiples: self.multiples.iter().map(|multiple| -multiple).collect(),
            constant: -self.constant,
        }
    }
}

impl Sub<&Exponent> for &Exponent {
    type Output = Exponent;

    fn sub(self, other: &Exponent) -> Exponent {
        self + &-other
    }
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

/// The last true peak seen by each gauge.
pub type Readings = Vec<Option<f32>>;

/// No setting of the knobs brings the program's values into fp16.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct OutOfRange;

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

    /// The largest attention score in a call that gave these readings.
    pub fn largest_score(&self, readings: &Readings) -> f32 {
        self.scores.iter().filter_map(|&bound| peak(bound, &[], readings)).fold(0.0, f32::max)
    }

    pub fn factor_count(&self) -> usize {
        self.factors.len()
    }

    pub fn gauge_count(&self) -> usize {
        self.gauges.len()
    }

    /// Makes a call until its values are in range, and returns the scale of each result.
    /// It leaves `readings` ready for the next call.
    ///
    /// `call` runs the program with these factors, and returns each gauge's stored peak.
    pub fn settle<E>(
        &self,
        inputs: &[Scale],
        readings: &mut Readings,
        mut call: impl FnMut(&[f32]) -> Result<Vec<f32>, E>,
    ) -> Result<Result<Vec<Scale>, OutOfRange>, E> {
        readings.resize(self.gauges.len(), None);
        let mut variables = self.solve(inputs, readings);
        let mut raises_left = 3;
        // An overflow hides what lies behind it, so each gauge may need calls of its own.
        for _ in 0..8 + 4 * self.gauges.len() {
            // A call with a factor out of range is void, but its readings can show the way out.
            let wanted = self.factors(inputs, &variables);
            let factors: Vec<f32> =
                wanted.iter().map(|factor| factor.clamp(-LARGEST_FACTOR, LARGEST_FACTOR)).collect();
            let complete = self.record(&call(&factors)?, &variables, readings);
            let next = self.solve(inputs, readings);
            if complete && factors == wanted && self.holds(inputs, readings, &variables) {
                let wasteful = next.iter().zip(&variables).any(|(next, now)| next - now >= SLACK);
                if !wasteful || raises_left == 0 {
                    let scale = |(exponent, bound): &(Exponent, Bound)| match peak(
                        *bound, inputs, readings,
                    )
                    .expect("every gauge was read")
                    {
                        0.0 => Scale::ZERO,
                        peak => Scale { exponent: exponent.value(&variables), peak },
                    };
                    return Ok(Ok(self.results.iter().map(scale).collect()));
                }
                raises_left -= 1;
            } else if next == variables {
                break;
            }
            variables = next;
        }
        Ok(Err(OutOfRange))
    }

    fn solve(&self, inputs: &[Scale], readings: &Readings) -> Vec<i32> {
        let mut variables: Vec<i32> = inputs.iter().map(|scale| scale.exponent).collect();
        for sources in &self.knobs {
            let base = sources.iter().map(|source| source.value(&variables)).min().unwrap_or(0);
            let (mut highest, mut unmeasured) = (None::<i32>, false);
            for limit in self
                .limits
                .iter()
                .filter(|limit| limit.exponent.last_variable() == Some(variables.len()))
            {
                let peak = peak(limit.bound, inputs, readings);
                unmeasured |= peak.is_none();
                if let Some(room) = peak.and_then(|peak| room(peak, limit.target)) {
                    let allowed = room - limit.exponent.value(&variables);
                    highest = Some(highest.map_or(allowed, |highest| highest.min(allowed)));
                }
            }
            for share in self
                .shares
                .iter()
                .filter(|share| share.knob.last_variable() == Some(variables.len()))
            {
                let rooms = share.bounds.map(|bound| room(peak(bound, inputs, readings)?, 0));
                if let [Some(own), Some(other), Some(result)] = rooms {
                    // Rounded down, and less one: the later operand is a gradient, and the wider.
                    let half = (share.target + result + own - other).div_euclid(2) - 1;
                    highest = highest.min(Some(half));
                }
            }
            let mut chosen =
                highest.map_or(base, |highest| highest - if unmeasured { CAUTION } else { 0 });
            if self.aim == Aim::FewFactors {
                chosen = chosen.min(0);
            }
            variables.push(chosen.clamp(base + FACTOR_RANGE.0, base + FACTOR_RANGE.1));
        }
        variables
    }

    fn factors(&self, inputs: &[Scale], variables: &[i32]) -> Vec<f32> {
        let known = |bound| peak(bound, inputs, &[]).expect("a scale is an input or a constant");
        let value = |factor: &Factor| {
            let mantissa = match factor.mantissa {
                Mantissa::Constant(constant) => constant,
                Mantissa::Of(bound) => known(bound),
                Mantissa::InverseOf(bound) => round_half_away(1.0 / known(bound)),
            };
            (f64::from(mantissa) * 2f64.powi(factor.exponent.value(variables))) as f32
        };
        self.factors.iter().map(value).collect()
    }

    /// Takes in the gauges up to the first that overflowed. Returns whether none did.
    fn record(&self, stored: &[f32], variables: &[i32], readings: &mut Readings) -> bool {
        for ((exponent, &stored), reading) in self.gauges.iter().zip(stored).zip(readings) {
            // All that an overflow tells is that the value was large, so guess well above it.
            let guess = if stored.is_finite() { f64::from(stored) } else { 2f64.powi(18) };
            *reading = Some(((guess * 2f64.powi(-exponent.value(variables))) as f32).min(f32::MAX));
            if !stored.is_finite() {
                return false;
            }
        }
        true
    }

    fn holds(&self, inputs: &[Scale], readings: &Readings, variables: &[i32]) -> bool {
        self.limits.iter().all(|limit| {
            let ceiling = HEADROOM * 2f64.powi(limit.target - limit.exponent.value(variables));
            peak(limit.bound, inputs, readings).is_some_and(|peak| f64::from(peak) <= ceiling)
        })
    }
}

fn peak(bound: Bound, inputs: &[Scale], readings: &[Option<f32>]) -> Option<f32> {
    let peak = match bound.peak {
        Peak::One => 1.0,
        Peak::Input(index) => inputs[index].peak,
        Peak::Gauge(index) => readings[index]?,
    };
    Some(peak * bound.times)
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use super::*;

    /// Settles `y = gain · x` on an engine that gives infinity from 32,768, and counts the calls.
    fn settle_product(
        gain: f32,
        adjustable: bool,
        readings: &mut Readings,
    ) -> (Result<Vec<Scale>, OutOfRange>, usize) {
        let mut scaling = Scaling::new(1);
        let (source, bound) = scaling.input(0);
        let exponent = if adjustable { scaling.knob(vec![source.clone()]) } else { source.clone() };
        scaling.factor(Mantissa::Constant(1.0), &exponent - &source);
        scaling.limit(bound, exponent.clone(), TARGET);
        let gauge = scaling.gauge(exponent.clone());
        scaling.limit(gauge, exponent.clone(), TARGET);
        scaling.result(exponent, gauge);
        let mut calls = 0;
        let Ok(settled) =
            scaling.settle::<Infallible>(&[Scale::unscaled(1.0)], readings, |factors| {
                calls += 1;
                Ok(vec![Some(factors[0] * gain).filter(|&y| y < 32768.0).unwrap_or(f32::INFINITY)])
            });
        (settled, calls)
    }

    #[test]
    fn an_overflow_is_redone_lower_and_the_next_call_remembers() {
        let mut readings = vec![Some(1.0)];
        let (settled, calls) = settle_product(3e5, true, &mut readings);
        let result = settled.unwrap()[0];
        assert!(calls > 1);
        assert_eq!(result.peak, 3e5);
        assert!((8.0..4094.0).contains(&(result.peak * result.factor())));
        assert_eq!(settle_product(4e5, true, &mut readings).1, 1);
    }

    #[test]
    fn values_far_under_the_target_are_redone_higher() {
        let (settled, calls) = settle_product(2.0, true, &mut vec![Some(1e6)]);
        assert_eq!((settled.unwrap()[0].exponent, calls), (8, 2));
    }

    #[test]
    fn what_no_knob_can_reach_is_reported() {
        assert!(settle_product(1e5, false, &mut Vec::new()).0.is_err());
        assert!(settle_product(f32::INFINITY, true, &mut Vec::new()).0.is_err());
    }
}
