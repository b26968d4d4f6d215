//! Memory that a product will read next, and asks for a few lines at a time while it computes.

use crate::simd::{LINE, prefetch_far};

/// Runs of floats at a fixed stride. Nothing is read, so the addresses need not be valid.
#[derive(Clone, Copy, Default)]
pub(crate) struct Upcoming {
    run: *const f32,
    runs_left: usize,
    floats: usize,
    stride: usize,
    /// The floats of this run that were asked for.
    done: usize,
}

impl Upcoming {
    pub(crate) fn new(first: *const f32, (runs, floats): (usize, usize), stride: usize) -> Self {
        Self { run: first, runs_left: runs, floats, stride, done: 0 }
    }

    /// The lines in all of its runs.
    #[cfg(target_arch = "x86_64")]
    pub(crate) fn lines(&self) -> usize {
        self.runs_left * self.floats.div_ceil(LINE)
    }

    #[inline(always)]
    pub(crate) fn fetch(&mut self, lines: usize) {
        for _ in 0..lines {
            if self.runs_left == 0 {
                return;
            }
            prefetch_far(self.run.wrapping_add(self.done));
            self.done += LINE;
            if self.done >= self.floats {
                self.run = self.run.wrapping_add(self.stride);
                self.runs_left -= 1;
                self.done = 0;
            }
        }
    }
}
