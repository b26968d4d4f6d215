//! Loops over floats, on wide vectors and on several threads. Work is cut by size alone, never by
//! the number of threads.

use anetrain_kernels::simd::{self, Isa, MAX_LANES, Simd, with_isa};
use rayon::prelude::*;

/// The floats that are computed and then rounded in one go, while they are in the first cache.
pub(crate) const CHUNK: usize = 4096;
/// The floats that are worth handing to another thread.
pub(crate) const TASK: usize = 16 * CHUNK;

/// Runs `work`, which must inline, with the widest vectors that this CPU has.
#[inline(always)]
pub(crate) fn vectorized<T>(work: impl FnOnce() -> T) -> T {
    with_isa!(Isa::best(), S => S::enter(work))
}

/// Replaces each value with `e` to its power.
pub(crate) fn exp(values: &mut [f32]) {
    #[inline(always)]
    fn run<S: Simd>(run: &mut [f32]) {
        assert!(run.len() >= S::LANES);
        // SAFETY: the run holds a vector.
        unsafe {
            // `Simd::exp` clamps to the normal numbers. A square goes on to zero and to infinity.
            let half = S::load(run.as_ptr()) * S::splat(0.5);
            // Zero outright, since an underflow is slow on Intel's cores.
            let root = half.if_less(S::splat(-52.0), S::zero(), half.exp());
            (root * root).store(run.as_mut_ptr());
        }
    }
    with_isa!(Isa::best(), S => simd::vectorized!(S, {
        let mut runs = values.chunks_exact_mut(S::LANES);
        for whole in &mut runs {
            run::<S>(whole);
        }
        let (rest, mut padded) = (runs.into_remainder(), [0.0; MAX_LANES]);
        padded[..rest.len()].copy_from_slice(rest);
        run::<S>(&mut padded);
        rest.copy_from_slice(&padded[..rest.len()]);
    }));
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
