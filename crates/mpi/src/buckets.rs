//! Summing gradients across ranks while the backward pass goes on.
//!
//! Gradients arrive in the same order on every rank, so the buckets match with no negotiation. A
//! device hands out a gradient only when it is sound, so no sum ever has to be taken back.

use std::ops::Range;
use std::sync::mpsc;
use std::{mem, thread};

use anetrain_ir::{Error, GradientSink, ParamId, Result};

/// A bucket leaves once it has this many values: 4 MiB, which takes even 10 gigabit Ethernet some
/// milliseconds, so that a call's latency does not count.
const FULL: usize = 1 << 20;

#[derive(Debug, Default)]
struct Bucket {
    /// It keeps its length from step to step, so that nothing is zeroed twice.
    values: Vec<f32>,
    params: Vec<(ParamId, Range<usize>)>,
}

impl Bucket {
    fn used(&self) -> usize {
        self.params.last().map_or(0, |(_, range)| range.end)
    }
}

/// Copies gradients into buckets, which a thread of its own sums one after another.
///
/// The buckets are kept from step to step, and together are as large as the gradients.
#[derive(Debug)]
pub struct Buckets {
    filling: Bucket,
    /// The next to be filled is last, so that each bucket meets the same gradients every step.
    spare: Vec<Bucket>,
    away: usize,
    outbound: mpsc::Sender<Bucket>,
    inbound: mpsc::Receiver<crate::Result<Bucket>>,
}

impl Buckets {
    /// `sum` replaces each value with its sum over all ranks.
    pub fn new(mut sum: impl FnMut(&mut [f32]) -> crate::Result<()> + Send + 'static) -> Self {
        let (outbound, waiting) = mpsc::channel::<Bucket>();
        let (summed, inbound) = mpsc::channel();
        // Nothing joins this thread: after a failure it may wait for a rank that never comes.
        thread::spawn(move || {
            for mut bucket in waiting {
                let used = bucket.used();
                let result = sum(&mut bucket.values[..used]).map(|()| bucket);
                let failed = result.is_err();
                if summed.send(result).is_err() || failed {
                    break;
                }
            }
        });
        Self { filling: Bucket::default(), spare: Vec::new(), away: 0, outbound, inbound }
    }

    /// Waits for the sum of each gradient that was taken, and gives it to `write`.
    pub fn finish(&mut self, mut write: impl FnMut(ParamId, &[f32]) -> Result<()>) -> Result<()> {
        if !self.filling.params.is_empty() {
            self.send();
        }
        for _ in 0..mem::take(&mut self.away) {
            let mut bucket = self.inbound.recv().map_err(failure)?.map_err(failure)?;
            for (param, range) in bucket.params.drain(..) {
                write(param, &bucket.values[range])?;
            }
            self.spare.insert(0, bucket);
        }
        Ok(())
    }

    fn send(&mut self) {
        // If the thread has stopped, `finish` finds the reason.
        _ = self.outbound.send(mem::take(&mut self.filling));
        self.away += 1;
    }
}

impl GradientSink for Buckets {
    fn finished(&mut self, param: ParamId, length: usize, copy: &dyn Fn(&mut [f32])) -> Result<()> {
        if self.filling.params.is_empty() {
            self.filling = self.spare.pop().unwrap_or_default();
        }
        let start = self.filling.used();
        let (Bucket { values, params }, end) = (&mut self.filling, start + length);
        if values.len() < end {
            values.resize(end, 0.0);
        }
        copy(&mut values[start..end]);
        params.push((param, start..end));
        if end >= FULL {
            self.send();
        }
        Ok(())
    }
}

fn failure(cause: impl ToString) -> Error {
    Error::Device(cause.to_string())
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_full_bucket_is_summed_before_the_pass_ends_and_every_sum_comes_back() {
        let (summing, sizes) = mpsc::channel();
        let mut buckets = Buckets::new(move |values| {
            values.iter_mut().for_each(|value| *value += 10.0);
            summing.send(values.len()).unwrap();
            Ok(())
        });
        let gradients = [(2, 5), (0, FULL), (3, 1), (1, 7)];
        for step in [0.0, 0.5] {
            for (param, length) in gradients {
                buckets
                    .finished(ParamId(param), length, &|into| into.fill(param as f32 + step))
                    .unwrap();
            }
            assert_eq!(sizes.recv_timeout(Duration::from_secs(60)), Ok(FULL + 5));

            let mut written = Vec::new();
            let check = |ParamId(param), sum: &[f32]| {
                assert!(sum.iter().all(|&value| value == param as f32 + step + 10.0));
                written.push((param, sum.len()));
                Ok(())
            };
            buckets.finish(check).unwrap();
            assert_eq!(written, gradients);
            assert_eq!(sizes.try_iter().collect::<Vec<_>>(), [8]);
        }
    }

    #[test]
    fn a_failed_sum_is_reported_and_never_written() {
        let mut buckets =
            Buckets::new(|_| Err(crate::Error::Call { call: "sum", cause: "no route".into() }));
        for param in 0..3 {
            buckets.finished(ParamId(param), FULL, &|into| into.fill(1.0)).unwrap();
        }
        let error = buckets.finish(|_, _| panic!("nothing was summed")).unwrap_err();
        assert!(error.to_string().contains("no route"));
    }
}
