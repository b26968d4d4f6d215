//! How a parameter's rows divide among surfaces.

use std::ops::Range;

use anetrain_ir::{Call, ParamId, Program, Type};

use crate::graph::{Shape, padded};

/// Whether this has a row for each token id.
pub fn is_table(program: &Program, id: ParamId) -> bool {
    id == program.embedding
        || id == program.classifier
        || program.calls.iter().flat_map(Call::tables).any(|table| table == id)
}

/// Only the vocabulary's tables have several shards.
#[derive(Clone, Copy, Debug)]
pub struct Sharding {
    pub rows: usize,
    /// 1 for a vector, which has a row for each element.
    pub columns: usize,
    /// The padded height of every shard.
    pub shard_rows: usize,
}

impl Sharding {
    /// Equal shards of at most `most_rows`, which is a multiple of the padding.
    pub fn new(ty: Type, most_rows: usize) -> Self {
        let (rows, columns) = if let Type::Vector(length) = ty { (length, 1) } else { ty.dims(0) };
        Self { rows, columns, shard_rows: padded(rows.div_ceil(rows.div_ceil(most_rows))) }
    }

    /// A table has shards of at most `most_rows`, and any other parameter has one.
    pub fn of(program: &Program, id: ParamId, most_rows: usize) -> Self {
        Self::new(program.param(id).ty, if is_table(program, id) { most_rows } else { usize::MAX })
    }

    pub fn count(self) -> usize {
        self.rows.div_ceil(self.shard_rows)
    }

    pub fn rows_of(self, shard: usize) -> Range<usize> {
        shard * self.shard_rows..self.rows.min((shard + 1) * self.shard_rows)
    }

    pub fn shape(self, ty: Type) -> Shape {
        if let Type::Vector(_) = ty {
            [1, self.shard_rows, 1, 1]
        } else {
            [1, 1, self.shard_rows, padded(self.columns)]
        }
    }

    pub fn elements_of(self, shard: usize) -> Range<usize> {
        let rows = self.rows_of(shard);
        rows.start * self.columns..rows.end * self.columns
    }
}
