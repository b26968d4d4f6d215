//! Integer codes. The grid is the engine's under any numerics, since it defines the ops: each step
//! rounds to fp16 with ties away from zero, and so does the step to a whole number.

use anetrain_ane_sys::{Result, refused};
use anetrain_mil::DType;
use anetrain_mil::graph::{Affine, Value};

use super::walk::{Walk, broadcast_strides};
use super::{Kernels, View};
use crate::loops::{CHUNK, map};
use crate::numerics::{Ties, to_fp16};
use crate::pool::Buffer;

/// A tensor with the scale and zero point of each of its blocks.
pub(super) struct Blocks<'a> {
    x: View<'a>,
    counts: &'a [usize],
    scales: &'a [f32],
    zero_points: &'a [f32],
}

impl<'a> Blocks<'a> {
    pub fn of(affine: &'a Affine, view: impl Fn(Value) -> View<'a>) -> Self {
        Self {
            x: view(affine.x),
            counts: &affine.blocks,
            scales: view(affine.scale).data,
            zero_points: affine.zero_point.map_or(&[0.0], |value| view(value).data),
        }
    }

    fn grid(&self, block: usize) -> (f32, f32) {
        let of = |all: &[f32]| all[block.min(all.len() - 1)];
        (of(self.scales), of(self.zero_points))
    }
}

impl Kernels {
    /// A copy of `x` that `change` has gone over, in runs that lie within one block.
    fn by_block(
        &self,
        x: View,
        counts: &[usize],
        change: impl Fn(usize, &mut [f32]) + Sync,
    ) -> Buffer {
        let sizes = x.shape.iter().zip(counts).flat_map(|(size, &count)| [count, size / count]);
        let steps = broadcast_strides(counts, counts.len()).into_iter().flat_map(|step| [step, 0]);
        let walk = Walk::new(&sizes.collect::<Vec<_>>(), [steps.collect()]);
        self.fill(x.data.len(), CHUNK, |at, chunk| {
            chunk.copy_from_slice(&x.data[at..at + chunk.len()]);
            walk.runs(at, chunk, |[block], run| match walk.steps() {
                [0] => change(block as usize, run),
                _ => (block as usize..)
                    .zip(run.chunks_mut(1))
                    .for_each(|(block, one)| change(block, one)),
            });
        })
    }

    pub(super) fn quantize(&self, blocks: Blocks, codes: DType) -> Buffer {
        let (low, high) = if codes == DType::Int8 { (-128.0, 127.0) } else { (0.0, 255.0) };
        self.by_block(blocks.x, blocks.counts, |block, run| {
            let (scale, zero_point) = blocks.grid(block);
            let reciprocal = to_fp16(1.0 / scale, Ties::Away);
            map(run, move |x| {
                let steps = to_fp16(x, Ties::Even) * reciprocal;
                let steps = if x.is_nan() || steps.is_nan() { 0.0 } else { steps };
                (to_fp16(steps, Ties::Away).round() + zero_point).max(low).min(high)
            });
        })
    }

    pub(super) fn dequantize(&self, blocks: Blocks) -> Buffer {
        self.by_block(blocks.x, blocks.counts, |block, run| {
            let (scale, zero_point) = blocks.grid(block);
            map(run, move |code| to_fp16((code - zero_point) * scale, Ties::Away));
        })
    }

    pub(super) fn look_up(&self, indices: View, lut: View) -> Buffer {
        let (counts, entries) = lut.shape.split_at(indices.shape.len());
        self.by_block(indices, counts, |block, run| {
            let table = &lut.data[block * entries[0]..];
            run.iter_mut().for_each(|index| *index = table[*index as usize]);
        })
    }

    pub(super) fn scatter(&self, mask: &[f32], nonzero: &[f32]) -> Result<Buffer> {
        let mut out = self.mapped(mask, |_| {});
        let set = mask.iter().filter(|bit| **bit != 0.0).count();
        if set != nonzero.len() {
            let message = format!("a sparse mask has {set} ones for {} values", nonzero.len());
            return Err(refused(message));
        }
        let ones = out.iter_mut().filter(|bit| **bit != 0.0);
        ones.zip(nonzero).for_each(|(out, &value)| *out = value);
        Ok(out)
    }
}
