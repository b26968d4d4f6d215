//! How a device lends out its gradients, to be summed across machines during the backward pass.

use crate::{ParamId, Program, Result};

/// Parts of a gradient meet at multiples of so many rows, which suits every device's layout.
pub const PART_ROWS: usize = 16;

/// A finished gradient, which another thread reads and replaces a part at a time.
///
/// A part is whole rows, row-major. It starts at a multiple of [`PART_ROWS`], and ends at one or
/// with the last row. A vector is one row.
pub trait Loan: Send {
    /// Copies out the part that starts at `row`.
    fn read(&self, row: usize, into: &mut [f32]);

    /// Replaces the part that starts at `row`.
    fn write(&mut self, row: usize, from: &[f32]);
}

/// Takes each trained parameter's gradient once, when nothing more will be added to it.
///
/// The order must be that of the schedule's [`crate::Action::Finish`] steps, since machines with
/// different devices match their gradients by it alone.
pub type Lend<'pass, 'device> = &'pass mut dyn FnMut(ParamId, Box<dyn Loan + 'device>);

/// A device's work that ends with all of its gradients lent.
pub type BackwardPass<'pass, 'device> = Box<dyn FnOnce(Lend<'_, 'device>) -> Result<()> + 'pass>;

/// Replaces gradients with their sums over all machines.
pub trait GradientSum {
    /// Runs `pass`, and sums what it lends. No loan outlives the call.
    fn during(&mut self, program: &Program, pass: BackwardPass<'_, '_>) -> Result<()>;

    /// The Euclidean norm of the last pass's sums.
    fn norm(&self) -> f64;
}
