//! A parameter's fp16 copy: the scale that it is stored at, and the writing of its surfaces.

use anetrain_ir::{Error, Param, Result, Type};
use anetrain_kernels::sum_of_squares;
use half::f16;
use rayon::prelude::*;

use crate::buffer::{ScaledBuffer, amax_of, narrow};
use crate::graph::padded;
use crate::scaling::{Scale, TABLE_TARGET, WEIGHT_TARGET};
use crate::sharding::Sharding;

/// Elements in a block: its weights, gradients and moments together fill 128 kB.
const BLOCK: usize = 8192;

/// A layer's matrix is stored so that it multiplies the size of a typical operand by at most 2 to this
/// power, in either direction. One product's result can then feed the next with no pass to rescale it.
const GAIN_TARGET: i32 = 2;

/// The size of some weights.
#[derive(Clone, Copy, Default)]
pub struct Magnitudes {
    /// The bits of the amax, which order as it does, with NaN above all.
    amax_bits: u32,
    squares: f64,
}

impl Magnitudes {
    pub fn of(block: &[f32]) -> Self {
        Self { amax_bits: amax_of(block).to_bits(), squares: sum_of_squares(block) }
    }

    /// Blocks are joined in their order, so that the scale depends only on the weights, and a resumed
    /// run finds the same one.
    pub fn of_blocks(blocks: Vec<Self>) -> Self {
        blocks.into_iter().fold(Self::default(), |all, block| Self {
            amax_bits: all.amax_bits.max(block.amax_bits),
            squares: all.squares + block.squares,
        })
    }

    /// `is_table` holds for a matrix with a row for each token id.
    pub fn scale(self, param: &Param, is_table: bool) -> Result<Scale> {
        let amax = f32::from_bits(self.amax_bits);
        let Type::Matrix(rows, columns) = param.ty else {
            return weight_scale(param, WEIGHT_TARGET, amax);
        };
        let mut scale = weight_scale(param, TABLE_TARGET, amax)?;
        if !is_table {
            let gain = (self.squares / rows.min(columns) as f64).sqrt() as f32;
            scale.exponent = scale.exponent.min(Scale::fitting(gain, GAIN_TARGET).exponent);
        }
        Ok(scale)
    }
}

pub fn weight_scale(param: &Param, target: i32, amax: f32) -> Result<Scale> {
    if !amax.is_finite() {
        return Err(Error::Numeric(format!("{} is no longer finite; lower --lr", param.name)));
    }
    Ok(Scale::fitting(amax, target))
}

impl Sharding {
    /// The elements of one block: in the master, and in a surface.
    pub(super) fn block(self) -> (usize, usize) {
        let rows = BLOCK.div_ceil(self.columns);
        (rows * self.columns, rows * padded(self.columns))
    }

    /// Narrows whole rows into a surface.
    pub(super) fn store(self, values: &[f32], factor: f32, into: &mut [f16]) {
        let rows = values.chunks(self.columns).zip(into.chunks_mut(padded(self.columns)));
        rows.for_each(|(row, into)| narrow(row, factor, into));
    }

    pub(super) fn rewrite(self, values: &[f32], shard: &ScaledBuffer) -> Result<()> {
        let ((block, stored_block), factor) = (self.block(), shard.scale.factor());
        shard.buffer.write(|data| {
            let blocks = values.par_chunks(block).zip(data.par_chunks_mut(stored_block));
            blocks.for_each(|(values, into)| self.store(values, factor, into));
        })
    }
}
