//! The right operand of a product, in f32 or in fewer bits.

use std::ops::Range;

use crate::simd::Simd;
use crate::upcoming::Upcoming;
use crate::{Packed, Panels};

/// A part of a weight starts at a multiple of this many columns, whose codes fill whole words at any width.
pub(crate) const RUN: usize = 32;

#[derive(Clone, Copy, Debug)]
pub enum Weight {
    Floats(Panels),
    Packed(Packed),
}

impl Weight {
    /// Rows and columns.
    #[inline]
    pub fn shape(self) -> [usize; 2] {
        match self {
            Self::Floats(panels) => [panels.rows, panels.columns],
            Self::Packed(packed) => [packed.rows, packed.columns],
        }
    }

    /// Copies a row of a whole weight to `to`, `step` floats apart.
    pub unsafe fn copy_row<S: Simd>(self, row: usize, to: *mut f32, step: usize) {
        match self {
            Self::Floats(panels) => {
                for column in 0..panels.columns {
                    *to.add(column * step) = *panels.element::<S>(row, column);
                }
            }
            Self::Packed(packed) => packed.copy_row::<S>(row, to, step),
        }
    }

    /// The values in f32: where they lie, or widened into `room`.
    pub(crate) unsafe fn widened<S: Simd>(self, room: *mut f32) -> Panels {
        match self {
            Self::Floats(panels) => panels,
            Self::Packed(packed) => {
                let panels = Panels::new(room, packed.rows, packed.columns, S::LAYOUT);
                packed.widen::<S>(panels);
                panels
            }
        }
    }

    pub(crate) fn upcoming<S: Simd>(self) -> Upcoming {
        match self {
            Self::Floats(panels) => Upcoming::new(panels.data, panels.runs::<S>(), panels.stride),
            Self::Packed(packed) => packed.upcoming::<S>(),
        }
    }
}

/// A matrix that products can take parts of.
pub trait Operand: Copy {
    /// Its first row must be the first of a panel.
    fn part<S: Simd>(self, rows: Range<usize>, columns: Range<usize>) -> Self;
}

impl Operand for Panels {
    #[inline(always)]
    fn part<S: Simd>(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        self.block::<S>(rows, columns)
    }
}

impl Operand for Weight {
    #[inline(always)]
    fn part<S: Simd>(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        match self {
            Self::Floats(panels) => Self::Floats(panels.block::<S>(rows, columns)),
            Self::Packed(packed) => Self::Packed(packed.block(rows, columns)),
        }
    }
}
