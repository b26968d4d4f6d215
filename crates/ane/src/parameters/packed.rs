//! A frozen matrix in its storage type, and its unpacking into fp16 surfaces.

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use anetrain_ir::{Param, ParamId, Result, Storage, Weights};
use anetrain_kernels::simd::{Isa, vectorized, with_isa};
use half::f16;
use rayon::prelude::*;

use super::halves::Magnitudes;
use crate::buffer::{Buffer, ScaledBuffer};
use crate::scaling::Scale;
use crate::sharding::Sharding;

/// A surface that several weights take turns in.
#[derive(Clone)]
pub struct SharedSurface {
    pub buffer: Buffer,
    /// The parameter and the shard that it holds.
    occupant: Arc<Mutex<Option<(ParamId, usize)>>>,
}

impl SharedSurface {
    pub fn new(buffer: Buffer) -> Self {
        Self { buffer, occupant: Arc::default() }
    }
}

pub(super) struct PackedWeight {
    id: ParamId,
    storage: Storage,
    sharding: Sharding,
    words: Vec<u32>,
    /// Ascending ids, and a row for each that stands in for the packed one.
    token_ids: Vec<u32>,
    token_rows: Vec<f32>,
    /// By shard. A table that is only looked up has none.
    pub surfaces: Vec<SharedSurface>,
}

impl PackedWeight {
    pub fn read(
        id: ParamId,
        param: &Param,
        sharding: Sharding,
        weights: &dyn Weights,
        surfaces: Vec<SharedSurface>,
    ) -> Result<Self> {
        let (storage, mut words) =
            (param.storage, Vec::with_capacity(param.storage.words(param.elements())));
        weights.read_words(id, param, &mut |block| words.extend_from_slice(block))?;
        Ok(Self {
            id,
            storage,
            sharding,
            words,
            token_ids: Vec::new(),
            token_rows: Vec::new(),
            surfaces,
        })
    }

    /// Takes the nearest values that its type holds.
    pub fn write(&mut self, values: &[f32]) {
        self.storage.pack(values, &mut self.words);
        self.set_token_rows(&[], &[]);
    }

    pub fn set_token_rows(&mut self, ids: &[u32], rows: &[f32]) {
        (self.token_ids, self.token_rows) = (ids.to_vec(), rows.to_vec());
        for surface in &self.surfaces {
            *surface.occupant.lock().unwrap_or_else(PoisonError::into_inner) = None;
        }
    }

    pub fn widen(&self, rows: Range<usize>, into: &mut [f32]) {
        let (storage, columns) = (self.storage, self.sharding.columns);
        let words =
            &self.words[storage.words(rows.start * columns)..storage.words(rows.end * columns)];
        let values = &mut *into;
        with_isa!(Isa::best(), S => vectorized!(S, storage.widen(words, values)));
        let before = |row: usize| self.token_ids.partition_point(|&id| (id as usize) < row);
        for index in before(rows.start)..before(rows.end) {
            let row = self.token_ids[index] as usize - rows.start;
            into[row * columns..][..columns]
                .copy_from_slice(&self.token_rows[index * columns..][..columns]);
        }
    }

    /// Calls `visit` with one block of a shard, widened into `room`.
    fn with_block<R>(
        &self,
        shard: usize,
        block: usize,
        room: &mut Vec<f32>,
        visit: impl FnOnce(&[f32]) -> R,
    ) -> R {
        let (rows, height) =
            (self.sharding.rows_of(shard), self.sharding.block().0 / self.sharding.columns);
        let rows = rows.start + block * height..rows.end.min(rows.start + (block + 1) * height);
        room.resize(rows.len() * self.sharding.columns, 0.0);
        self.widen(rows, room);
        visit(room)
    }

    fn blocks(&self, shard: usize) -> usize {
        self.sharding.elements_of(shard).len().div_ceil(self.sharding.block().0)
    }

    pub fn scale(&self, shard: usize, param: &Param, is_table: bool) -> Result<Scale> {
        let measure =
            |room: &mut Vec<f32>, block| self.with_block(shard, block, room, Magnitudes::of);
        let blocks = (0..self.blocks(shard)).into_par_iter().map_init(Vec::new, measure);
        Magnitudes::of_blocks(blocks.collect()).scale(param, is_table)
    }

    /// Writes a shard into its shared surface, which is that of `into`, unless it is there already.
    pub fn occupy(&self, shard: usize, into: &ScaledBuffer) -> Result<()> {
        let mut occupant =
            self.surfaces[shard].occupant.lock().unwrap_or_else(PoisonError::into_inner);
        if occupant.take() != Some((self.id, shard)) {
            self.unpack(shard, into)?;
        }
        *occupant = Some((self.id, shard));
        Ok(())
    }

    pub fn unpack(&self, shard: usize, into: &ScaledBuffer) -> Result<()> {
        let (sharding, factor) = (self.sharding, into.scale.factor());
        into.buffer.write(|data| {
            let (rows, padding) =
                data.split_at_mut(sharding.rows_of(shard).len() * into.buffer.stride());
            // A taller shard may have had the surface before.
            padding.fill(f16::ZERO);
            rows.par_chunks_mut(sharding.block().1).enumerate().for_each_init(
                Vec::new,
                |room, (block, into)| {
                    self.with_block(shard, block, room, |values| {
                        sharding.store(values, factor, into)
                    })
                },
            );
        })
    }
}
