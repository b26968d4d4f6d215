//! Rows of tokens, and the micro-batches of a run.

use std::ops::Range;
use std::sync::Arc;

use anetrain_ir::Batch;

use crate::packing::{Packed, Span};
use crate::shuffle::{mix, permute};
use crate::{Corpus, Feedback, Result};

/// The rows of a split. There is at least one, and each has a token that trains.
#[derive(Debug)]
pub struct Rows {
    pub(crate) corpus: Arc<Corpus>,
    pub(crate) contents: Contents,
    pub(crate) trained_tokens: u64,
    /// The most inputs in a window, or in a prompt with one answer.
    pub(crate) seq: u32,
    pub(crate) shuffle: Option<u64>,
    /// If the examples have labels, those that are in these rows, in the order of the data.
    pub(crate) labelled: Vec<usize>,
}

#[derive(Debug)]
pub(crate) enum Contents {
    /// These windows of the stream. The stream's last may be short.
    Windows(Range<usize>),
    /// Packed rows, and the number of examples that they were made from.
    Examples(Packed, usize),
}

/// A window, or a prompt with one answer, in a batch.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sequence {
    /// Its place there.
    pub tokens: Range<usize>,
    /// Whether it is the better of a pair, or is labelled as good. Without feedback, all are good.
    pub is_good: bool,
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

    /// What the data says of its answers.
    pub fn feedback(&self) -> Feedback {
        self.corpus.feedback()
    }

    /// The tokens in a row. One of pairs has room for both sides of the longest.
    pub fn row_tokens(&self) -> usize {
        self.seq as usize * self.feedback().sequences()
    }

    /// How many steps take every row once.
    pub fn steps_per_epoch(&self, rows_per_step: usize) -> u64 {
        self.len().div_ceil(rows_per_step) as u64
    }

    /// The rows in micro-batch `index` of the `micro_batches` in `step`, both counted from 0. There are
    /// at most `batch`.
    ///
    /// A step's rows depend only on its number and on how many rows a step has, so any split of
    /// them into micro-batches and ranks gives the same update. Each epoch has an order of its own.
    /// Its last step may have micro-batches with no rows.
    pub fn rows_in(
        &self,
        step: u64,
        micro_batches: usize,
        index: usize,
        batch: usize,
    ) -> Vec<usize> {
        let (rows, rows_per_step) = (self.len(), micro_batches * batch);
        let steps = self.steps_per_epoch(rows_per_step);
        let (epoch, step_in_epoch) = (step / steps, (step % steps) as usize);
        let first = step_in_epoch * rows_per_step + index * batch;
        let shuffled = |row: usize| match self.shuffle {
            Some(seed) => permute(row as u64, rows as u64, mix(seed, epoch)) as usize,
            None => row,
        };
        (first..rows.min(first + batch)).map(shuffled).collect()
    }

    /// The batch of [`Rows::rows_in`].
    pub fn micro_batch(
        &self,
        step: u64,
        micro_batches: usize,
        index: usize,
        batch: usize,
    ) -> Result<Batch> {
        Ok(self.batch_of(&self.rows_in(step, micro_batches, index, batch), batch)?.0)
    }

    /// These rows, padded to `batch` rows, and the sequences in them. The better of a pair comes first.
    pub fn batch_of(&self, rows: &[usize], batch: usize) -> Result<(Batch, Vec<Sequence>)> {
        let (mut filled, mut sequences) = (Batch::padding(batch * self.row_tokens()), Vec::new());
        for (slot, &row) in rows.iter().enumerate() {
            let mut at = slot * self.row_tokens();
            for (tokens, is_good) in self.sequences_in(row) {
                let (ids, trained) =
                    (self.corpus.ids(tokens.clone())?, self.corpus.trained(tokens)?);
                sequences
                    .push(Sequence { tokens: place(&ids, &trained, at, &mut filled), is_good });
                at += ids.len() - 1;
            }
        }
        Ok((filled, sequences))
    }

    /// How many sequences a row has.
    pub fn sequence_count(&self, row: usize) -> usize {
        self.sequences_in(row).len()
    }

    /// The tokens of each sequence in a row, with its last target, and whether it is good.
    fn sequences_in(&self, row: usize) -> Vec<(Range<u64>, bool)> {
        let tokens = |span: Span| span.start..span.start + u64::from(span.len) + 1;
        let spans = match &self.contents {
            Contents::Windows(windows) => {
                return vec![(tokens(self.window(windows.start + row)), true)];
            }
            Contents::Examples(packed, _) => packed.row(row).iter(),
        };
        if self.feedback() == Feedback::None {
            return spans.map(|&span| (tokens(span), true)).collect();
        }
        let whole =
            spans.flat_map(|span| self.corpus.sequences_of(self.corpus.example_at(span.start)));
        whole.map(|(tokens, is_good)| (within_reach(tokens, self.seq), is_good)).collect()
    }

    /// The tokens of the first window, or of the first example in the last row. Of a pair, it is the better side.
    pub(crate) fn specimen(&self) -> Range<u64> {
        let row = if self.examples().is_some() { self.len() - 1 } else { 0 };
        self.sequences_in(row).swap_remove(0).0
    }

    /// The example that each sequence of a row belongs to.
    pub(crate) fn examples_in(&self, row: usize) -> impl Iterator<Item = usize> {
        self.sequences_in(row).into_iter().map(|(tokens, _)| self.corpus.example_at(tokens.start))
    }

    fn window(&self, index: usize) -> Span {
        let start = index as u64 * u64::from(self.seq);
        Span::new(start, (self.corpus.tokens() - 1 - start).min(self.seq.into()) as u32)
    }
}

/// The first of a sequence's tokens that make at most `seq` inputs.
pub(crate) fn within_reach(tokens: Range<u64>, seq: u32) -> Range<u64> {
    tokens.start..tokens.end.min(tokens.start + u64::from(seq) + 1)
}

/// Writes a sequence from token `at` of a batch on, and returns its place. Its last id is only a target.
pub(crate) fn place(ids: &[u32], trained: &[bool], at: usize, batch: &mut Batch) -> Range<usize> {
    for (position, pair) in ids.windows(2).enumerate() {
        batch.tokens[at + position] = pair[0];
        batch.targets[at + position] =
            if trained[position + 1] { pair[1] } else { Batch::UNTRAINED };
        batch.positions[at + position] = position as u32;
    }
    at..at + ids.len() - 1
}
