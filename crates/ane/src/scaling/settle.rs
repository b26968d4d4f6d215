//! Sets a program's knobs from its gauges, call by call.

use anetrain_ir::int8::round_half_away;

use super::{Aim, Bound, Exponent, Factor, Limit, Mantissa, Peak, Scale, Scaling, Share, room};
use crate::graph::LARGEST_SLICED;

/// How far a tensor may outgrow its target. At [`super::TARGET`] this stays under
/// [`LARGEST_SLICED`], and leaves a factor of 8 for partial sums (R35).
const HEADROOM: f64 = 7.8;
/// The range of one knob's factor, as powers of two.
const FACTOR_RANGE: (i32, i32) = (-20, 11);
/// How far a knob backs off while a tensor behind it has never been measured.
const CAUTION: i32 = 6;
/// A call is repeated if a knob could have been this much higher.
const SLACK: i32 = 6;
/// A call that is sound is repeated for that reason at most this often.
const MOST_RAISES: usize = 3;

/// The last true peak seen by each gauge.
pub type Readings = Vec<Option<f32>>;

/// No setting of the knobs brings the program's values into fp16.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct OutOfRange;

impl Scaling {
    /// The largest attention score in a call that gave these readings.
    pub fn largest_score(&self, readings: &Readings) -> f32 {
        self.scores.iter().filter_map(|&bound| peak(bound, &[], readings)).fold(0.0, f32::max)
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
        let mut raises_left = MOST_RAISES;
        // An overflow hides what lies behind it, so each gauge may need calls of its own.
        for _ in 0..8 + 4 * self.gauges.len() {
            // Factors are sliced from one input. A call with one out of range is void, but its
            // readings can show the way out.
            let wanted = self.factors(inputs, &variables);
            let factors: Vec<f32> =
                wanted.iter().map(|factor| factor.clamp(-LARGEST_SLICED, LARGEST_SLICED)).collect();
            let complete = self.record(&call(&factors)?, &variables, readings);
            let next = self.solve(inputs, readings);
            if complete && factors == wanted && self.holds(inputs, readings, &variables) {
                let wasteful = next.iter().zip(&variables).any(|(next, now)| next - now >= SLACK);
                if !wasteful || raises_left == 0 {
                    return Ok(Ok(self.result_scales(inputs, readings, &variables)));
                }
                raises_left -= 1;
            } else if next == variables {
                break;
            }
            variables = next;
        }
        Ok(Err(OutOfRange))
    }

    fn result_scales(
        &self,
        inputs: &[Scale],
        readings: &Readings,
        variables: &[i32],
    ) -> Vec<Scale> {
        let scale = |(exponent, bound): &(Exponent, Bound)| match peak(*bound, inputs, readings)
            .expect("every gauge was read")
        {
            0.0 => Scale::ZERO,
            peak => Scale { exponent: exponent.value(variables), peak },
        };
        self.results.iter().map(scale).collect()
    }

    /// The value of every variable: the inputs' exponents, then each knob in turn.
    fn solve(&self, inputs: &[Scale], readings: &Readings) -> Vec<i32> {
        let mut variables: Vec<i32> = inputs.iter().map(|scale| scale.exponent).collect();
        for sources in &self.knobs {
            let base = sources.iter().map(|source| source.value(&variables)).min().unwrap_or(0);
            let mut chosen = self.highest_allowed(inputs, readings, &variables).unwrap_or(base);
            if self.aim == Aim::FewFactors {
                chosen = chosen.min(0);
            }
            variables.push(chosen.clamp(base + FACTOR_RANGE.0, base + FACTOR_RANGE.1));
        }
        variables
    }

    /// How high the knob that follows `earlier` can be set, if any reading limits it.
    fn highest_allowed(
        &self,
        inputs: &[Scale],
        readings: &Readings,
        earlier: &[i32],
    ) -> Option<i32> {
        let is_own = |exponent: &Exponent| exponent.last_variable() == Some(earlier.len());
        let peak = |bound| peak(bound, inputs, readings);
        let mut limits = self.limits.iter().filter(|limit| is_own(&limit.exponent));
        let by_limit = |limit: &Limit| {
            Some(room(peak(limit.bound)?, limit.target)? - limit.exponent.value(earlier))
        };
        let by_share = |share: &Share| {
            let [own, other, result] = share.bounds.map(|bound| room(peak(bound)?, 0));
            // Rounded down, and less one: the later operand is a gradient, and the wider.
            Some((share.target + result? + own? - other?).div_euclid(2) - 1)
        };
        let highest = limits.clone().filter_map(by_limit).min()?;
        let shares = self.shares.iter().filter(|share| is_own(&share.knob));
        let highest = shares.filter_map(by_share).fold(highest, i32::min);
        let unmeasured = limits.any(|limit| peak(limit.bound).is_none());
        Some(if unmeasured { highest - CAUTION } else { highest })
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
    use crate::scaling::TARGET;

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
