//! One rank's micro-batches of a step or of an evaluation.

use anetrain_data::Rows;
use anetrain_ir::{Batch, Executable};

use super::Measured;
use crate::options::Settings;
use crate::session::check_finite;
use crate::store::scores::Key;
use crate::{Ranks, Result, Session};

pub(crate) struct Work<'a> {
    pub rows: &'a Rows,
    /// If so it is only scored.
    pub is_held_out: bool,
    /// The rows that a micro-batch has room for.
    pub batch: usize,
    /// Each one's index among those of all ranks, and its rows. None is empty.
    pub micro_batches: Vec<(usize, Vec<usize>)>,
}

impl<'a> Work<'a> {
    /// `step` counts from 0.
    pub fn of_step(rows: &'a Rows, settings: &Settings, step: u64, ranks: &Ranks) -> Self {
        let Settings { accum, batch, .. } = *settings;
        let mine = ranks.share(accum).map(|index| (index, rows.rows_in(step, accum, index, batch)));
        let micro_batches = mine.filter(|(_, rows)| !rows.is_empty()).collect();
        Self { rows, is_held_out: false, batch, micro_batches }
    }

    /// At most `limit` evenly spaced micro-batches; 0 is no limit.
    pub fn held_out(rows: &'a Rows, batch: usize, limit: usize, ranks: &Ranks) -> Self {
        let all = rows.steps_per_epoch(batch);
        let count = if limit == 0 { all } else { all.min(limit as u64) };
        let spaced = |index: usize| {
            let step = u128::from(all) * index as u128 / u128::from(count);
            (index, rows.rows_in(step as u64, 1, 0, batch))
        };
        let micro_batches = ranks.share(count as usize).map(spaced).collect();
        Self { rows, is_held_out: true, batch, micro_batches }
    }

    /// The rows of each micro-batch.
    pub fn each(&self) -> impl Iterator<Item = &[usize]> {
        self.micro_batches.iter().map(|(_, rows)| &rows[..])
    }

    /// Where a row's kept scores are.
    pub fn key(&self, row: usize) -> Key {
        Key::new(self.is_held_out, row)
    }

    /// The mean loss of next-token prediction. `progress` hears the micro-batches done and their total.
    pub fn mean_loss(
        &self,
        executable: &mut dyn Executable,
        ranks: &mut Ranks,
        progress: &mut dyn FnMut(usize, usize),
    ) -> Result<Measured> {
        let mut sums = [0.0; 2];
        for (done, rows) in (1..).zip(self.each()) {
            let (batch, _) = self.rows.batch_of(rows, self.batch)?;
            sums[0] += executable.evaluate(&batch)?;
            sums[1] += batch.trained_tokens() as f64;
            progress(done, self.micro_batches.len());
        }
        ranks.sum(&mut sums)?;
        Ok(Measured {
            loss: sums[0] / sums[1],
            tokens: sums[1] as u64,
            metrics: Default::default(),
        })
    }

    /// The passes to make. A rank with nothing to train on makes an empty one, as it still has to take
    /// part in the sum of the gradients.
    pub fn passes(&self) -> impl Iterator<Item = Pass<'_>> {
        let count = self.micro_batches.len().max(usize::from(!self.is_held_out));
        (0..count).map(move |at| {
            let (index, rows) = self.micro_batches.get(at).map_or((0, &[][..]), |it| (it.0, &it.1));
            Pass { rows, index, trains: !self.is_held_out, is_last: at + 1 == count }
        })
    }
}

/// One micro-batch's way through the model.
pub(crate) struct Pass<'a> {
    pub rows: &'a [usize],
    index: usize,
    trains: bool,
    is_last: bool,
}

impl Pass<'_> {
    /// `judge` gets the log-probability of each choice, and sets each one's weight: minus the loss's
    /// slope in it.
    pub fn run(
        &self,
        (batch, choices): (&Batch, &[u32]),
        session: &mut Session,
        ranks: &mut Ranks,
        judge: impl FnOnce(&[f64], &mut [f32]),
    ) -> Result<()> {
        let (mut weights, steps) = (vec![0.0; choices.len()], session.steps);
        let log_probabilities = match self.trains {
            true => session.at_micro_batch(self.index).forward_choices(batch, choices)?,
            false => session.executable.score_choices(batch, choices)?,
        };
        check_finite("loss", anetrain_ir::cross_entropy(log_probabilities), steps)?;
        judge(log_probabilities, &mut weights);
        match self.trains {
            true => {
                session.backward_and_sum(&weights, ranks.gradient_sum().filter(|_| self.is_last))
            }
            false => Ok(()),
        }
    }
}
