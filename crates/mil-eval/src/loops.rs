//! Loops over floats, on wide vectors and on several threads. Work is cut by size alone, never by
//! the number of threads.

use rayon::prelude::*;
use rten_simd::{Isa, SimdOp};

/// The floats that are computed and then rounded in one go, while they are in the first cache.
pub(crate) const CHUNK: usize = 4096;
/// The floats that are worth handing to another thread.
pub(crate) const TASK: usize = 16 * CHUNK;

/// Runs `work`, which must inline, with the widest vectors that this CPU has.
#[inline(always)]
pub(crate) fn vectorized<T>(work: impl FnOnce() -> T) -> T {
    struct Work<F>(F);

    impl<T, F: FnOnce() -> T> SimdOp for Work<F> {
        type Output = T;

        #[inline(always)]
        fn eval<I: Isa>(self, _: I) -> T {
            self.0()
        }
    }

    Work(work).dispatch()
}

/// `f` should own what it captures. A loop that reads through a reference may not vectorise.
#[inline(always)]
pub(crate) fn map(values: &mut [f32], f: impl Fn(f32) -> f32) {
    vectorized(
        #[inline(always)]
        move || values.iter_mut().for_each(|x| *x = f(*x)),
    );
}

/// Gives `fill` each chunk of `size` floats with its position, in parallel if that pays.
pub(crate) fn chunks(out: &mut [f32], size: usize, fill: impl Fn(usize, &mut [f32]) + Sync) {
    let parallel = out.len() >= 2 * TASK;
    spread(out, size, parallel, &fill);
}

/// [`chunks`] for work whose cost the size of the output does not show.
pub(crate) fn spread(
    out: &mut [f32],
    size: usize,
    parallel: bool,
    fill: &(dyn Fn(usize, &mut [f32]) + Sync),
) {
    let fill = |(index, chunk): (usize, &mut [f32])| fill(index * size, chunk);
    if parallel && out.len() > size {
        out.par_chunks_mut(size).enumerate().for_each(fill);
    } else {
        out.chunks_mut(size).enumerate().for_each(fill);
    }
}
