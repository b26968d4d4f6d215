//! The rows of the embedding and the classifier: reading them, adding more, and finding those that
//! were never trained.

use std::collections::HashMap;

use anetrain_ir::{Affine, Batch, Param, Type};
use anetrain_models::{CLASSIFIER, Config, EMBEDDING, Init};

use crate::peft_tables::Change;
use crate::{BaseDtype, Result, StoredModel};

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
        let as_stored = Self { base_dtype: BaseDtype::Auto, ..self.clone() };
        let (mut untrained, mut values) = (Vec::new(), vec![0.0; vocabulary * width]);
        for table in [EMBEDDING, CLASSIFIER].into_iter().take(if tied { 1 } else { 2 }) {
            as_stored.read_table(table, &mut values)?;
            let adapted = self.change_to(table).map_or(&[][..], Change::token_ids);
            let is_new = |id: u32| id as usize >= self.stored_rows(table) && !adapted.contains(&id);
            let mut rows = Rows::new(&values, width);
            if let Some(affine) = as_stored.kept_type(&self.stored_table(table)).affine() {
                rows.limit += quantization_noise(&values, width, affine);
            }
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
        let place =
            |id: usize, row: &[f32]| into[id * row.len()..][..row.len()].copy_from_slice(row);
        self.change_to(table).map_or(Ok(()), |change| change.each_row(table, place))
    }

    /// Like [`StoredModel::read_table`], without an adapter's trained rows.
    pub(crate) fn read_frozen_table(&self, table: &str, into: &mut [f32]) -> Result<()> {
        let (width, change) = (self.config().width, self.change_to(table));
        let (stored, new) = into.split_at_mut(self.stored_rows(table) * width);
        match change.and_then(|change| change.whole.as_ref()) {
            Some(whole) => whole.read(table, stored)?,
            None => self.fill_kept(&self.stored_table(table), self.table_init(), stored)?,
        }
        if let (Some(change), Some(adapter)) = (change, &self.adapter) {
            change.add_factors(table, &adapter.lora, stored)?;
        }
        fill_with_mean(stored, width, new);
        Ok(())
    }

    /// The rows of a table for these ids, with all of an adapter's changes. It holds the whole table
    /// only if the adapter changes that.
    pub(crate) fn read_rows(&self, table: &str, ids: &[u32], into: &mut [f32]) -> Result<()> {
        let Config { vocabulary, width, .. } = *self.config();
        if self.adapter.as_ref().is_some_and(|adapter| adapter.tables.are_whole()) {
            let mut values = vec![0.0; vocabulary * width];
            self.read_table(table, &mut values)?;
            gather(&values, ids, into);
            return Ok(());
        }
        let mut rows: HashMap<usize, &mut [f32]> =
            ids.iter().map(|&id| id as usize).zip(into.chunks_mut(width)).collect();
        let mut sums = RowSums::new(width);
        self.read_kept(&self.stored_table(table), self.table_init(), &mut |block| {
            sums.add(block.values);
            for (id, values) in (block.start / width..).zip(block.values.chunks(width)) {
                rows.get_mut(&id).into_iter().for_each(|row| row.copy_from_slice(values));
            }
        })?;
        let (mean, stored_rows) = (sums.mean(), self.stored_rows(table));
        rows.iter_mut()
            .filter(|(id, _)| **id >= stored_rows)
            .for_each(|(_, row)| row.copy_from_slice(&mean));
        let place = |id: usize, values: &[f32]| {
            rows.get_mut(&id).into_iter().for_each(|row| row.copy_from_slice(values))
        };
        self.change_to(table).map_or(Ok(()), |change| change.each_row(table, place))
    }

    /// Reads a parameter of a layer. One with a row for each id is cut or grown to the vocabulary.
    pub(crate) fn read_resized(&self, param: &Param, init: Init, into: &mut [f32]) -> Result<()> {
        let in_base = self.in_base(param);
        if in_base.ty == param.ty {
            return self.fill_kept(param, init, into);
        }
        let mut stored = vec![0.0; in_base.elements()];
        self.fill_kept(&in_base, init, &mut stored)?;
        let (kept, new) = into.split_at_mut(stored.len().min(into.len()));
        kept.copy_from_slice(&stored[..kept.len()]);
        fill_with_mean(&stored, param.ty.width(), new);
        Ok(())
    }

    /// A table in the shape that the base has.
    fn stored_table(&self, table: &str) -> Param {
        Param::new(table, Type::Matrix(self.base_config().vocabulary, self.config().width), false)
    }

    fn table_init(&self) -> Init {
        Init::Random(self.config().deviation)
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
    let mut sums = RowSums::new(width);
    sums.add(table);
    sums.mean()
}

struct RowSums {
    sums: Vec<f64>,
    count: usize,
}

impl RowSums {
    fn new(width: usize) -> Self {
        Self { sums: vec![0.0; width], count: 0 }
    }

    fn add(&mut self, rows: &[f32]) {
        for row in rows.chunks(self.sums.len()) {
            self.sums.iter_mut().zip(row).for_each(|(sum, &value)| *sum += f64::from(value));
            self.count += 1;
        }
    }

    fn mean(&self) -> Vec<f32> {
        self.sums.iter().map(|sum| (sum / self.count as f64) as f32).collect()
    }
}

/// The expected square of the distance between two copies of a row that were quantised apart. Each
/// value has twice the error of rounding, whose mean square is a twelfth of the step's.
fn quantization_noise(table: &[f32], width: usize, Affine { bits, group, .. }: Affine) -> f32 {
    let squared_step = |values: &[f32]| {
        let (low, high) =
            values.iter().fold((f32::MAX, f32::MIN), |(low, high), &x| (low.min(x), high.max(x)));
        f64::from((high - low) / ((1 << bits) - 1) as f32).powi(2)
    };
    let mean = table.chunks(group).map(squared_step).sum::<f64>() / (table.len() / group) as f64;
    (mean * width as f64 / 6.0) as f32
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
