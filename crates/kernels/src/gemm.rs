//! Products of matrices in plain slices, for the crates that keep their own memory.

use std::ops::Range;

use rayon::prelude::*;

use crate::Panels;
#[cfg(target_os = "macos")]
use crate::accelerate::sgemm;
use crate::memory::{BLOCK, scratch_blocks};
use crate::panels::{Strided, pack, unpack};
use crate::product::{Product, multiply};
use crate::simd::{Isa, MAX_LANES, Simd, with_isa};

/// A view of a matrix whose element `(r, c)` is `data[r * row_stride + c * column_stride]`.
#[derive(Clone, Copy, Debug)]
pub struct Matrix<'a> {
    data: &'a [f32],
    rows: usize,
    columns: usize,
    row_stride: usize,
    column_stride: usize,
}

impl<'a> Matrix<'a> {
    /// A row-major matrix with no gaps.
    ///
    /// # Panics
    /// If `data` is too short.
    pub fn new(data: &'a [f32], rows: usize, columns: usize) -> Self {
        Self::strided(data, rows, columns, columns, 1)
    }

    /// A matrix with any strides. It is fastest if one of them is 1.
    ///
    /// # Panics
    /// If `data` is too short.
    pub fn strided(
        data: &'a [f32],
        rows: usize,
        columns: usize,
        row_stride: usize,
        column_stride: usize,
    ) -> Self {
        let reach = |count: usize, stride| (count - 1).saturating_mul(stride);
        let fits = rows == 0
            || columns == 0
            || reach(rows, row_stride).saturating_add(reach(columns, column_stride)) < data.len();
        assert!(fits, "{} floats do not hold {rows} rows of {columns}", data.len());
        Self { data, rows, columns, row_stride, column_stride }
    }

    /// The same memory, with rows and columns exchanged.
    pub fn transposed(self) -> Self {
        Self::strided(self.data, self.columns, self.rows, self.column_stride, self.row_stride)
    }

    /// Rows and columns.
    pub fn shape(self) -> [usize; 2] {
        [self.rows, self.columns]
    }

    /// Writes `count` rows from `first` on, a column after another. Rows past the end are skipped.
    #[inline(always)]
    pub(crate) fn interleave_rows(self, first: usize, count: usize, into: &mut [f32]) {
        let from = &self.data[first * self.row_stride..];
        if self.row_stride == 1 && self.column_stride >= count && first + count <= self.rows {
            for (into, column) in into.chunks_exact_mut(count).zip(from.chunks(self.column_stride))
            {
                into.copy_from_slice(&column[..count]);
            }
            return;
        }
        for row in 0..count.min(self.rows - first) {
            let elements = from[row * self.row_stride..].iter().step_by(self.column_stride);
            into.chunks_exact_mut(count).zip(elements).for_each(|(into, &x)| into[row] = x);
        }
    }

    fn raw(self) -> Strided {
        let Self { row_stride, column_stride, .. } = self;
        Strided { data: self.data.as_ptr().cast_mut(), row_stride, column_stride }
    }
}

/// Overwrites `out`, whose rows start `out_stride` apart, with `a · b`, on the current rayon pool.
/// The bits do not depend on the size of the pool. On macOS, Accelerate chooses the threads.
///
/// # Panics
/// If the shapes do not fit.
pub fn gemm(a: Matrix<'_>, b: Matrix<'_>, out: &mut [f32], out_stride: usize) {
    let Some(gemm) = Gemm::new(a, b, out, out_stride) else { return };
    #[cfg(target_os = "macos")]
    crate::accelerate::set_threaded(true);
    #[cfg(target_os = "macos")]
    // SAFETY: `new` checked the shapes.
    if unsafe { sgemm([a.rows, b.columns, a.columns], 1.0, [a.raw(), b.raw(), gemm.out], false) } {
        return;
    }
    gemm.run_on(Isa::best(), rayon::current_num_threads());
}

/// A product with no empty side, whose shapes have been checked against memory that it borrows.
struct Gemm<'a> {
    a: Matrix<'a>,
    b: Matrix<'a>,
    out: Strided,
}

impl<'a> Gemm<'a> {
    /// `None` if there is nothing to multiply, in which case `out` is already written.
    fn new(a: Matrix<'a>, b: Matrix<'a>, out: &'a mut [f32], stride: usize) -> Option<Self> {
        assert_eq!(a.columns, b.rows, "the depths of a product's operands differ");
        assert!(stride >= b.columns, "the rows of a product's output overlap");
        // Checks the length of `out`.
        Matrix::strided(out, a.rows, b.columns, stride, 1);
        if a.rows == 0 || b.columns == 0 {
            return None;
        }
        if a.columns == 0 {
            out.chunks_mut(stride).take(a.rows).for_each(|row| row[..b.columns].fill(0.0));
            return None;
        }
        Some(Self { a, b, out: Strided::row_major(out.as_mut_ptr(), stride) })
    }

    fn run_on(&self, isa: Isa, threads: usize) {
        let shape = [self.a.rows, self.b.columns];
        let worth_sharing = threads > 1 && shape[0] * shape[1] * self.a.columns > 1 << 20;
        let size = block_size(shape, if worth_sharing { 2 * threads } else { 1 });
        let [down, across] = [0, 1].map(|axis| shape[axis].div_ceil(size[axis]));
        let task = |index: usize| {
            let range =
                |axis: usize, at: usize| at * size[axis]..shape[axis].min((at + 1) * size[axis]);
            let (rows, columns) = (range(0, index / across), range(1, index % across));
            // SAFETY: `new` checked the shapes, and each task writes a block of its own.
            with_isa!(isa, S => unsafe { self.block::<S>(rows, columns) });
        };
        if worth_sharing {
            (0..down * across).into_par_iter().for_each(task);
        } else {
            (0..down * across).for_each(task);
        }
    }

    /// Computes `outᵀ = bᵀ · aᵀ`, so that vectors lie along the rows of `out`.
    unsafe fn block<S: Simd>(&self, rows: Range<usize>, columns: Range<usize>) {
        let scratch = scratch_blocks();
        let part =
            |index: usize, rows, columns| Panels::new(scratch[index], rows, columns, S::LAYOUT);

        let sum = part(0, columns.len(), rows.len());
        for start in (0..self.a.columns).step_by(BLOCK) {
            let depth = BLOCK.min(self.a.columns - start);
            let left = part(1, columns.len(), depth);
            pack::<S>(self.b.raw().at(start, columns.start).transposed(), left);
            let right = part(2, rows.len(), depth);
            pack::<S>(self.a.raw().at(rows.start, start), right);
            let addend = (start > 0).then_some(sum);
            multiply::<S>(&Product { transpose_b: true, addend, ..Product::new(left, right, sum) });
        }
        unpack::<S>(sum, self.out.at(rows.start, columns.start).transposed());
    }
}

/// The rows and columns of a block. There are at least `wanted` blocks, unless that would make
/// them too small to repay their packing.
fn block_size(shape: [usize; 2], wanted: usize) -> [usize; 2] {
    let mut size = shape.map(|all| all.div_ceil(all.div_ceil(BLOCK)).next_multiple_of(MAX_LANES));
    let count = |size: [usize; 2]| shape[0].div_ceil(size[0]) * shape[1].div_ceil(size[1]);
    while count(size) < wanted && size[0].max(size[1]) > 96 {
        let longer = usize::from(size[1] > size[0]);
        size[longer] = (size[longer] / 2).next_multiple_of(MAX_LANES);
    }
    size
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Small integers, whose products are exact in any order.
    fn integers(count: usize, seed: usize) -> Vec<f32> {
        (0..count).map(|index| ((index * index + seed * index) % 13) as f32 - 6.0).collect()
    }

    #[test]
    fn every_layout_and_instruction_set_gives_the_exact_product() {
        for [m, n, k] in [[1, 1, 1], [5, 37, 19], [33, 64, 401], [390, 7, 9], [100, 110, 100]] {
            let (left, right) = (integers(2 * m * k, 1), integers(2 * k * n, 2));
            let layouts = |data, rows, columns| {
                let gaps = Matrix::strided(data, rows, columns, 2 * columns, 2);
                [
                    Matrix::new(data, rows, columns),
                    Matrix::new(data, columns, rows).transposed(),
                    gaps,
                ]
            };
            for (a, b) in layouts(&left, m, k).into_iter().zip(layouts(&right, k, n)) {
                let at = |x: Matrix<'_>, r, c| x.data[r * x.row_stride + c * x.column_stride];
                let (before, stride) = (integers(m * (n + 3), 3), n + 3);
                let mut expected = before.clone();
                for (r, c) in (0..m * n).map(|index| (index / n, index % n)) {
                    expected[r * stride + c] = (0..k).map(|i| at(a, r, i) * at(b, i, c)).sum();
                }
                for isa in Isa::available() {
                    let mut out = before.clone();
                    Gemm::new(a, b, &mut out, stride).unwrap().run_on(isa, 3);
                    assert_eq!(out, expected, "{isa:?}, {m} × {n} × {k}");
                }
                let mut out = before.clone();
                gemm(a, b, &mut out, stride);
                assert_eq!(out, expected);
            }
        }
    }

    #[test]
    fn a_product_of_no_depth_is_zero() {
        let mut out = [1.0; 6];
        gemm(Matrix::new(&[], 2, 0), Matrix::new(&[], 0, 2), &mut out, 3);
        assert_eq!(out, [0.0, 0.0, 1.0, 0.0, 0.0, 1.0]);
    }
}
