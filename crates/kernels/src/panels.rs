//! The one layout of activations, weights and gradients, and the copies into and out of it.
//!
//! A matrix is cut into panels of as many rows as a vector has lanes, and a panel holds one vector
//! for each column. For activations a lane is a token, so norms, RoPE and softmax need no sums
//! across lanes and no tails. Products read this layout as it is, in both orientations.
//!
//! On a Mac a column's vectors follow one another, in place of a panel's. That is a column-major
//! matrix, which Accelerate reads and writes where it lies.

use std::ops::Range;

use crate::simd::{Simd, vectorized};

/// How an instruction set lays its matrices out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    pub lanes: usize,
    pub is_column_major: bool,
}

impl Layout {
    /// The floats that [`Panels::new`] needs.
    #[inline]
    pub fn floats(self, rows: usize, columns: usize) -> usize {
        let runs = if self.is_column_major { columns } else { rows.div_ceil(self.lanes) };
        runs.saturating_mul(self.stride(rows, columns))
    }

    /// Panels or columns a multiple of 1 KiB apart would compete for a few cache sets, so those are spaced.
    #[inline]
    fn stride(self, rows: usize, columns: usize) -> usize {
        let (lanes, packed) = (self.lanes, columns.saturating_mul(self.lanes));
        match self.is_column_major {
            // An odd number of Apple's cache lines.
            true if rows >= 256 => (rows.div_ceil(32) | 1) * 32,
            true => rows.next_multiple_of(lanes),
            false if packed.is_multiple_of(256) => packed + lanes * lanes / 2,
            false => packed,
        }
    }
}

/// A matrix whose element `(r, c)` is at `data[r / LANES * stride + c * LANES + r % LANES]`, or at
/// `data[c * stride + r]` if it is column-major.
///
/// The last panel is whole in memory. In weights and gradients its spare rows are zero. A vector
/// is a matrix of one column.
#[derive(Clone, Copy, Debug)]
pub struct Panels {
    pub data: *mut f32,
    pub rows: usize,
    pub columns: usize,
    pub stride: usize,
}

// SAFETY: this is only an address and a shape. Whoever goes through it answers for races.
unsafe impl Send for Panels {}
// SAFETY: as above.
unsafe impl Sync for Panels {}

impl Panels {
    /// A matrix with the usual stride.
    #[inline]
    pub fn new(data: *mut f32, rows: usize, columns: usize, layout: Layout) -> Self {
        Self { data, rows, columns, stride: layout.stride(rows, columns) }
    }

    /// The floats from a panel's vector for one column to that for the next.
    #[inline(always)]
    pub fn column_step<S: Simd>(self) -> usize {
        if S::COLUMN_MAJOR { self.stride } else { S::LANES }
    }

    #[inline(always)]
    pub fn panels<S: Simd>(self) -> usize {
        self.rows.div_ceil(S::LANES)
    }

    /// The address of a panel's vector for one column.
    #[inline(always)]
    pub fn vector<S: Simd>(self, panel: usize, column: usize) -> *mut f32 {
        let panel_step = if S::COLUMN_MAJOR { S::LANES } else { self.stride };
        self.data.wrapping_add(panel * panel_step + column * self.column_step::<S>())
    }

    #[inline(always)]
    pub fn element<S: Simd>(self, row: usize, column: usize) -> *mut f32 {
        self.vector::<S>(row / S::LANES, column).wrapping_add(row % S::LANES)
    }

    #[inline(always)]
    pub unsafe fn load<S: Simd>(self, panel: usize, column: usize) -> S {
        S::load(self.vector::<S>(panel, column))
    }

    #[inline(always)]
    pub unsafe fn store<S: Simd>(self, panel: usize, column: usize, value: S) {
        value.store(self.vector::<S>(panel, column));
    }

    /// The elements of a matrix of one column, which lie one after the other.
    pub unsafe fn as_slice<'a>(self) -> &'a mut [f32] {
        std::slice::from_raw_parts_mut(self.data, self.rows)
    }

    /// The same shape, `floats` further on.
    #[inline]
    pub fn shifted(self, floats: usize) -> Self {
        Self { data: self.data.wrapping_add(floats), ..self }
    }

    /// Sets every element to zero, spare rows included.
    pub unsafe fn clear<S: Simd>(self) {
        let (runs, floats) = self.runs::<S>();
        (0..runs).for_each(|run| self.data.add(run * self.stride).write_bytes(0, floats));
    }

    /// Its memory is so many runs, `stride` apart, of so many floats.
    #[inline(always)]
    pub fn runs<S: Simd>(self) -> (usize, usize) {
        match S::COLUMN_MAJOR {
            true => (self.columns, self.panels::<S>() * S::LANES),
            false => (self.panels::<S>(), self.columns * S::LANES),
        }
    }

    /// A part of the matrix. Its first row must be the first of a panel.
    #[inline(always)]
    pub fn block<S: Simd>(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        let data = self.vector::<S>(rows.start / S::LANES, columns.start);
        Self { data, rows: rows.len(), columns: columns.len(), stride: self.stride }
    }
}

/// A matrix in plain memory, with element `(r, c)` at `data[r * row_stride + c * column_stride]`.
#[derive(Clone, Copy, Debug)]
pub struct Strided {
    pub data: *mut f32,
    pub row_stride: usize,
    pub column_stride: usize,
}

// SAFETY: as for `Panels`.
unsafe impl Send for Strided {}
// SAFETY: as for `Panels`.
unsafe impl Sync for Strided {}

impl Strided {
    pub fn row_major(data: *mut f32, columns: usize) -> Self {
        Self { data, row_stride: columns, column_stride: 1 }
    }

    pub fn transposed(self) -> Self {
        Self { data: self.data, row_stride: self.column_stride, column_stride: self.row_stride }
    }

    /// Whether a row-major BLAS takes the matrix as transposed, and its leading dimension there.
    pub(crate) fn leading_dimension(self, rows: usize, columns: usize) -> Option<(bool, usize)> {
        match (self.row_stride, self.column_stride) {
            (stride, 1) if stride >= columns => Some((false, stride)),
            (1, stride) if stride >= rows => Some((true, stride)),
            _ => None,
        }
    }

    /// The part that begins at this element.
    #[inline(always)]
    pub fn at(self, row: usize, column: usize) -> Self {
        let offset = row * self.row_stride + column * self.column_stride;
        Self { data: self.data.wrapping_add(offset), ..self }
    }
}

/// Copies a matrix of `to`'s shape, and zeroes the spare rows.
pub unsafe fn pack<S: Simd>(from: Strided, to: Panels) {
    vectorized!(S, copy::<S, true>(from, to));
}

/// Copies a matrix of `from`'s shape.
pub unsafe fn unpack<S: Simd>(from: Panels, to: Strided) {
    vectorized!(S, copy::<S, false>(to, from));
}

#[inline(always)]
unsafe fn copy<S: Simd, const PACK: bool>(plain: Strided, panels: Panels) {
    for panel in 0..panels.panels::<S>() {
        let plain = plain.at(panel * S::LANES, 0);
        let height = S::LANES.min(panels.rows - panel * S::LANES);
        let mut column = 0;
        while column < panels.columns {
            let (outside, inside) = (plain.at(0, column).data, panels.vector::<S>(panel, column));
            let whole = height == S::LANES;
            if whole && plain.row_stride == 1 {
                let (from, to) = if PACK { (outside, inside) } else { (inside, outside) };
                S::load(from).store(to);
            } else if whole && plain.column_stride == 1 && column + S::LANES <= panels.columns {
                let step = panels.column_step::<S>();
                match PACK {
                    true => S::transpose(outside, plain.row_stride, inside, step),
                    false => S::transpose(inside, step, outside, plain.row_stride),
                }
                column += S::LANES - 1;
            } else {
                if PACK {
                    S::zero().store(inside);
                }
                for lane in 0..height {
                    let (outside, inside) =
                        (outside.add(lane * plain.row_stride), inside.add(lane));
                    if PACK { *inside = *outside } else { *outside = *inside }
                }
            }
            column += 1;
        }
    }
}

/// Writes `fromᵀ` and zeroes its spare rows. `to` has room for the spare rows of `from` as columns.
/// Neither is column-major.
#[inline(always)]
pub unsafe fn transpose<S: Simd>(from: Panels, to: Panels) {
    let (whole, spare) = (from.columns / S::LANES, from.columns % S::LANES);
    for panel in 0..from.panels::<S>() {
        let first_row = panel * S::LANES;
        for square in 0..whole {
            let source = from.vector::<S>(panel, square * S::LANES);
            S::transpose(source, S::LANES, to.vector::<S>(square, first_row), S::LANES);
        }
        for row in (first_row..first_row + S::LANES).filter(|_| spare > 0) {
            to.store(whole, row, S::zero());
            for column in whole * S::LANES..from.columns {
                *to.element::<S>(column, row) = *from.element::<S>(row, column);
            }
        }
    }
}
