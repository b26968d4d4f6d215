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
/// The order must be that of [`Unfinished`], since machines with different devices match their
/// gradients by it alone.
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

/// A part of a program, in the order of the forward pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// Looking up the tokens.
    Embedding,
    /// An index into [`Program::calls`].
    Call(usize),
    /// The logits and the loss.
    Classifier,
}

/// The trained parameters whose gradients a backward pass has yet to finish.
#[derive(Debug)]
pub struct Unfinished {
    /// Sorted by the stage that first reads each, which is the last to add to its gradient.
    params: Vec<(Stage, ParamId)>,
}

impl Unfinished {
    /// All that `program` trains.
    pub fn new(program: &Program) -> Self {
        let mut stages = vec![Stage::Classifier; program.params.len()];
        for (index, call) in program.calls.iter().enumerate().rev() {
            call.params.iter().for_each(|param| stages[param.0] = Stage::Call(index));
        }
        if let Some(embedding) = program.trained_embedding() {
            stages[embedding.0] = Stage::Embedding;
        }
        let trained = program.each_param().filter(|(_, param)| param.trainable);
        let mut params: Vec<_> = trained.map(|(id, _)| (stages[id.0], id)).collect();
        params.sort();
        Self { params }
    }

    /// Takes out those that are finished once the backward pass is through with `stage`.
    pub fn finish(&mut self, stage: Stage) -> Vec<ParamId> {
        let first = self.params.partition_point(|&(read_in, _)| read_in < stage);
        self.params.drain(first..).rev().map(|(_, id)| id).collect()
    }
}
