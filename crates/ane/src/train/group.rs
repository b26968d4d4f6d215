//! One group of a micro-batch's rows: as many as the engine takes in one call.

use std::ops::Range;

use anetrain_ir::Batch;

use crate::lower::Geometry;

/// Each row is padded with untrained tokens that see only themselves.
pub struct RowGroup {
    pub tokens: Vec<u32>,
    pub targets: Vec<u32>,
    pub positions: Vec<u32>,
    /// The tokens of the batch that the group holds, and how many a row has there.
    in_batch: Range<usize>,
    seq: usize,
    geometry: Geometry,
}

impl RowGroup {
    pub fn new(batch: &Batch, seq: usize, geometry: Geometry, index: usize) -> Self {
        let start = |index: usize| batch.tokens.len().min(index * geometry.sequences * seq);
        let in_batch = start(index)..start(index + 1);
        let pad =
            |of_batch: &[u32], filler| pad(&of_batch[in_batch.clone()], seq, geometry, filler);
        let tokens = pad(&batch.tokens, batch.tokens[0]);
        let (targets, positions) =
            (pad(&batch.targets, Batch::UNTRAINED), pad(&batch.positions, 0));
        Self { tokens, targets, positions, in_batch, seq, geometry }
    }

    /// The group's part of a list that has a number for each token of the batch.
    pub fn pad(&self, of_batch: &[f32]) -> Vec<f32> {
        pad(&of_batch[self.in_batch.clone()], self.seq, self.geometry, 0.0)
    }

    /// The reverse of [`RowGroup::pad`].
    pub fn unpad(&self, padded: &[f64], of_batch: &mut [f64]) {
        let rows = of_batch[self.in_batch.clone()].chunks_mut(self.seq);
        for (into, row) in rows.zip(padded.chunks(self.geometry.seq)) {
            into.copy_from_slice(&row[..self.seq]);
        }
    }
}

/// Lays rows of `seq` items out in the rows of `geometry`.
fn pad<T: Copy>(rows: &[T], seq: usize, geometry: Geometry, filler: T) -> Vec<T> {
    let mut padded = vec![filler; geometry.tokens()];
    for (into, row) in padded.chunks_mut(geometry.seq).zip(rows.chunks(seq)) {
        into[..seq].copy_from_slice(row);
    }
    padded
}
