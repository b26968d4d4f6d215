//! The host's side of the weights: fp32 masters, gradients and optimizer state.
//!
//! A step makes two passes over them. One widens, unscales and sums each fp16 gradient and takes
//! its norm. The other updates the weights and rewrites their fp16 surfaces. Both work in blocks
//! that stay in cache.

use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anetrain_cpu::{optimizer_step, sum_of_squares};
use anetrain_ir::{
    Error, Loan, Optimizer, Param, ParamId, Program, Result, Slot, Type, Update, Weights,
};
use half::f16;
use rayon::prelude::*;

use crate::buffer::{Buffer, Stored, add_widened, narrow, peak_of};
use crate::engine::Engine;
use crate::graph::{MOST_ROWS, Shape, padded};
use crate::lower::WEIGHT_TARGET;
use crate::scaling::{Scale, TARGET};

/// Elements in a block: its weights, gradients and moments together fill 128 kB.
const BLOCK: usize = 8192;
/// A norm's epsilon is scaled with its input, and must stay in range however small that is.
const HIGHEST_EMBEDDING_EXPONENT: i32 = 14;

/// Whether this is the embedding or the classifier.
pub fn is_table(program: &Program, id: ParamId) -> bool {
    id == program.embedding || id == program.classifier
}

pub fn read_param(program: &Program, id: ParamId, weights: &dyn Weights) -> Result<Vec<f32>> {
    let mut values = vec![0.0; program.param(id).elements()];
    weights.read(id, &mut values)?;
    Ok(values)
}

/// How a parameter's rows divide among surfaces. Only the vocabulary's tables have several.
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

    pub fn of(program: &Program, id: ParamId) -> Self {
        Self::new(program.param(id).ty, if is_table(program, id) { MOST_ROWS } else { usize::MAX })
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

    fn elements_of(self, shard: usize) -> Range<usize> {
        let rows = self.rows_of(shard);
        rows.start * self.columns..rows.end * self.columns
    }

    /// The elements of one block: in the master, and in a surface.
    fn block(self) -> (usize, usize) {
        let rows = BLOCK.div_ceil(self.columns);
        (rows * self.columns, rows * padded(self.columns))
    }

    /// Narrows whole rows into a surface, and returns the bits of their peak, which order as it does.
    fn store(self, values: &[f32], factor: f32, into: &mut [f16]) -> u32 {
        let rows = values.chunks(self.columns).zip(into.chunks_mut(padded(self.columns)));
        rows.for_each(|(row, into)| narrow(row, factor, into));
        peak_of(values).to_bits()
    }
}

pub struct Parameter {
    param: Param,
    sharding: Sharding,
    pub shards: Vec<Stored>,
    /// Empty for a frozen parameter, which lives only in fp16.
    master: Vec<f32>,
    /// Empty unless AdamW trains it.
    moments: [Vec<f32>; 2],
    /// The lane that computes weight gradients adds to it while the other lane runs on.
    gradient: Mutex<Gradient>,
}

#[derive(Default)]
struct Gradient {
    values: Vec<f32>,
    shards: Vec<Contents>,
}

#[derive(Clone, Copy, PartialEq)]
enum Contents {
    /// Logically zero. The next sum overwrites it, which saves a pass.
    Stale,
    /// With its sum of squares, if that is known.
    Current(Option<f64>),
}

impl Parameter {
    pub fn new(
        engine: &Engine,
        param: &Param,
        sharding: Sharding,
        optimizer: Option<Optimizer>,
    ) -> Result<Self> {
        let zeros =
            |wanted: bool| vec![0.0; if wanted && param.trainable { param.elements() } else { 0 }];
        let shard = |_| Ok(engine.buffer(sharding.shape(param.ty))?.unscaled(0.0));
        Ok(Self {
            param: param.clone(),
            sharding,
            shards: (0..sharding.count()).map(shard).collect::<Result<_>>()?,
            master: zeros(optimizer.is_some()),
            moments: [(); 2].map(|()| zeros(matches!(optimizer, Some(Optimizer::AdamW { .. })))),
            gradient: Mutex::new(Gradient {
                values: zeros(optimizer.is_some()),
                shards: vec![Contents::Stale; sharding.count()],
            }),
        })
    }

    /// A parameter with its first value.
    pub fn load(
        engine: &Engine,
        program: &Program,
        id: ParamId,
        weights: &dyn Weights,
        optimizer: Option<Optimizer>,
    ) -> Result<Self> {
        let mut parameter =
            Self::new(engine, program.param(id), Sharding::of(program, id), optimizer)?;
        parameter.write(Slot::Weight(id), &read_param(program, id, weights)?)?;
        Ok(parameter)
    }

    pub fn is_trained(&self) -> bool {
        !self.master.is_empty()
    }

    /// `slot` has passed [`Slot::check`].
    pub fn write(&mut self, slot: Slot, data: &[f32]) -> Result<()> {
        match slot {
            Slot::Weight(_) => {
                for (index, shard) in self.shards.iter_mut().enumerate() {
                    let values = &data[self.sharding.elements_of(index)];
                    shard.scale = weight_scale(&self.param, peak_of(values))?;
                    rewrite(self.sharding, values, shard)?;
                }
                let kept = self.master.len();
                self.master.copy_from_slice(&data[..kept]);
            }
            Slot::Gradient(_) => {
                let mut gradient = self.lock();
                gradient.values.copy_from_slice(data);
                gradient.shards.fill(Contents::Current(None));
            }
            Slot::FirstMoment(_) => self.moments[0].copy_from_slice(data),
            Slot::SecondMoment(_) => self.moments[1].copy_from_slice(data),
        }
        Ok(())
    }

    /// `slot` has passed [`Slot::check`].
    pub fn read(&self, slot: Slot, into: &mut [f32]) -> Result<()> {
        match slot {
            Slot::Weight(_) => return self.read_rows(0..self.sharding.rows, into),
            Slot::Gradient(_) => into.copy_from_slice(&self.current_gradient().values),
            Slot::FirstMoment(_) => into.copy_from_slice(&self.moments[0]),
            Slot::SecondMoment(_) => into.copy_from_slice(&self.moments[1]),
        }
        Ok(())
    }

    /// Copies rows of the weight into consecutive rows of `into`.
    fn read_rows(&self, rows: impl IntoIterator<Item = usize>, into: &mut [f32]) -> Result<()> {
        let Sharding { columns, shard_rows, .. } = self.sharding;
        for (row, into) in rows.into_iter().zip(into.chunks_mut(columns)) {
            if self.is_trained() {
                into.copy_from_slice(&self.master[row * columns..][..columns]);
            } else {
                let Stored { buffer, scale } = &self.shards[row / shard_rows];
                into.fill(0.0);
                buffer.read(|data| {
                    add_widened(
                        &data[row % shard_rows * buffer.stride()..],
                        scale.factor().recip(),
                        into,
                    )
                })?;
            }
        }
        Ok(())
    }

    /// Adds `weight` times a gradient from the engine to one shard's.
    pub fn accumulate(&self, shard: usize, addend: &Stored, weight: f32) -> Result<()> {
        let (sharding, factor) = (self.sharding, weight / addend.scale.factor());
        let mut gradient = self.lock();
        let is_stale = gradient.shards[shard] == Contents::Stale;
        let (values, (block, stored_block)) =
            (&mut gradient.values[sharding.elements_of(shard)], sharding.block());
        let add_block = |(sums, halves): (&mut [f32], &[f16])| {
            if is_stale {
                sums.fill(0.0);
            }
            let rows =
                halves.chunks(padded(sharding.columns)).zip(sums.chunks_mut(sharding.columns));
            rows.for_each(|(halves, sums)| add_widened(halves, factor, sums));
            sum_of_squares(sums)
        };
        let squares: Vec<f64> = addend.buffer.read(|data| {
            values.par_chunks_mut(block).zip(data.par_chunks(stored_block)).map(add_block).collect()
        })?;
        gradient.shards[shard] = Contents::Current(Some(squares.iter().sum()));
        Ok(())
    }

    /// Writes the rows for `tokens` into the columns of `into`.
    pub fn embed(&self, tokens: &[u32], into: &Buffer) -> Result<Stored> {
        let width = self.sharding.columns;
        let mut rows = vec![0.0; tokens.len() * width];
        self.read_rows(tokens.iter().map(|&token| token as usize), &mut rows)?;
        let mut scale = Scale::fitting(peak_of(&rows), TARGET);
        scale.exponent = scale.exponent.min(HIGHEST_EMBEDDING_EXPONENT);
        let factor = scale.factor();
        into.fill(
            |channel, token| {
                if channel < width { rows[token * width + channel] * factor } else { 0.0 }
            },
        )?;
        Ok(Stored { buffer: into.clone(), scale })
    }

    /// The gradient of [`Parameter::embed`]: adds each column, times `weight`, to its token's row, if
    /// `rows` gives it one.
    pub fn accumulate_rows(
        &self,
        rows: &[Option<usize>],
        addend: &Stored,
        weight: f32,
    ) -> Result<()> {
        let (columns, width) = (addend.to_vec()?, self.sharding.columns);
        let mut gradient = self.current_gradient();
        for (token, &row) in rows.iter().enumerate() {
            let Some(row) = row else { continue };
            gradient.values[row * width..][..width]
                .iter_mut()
                .zip(columns[token..].iter().step_by(rows.len()))
                .for_each(|(sum, x)| *sum += weight * x);
            gradient.shards[row / self.sharding.shard_rows] = Contents::Current(None);
        }
        Ok(())
    }

    /// Adds `weight` times a gradient that the host computed.
    pub fn accumulate_from_host(&self, addend: &[f32], weight: f32) {
        let mut gradient = self.current_gradient();
        gradient.values.iter_mut().zip(addend).for_each(|(sum, x)| *sum += weight * x);
        gradient.shards.fill(Contents::Current(None));
    }

    pub fn lend_gradient(&self) -> Box<dyn Loan + '_> {
        Box::new(LentGradient(self))
    }

    pub fn gradient_squares(&self) -> f64 {
        let gradient = self.lock();
        let of_shard = |(shard, contents): (usize, &Contents)| match *contents {
            Contents::Stale => 0.0,
            Contents::Current(Some(squares)) => squares,
            Contents::Current(None) => {
                let blocks = gradient.values[self.sharding.elements_of(shard)]
                    .par_chunks(self.sharding.block().0);
                blocks.map(sum_of_squares).collect::<Vec<_>>().iter().sum()
            }
        };
        gradient.shards.iter().enumerate().map(of_shard).sum()
    }

    pub fn update(&mut self, optimizer: Optimizer, update: &Update) -> Result<()> {
        drop(self.current_gradient());
        let gradient = self.gradient.get_mut().unwrap_or_else(PoisonError::into_inner);
        let (sharding, decays) = (self.sharding, matches!(self.param.ty, Type::Matrix(..)));
        let (block, stored_block) = sharding.block();
        for (index, shard) in self.shards.iter_mut().enumerate() {
            let (elements, factor) = (sharding.elements_of(index), shard.scale.factor());
            let (weights, gradients) =
                (&mut self.master[elements.clone()], &gradient.values[elements.clone()]);
            let [mut first, mut second] = self.moments.each_mut().map(|moment| {
                moment.get_mut(elements.clone()).unwrap_or_default().chunks_mut(block)
            });
            let moments: Vec<_> = weights
                .chunks(block)
                .map(|_| [first.next().unwrap_or_default(), second.next().unwrap_or_default()])
                .collect();
            let peak = shard.buffer.write(|data| {
                let blocks = (
                    weights.par_chunks_mut(block),
                    gradients.par_chunks(block),
                    moments,
                    data.par_chunks_mut(stored_block),
                );
                let step = |(weights, gradients, moments, into): (&mut [f32], _, _, _)| {
                    optimizer_step(optimizer, update, decays, weights, gradients, moments);
                    sharding.store(weights, factor, into)
                };
                blocks.into_par_iter().map(step).max()
            })?;
            // The scale depends only on the weights, so that a resumed run finds the same one.
            let earlier = std::mem::replace(
                &mut shard.scale,
                weight_scale(&self.param, f32::from_bits(peak.unwrap_or(0)))?,
            );
            if earlier.exponent != shard.scale.exponent {
                rewrite(sharding, weights, shard)?;
            }
        }
        gradient.shards.fill(Contents::Stale);
        Ok(())
    }

    fn lock(&self) -> MutexGuard<'_, Gradient> {
        self.gradient.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The gradient, with real zeros in its stale shards.
    fn current_gradient(&self) -> MutexGuard<'_, Gradient> {
        let mut gradient = self.lock();
        for shard in 0..self.sharding.count() {
            if gradient.shards[shard] == Contents::Stale {
                gradient.values[self.sharding.elements_of(shard)].fill(0.0);
                gradient.shards[shard] = Contents::Current(Some(0.0));
            }
        }
        gradient
    }
}

struct LentGradient<'a>(&'a Parameter);

impl Loan for LentGradient<'_> {
    fn read(&self, row: usize, into: &mut [f32]) {
        let (gradient, start) = (self.0.current_gradient(), row * self.0.sharding.columns);
        into.copy_from_slice(&gradient.values[start..][..into.len()]);
    }

    fn write(&mut self, row: usize, from: &[f32]) {
        let (mut gradient, start) = (self.0.current_gradient(), row * self.0.sharding.columns);
        gradient.values[start..][..from.len()].copy_from_slice(from);
        gradient.shards.fill(Contents::Current(None));
    }
}

pub fn weight_scale(param: &Param, peak: f32) -> Result<Scale> {
    if !peak.is_finite() {
        return Err(Error::Numeric(format!("{} is no longer finite; lower --lr", param.name)));
    }
    Ok(Scale::fitting(peak, WEIGHT_TARGET))
}

fn rewrite(sharding: Sharding, values: &[f32], shard: &Stored) -> Result<()> {
    let ((block, stored_block), factor) = (sharding.block(), shard.scale.factor());
    shard.buffer.write(|data| {
        values.par_chunks(block).zip(data.par_chunks_mut(stored_block)).for_each(
            |(values, into)| {
                sharding.store(values, factor, into);
            },
        );
    })
}
