//! Where a device gets a program's weights from.

use crate::{Param, ParamId, Result};

/// The first values of a program's parameters. A device asks for one at a time, or for a few of its
/// rows at a time, so that no second copy of a model need exist.
pub trait Weights {
    /// Fills `into`, which has the parameter's length.
    fn read(&self, id: ParamId, into: &mut [f32]) -> Result<()>;

    /// Gives `each` the parameter's `elements` values in order, in blocks of whole rows. Every block
    /// but the last has a multiple of [`BLOCK_ROWS`].
    fn read_blocks(
        &self,
        id: ParamId,
        elements: usize,
        each: &mut dyn FnMut(&[f32]),
    ) -> Result<()> {
        let mut values = vec![0.0; elements];
        self.read(id, &mut values).map(|()| each(&values))
    }

    /// Likewise for the words of its storage type. `param` is the parameter with this id.
    fn read_words(&self, id: ParamId, param: &Param, each: &mut dyn FnMut(&[u32])) -> Result<()> {
        self.read_blocks(id, param.elements(), &mut |values| {
            let mut words = vec![0; param.storage.words(values.len())];
            param.storage.pack(values, &mut words);
            each(&words);
        })
    }

    /// [`Weights::read`] into a new vector.
    fn values(&self, id: ParamId, param: &Param) -> Result<Vec<f32>> {
        let mut values = vec![0.0; param.elements()];
        self.read(id, &mut values).map(|()| values)
    }
}

/// See [`Weights::read_blocks`].
pub const BLOCK_ROWS: usize = 32;

impl Weights for Vec<Vec<f32>> {
    fn read(&self, id: ParamId, into: &mut [f32]) -> Result<()> {
        into.copy_from_slice(&self[id.0]);
        Ok(())
    }
}
