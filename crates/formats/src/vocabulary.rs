//! The rows of the embedding and the classifier: reading them, adding more, and finding those that
//! were never trained.

use anetrain_ir::Batch;
use anetrain_models::{CLASSIFIER, Config, EMBEDDING, Init};

use crate::base::Base;
use crate::peft_tables::Change;
use crate::{Result, StoredModel};

/// A row is untrained if it has a twin within this share of a typical row's distance from the mean.
///
/// Tokens that never occur all get the same gradient, and weight decay wipes out their random
/// start, so their rows end up alike or at zero. In SmolLM2-135M the chat tokens are within 0.03
/// of another row. Chat tuning moves them to 0.17, and the closest of ordinary words are at 0.4.
const TWIN_DISTANCE: f32 = 0.08;

/// Token rows train at the run's own rate in a classifier whose elements are of this size, and
/// faster in proportion in a larger one.
///
/// AdamW moves an element by about the learning rate in a step, and an untrained row must move by
/// about half of its length. At LoRA's default rate, this makes that a few dozen steps.
const ELEMENT_AT_PLAIN_RATE: f64 = 0.008;
/// The size of the elements is judged from this many rows.
const SAMPLED_ROWS: usize = 256;

impl StoredModel {
    /// Grows the embedding and the classifier to at least `ids` rows. A new row starts at the mean
    /// of the stored ones, so that its token is neither favoured nor shunned.
    pub fn with_vocabulary(mut self, ids: usize) -> Result<Self> {
        let config = self.config();
        self.architecture.config = config.resized(ids.max(config.vocabulary), config.tied)?;
        Ok(self)
    }

    /// Those of `candidates` whose rows were never trained, in order. New rows always count. A
    /// random model has none, as its rows are all alike in that.
    pub fn untrained_tokens(&self, candidates: &[u32]) -> Result<Vec<u32>> {
        let Config { vocabulary, width, tied, .. } = *self.config();
        Batch::check_ids(candidates, vocabulary)?;
        if self.is_random() || candidates.is_empty() {
            return Ok(Vec::new());
        }
        let (mut untrained, mut values) = (Vec::new(), vec![0.0; vocabulary * width]);
        for table in [EMBEDDING, CLASSIFIER].into_iter().take(if tied { 1 } else { 2 }) {
            self.read_table(table, &mut values)?;
            let adapted = self.change_to(table).map_or(&[][..], Change::token_ids);
            let is_new = |id: u32| id as usize >= self.stored_rows(table) && !adapted.contains(&id);
            let rows = Rows::new(&values, width);
            untrained.extend(candidates.iter().filter(|&&id| is_new(id) || rows.has_twin(id)));
        }
        untrained.sort_unstable();
        untrained.dedup();
        Ok(untrained)
    }

    /// What AdamW's learning rate is multiplied by for token rows.
    pub(crate) fn token_rate_factor(&self) -> Result<f32> {
        let Some(base) = &self.base else { return Ok(1.0) };
        let Config { vocabulary, width, tied, .. } = base.config;
        let name = if tied { EMBEDDING } else { CLASSIFIER };
        let count = SAMPLED_ROWS.min(vocabulary);
        let mut sample = vec![0.0; count * width];
        for (index, row) in sample.chunks_mut(width).enumerate() {
            base.tensors[name].read_run(name, index * vocabulary / count * width, row)?;
        }
        let squares: f64 = sample.iter().map(|&value| f64::from(value).powi(2)).sum();
        Ok(((squares / sample.len() as f64).sqrt() / ELEMENT_AT_PLAIN_RATE).max(1.0) as f32)
    }

    /// Fills `into` with [`EMBEDDING`] or [`CLASSIFIER`], with all of an adapter's changes.
    pub(crate) fn read_table(&self, table: &str, into: &mut [f32]) -> Result<()> {
        self.read_frozen_table(table, into)?;
        let place = |change: &Change| change.place_rows(table, self.config().width, into);
        self.change_to(table).map_or(Ok(()), place)
    }

    /// Like [`StoredModel::read_table`], without an adapter's trained rows.
    pub(crate) fn read_frozen_table(&self, table: &str, into: &mut [f32]) -> Result<()> {
        let (width, change) = (self.config().width, self.change_to(table));
        let (stored, new) = into.split_at_mut(self.stored_rows(table) * width);
        match (change.and_then(|change| change.whole.as_ref()), &self.base) {
            (Some(whole), _) => whole.read(table, stored)?,
            (None, Some(base)) => {
                let name = if base.config.tied { EMBEDDING } else { table };
                base.read(name, self.lora().is_some(), stored)?;
            }
            (None, None) => Init::Random(self.config().deviation).fill(table, self.seed, stored),
        }
        if let (Some(change), Some(adapter)) = (change, &self.adapter) {
            change.add_factors(table, &adapter.lora, stored)?;
        }
        fill_with_mean(stored, width, new);
        Ok(())
    }

    /// Reads a parameter of a layer. One with a row for each id is cut or grown to the vocabulary.
    pub(crate) fn read_stored(&self, base: &Base, name: &str, into: &mut [f32]) -> Result<()> {
        let (tensor, is_adapted) = (&base.tensors[name], self.lora().is_some());
        if tensor.elements() == into.len() {
            return base.read(name, is_adapted, into);
        }
        let mut stored = vec![0.0; tensor.elements()];
        base.read(name, is_adapted, &mut stored)?;
        let (kept, new) = into.split_at_mut(stored.len().min(into.len()));
        kept.copy_from_slice(&stored[..kept.len()]);
        fill_with_mean(&stored, tensor.shape[1], new);
        Ok(())
    }

    fn change_to(&self, table: &str) -> Option<&Change> {
        self.adapter.as_ref().map(|adapter| adapter.tables.of(table))
    }

    /// The rows that a table has in its file.
    fn stored_rows(&self, table: &str) -> usize {
        let whole = self.change_to(table).and_then(|change| change.whole.as_ref());
        whole.map_or(self.base_config().vocabulary, |whole| whole.shape[0])
    }
}

/// The rows of these ids, out of a table.
pub(crate) fn gather(table: &[f32], ids: &[u32], into: &mut [f32]) {
    let width = into.len() / ids.len();
    for (&id, row) in ids.iter().zip(into.chunks_mut(width)) {
        row.copy_from_slice(&table[id as usize * width..][..width]);
    }
}

fn fill_with_mean(table: &[f32], width: usize, new_rows: &mut [f32]) {
    if !new_rows.is_empty() {
        let mean = mean_row(table, width);
        new_rows.chunks_mut(width).for_each(|row| row.copy_from_slice(&mean));
    }
}

fn mean_row(table: &[f32], width: usize) -> Vec<f32> {
    let mut sums = vec![0.0; width];
    for row in table.chunks(width) {
        sums.iter_mut().zip(row).for_each(|(sum, &value)| *sum += f64::from(value));
    }
    sums.into_iter().map(|sum| (sum / (table.len() / width) as f64) as f32).collect()
}

/// A table, and what it takes to tell whether two of its rows are twins.
struct Rows<'a> {
    table: &'a [f32],
    mean: Vec<f32>,
    /// The square of the largest distance between twins.
    limit: f32,
}

impl<'a> Rows<'a> {
    fn new(table: &'a [f32], width: usize) -> Self {
        let mean = mean_row(table, width);
        let rows = table.chunks(width);
        let squares: f64 = rows.clone().map(|row| f64::from(squared_distance(row, &mean))).sum();
        Self { table, mean, limit: TWIN_DISTANCE.powi(2) * (squares / rows.len() as f64) as f32 }
    }

    /// Zero and the mean count as twins too: they are where other programs start a new row.
    fn has_twin(&self, id: u32) -> bool {
        let (width, id) = (self.mean.len(), id as usize);
        let (row, zero) = (&self.table[id * width..][..width], vec![0.0; width]);
        let others = self.table.chunks(width).enumerate().filter(|&(other, _)| other != id);
        let mut rivals = [&zero[..], &self.mean].into_iter().chain(others.map(|(_, row)| row));
        rivals.any(|rival| self.are_twins(row, rival))
    }

    /// Most rows are too far apart within their first few elements, which keeps a search short.
    fn are_twins(&self, one: &[f32], other: &[f32]) -> bool {
        let mut squares = 0.0;
        one.chunks(16).zip(other.chunks(16)).all(|(one, other)| {
            squares += squared_distance(one, other);
            squares <= self.limit
        })
    }
}

fn squared_distance(one: &[f32], other: &[f32]) -> f32 {
    one.iter().zip(other).map(|(a, b)| (a - b) * (a - b)).sum()
}
