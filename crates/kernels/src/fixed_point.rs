//! A matrix product as the Neural Engine sums it (R35 and R52 in `docs/hardware.md`).
//!
//! The sum is fixed point, with 16 bits below the point and 15 above. Each term is rounded to that
//! grid, and is dropped if its operands' exponents add up to less than -16. A term or a partial sum
//! that leaves the range makes the result infinite. Every term is followed, in 32-bit integers, so
//! the bits depend on neither the instruction set nor the threads.

use rayon::prelude::*;

use crate::Matrix;
use crate::simd::{Isa, MAX_LANES, Simd, vectorized, with_isa};

/// The steps of the grid in 1.
const STEPS: f32 = 65536.0;
/// The magnitude from which a sum is infinite, in steps.
const RANGE: f32 = 32768.0 * STEPS;
/// A tile of the result is this many rows by two vectors.
const TILE_ROWS: usize = 4;
/// The rows of one task, whose left operand stays in the cache while the right one passes.
const TASK_ROWS: usize = 32;
/// The terms that are worth handing to another thread.
const TASK_TERMS: usize = 1 << 18;
const MAGNITUDE_BITS: u32 = 0x7fff_ffff;

/// Overwrites the row-major `out` with `a · b`, on the current rayon pool.
///
/// # Panics
/// If the shapes do not fit, or if one is empty.
pub fn fixed_point_gemm(a: Matrix<'_>, b: Matrix<'_>, out: &mut [f32]) {
    with_isa!(Isa::best(), S => multiply::<S>(a, b, out));
}

/// An element of the left operand.
#[derive(Clone, Copy)]
struct Factor {
    /// Its value times [`STEPS`].
    steps: f32,
    /// The largest magnitude of the other factor for which the term is dropped.
    drops_up_to: f32,
}

impl Factor {
    #[inline(always)]
    fn new(value: f32) -> Self {
        // Just under 2^(-16 - exponent), made from the exponent's bits.
        let bits = (((2 * 127 - 16u32) << 23) - 1).saturating_sub(value.to_bits() & (0xff << 23));
        Self { steps: value * STEPS, drops_up_to: f32::from_bits(bits) }
    }
}

/// A few neighbouring rows of the left operand, or columns of the right one, side by side.
struct Strip<T> {
    /// By place in the sum. Past the matrix's edge it holds zeros.
    elements: Vec<T>,
    /// No row or column has a greater Euclidean length. It is not finite if an element is not.
    longest: f32,
}

/// The strip of `width` rows of `matrix` that starts at the row `first`.
#[inline(always)]
fn strip(matrix: Matrix<'_>, first: usize, width: usize) -> Strip<f32> {
    let mut elements = vec![0.0; matrix.shape()[1] * width];
    matrix.interleave_rows(first, width, &mut elements);
    // The width divides the length of these chunks, so each index in one belongs to one row.
    let (chunks, rest) = elements.as_chunks::<{ 2 * MAX_LANES }>();
    let mut squares = [0.0f32; 2 * MAX_LANES];
    for chunk in chunks {
        squares = std::array::from_fn(|index| squares[index] + chunk[index] * chunk[index]);
    }
    squares.iter_mut().zip(rest).for_each(|(sum, x)| *sum += x * x);
    let of_row = |row: usize| squares[row..].iter().step_by(width).sum::<f32>().abs();
    let longest = (0..width).map(of_row).max_by(f32::total_cmp).unwrap_or(0.0).sqrt();
    Strip { elements, longest }
}

fn multiply<S: Simd>(a: Matrix<'_>, b: Matrix<'_>, out: &mut [f32]) {
    let ([rows, depth], [b_rows, columns]) = (a.shape(), b.shape());
    assert!(depth == b_rows && out.len() == rows * columns, "the shapes of a product differ");
    let width = 2 * S::LANES;
    let pack = |index: usize| vectorized!(S, strip(b.transposed(), index * width, 2 * S::LANES));
    let strips = (0..columns.div_ceil(width)).into_par_iter();
    let right: Vec<Strip<f32>> = strips.with_min_len(1024 / depth + 1).map(pack).collect();
    let task = |(index, out): (usize, &mut [f32])| {
        let right = &right[..];
        vectorized!(S, multiply_rows::<S>(a, index * TASK_ROWS, right, out, columns));
    };
    let tasks = out.par_chunks_mut(TASK_ROWS * columns).enumerate();
    tasks.with_min_len(TASK_TERMS.div_ceil(TASK_ROWS * columns * depth)).for_each(task);
}

/// Fills `out`, which has the result's rows from `first` on.
#[inline(always)]
fn multiply_rows<S: Simd>(
    a: Matrix<'_>,
    first: usize,
    right: &[Strip<f32>],
    out: &mut [f32],
    columns: usize,
) {
    let mut left = Vec::new();
    for row in (first..first + out.len() / columns).step_by(TILE_ROWS) {
        let Strip { elements, longest } = strip(a, row, TILE_ROWS);
        left.push(Strip { elements: elements.into_iter().map(Factor::new).collect(), longest });
    }
    for (index, right) in right.iter().enumerate() {
        for (left, out) in left.iter().zip(out.chunks_mut(TILE_ROWS * columns)) {
            let tile = tile::<S>(left, right);
            for (sums, row) in tile.iter().zip(out.chunks_mut(columns)) {
                let vectors = row[index * 2 * S::LANES..].chunks_mut(S::LANES);
                for (sums, into) in sums.iter().zip(vectors) {
                    into.copy_from_slice(&sums[..into.len()]);
                }
            }
        }
    }
}

/// The two vectors in a `run`: a right strip's elements for one place in the sum.
#[inline(always)]
fn vectors<S: Simd>(run: &[f32]) -> [S; 2] {
    assert_eq!(run.len(), 2 * S::LANES);
    // SAFETY: the run holds two vectors.
    unsafe { [S::load(run.as_ptr()), S::load(run.as_ptr().add(S::LANES))] }
}

/// By row, vector and lane.
type Tile = [[[f32; MAX_LANES]; 2]; TILE_ROWS];

#[inline(always)]
fn tile<S: Simd>(left: &Strip<Factor>, right: &Strip<f32>) -> Tile {
    let (places, _) = left.elements.as_chunks::<TILE_ROWS>();
    let mut sums = [[S::zero(); 2]; TILE_ROWS];
    for (factors, run) in places.iter().zip(right.elements.chunks_exact(2 * S::LANES)) {
        let values = vectors::<S>(run);
        let mask = S::bits(MAGNITUDE_BITS);
        let sizes = [values[0].and(mask), values[1].and(mask)];
        for row in 0..TILE_ROWS {
            let steps = S::splat(factors[row].steps);
            let drops_up_to = S::splat(factors[row].drops_up_to);
            for side in 0..2 {
                // Dropping a term before it is rounded lets AVX-512 do so with a mask on the product.
                let term = drops_up_to.if_less(sizes[side], steps * values[side], S::zero());
                sums[row][side] = sums[row][side].add_integers(term.to_integers().pinned());
            }
        }
    }
    let mut tile = [[[0.0; MAX_LANES]; 2]; TILE_ROWS];
    for row in 0..TILE_ROWS {
        for side in 0..2 {
            tile[row][side] = sums[row][side].to_array();
            tile[row][side].iter_mut().for_each(|x| *x = x.to_bits() as i32 as f32 / STEPS);
        }
    }
    // By the Cauchy-Schwarz inequality, with a margin for rounding. A NaN fails the test.
    let stays_in_range = left.longest * right.longest * STEPS < 0.99 * RANGE;
    if !stays_in_range {
        mark_overflows::<S>(places, &right.elements, &mut tile);
    }
    tile
}

/// Integers wrap around unseen, so this follows the partial sums again in floating point.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]
fn mark_overflows<S: Simd>(places: &[[Factor; TILE_ROWS]], right: &[f32], tile: &mut Tile) {
    let runs = || places.iter().zip(right.chunks_exact(2 * S::LANES));
    for side in 0..2 {
        let (mut sums, mut peaks) = ([S::zero(); TILE_ROWS], [S::zero(); TILE_ROWS]);
        for (factors, run) in runs() {
            let values = vectors::<S>(run)[side];
            for row in 0..TILE_ROWS {
                sums[row] = S::splat(factors[row].steps).mul_add(values, sums[row]);
                peaks[row] = peaks[row].max(sums[row].and(S::bits(MAGNITUDE_BITS)));
            }
        }
        for row in 0..TILE_ROWS {
            for (lane, &peak) in peaks[row].to_array()[..S::LANES].iter().enumerate() {
                // A term is at most twice the largest partial sum.
                let stays_in_range = peak < 0.49 * RANGE;
                if !stays_in_range {
                    let column = side * S::LANES + lane;
                    tile[row][side][lane] = sum_exactly(runs().map(|(a, b)| (a[row], b[column])));
                }
            }
        }
    }
}

/// One element of the result, a term at a time.
fn sum_exactly(terms: impl Iterator<Item = (Factor, f32)>) -> f32 {
    let mut sum = 0i64;
    for (factor, value) in terms {
        let term = factor.steps * value;
        let is_in_range = term.abs() < RANGE;
        if !is_in_range {
            return term * f32::INFINITY;
        }
        if value.abs() > factor.drops_up_to {
            sum += term.round_ties_even() as i64;
        }
        if sum.abs() >= RANGE as i64 {
            return sum as f32 * f32::INFINITY;
        }
    }
    sum as f32 / STEPS
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The rule as the reports give it, in f64.
    fn by_the_rule(terms: impl Iterator<Item = (f32, f32)>) -> f32 {
        let mut sum = 0.0;
        for (a, b) in terms.map(|(a, b)| (f64::from(a), f64::from(b))) {
            if a.abs().log2().floor() + b.abs().log2().floor() >= -16.0 {
                sum += (a * b * 65536.0).round_ties_even() / 65536.0;
            }
            if let Some(large) = [a * b, sum].into_iter().find(|x| x.abs() >= 32768.0) {
                return f32::INFINITY.copysign(large as f32);
            }
        }
        sum as f32
    }

    /// Numbers of 11 bits, with exponents spread evenly under `top`.
    fn numbers(count: usize, seed: u64, top: i32) -> Vec<f32> {
        let number = |index: usize| {
            let mix = |x: u64| (x ^ (x >> 29)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            let bits = mix(mix((seed << 32) + index as u64)) >> 32;
            ((bits % 4095) as f32 - 2047.0) / 2048.0 * 2f32.powi(top - (bits >> 12) as i32 % 14)
        };
        (0..count).map(number).collect()
    }

    #[test]
    fn every_instruction_set_gives_the_bits_of_the_rule_from_dropped_terms_to_overflows() {
        let mut overflows = 0;
        for ([m, n, k], top) in [
            ([1, 1, 1], 0),
            ([37, 70, 1], 0),
            ([1, 1, 70], 0),
            ([37, 70, 90], -3),
            ([33, 35, 64], 6),
            ([9, 40, 50], 9),
        ] {
            let (left, right) = (numbers(m * k, 1, top), numbers(k * n, 2, top));
            let element = |at: usize| {
                by_the_rule((0..k).map(|i| (left[at / n * k + i], right[at % n * k + i])))
            };
            let expected: Vec<f32> = (0..m * n).map(element).collect();
            overflows += expected.iter().filter(|x| x.is_infinite()).count();
            let (a, b) = (Matrix::new(&left, m, k), Matrix::new(&right, n, k).transposed());
            for isa in Isa::available() {
                let mut out = vec![1.0; m * n];
                with_isa!(isa, S => multiply::<S>(a, b, &mut out));
                assert_eq!(out, expected, "{isa:?}, {m} × {n} × {k}");
            }
        }
        assert!(overflows > 0);
    }

    #[test]
    fn small_terms_survive_beside_large_ones_that_cancel_and_nan_is_kept() {
        let dot = |a: &[f32], b: &[f32]| {
            let mut out = [0.0];
            fixed_point_gemm(Matrix::new(a, 1, a.len()), Matrix::new(b, b.len(), 1), &mut out);
            out[0]
        };
        assert_eq!(dot(&[30_000.0, 3.0 / STEPS, -30_000.0], &[1.0; 3]), 3.0 / STEPS);
        assert!(dot(&[1.0, f32::NAN, 1.0], &[1.0; 3]).is_nan());
        assert!(dot(&[0.0, 1.0], &[f32::INFINITY, 1.0]).is_nan());
    }
}
