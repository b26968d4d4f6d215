//! Token rows, which the host looks after: the engine's programs are those of a frozen table.

use anetrain_ir::{ParamId, Program, Result, Slot};
use anetrain_kernels::{Matrix, gemm};
use half::f16;

use super::classifier::Scores;
use super::forward::MainLane;
use super::schedule::EngineSchedule;
use crate::buffer::{ScaledBuffer, amax_of, narrow};
use crate::parameters::{Parameters, weight_scale};
use crate::scaling::{Scale, TABLE_TARGET};
use crate::sharding::Sharding;

/// Keeps a copy of a table's token rows in the table's fp16 surfaces.
///
/// A surface depends only on the frozen table and on the rows as they are now, not on what they
/// were before, so that a resumed run finds the same bits.
pub struct RowsInTable {
    pub table: ParamId,
    pub rows: ParamId,
    shards: Vec<FrozenShard>,
}

/// A shard as it was before any rows went into it.
struct FrozenShard {
    scale: Scale,
    /// Kept only once rows have outgrown the scale, as rescaling loses the smallest values' bits.
    halves: Option<Vec<f16>>,
}

impl RowsInTable {
    /// The table has just been written.
    pub fn new(table: ParamId, rows: ParamId, parameters: &Parameters) -> Result<Self> {
        let frozen = |shard: &ScaledBuffer| FrozenShard { scale: shard.scale, halves: None };
        Ok(Self { table, rows, shards: parameters[&table].shards()?.iter().map(frozen).collect() })
    }

    /// Copies the rows, which have changed, into the table.
    pub fn refresh(
        &mut self,
        schedule: &EngineSchedule,
        parameters: &mut Parameters,
    ) -> Result<()> {
        let program = &schedule.program;
        let (param, sharding) = (program.param(self.rows), schedule.sharding(self.table));
        let mut rows = vec![0.0; param.elements()];
        parameters[&self.rows].read(Slot::Weight(self.rows), &mut rows)?;
        let table = parameters.get_mut(&self.table).expect("a table is never compiled in");
        let rotates = table.rotates();
        table.set_token_rows(program.token_row_ids(), &rows);
        for (index, (shard, frozen)) in
            table.frozen_shards().iter_mut().zip(&mut self.shards).enumerate()
        {
            let (first, ids) = ids_in_shard(program, sharding, index);
            let rows = &rows[first * sharding.columns..][..ids.len() * sharding.columns];
            // An amax that is not finite must reach `weight_scale`, and `max` would drop a NaN.
            let scale =
                weight_scale(param, TABLE_TARGET, amax_of(&[frozen.scale.amax, amax_of(rows)]))?;
            if rotates {
                // The rows go in whenever the shard is unpacked.
                shard.scale = scale;
                continue;
            }
            frozen.rescale(shard, scale)?;
            let stride = shard.buffer.stride();
            shard.buffer.write(|data| {
                for (&id, row) in ids.iter().zip(rows.chunks(sharding.columns)) {
                    let start = id as usize % sharding.shard_rows * stride;
                    narrow(row, scale.factor(), &mut data[start..]);
                }
            })?;
        }
        Ok(())
    }
}

impl FrozenShard {
    fn rescale(&mut self, shard: &mut ScaledBuffer, scale: Scale) -> Result<()> {
        if std::mem::replace(&mut shard.scale, scale).exponent == scale.exponent {
            return Ok(());
        }
        let halves = match &mut self.halves {
            Some(halves) => halves,
            unsaved => unsaved.insert(shard.buffer.read(<[f16]>::to_vec)?),
        };
        let factor = scale.factor() / self.scale.factor();
        shard.buffer.write(|data| {
            for (into, half) in data.iter_mut().zip(halves) {
                *into = f16::from_f32(half.to_f32() * factor);
            }
        })
    }
}

/// The ids of the token rows that lie in one shard, and how many lie before them.
fn ids_in_shard(program: &Program, sharding: Sharding, shard: usize) -> (usize, &[u32]) {
    let (ids, rows) = (program.token_row_ids(), sharding.rows_of(shard));
    let [first, end] =
        [rows.start, rows.end].map(|row| ids.partition_point(|&id| (id as usize) < row));
    (first, &ids[first..end])
}

/// The gradient of the classifier's token rows, `[ids, width]`, with a weight for each choice.
pub fn classifier_gradient(
    lane: &MainLane<'_, '_>,
    scores: &Scores,
    weights: &[f32],
) -> Result<Vec<f32>> {
    let EngineSchedule { program, vocabulary, .. } = lane.schedule;
    let (count, columns, width) =
        (program.token_row_ids().len(), scores.hidden.buffer.width, program.width());
    let (mut d_logits, token_weights) = (vec![0.0; count * columns], scores.token_weights(weights));
    for (shard, (buffer, shares)) in
        lane.buffers.exponentials.iter().zip(&scores.shares).enumerate()
    {
        let (first, ids) = ids_in_shard(program, *vocabulary, shard);
        buffer.read(|data| {
            for (&id, row) in ids.iter().zip(d_logits.chunks_mut(columns).skip(first)) {
                let exponentials = &data[id as usize % vocabulary.shard_rows * columns..];
                for ((token, share), weight) in scores.tokens.iter().zip(shares).zip(&token_weights)
                {
                    row[token.column] = exponentials[token.column].to_f32() * share * weight;
                }
                for target in scores.targets.iter().filter(|target| target.id == id) {
                    row[target.column] -= target.cap_slope * weights[target.choice];
                }
            }
        })?;
    }
    let hidden = scores.hidden.to_vec()?;
    let hidden = Matrix::new(&hidden, width, columns).transposed();
    let mut gradient = vec![0.0; count * width];
    gemm(Matrix::new(&d_logits, count, columns), hidden, &mut gradient, width);
    Ok(gradient)
}
