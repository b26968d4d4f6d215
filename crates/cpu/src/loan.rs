//! A gradient in panels, lent to the thread that sums it across machines.

use anetrain_ir::{Loan, PART_ROWS};

use anetrain_kernels::Panels;
use anetrain_kernels::panels::{Strided, pack, unpack};
use anetrain_kernels::simd::{Isa, MAX_LANES, Simd, with_isa};

const _: () = assert!(PART_ROWS.is_multiple_of(MAX_LANES), "a part must be whole panels");

/// Its copies use no pool, as the backward pass still has that.
pub(crate) struct LentGradient {
    gradient: Panels,
    isa: Isa,
}

impl LentGradient {
    /// # Safety
    /// `gradient` has the panels of `isa`, outlives the loan, and is used by nothing else meanwhile.
    pub(crate) unsafe fn new(gradient: Panels, isa: Isa) -> Self {
        Self { gradient, isa }
    }

    /// The part of `length` elements that starts at `row`.
    fn part<S: Simd>(&self, row: usize, length: usize) -> Panels {
        let Panels { rows, columns, .. } = self.gradient;
        assert!(row.is_multiple_of(S::LANES) && row < rows && length <= (rows - row) * columns);
        self.gradient.block::<S>(row..row + length / columns, 0..columns)
    }
}

impl Loan for LentGradient {
    fn read(&self, row: usize, into: &mut [f32]) {
        let plain = Strided::row_major(into.as_mut_ptr(), self.gradient.columns);
        // SAFETY: the part lies within the gradient, and has no more elements than the slice.
        with_isa!(self.isa, S => unsafe { unpack::<S>(self.part::<S>(row, into.len()), plain) });
    }

    fn write(&mut self, row: usize, from: &[f32]) {
        let plain = Strided::row_major(from.as_ptr().cast_mut(), self.gradient.columns);
        // SAFETY: as in `read`. Packing only reads the slice.
        with_isa!(self.isa, S => unsafe { pack::<S>(plain, self.part::<S>(row, from.len())) });
    }
}
