//! Rows of `seq` tokens, and the micro-batches of a run.

use std::ops::Range;
use std::sync::Arc;

use anetrain_ir::Batch;

use crate::packing::{Packed, Span};
use crate::shuffle::{mix, permute};
use crate::{Corpus, Result};

/// The rows of a split. There is at least one, and each has a token that trains.
#[derive(Debug)]
pub struct Rows {
    pub(crate) corpus: Arc<Corpus>,
    pub(crate) contents: Contents,
    pub(crate) trained_tokens: u64,
    pub(crate) seq: u32,
    pub(crate) shuffle: Option<u64>,
}

#[derive(Debug)]
pub(crate) enum Contents {
    /// These windows of the stream. The stream's last may be short.
    Windows(Range<usize>),
    /// Packed rows, and the number of examples that they were made from.
    Examples(Packed, usize),
}

impl Rows {
    /// The number of rows.
    #[expect(clippy::len_without_is_empty, reason = "there is always a row")]
    pub fn len(&self) -> usize {
        match &self.contents {
            Contents::Windows(windows) => windows.len(),
            Contents::Examples(packed, _) => packed.len(),
        }
    }

    /// The number of examples, unless the rows are windows of a stream.
    pub fn examples(&self) -> Option<usize> {
        match self.contents {
            Contents::Windows(_) => None,
            Contents::Examples(_, count) => Some(count),
        }
    }

    /// The number of targets in all rows.
    pub fn trained_tokens(&self) -> u64 {
        self.trained_tokens
    }

    /// How many steps take every row once.
    pub fn steps_per_epoch(&self, rows_per_step: usize) -> u64 {
        self.len().div_ceil(rows_per_step) as u64
    }

    /// Micro-batch `index` of the `micro_batches` in `step`, both counted from 0, with `batch` rows.
    ///
    /// A step's rows depend only on its number and on how many rows a step has, so any split of
    /// them into micro-batches and ranks gives the same update. Each epoch has an order of its own.
    /// Its last step is padded, and may have micro-batches in which nothing trains.
    pub fn micro_batch(
        &self,
        step: u64,
        micro_batches: usize,
        index: usize,
        batch: usize,
    ) -> Result<Batch> {
        let (rows, rows_per_step) = (self.len(), micro_batches * batch);
        let steps = self.steps_per_epoch(rows_per_step);
        let (epoch, step_in_epoch) = (step / steps, (step % steps) as usize);
        let first = step_in_epoch * rows_per_step + index * batch;
        let mut filled = Batch::default();
        for slot in 0..batch {
            let row = first + slot;
            if row < rows {
                let shuffled = |seed| permute(row as u64, rows as u64, mix(seed, epoch)) as usize;
                self.append_row(self.shuffle.map_or(row, shuffled), &mut filled)?;
            }
            let length = (slot + 1) * self.seq as usize;
            filled.tokens.resize(length, 0);
            filled.targets.resize(length, Batch::UNTRAINED);
            filled.positions.resize(length, 0);
        }
        Ok(filled)
    }

    /// The tokens of the first window, or of the first example in the last row.
    pub(crate) fn specimen(&self) -> Range<u64> {
        let span = match &self.contents {
            Contents::Windows(_) => self.window(0),
            Contents::Examples(packed, _) => packed.row(packed.len() - 1)[0],
        };
        span.start..span.start + u64::from(span.len) + 1
    }

    fn window(&self, index: usize) -> Span {
        let start = index as u64 * u64::from(self.seq);
        Span::new(start, (self.corpus.tokens() - 1 - start).min(self.seq.into()) as u32)
    }

    fn append_row(&self, row: usize, to: &mut Batch) -> Result<()> {
        match &self.contents {
            Contents::Windows(windows) => self.append(self.window(windows.start + row), to),
            Contents::Examples(packed, _) => {
                packed.row(row).iter().try_for_each(|&span| self.append(span, to))
            }
        }
    }

    fn append(&self, span: Span, to: &mut Batch) -> Result<()> {
        let tokens = span.start..span.start + u64::from(span.len) + 1;
        let (ids, trained) = (self.corpus.ids(tokens.clone())?, self.corpus.trained(tokens)?);
        let target = |(&id, &trains): (&u32, &bool)| if trains { id } else { Batch::UNTRAINED };
        to.tokens.extend(&ids[..span.len as usize]);
        to.targets.extend(ids.iter().zip(&trained).skip(1).map(target));
        to.positions.extend(0..span.len);
        Ok(())
    }
}
