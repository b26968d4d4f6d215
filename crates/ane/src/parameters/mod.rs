//! The host's side of the weights: fp32 masters, gradients and optimizer state.
//!
//! A step makes two passes over them. One widens, unscales and sums each fp16 gradient and takes
//! its norm. The other updates the weights and rewrites their fp16 surfaces. Both work in blocks
//! that stay in cache, and both run beside the engine: the sums beside the backward pass, and the
//! update beside the next forward pass.

mod halves;
mod packed;

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anetrain_ir::{
    Error, Loan, Optimizer, Param, ParamId, Program, Result, Slot, Storage, Type, Update, Weights,
};
use anetrain_kernels::optimizer::{GRADIENT, GradientStatus, OptimizerState};
use anetrain_kernels::{orthogonalize, sum_of_squares};
use half::f16;
use rayon::prelude::*;

use crate::buffer::{ScaledBuffer, add_widened};
use crate::engine::Engine;
use crate::graph::padded;
use crate::sharding::{Sharding, is_table};
use halves::Magnitudes;
pub use halves::weight_scale;
use packed::PackedWeight;
pub use packed::SharedSurface;

/// All but those that are compiled in.
pub type Parameters = BTreeMap<ParamId, Parameter>;

pub struct Parameter {
    param: Param,
    sharding: Sharding,
    is_table: bool,
    /// The forward pass reads these beside the thread that updates them. This lock is taken first.
    weights: Mutex<CurrentWeights>,
    /// `None` for a frozen parameter. Both lanes of the backward pass reach it, so it has a lock.
    training: Option<Mutex<Training>>,
}

#[derive(Default)]
struct CurrentWeights {
    shards: Vec<ScaledBuffer>,
    /// Empty for a frozen matrix, which lives only in fp16. Attention on the host needs a large bias
    /// in full.
    master: Vec<f32>,
    /// Set if its shards lie in surfaces that it shares, and hold it only after [`Parameter::unpack`].
    packed: Option<PackedWeight>,
    /// An update that is yet to be made. Whoever first needs the parameter makes it.
    due: Option<Update>,
    /// Why the last update left the weights unusable.
    failure: Option<String>,
}

impl CurrentWeights {
    fn rescale_packed(&mut self, param: &Param, is_table: bool) -> Result<()> {
        let Some(packed) = &self.packed else { return Ok(()) };
        for (index, shard) in self.shards.iter_mut().enumerate() {
            shard.scale = packed.scale(index, param, is_table)?;
        }
        Ok(())
    }
}

struct Training {
    buffers: OptimizerState,
    /// By shard.
    status: Vec<GradientStatus>,
}

impl Parameter {
    pub fn new(
        engine: &Engine,
        param: &Param,
        sharding: Sharding,
        optimizer: Option<Optimizer>,
    ) -> Result<Self> {
        let training = |optimizer| {
            let buffers = OptimizerState::new(optimizer, param.elements())?;
            let status = vec![GradientStatus::Stale; sharding.count()];
            Ok::<_, Error>(Mutex::new(Training { buffers, status }))
        };
        let training = optimizer.filter(|_| param.trainable).map(training).transpose()?;
        let shard = |_| Ok(engine.buffer(sharding.shape(param.ty))?.unscaled(0.0));
        let shards = (0..sharding.count()).map(shard).collect::<Result<_>>()?;
        let is_kept = training.is_some() || matches!(param.ty, Type::Vector(_));
        let master = vec![0.0; if is_kept { param.elements() } else { 0 }];
        let weights = Mutex::new(CurrentWeights { shards, master, ..Default::default() });
        Ok(Self { param: param.clone(), sharding, is_table: false, weights, training })
    }

    /// A parameter with its first value.
    pub fn load(
        engine: &Engine,
        program: &Program,
        id: ParamId,
        sharding: Sharding,
        weights: &dyn Weights,
        optimizer: Option<Optimizer>,
    ) -> Result<Self> {
        let optimizer = optimizer.map(|optimizer| program.optimizer_of(id, optimizer));
        let mut parameter = Self::new(engine, program.param(id), sharding, optimizer)?;
        parameter.is_table = is_table(program, id);
        let Self { param, is_table, weights: current, .. } = &mut parameter;
        if param.storage == Storage::F32 {
            parameter.write(Slot::Weight(id), &weights.values(id, program.param(id))?)?;
            return Ok(parameter);
        }
        let packed = PackedWeight::read(id, param, sharding, weights, Vec::new())?;
        for (index, shard) in
            current.get_mut().unwrap_or_else(PoisonError::into_inner).shards.iter_mut().enumerate()
        {
            shard.scale = packed.scale(index, param, *is_table)?;
            packed.unpack(index, shard)?;
        }
        Ok(parameter)
    }

    /// A frozen matrix that stays in its storage type, with a shared surface for each shard or for none.
    pub fn load_rotating(
        id: ParamId,
        param: &Param,
        is_table: bool,
        sharding: Sharding,
        weights: &dyn Weights,
        surfaces: Vec<SharedSurface>,
    ) -> Result<Self> {
        let param = param.clone();
        let shards = surfaces.iter().map(|surface| surface.buffer.unscaled(0.0)).collect();
        let packed = Some(PackedWeight::read(id, &param, sharding, weights, surfaces)?);
        let mut weights = CurrentWeights { shards, packed, ..Default::default() };
        weights.rescale_packed(&param, is_table)?;
        Ok(Self { param, sharding, is_table, weights: Mutex::new(weights), training: None })
    }

    /// Whether its surfaces are shared.
    pub fn rotates(&self) -> bool {
        self.param.storage.affine().is_some() && self.lock_weights().packed.is_some()
    }

    /// Puts a shard of such a parameter in its surface.
    pub fn unpack(&self, shard: usize) -> Result<()> {
        let weights = self.lock_weights();
        weights
            .packed
            .as_ref()
            .map_or(Ok(()), |packed| packed.occupy(shard, &weights.shards[shard]))
    }

    /// Lets these rows stand in for such a table's own.
    pub fn set_token_rows(&mut self, ids: &[u32], rows: &[f32]) {
        self.lock_weights().packed.iter_mut().for_each(|packed| packed.set_token_rows(ids, rows));
    }

    /// The surfaces, once any update has been made.
    pub fn shards(&self) -> Result<Vec<ScaledBuffer>> {
        Ok(self.current_weights()?.shards.clone())
    }

    /// The surfaces of a parameter that does not train.
    pub fn frozen_shards(&mut self) -> &mut [ScaledBuffer] {
        &mut self.weights.get_mut().unwrap_or_else(PoisonError::into_inner).shards
    }

    pub fn is_trained(&self) -> bool {
        self.training.is_some()
    }

    /// `slot` has passed [`Slot::check`].
    pub fn write(&mut self, slot: Slot, data: &[f32]) -> Result<()> {
        let mut weights = self.lock_weights();
        self.make_update(&mut weights);
        match slot {
            Slot::Weight(_) if weights.packed.is_some() => {
                weights.packed.iter_mut().for_each(|packed| packed.write(data));
                weights.rescale_packed(&self.param, self.is_table)?;
            }
            Slot::Weight(_) => {
                for (index, shard) in weights.shards.iter_mut().enumerate() {
                    let values = &data[self.sharding.elements_of(index)];
                    let blocks = values.par_chunks(self.sharding.block().0).map(Magnitudes::of);
                    shard.scale = Magnitudes::of_blocks(blocks.collect())
                        .scale(&self.param, self.is_table)?;
                    self.sharding.rewrite(values, shard)?;
                }
                let kept = weights.master.len();
                weights.master.copy_from_slice(&data[..kept]);
                weights.failure = None;
            }
            Slot::Gradient(_) => {
                let mut training = self.lock();
                training.buffers.buffer_mut(GRADIENT).copy_from_slice(data);
                training.status.fill(GradientStatus::Unmeasured);
            }
            Slot::State(_, name) => self.lock().buffers.buffer_mut(name).copy_from_slice(data),
        }
        Ok(())
    }

    /// `slot` has passed [`Slot::check`].
    pub fn read(&self, slot: Slot, into: &mut [f32]) -> Result<()> {
        self.finish_update()?;
        match slot {
            Slot::Weight(_) => return self.read_rows(0..self.sharding.rows, into),
            Slot::Gradient(_) => {
                into.copy_from_slice(self.current_gradient().buffers.buffer(GRADIENT))
            }
            Slot::State(_, name) => into.copy_from_slice(self.lock().buffers.buffer(name)),
        }
        Ok(())
    }

    /// Copies rows of the weight into consecutive rows of `into`.
    fn read_rows(&self, rows: impl IntoIterator<Item = usize>, into: &mut [f32]) -> Result<()> {
        let Sharding { columns, shard_rows, .. } = self.sharding;
        let weights = self.current_weights()?;
        for (row, into) in rows.into_iter().zip(into.chunks_mut(columns)) {
            if let Some(packed) = &weights.packed {
                packed.widen(row..row + 1, into);
            } else if !weights.master.is_empty() {
                into.copy_from_slice(&weights.master[row * columns..][..columns]);
            } else {
                let ScaledBuffer { buffer, scale } = &weights.shards[row / shard_rows];
                into.fill(0.0);
                let start = row % shard_rows * buffer.stride();
                buffer.read(|data| add_widened(&data[start..], scale.factor().recip(), into))?;
            }
        }
        Ok(())
    }

    /// Adds `weight` times a gradient from the engine to one shard's.
    pub fn accumulate(&self, shard: usize, addend: &ScaledBuffer, weight: f32) -> Result<()> {
        let (sharding, factor) = (self.sharding, weight / addend.scale.factor());
        let mut gradient = self.lock();
        let is_stale = gradient.status[shard] == GradientStatus::Stale;
        let values = &mut gradient.buffers.buffer_mut(GRADIENT)[sharding.elements_of(shard)];
        let (block, stored_block) = sharding.block();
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
        gradient.status[shard] = GradientStatus::Measured(squares.iter().sum());
        Ok(())
    }

    /// The rows for `tokens`, one after another.
    pub fn embed(&self, tokens: &[u32]) -> Result<Vec<f32>> {
        let mut rows = vec![0.0; tokens.len() * self.sharding.columns];
        self.read_rows(tokens.iter().map(|&token| token as usize), &mut rows)?;
        Ok(rows)
    }

    /// The whole weight, as precisely as it is kept.
    pub fn values(&self) -> Result<Vec<f32>> {
        let mut values = vec![0.0; self.param.elements()];
        self.read_rows(0..self.sharding.rows, &mut values)?;
        Ok(values)
    }

    /// The gradient of [`Parameter::embed`]: adds each column, times `weight`, to its token's row, if
    /// `rows` gives it one.
    pub fn accumulate_rows(
        &self,
        rows: &[Option<usize>],
        addend: &ScaledBuffer,
        weight: f32,
    ) -> Result<()> {
        let width = self.sharding.columns;
        let (columns, mut gradient) = (addend.load_tokens(width)?, self.current_gradient());
        for (column, &row) in columns.chunks(width).zip(rows) {
            let Some(row) = row else { continue };
            let sums = &mut gradient.buffers.buffer_mut(GRADIENT)[row * width..][..width];
            sums.iter_mut().zip(column).for_each(|(sum, x)| *sum += weight * x);
            gradient.status[row / self.sharding.shard_rows] = GradientStatus::Unmeasured;
        }
        Ok(())
    }

    /// Adds `weight` times a gradient that the host computed.
    pub fn accumulate_from_host(&self, addend: &[f32], weight: f32) {
        let mut gradient = self.current_gradient();
        let sums = gradient.buffers.buffer_mut(GRADIENT);
        sums.iter_mut().zip(addend).for_each(|(sum, x)| *sum += weight * x);
        gradient.status.fill(GradientStatus::Unmeasured);
    }

    pub fn lend_gradient(&self) -> Box<dyn Loan + '_> {
        Box::new(LentGradient(self))
    }

    pub fn gradient_squares(&self) -> Result<f64> {
        self.finish_update()?;
        let gradient = self.lock();
        let of_shard = |(shard, status): (usize, &GradientStatus)| match *status {
            GradientStatus::Stale => 0.0,
            GradientStatus::Measured(squares) => squares,
            GradientStatus::Unmeasured => {
                let blocks = gradient.buffers.buffer(GRADIENT)[self.sharding.elements_of(shard)]
                    .par_chunks(self.sharding.block().0);
                blocks.map(sum_of_squares).collect::<Vec<_>>().iter().sum()
            }
        };
        Ok(gradient.status.iter().enumerate().map(of_shard).sum())
    }

    /// Notes an update, which [`Parameter::finish_update`] or the parameter's next use makes.
    pub fn begin_update(&mut self, update: Update) -> Result<()> {
        self.current_weights()?.due = Some(update);
        Ok(())
    }

    pub fn has_update_due(&self) -> bool {
        self.lock_weights().due.is_some()
    }

    pub fn finish_update(&self) -> Result<()> {
        self.current_weights().map(drop)
    }

    fn lock_weights(&self) -> MutexGuard<'_, CurrentWeights> {
        self.weights.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn current_weights(&self) -> Result<MutexGuard<'_, CurrentWeights>> {
        let mut weights = self.lock_weights();
        self.make_update(&mut weights);
        weights.failure.clone().map_or(Ok(weights), |failure| Err(Error::Numeric(failure)))
    }

    /// A failure is kept, so that no later read can hand out or save the spoilt weights.
    fn make_update(&self, weights: &mut CurrentWeights) {
        if let Some(update) = weights.due.take() {
            weights.failure = self.step(weights, &update).err().map(|error| error.to_string());
        }
    }

    fn step(&self, weights: &mut CurrentWeights, update: &Update) -> Result<()> {
        let mut training = self.current_gradient();
        training.status.fill(GradientStatus::Stale);
        if let Optimizer::Muon { .. } = training.buffers.optimizer() {
            // SAFETY: the lock is held.
            unsafe { training.buffers.add_momentum(update, 0..self.param.elements()) };
            orthogonalize(training.buffers.buffer_mut(GRADIENT), self.param.ty.dims(0).into());
        }
        let (sharding, decays) = (self.sharding, matches!(self.param.ty, Type::Matrix(..)));
        let (buffers, (block, stored_block)) = (&training.buffers, sharding.block());
        for (index, shard) in weights.shards.iter_mut().enumerate() {
            let (elements, factor) = (sharding.elements_of(index), shard.scale.factor());
            let master = &mut weights.master[elements.clone()];
            let step = |(index, (master, into)): (usize, (&mut [f32], &mut [f16]))| {
                // SAFETY: each task has its own block.
                unsafe { buffers.step(update, decays, elements.start + index * block, master) };
                sharding.store(master, factor, into);
                Magnitudes::of(master)
            };
            let blocks = shard.buffer.write(|data| {
                let blocks = master.par_chunks_mut(block).zip(data.par_chunks_mut(stored_block));
                blocks.enumerate().map(step).collect()
            })?;
            let scale = Magnitudes::of_blocks(blocks).scale(&self.param, self.is_table)?;
            if std::mem::replace(&mut shard.scale, scale).exponent != scale.exponent {
                sharding.rewrite(master, shard)?;
            }
        }
        Ok(())
    }

    fn lock(&self) -> MutexGuard<'_, Training> {
        let training = self.training.as_ref().expect("the parameter trains");
        training.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The gradient, with real zeros in its stale shards.
    fn current_gradient(&self) -> MutexGuard<'_, Training> {
        let mut gradient = self.lock();
        for shard in 0..self.sharding.count() {
            if gradient.status[shard] == GradientStatus::Stale {
                gradient.buffers.buffer_mut(GRADIENT)[self.sharding.elements_of(shard)].fill(0.0);
                gradient.status[shard] = GradientStatus::Measured(0.0);
            }
        }
        gradient
    }
}

struct LentGradient<'a>(&'a Parameter);

impl Loan for LentGradient<'_> {
    fn read(&self, row: usize, into: &mut [f32]) {
        let (gradient, start) = (self.0.current_gradient(), row * self.0.sharding.columns);
        into.copy_from_slice(&gradient.buffers.buffer(GRADIENT)[start..][..into.len()]);
    }

    fn write(&mut self, row: usize, from: &[f32]) {
        let (mut gradient, start) = (self.0.current_gradient(), row * self.0.sharding.columns);
        gradient.buffers.buffer_mut(GRADIENT)[start..][..from.len()].copy_from_slice(from);
        gradient.status.fill(GradientStatus::Unmeasured);
    }
}
