//! Prompts with the answers of other examples, from which KTO estimates how far a model has moved.

use std::ops::Range;

use anetrain_ir::Batch;

use crate::packing::{Packed, Span};
use crate::rows::{place, within_reach};
use crate::{Result, Rows};

/// A batch of mismatched sequences.
#[derive(Debug)]
pub struct Mismatched {
    /// Its tokens.
    pub batch: Batch,
    /// For each: the index of its prompt's own sequence in [`Rows::batch_of`], and its place here.
    pub sequences: Vec<(usize, Range<usize>)>,
}

impl Rows {
    /// How many of the labelled examples are good, and how many are bad.
    pub fn label_counts(&self) -> [usize; 2] {
        let is_good = |&&example: &&usize| self.corpus.sequences_of(example).all(|it| it.1);
        let good = self.labelled.iter().filter(is_good).count();
        [good, self.labelled.len() - good]
    }

    /// The prompt of each labelled example in these rows, with the answer of another example. They may
    /// take more batches than one.
    pub fn mismatched(&self, rows: &[usize], batch: usize) -> Result<Vec<Mismatched>> {
        let examples = rows.iter().flat_map(|&row| self.examples_in(row));
        let joined = examples.map(|it| self.with_other_answer(it)).collect::<Result<Vec<_>>>()?;
        let span =
            |(index, (ids, _)): (u64, &(Vec<u32>, _))| Span::new(index, ids.len() as u32 - 1);
        let packed = Packed::tightly((0..).zip(&joined).map(span).collect(), self.seq, 0);
        let lay_out = |first: usize| {
            let mut all = Mismatched {
                batch: Batch::padding(batch * self.row_tokens()),
                sequences: Vec::new(),
            };
            for (slot, row) in (first..packed.len()).take(batch).enumerate() {
                let mut at = slot * self.row_tokens();
                for span in packed.row(row) {
                    let (ids, trained) = &joined[span.start as usize];
                    all.sequences
                        .push((span.start as usize, place(ids, trained, at, &mut all.batch)));
                    at += span.len as usize;
                }
            }
            all
        };
        Ok((0..packed.len()).step_by(batch).map(lay_out).collect())
    }

    /// The ids, cut to a row, and whether each trains.
    fn with_other_answer(&self, example: usize) -> Result<(Vec<u32>, Vec<bool>)> {
        let index = self.labelled.partition_point(|&other| other < example);
        // A prompt's own answers often lie side by side, or half of the file apart. This is neither.
        let count = self.labelled.len();
        let other = self.labelled[(index + count * 618 / 1000) % count];
        let [prompt, answer] = [self.parts_of(example)?.0, self.parts_of(other)?.1];
        let room = u64::from(self.seq) + 1 - (prompt.end - prompt.start);
        let answer = answer.start..answer.end.min(answer.start + room);
        let ids = [self.corpus.ids(prompt.clone())?, self.corpus.ids(answer.clone())?];
        let trained = [self.corpus.trained(prompt)?, self.corpus.trained(answer)?];
        Ok((ids.concat(), trained.concat()))
    }

    /// The tokens of an example's prompt, and those of its answer.
    fn parts_of(&self, example: usize) -> Result<(Range<u64>, Range<u64>)> {
        let tokens = self.corpus.example(example);
        let trained = self.corpus.trained(within_reach(tokens.clone(), self.seq))?;
        let middle = tokens.start + trained.iter().take_while(|&&trains| !trains).count() as u64;
        Ok((tokens.start..middle, middle..tokens.end))
    }
}
