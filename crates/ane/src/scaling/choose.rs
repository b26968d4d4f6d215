//! Chooses a program's free exponents from its amax outputs, call by call.

use anetrain_ir::int8::round_half_away;

use super::{
    Aim, Amax, Bound, Combined, Exponent, Factor, Limit, Mantissa, PRODUCT_TARGET, Range, Scale,
    Scaling, TARGET, room,
};
use crate::graph::LARGEST_SLICED;

/// How far a tensor may outgrow its target. At [`TARGET`] this stays under [`LARGEST_SLICED`], and
/// at [`PRODUCT_TARGET`] under 32,768. A partial sum past that shows as infinity (R35).
const HEADROOM: f64 = 7.8;
/// The range of one free exponent's factor, as powers of two.
const FACTOR_RANGE: (i32, i32) = (-20, 11);
/// A free exponent is set this much lower while a tensor that depends on it has never been measured.
const CAUTION: i32 = 6;
/// A call is repeated if a free exponent could have been this much higher.
const SLACK: i32 = 6;
/// A call that is sound is repeated for that reason at most this often.
const MOST_RAISES: usize = 3;

/// The last true amax seen by each amax output.
pub type Amaxes = Vec<Option<f32>>;

/// No setting of the free exponents brings the program's values into fp16.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct OutOfRange;

impl Scaling {
    /// The largest attention score in a call that gave these amaxes.
    pub fn largest_score(&self, amaxes: &Amaxes) -> f32 {
        self.scores.iter().filter_map(|&bound| self.amax(bound, &[], amaxes)).fold(0.0, f32::max)
    }

    /// Makes a call until its values are in range, and returns the scale of each result.
    /// It leaves `amaxes` ready for the next call.
    ///
    /// `call` runs the program with these factors, and returns each amax output's stored amax.
    pub fn run_in_range<E>(
        &self,
        inputs: &[Scale],
        amaxes: &mut Amaxes,
        mut call: impl FnMut(&[f32]) -> Result<Vec<f32>, E>,
    ) -> Result<Result<Vec<Scale>, OutOfRange>, E> {
        amaxes.resize(self.amax_outputs.len(), None);
        let mut variables = self.solve(inputs, amaxes);
        let mut raises_left = MOST_RAISES;
        // The tensors after an overflow cannot be measured, so each may need calls of its own.
        for _ in 0..8 + 4 * self.amax_outputs.len() {
            // Factors are sliced from one input, which limits their size (R37). If one has to be
            // clamped the results are wrong, but the amaxes can still lead to better exponents.
            let wanted = self.factors(inputs, &variables);
            let factors: Vec<f32> =
                wanted.iter().map(|factor| factor.clamp(-LARGEST_SLICED, LARGEST_SLICED)).collect();
            let complete = self.record(&call(&factors)?, &variables, amaxes);
            let next = self.solve(inputs, amaxes);
            if complete
                && self.factors_fit(&wanted, inputs, amaxes)
                && self.holds(inputs, amaxes, &variables)
            {
                let wasteful = next.iter().zip(&variables).any(|(next, now)| next - now >= SLACK);
                if !wasteful || raises_left == 0 {
                    return Ok(Ok(self.result_scales(inputs, amaxes, &variables)));
                }
                raises_left -= 1;
            } else if next == variables {
                break;
            }
            variables = next;
        }
        Ok(Err(OutOfRange))
    }

    fn result_scales(&self, inputs: &[Scale], amaxes: &Amaxes, variables: &[i32]) -> Vec<Scale> {
        let scale = |(exponent, bound): &(Exponent, Bound)| match self
            .amax(*bound, inputs, amaxes)
            .expect("every amax output was read")
        {
            0.0 => Scale::ZERO,
            amax => Scale { exponent: exponent.value(variables), amax },
        };
        self.results.iter().map(scale).collect()
    }

    /// The value of every variable: the inputs' exponents, then each free exponent in turn.
    fn solve(&self, inputs: &[Scale], amaxes: &Amaxes) -> Vec<i32> {
        let mut variables: Vec<i32> = inputs.iter().map(|scale| scale.exponent).collect();
        for sources in &self.free_exponents {
            let base = sources.iter().map(|source| source.value(&variables)).min().unwrap_or(0);
            let mut chosen = self.highest_allowed(inputs, amaxes, &variables).unwrap_or(base);
            if self.aim == Aim::FewFactors {
                chosen = chosen.min(0);
            }
            variables.push(chosen.clamp(base + FACTOR_RANGE.0, base + FACTOR_RANGE.1));
        }
        variables
    }

    /// How high the next variable after `earlier` can be set, if any amax limits it.
    fn highest_allowed(&self, inputs: &[Scale], amaxes: &Amaxes, earlier: &[i32]) -> Option<i32> {
        let is_own = |exponent: &Exponent| exponent.last_variable() == Some(earlier.len());
        let amax = |bound| self.amax(bound, inputs, amaxes);
        let mut limits = self.limits.iter().filter(|limit| is_own(&limit.exponent));
        let by_limit = |limit: &Limit| {
            Some(
                room(amax(limit.bound)?, self.target(limit.target))?
                    - limit.exponent.value(earlier),
            )
        };
        let highest = limits.clone().filter_map(by_limit).min()?;
        let unmeasured = limits.any(|limit| amax(limit.bound).is_none());
        Some(if unmeasured { highest - CAUTION } else { highest })
    }

    /// The target that a free exponent aims for, in the present range.
    fn target(&self, wanted: i32) -> i32 {
        let is_lowered = self.range == Range::Narrow && wanted >= PRODUCT_TARGET;
        if is_lowered { wanted - (PRODUCT_TARGET - TARGET) } else { wanted }
    }

    fn factors(&self, inputs: &[Scale], variables: &[i32]) -> Vec<f32> {
        let known =
            |bound| self.amax(bound, inputs, &[]).expect("a scale is an input or a constant");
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

    /// Turns stored amaxes into true ones, up to the first that overflowed. Returns whether none did.
    fn record(&self, stored: &[f32], variables: &[i32], amaxes: &mut Amaxes) -> bool {
        for ((exponent, &stored), amax) in self.amax_outputs.iter().zip(stored).zip(amaxes) {
            // All that an overflow tells is that the value was large, so guess well above it.
            let guess = if stored.is_finite() { f64::from(stored) } else { 2f64.powi(18) };
            *amax = Some(((guess * 2f64.powi(-exponent.value(variables))) as f32).min(f32::MAX));
            if !stored.is_finite() {
                return false;
            }
        }
        true
    }

    fn holds(&self, inputs: &[Scale], amaxes: &Amaxes, variables: &[i32]) -> bool {
        self.limits.iter().all(|limit| {
            let is_adjustable = self.is_adjustable(&limit.exponent);
            let target = if is_adjustable { self.target(limit.target) } else { limit.target };
            let ceiling = HEADROOM * 2f64.powi(target - limit.exponent.value(variables));
            self.amax(limit.bound, inputs, amaxes).is_some_and(|amax| f64::from(amax) <= ceiling)
        })
    }

    /// Whether each factor that is too large multiplies only zeros.
    fn factors_fit(&self, wanted: &[f32], inputs: &[Scale], amaxes: &Amaxes) -> bool {
        let is_of_zeros = |factor: &Factor| {
            factor.of.is_some_and(|of| self.amax(of, inputs, amaxes) == Some(0.0))
        };
        let fits =
            |(factor, value): (&Factor, &f32)| value.abs() <= LARGEST_SLICED || is_of_zeros(factor);
        self.factors.iter().zip(wanted).all(fits)
    }

    /// The true value of a bound, unless it rests on an amax output that has never been read.
    fn amax(&self, bound: Bound, inputs: &[Scale], amaxes: &[Option<f32>]) -> Option<f32> {
        let of = |bound| self.amax(bound, inputs, amaxes);
        let amax = match bound.amax {
            Amax::One => 1.0,
            Amax::Input(index) => inputs[index].amax,
            Amax::Measured(index) => amaxes[index]?,
            Amax::Combined(index) => match self.combined[index] {
                Combined::Sum([a, b]) => of(a)? + of(b)?,
                Combined::Product([a, b]) => of(a)? * of(b)?,
            },
        };
        Some((amax * bound.times).min(f32::MAX))
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use super::*;

    /// Runs `y = gain · x` on an engine that gives infinity from 32,768, and counts the calls.
    fn scale_product(
        gain: f32,
        adjustable: bool,
        amaxes: &mut Amaxes,
    ) -> (Result<Vec<Scale>, OutOfRange>, usize) {
        let mut scaling = Scaling::new(1);
        let (source, bound) = scaling.input(0);
        let exponent =
            if adjustable { scaling.free_exponent(vec![source.clone()]) } else { source.clone() };
        scaling.factor(Mantissa::Constant(1.0), &exponent - &source, None);
        scaling.limit(bound, exponent.clone(), TARGET);
        let amax_output = scaling.amax_output(exponent.clone());
        scaling.limit(amax_output, exponent.clone(), TARGET);
        scaling.result(exponent, amax_output);
        let mut calls = 0;
        let Ok(scales) =
            scaling.run_in_range::<Infallible>(&[Scale::unscaled(1.0)], amaxes, |factors| {
                calls += 1;
                Ok(vec![Some(factors[0] * gain).filter(|&y| y < 32768.0).unwrap_or(f32::INFINITY)])
            });
        (scales, calls)
    }

    #[test]
    fn an_overflow_is_redone_lower_and_the_next_call_remembers() {
        let mut amaxes = vec![Some(1.0)];
        let (scales, calls) = scale_product(3e5, true, &mut amaxes);
        let result = scales.unwrap()[0];
        assert!(calls > 1);
        assert_eq!(result.amax, 3e5);
        assert!((8.0..4094.0).contains(&(result.amax * result.factor())));
        assert_eq!(scale_product(4e5, true, &mut amaxes).1, 1);
    }

    #[test]
    fn values_far_under_the_target_are_redone_higher() {
        let (scales, calls) = scale_product(2.0, true, &mut vec![Some(1e6)]);
        assert_eq!((scales.unwrap()[0].exponent, calls), (8, 2));
    }

    #[test]
    fn what_no_exponent_can_reach_is_reported() {
        assert!(scale_product(1e5, false, &mut Vec::new()).0.is_err());
        assert!(scale_product(f32::INFINITY, true, &mut Vec::new()).0.is_err());
    }
}
