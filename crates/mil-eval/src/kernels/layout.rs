//! Ops that move elements.

use anetrain_ane_sys::{Result, failed};
use anetrain_mil::graph::Run;

use super::walk::{Walk, strides};
use super::{Kernels, View};
use crate::loops::{CHUNK, chunks, map};
use crate::numerics::after_lossy_slice;
use crate::pool::{Array, Buffer};

/// The rows of a transposed result that are filled together, from one run of the operand.
const BAND: usize = 8;

impl Kernels {
    /// The elements that `walk` visits, counting from `x[start]`.
    fn copied(&self, x: &[f32], start: isize, walk: &Walk<1>) -> Buffer {
        let mut out = self.pool.take(walk.axes.iter().map(|(size, _)| size).product());
        let from = |offset: isize| &x[(start + offset) as usize..];
        match walk.axes[..] {
            [(width, [step]), (height, [1]), ..] if step > 1 && height % BAND == 0 => {
                chunks(&mut out, width * BAND, |at, band| {
                    let columns = from(walk.offsets(at)[0]).chunks(step as usize);
                    let mut rows = band.chunks_exact_mut(width);
                    let mut rows: [_; BAND] =
                        std::array::from_fn(|_| rows.next().expect("a full band"));
                    for (index, column) in columns.take(width).enumerate() {
                        rows.iter_mut().zip(column).for_each(|(row, &value)| row[index] = value);
                    }
                });
            }
            _ => chunks(&mut out, CHUNK, |at, chunk| {
                walk.runs(at, chunk, |[offset], run| match walk.steps() {
                    [1] => run.copy_from_slice(&from(offset)[..run.len()]),
                    [step] => (0..)
                        .zip(run)
                        .for_each(|(index, out)| *out = from(offset + index * step)[0]),
                });
            }),
        }
        out
    }

    /// Like `copied`, but elements that are already in order stay where they are.
    fn viewed(&self, x: &Array, start: isize, walk: &Walk<1>) -> Array {
        match walk.axes[..] {
            [(length, [1])] => x.part(start as usize, length),
            _ => self.copied(x, start, walk).into(),
        }
    }

    pub(super) fn transpose(&self, x: &Array, shape: &[usize], perm: &[usize]) -> Array {
        let strides = strides(shape);
        let (shape, steps): (Vec<_>, _) =
            perm.iter().map(|&axis| (shape[axis], strides[axis])).unzip();
        self.viewed(x, 0, &Walk::new(&shape, [steps]))
    }

    pub(super) fn slice(&self, x: &Array, shape: &[usize], runs: &[Run]) -> Array {
        let axes = || runs.iter().zip(strides(shape));
        let start = axes().map(|(run, stride)| run.start as isize * stride).sum();
        let (counts, steps): (Vec<_>, _) =
            axes().map(|(run, stride)| (run.count, run.step * stride)).unzip();
        let walk = Walk::new(&counts, [steps]);
        let Some(last) = runs.last().filter(|last| self.numerics.lossy_slices && last.start > 0)
        else {
            return self.viewed(x, start, &walk);
        };
        let mut out = self.copied(x, start, &walk);
        let Run { start, .. } = *last;
        chunks(&mut out, CHUNK, |_, chunk| map(chunk, move |x| after_lossy_slice(x, start)));
        out.into()
    }

    pub(super) fn tile(&self, x: View, shape: &[usize]) -> Buffer {
        let sizes = x.shape.iter().zip(shape).flat_map(|(&size, tiled)| [tiled / size, size]);
        let steps = strides(x.shape).into_iter().flat_map(|stride| [0, stride]).collect();
        self.copied(x.data, 0, &Walk::new(&sizes.collect::<Vec<_>>(), [steps]))
    }

    pub(super) fn concat(
        &self,
        parts: &[&[f32]],
        shape: &[usize],
        axis: usize,
        interleave: bool,
    ) -> Buffer {
        // The result is made of turns, in which each part gives its next piece.
        let turns = shape[..axis].iter().product::<usize>()
            * if interleave { shape[axis] / parts.len() } else { 1 };
        let mut out = self.pool.take(shape.iter().product());
        let turn_length = out.len() / turns;
        chunks(&mut out, turn_length, |at, mut rest| {
            for part in parts {
                let length = part.len() / turns;
                let piece = rest.split_off_mut(..length).expect("a turn holds each piece");
                piece.copy_from_slice(&part[at / turn_length * length..][..length]);
            }
        });
        out
    }

    pub(super) fn gather(&self, x: View, indices: &[f32], axis: usize) -> Result<Buffer> {
        let (size, inner) = (x.shape[axis], x.shape[axis + 1..].iter().product::<usize>());
        if let Some(index) = indices.iter().find(|index| !(0.0..size as f32).contains(*index)) {
            let message = format!("`gather` was given the index {index} on an axis of {size}");
            return Err(failed(message));
        }
        Ok(self.fill(x.data.len() / size * indices.len(), inner, |at, piece| {
            let (outer, pick) = (at / inner / indices.len(), at / inner % indices.len());
            let row = outer * size + indices[pick] as usize;
            piece.copy_from_slice(&x.data[row * inner..][..inner]);
        }))
    }
}
