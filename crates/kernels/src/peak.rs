//! The limits of this machine, measured, for benchmarks to compare themselves with.

use std::hint::black_box;
use std::time::Instant;

use anetrain_ir::Result;

use crate::memory::Memory;
use crate::pool::Pool;
use crate::simd::{Isa, LINE, Simd, prefetch, vectorized, with_isa};

/// Multiplies and adds a second that so many threads reach with operands in registers:
/// the best of several bursts, over about 0.2 s. Apple's matrix unit is not counted.
pub fn measure_flops(threads: usize) -> Result<f64> {
    const ROUNDS: usize = 200_000;
    let (pool, tasks) = (Pool::new(threads)?, 32 * threads);
    let burst = || pool.sum(tasks, |_| with_isa!(Isa::best(), S => multiply_and_add::<S>(ROUNDS)));
    Ok(best_rate(12, burst))
}

/// Bytes a second that so many threads read from 512 MiB of memory: the best of six passes.
pub fn measure_memory_bandwidth(threads: usize) -> Result<f64> {
    const PART: usize = 1 << 20;
    const PARTS: usize = 128;
    let (pool, memory) = (Pool::new(threads)?, Memory::new(PARTS * PART, "measuring bandwidth")?);
    // SAFETY: the part lies in `memory`, and only one task at a time has it.
    let part =
        |index: usize| unsafe { std::slice::from_raw_parts_mut(memory.at(index * PART), PART) };
    pool.run(PARTS, |index, _| part(index).fill(1.0));
    let pass = || pool.sum(PARTS, |index| with_isa!(Isa::best(), S => read::<S>(part(index))));
    Ok(best_rate(6, pass))
}

/// The most that `work` reports to have done in a second.
fn best_rate(tries: usize, work: impl Fn() -> f64) -> f64 {
    let rate = |_| {
        let start = Instant::now();
        work() / start.elapsed().as_secs_f64()
    };
    (0..tries).map(rate).fold(0.0, f64::max)
}

/// Returns the operations done, on as many independent sums as a product's tile has.
fn multiply_and_add<S: Simd>(rounds: usize) -> f64 {
    const SUMS: usize = 12;
    let (starts, factor) = (black_box([1.0; SUMS]), black_box(1e-4));
    vectorized!(S, {
        let (mut sums, factor) = ([S::zero(); SUMS], S::splat(factor));
        for (sum, start) in sums.iter_mut().zip(starts) {
            *sum = S::splat(start);
        }
        for _ in 0..rounds {
            for sum in &mut sums {
                *sum = factor.mul_add(factor, *sum);
            }
        }
        for sum in sums {
            black_box(sum.sum());
        }
    });
    (2 * SUMS * S::LANES * rounds) as f64
}

/// Returns the bytes read, in two streams that are each fetched 4 KiB ahead.
fn read<S: Simd>(floats: &[f32]) -> f64 {
    let apart = floats.len() / 2 - 17 * LINE;
    vectorized!(S, {
        let mut sums = [S::zero(); 2];
        for line in (0..apart).step_by(LINE) {
            for (stream, sum) in sums.iter_mut().enumerate() {
                let line = &floats[stream * apart + line..][..LINE];
                prefetch(line.as_ptr().wrapping_add(64 * LINE));
                // SAFETY: a line holds the widest vector. Loading any of it fetches all of it.
                *sum = sum.or(unsafe { S::load(line.as_ptr()) });
            }
        }
        black_box((sums[0] + sums[1]).sum());
    });
    (2 * apart * size_of::<f32>()) as f64
}
