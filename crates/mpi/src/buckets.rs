//! Summing gradients across ranks while the backward pass goes on.
//!
//! Gradients arrive in the same order on every rank, so the buckets match with no negotiation. A
//! device lends a gradient only when it is sound, so no sum ever has to be taken back.

use std::ops::Range;
use std::panic::resume_unwind;
use std::sync::mpsc;
use std::thread;

use anetrain_ir::{BackwardPass, Error, GradientSum, Loan, PART_ROWS, Program, Result, Type};
use anetrain_kernels::sum_of_squares;

/// A bucket is summed once it has this many values. 4 MiB take even 10 gigabit Ethernet some
/// milliseconds, so a call's latency does not count, and they stay in cache between the copies.
const FULL: usize = 1 << 20;

type Sum = dyn FnMut(&mut [f32]) -> crate::Result<()> + Send;

/// Sums gradients a bucket at a time, on a thread of its own.
///
/// Every bucket uses the same memory, so no second copy of the gradients exists.
pub struct Buckets {
    sum: Box<Sum>,
    /// It never shrinks, so that nothing is zeroed twice.
    values: Vec<f32>,
    /// Of all sums of the pass so far.
    squares: f64,
}

impl Buckets {
    /// Rises when a value's place in the buckets changes. All ranks must have the same.
    pub const REVISION: u32 = 2;

    /// `sum` replaces each value with its sum over all ranks.
    pub fn new(sum: impl FnMut(&mut [f32]) -> crate::Result<()> + Send + 'static) -> Self {
        Self { sum: Box::new(sum), values: Vec::new(), squares: 0.0 }
    }
}

impl GradientSum for Buckets {
    fn during(&mut self, program: &Program, pass: BackwardPass<'_, '_>) -> Result<()> {
        self.squares = 0.0;
        let mut filling = Filling { buckets: self, loans: Vec::new(), parts: Vec::new() };
        thread::scope(|scope| {
            let (lent, finished) = mpsc::channel();
            let summing = scope
                .spawn(|| finished.into_iter().try_for_each(|(ty, loan)| filling.take(ty, loan)));
            // A send fails only when the thread has, and joining it gives the reason.
            let passed = pass(&mut move |id, loan| _ = lent.send((program.param(id).ty, loan)));
            passed.and(summing.join().unwrap_or_else(|panic| resume_unwind(panic)))
        })?;
        // After a failed pass the last bucket would not match those of the other ranks.
        if filling.parts.is_empty() { Ok(()) } else { filling.sum() }
    }

    fn norm(&self) -> f64 {
        self.squares.sqrt()
    }
}

/// The buckets of one pass.
struct Filling<'a, 'device> {
    buckets: &'a mut Buckets,
    loans: Vec<Box<dyn Loan + 'device>>,
    /// What the present bucket holds.
    parts: Vec<Part>,
}

/// Rows of a gradient, and their place in a bucket.
struct Part {
    loan: usize,
    first_row: usize,
    values: Range<usize>,
}

impl<'device> Filling<'_, 'device> {
    fn used(&self) -> usize {
        self.parts.last().map_or(0, |part| part.values.end)
    }

    /// Copies a gradient in, and sums each bucket that it fills.
    fn take(&mut self, ty: Type, lent: Box<dyn Loan + 'device>) -> Result<()> {
        let ((rows, columns), loan, mut first_row) = (ty.dims(0), self.loans.len(), 0);
        self.loans.push(lent);
        while first_row < rows {
            let start = self.used();
            let room = (FULL - start).div_ceil(columns).next_multiple_of(PART_ROWS);
            let height = room.min(rows - first_row);
            let (values, end) = (&mut self.buckets.values, start + height * columns);
            values.resize(values.len().max(end), 0.0);
            self.loans[loan].read(first_row, &mut values[start..end]);
            self.parts.push(Part { loan, first_row, values: start..end });
            if end >= FULL {
                self.sum()?;
            }
            first_row += height;
        }
        Ok(())
    }

    /// Sums the present bucket, and empties it into the gradients.
    fn sum(&mut self) -> Result<()> {
        let (used, Buckets { sum, values, squares }) = (self.used(), &mut *self.buckets);
        sum(&mut values[..used]).map_err(|cause| Error::Device(cause.to_string()))?;
        *squares += sum_of_squares(&values[..used]);
        for part in self.parts.drain(..) {
            self.loans[part.loan].write(part.first_row, &values[part.values]);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use anetrain_conformance::Llama;
    use anetrain_ir::{Param, ParamId};

    use super::*;

    /// Two gradients share the first bucket, the second spans three, and the last is left over.
    const TYPES: [Type; 3] = [Type::Vector(5), Type::Matrix(2201, 1000), Type::Matrix(3, 7)];

    struct Plain<'a> {
        values: &'a mut [f32],
        columns: usize,
    }

    impl Loan for Plain<'_> {
        fn read(&self, row: usize, into: &mut [f32]) {
            assert!(row.is_multiple_of(PART_ROWS) && into.len().is_multiple_of(self.columns));
            into.copy_from_slice(&self.values[row * self.columns..][..into.len()]);
        }

        fn write(&mut self, row: usize, from: &[f32]) {
            self.values[row * self.columns..][..from.len()].copy_from_slice(from);
        }
    }

    fn counting(from: usize) -> [Vec<f32>; 3] {
        TYPES.map(|ty| (from..from + ty.elements(0)).map(|value| value as f32).collect())
    }

    /// Lends all of `gradients`, and ends the pass with `end`.
    fn sum_of(
        buckets: &mut Buckets,
        gradients: &mut [Vec<f32>; 3],
        end: impl Fn() -> Result<()>,
    ) -> Result<()> {
        let params = TYPES.map(|ty| Param::new("", ty, true));
        let program = Program { params: params.into(), ..Llama::ODD.program() };
        let pass: BackwardPass<'_, '_> = Box::new(|lend| {
            for (index, values) in gradients.iter_mut().enumerate() {
                lend(ParamId(index), Box::new(Plain { values, columns: TYPES[index].width() }));
            }
            end()
        });
        buckets.during(&program, pass)
    }

    /// Buckets that add 10 to each value, and the size of each that they sum.
    fn adding_ten() -> (Buckets, mpsc::Receiver<usize>) {
        let (summing, sizes) = mpsc::channel();
        let buckets = Buckets::new(move |values| {
            values.iter_mut().for_each(|value| *value += 10.0);
            summing.send(values.len()).unwrap();
            Ok(())
        });
        (buckets, sizes)
    }

    #[test]
    fn a_full_bucket_is_summed_before_the_pass_ends_and_every_sum_comes_back() {
        let (mut buckets, sizes) = adding_ten();
        for step in [0, 100] {
            let (mut gradients, expected) = (counting(step), counting(step + 10));
            let await_a_sum = || {
                assert_eq!(sizes.recv_timeout(Duration::from_secs(60)), Ok(5 + 1056 * 1000));
                Ok(())
            };
            sum_of(&mut buckets, &mut gradients, await_a_sum).unwrap();
            assert_eq!(sizes.try_iter().collect::<Vec<_>>(), [1056 * 1000, 89 * 1000 + 21]);
            assert!(gradients == expected);
            let squares: f64 = expected.iter().flatten().map(|&x| f64::from(x).powi(2)).sum();
            assert!((buckets.norm() / squares.sqrt() - 1.0).abs() < 1e-9);
        }
    }

    #[test]
    fn a_failed_pass_is_reported_and_its_last_bucket_is_not_summed() {
        let (mut buckets, sizes) = adding_ten();
        let fail = || Err(Error::Numeric("overflow".into()));
        let error = sum_of(&mut buckets, &mut counting(0), fail).unwrap_err();
        assert!(error.to_string().contains("overflow"));
        assert_eq!(sizes.try_iter().count(), 2);
    }

    #[test]
    fn a_failed_sum_is_reported_and_never_written() {
        let mut buckets = Buckets::new(|values| {
            values.fill(f32::NAN);
            Err(crate::Error::Call { call: "sum", cause: "no route".into() })
        });
        let mut gradients = counting(0);
        let error = sum_of(&mut buckets, &mut gradients, || Ok(())).unwrap_err();
        assert!(error.to_string().contains("no route"));
        assert!(gradients == counting(0));
    }
}
