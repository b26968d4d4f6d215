//! One group of a micro-batch's rows: as many as the engine takes in one call.

use std::ops::Range;

use anetrain_ir::{Batch, Dropout, TopK};

use crate::lower::Geometry;

/// What a forward pass is asked to do.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub batch: &'a Batch,
    /// The ids to score: as many for each token.
    pub choices: &'a [u32],
    pub dropout: Dropout,
    pub likeliest: Option<TopK>,
}

impl<'a> Request<'a> {
    /// With nothing dropped.
    pub fn new(batch: &'a Batch, choices: &'a [u32]) -> Self {
        Self { batch, choices, dropout: Dropout::default(), likeliest: None }
    }
}

/// Each row is padded with untrained tokens that see only themselves.
pub struct RowGroup {
    pub tokens: Vec<u32>,
    pub targets: Vec<u32>,
    pub positions: Vec<u32>,
    /// The ids to score, `count` for each token.
    pub choices: Vec<u32>,
    pub count: usize,
    pub dropout: Dropout,
    pub likeliest: Option<TopK>,
    rows: Rows,
}

/// Where a group's tokens lie in the batch, and on the engine.
struct Rows {
    /// The tokens of the batch that the group holds, and how many a row has there.
    in_batch: Range<usize>,
    seq: usize,
    geometry: Geometry,
}

impl Rows {
    /// The group's part of a list with `count` items for each token of the batch.
    fn pad<T: Copy>(&self, of_batch: &[T], count: usize, filler: T) -> Vec<T> {
        let mut padded = vec![filler; self.geometry.tokens() * count];
        let own = &of_batch[self.in_batch.start * count..self.in_batch.end * count];
        let rows = own.chunks(self.seq * count);
        for (into, row) in padded.chunks_mut(self.geometry.seq * count).zip(rows) {
            into[..row.len()].copy_from_slice(row);
        }
        padded
    }
}

impl RowGroup {
    pub fn new(request: Request, seq: usize, geometry: Geometry, index: usize) -> Self {
        let Request { batch, choices, dropout, likeliest } = request;
        let start = |index: usize| batch.tokens.len().min(index * geometry.sequences * seq);
        let rows = Rows { in_batch: start(index)..start(index + 1), seq, geometry };
        let count = choices.len() / batch.tokens.len();
        Self {
            tokens: rows.pad(&batch.tokens, 1, batch.tokens[0]),
            targets: rows.pad(&batch.targets, 1, Batch::UNTRAINED),
            positions: rows.pad(&batch.positions, 1, 0),
            choices: rows.pad(choices, count, Batch::UNTRAINED),
            count,
            dropout,
            likeliest,
            rows,
        }
    }

    /// The group's part of a list that has a number for each choice of the batch.
    pub fn pad(&self, of_batch: &[f32]) -> Vec<f32> {
        self.rows.pad(of_batch, self.count, 0.0)
    }

    /// The reverse of [`RowGroup::pad`].
    pub fn unpad(&self, padded: &[f64], of_batch: &mut [f64]) {
        let (Rows { in_batch, seq, geometry }, count) = (&self.rows, self.count);
        let rows = of_batch[in_batch.start * count..in_batch.end * count].chunks_mut(seq * count);
        for (into, row) in rows.zip(padded.chunks(geometry.seq * count)) {
            into.copy_from_slice(&row[..into.len()]);
        }
    }

    /// Each token's key in the dropout mask with this number.
    pub fn mask_keys(&self, mask: usize) -> Vec<u32> {
        let Rows { in_batch, seq, geometry } = &self.rows;
        let place = |token| in_batch.start + token / geometry.seq * seq + token % geometry.seq;
        (0..geometry.tokens()).map(|token| self.dropout.token_key(mask, place(token))).collect()
    }
}
