//! A few rows of the embedding and the classifier that train while the rest stays frozen.
//!
//! The rows are small parameters of their own, so a table needs no gradient and no optimizer state.
//! A device keeps a copy of them inside its table, and so runs the forward pass as it always does.

use crate::{Optimizer, ParamId, Program, Result, Update, Weights};

/// Parameters `[ids.len(), width]` that stand in for rows of the frozen tables.
///
/// What a table itself holds in those rows has no effect, and need not read back.
#[derive(Clone, Debug, PartialEq)]
pub struct TokenRows {
    /// Ascending, with no repeats, and not empty.
    pub ids: Vec<u32>,
    /// The rows of the embedding.
    pub embedding: ParamId,
    /// The rows of the classifier: the same parameter, if the tables are tied.
    pub classifier: ParamId,
    /// Multiplies AdamW's learning rate for these rows.
    pub adam_rate_factor: f32,
}

impl TokenRows {
    /// What an optimizer step is for these rows. They take no weight decay, which would pull them
    /// away from the frozen rows that they compete with.
    pub fn update(&self, optimizer: Optimizer, update: &Update) -> Update {
        let factor = match optimizer {
            Optimizer::Sgd => 1.0,
            Optimizer::AdamW { .. } | Optimizer::Muon { .. } => self.adam_rate_factor,
        };
        Update { learning_rate: factor * update.learning_rate, weight_decay: 0.0, ..*update }
    }
}

impl Program {
    /// The ids whose rows train apart from their tables.
    pub fn token_row_ids(&self) -> &[u32] {
        self.token_rows.as_ref().map_or(&[], |rows| &rows.ids)
    }

    /// Each table that has token rows, once, with the parameter that holds them.
    pub fn tables_with_rows(&self) -> impl Iterator<Item = (ParamId, ParamId)> {
        let tables = if self.embedding == self.classifier { 1 } else { 2 };
        let pairs = |rows: &TokenRows| {
            [(self.embedding, rows.embedding), (self.classifier, rows.classifier)]
        };
        self.token_rows.iter().flat_map(pairs).take(tables)
    }

    /// The table whose token rows this parameter is, if it is such rows.
    pub fn table_of_rows(&self, id: ParamId) -> Option<ParamId> {
        self.tables_with_rows().find(|&(_, rows)| rows == id).map(|(table, _)| table)
    }

    /// What takes the gradient of the embedding: its token rows, the table itself, or nothing.
    pub fn trained_embedding(&self) -> Option<ParamId> {
        let id = self.token_rows.as_ref().map_or(self.embedding, |rows| rows.embedding);
        self.param(id).trainable.then_some(id)
    }

    /// Likewise for the classifier.
    pub fn trained_classifier(&self) -> Option<ParamId> {
        let id = self.token_rows.as_ref().map_or(self.classifier, |rows| rows.classifier);
        self.param(id).trainable.then_some(id)
    }

    /// The row of [`Program::trained_embedding`] or [`Program::trained_classifier`] that belongs to
    /// a token, if any does.
    pub fn trained_row(&self, token: u32) -> Option<usize> {
        match &self.token_rows {
            Some(rows) => rows.ids.binary_search(&token).ok(),
            None => Some(token as usize),
        }
    }

    /// What an optimizer step is for one parameter.
    pub fn update_of(&self, id: ParamId, optimizer: Optimizer, update: &Update) -> Update {
        let rows = self.token_rows.as_ref().filter(|_| self.table_of_rows(id).is_some());
        rows.map_or(*update, |rows| rows.update(optimizer, update))
    }

    /// Copies token rows into their places in a row-major table.
    pub fn place_token_rows<T: Copy>(&self, rows: &[T], table: &mut [T]) {
        let width = self.width();
        for (&id, row) in self.token_row_ids().iter().zip(rows.chunks(width)) {
            table[id as usize * width..][..width].copy_from_slice(row);
        }
    }
}

/// A program's weights with any token rows in their tables, for whatever does not train them.
pub struct WithTokenRows<'a>(pub &'a Program, pub &'a dyn Weights);

impl Weights for WithTokenRows<'_> {
    fn read(&self, param: ParamId, into: &mut [f32]) -> Result<()> {
        let Self(program, weights) = *self;
        weights.read(param, into)?;
        if let Some((_, id)) = program.tables_with_rows().find(|&(table, _)| table == param) {
            program.place_token_rows(&weights.values(id, program.param(id))?, into);
        }
        Ok(())
    }
}
