//! Scoring batches.

use std::collections::BTreeMap;

use anetrain_ir::{
    Batch, Error, Executable, GradientSum, ParamId, Placement, Result, Slot, Update, Weights,
    WithTokenRows, Workload,
};

use crate::engine::Engine;
use crate::sizes::Sizes;
use crate::weights::{Packing, Source};

pub(crate) fn cannot_train() -> Error {
    Error::Unsupported(
        "the GPU can evaluate and generate, but not train; use --device ane, cpu or sim".into(),
    )
}

pub(crate) struct Evaluator {
    engine: Engine,
    workload: Workload,
    placement: Vec<Placement>,
    log_probabilities: Vec<f64>,
    /// The parameters that the GPU holds only as part of something else, such as a merged adapter.
    kept: BTreeMap<ParamId, Vec<f32>>,
}

impl Evaluator {
    pub fn new(engine: Engine, workload: Workload, weights: &dyn Weights) -> Result<Self> {
        let (program, limits) = (&engine.program, &engine.context.limits);
        let placement = engine.sizes.plan(program, limits, workload.batch, workload.seq).placement;
        let (log_probabilities, kept) = (Vec::new(), BTreeMap::new());
        let mut evaluator = Self { engine, workload, placement, log_probabilities, kept };
        for (id, param) in evaluator.engine.program.each_param() {
            if evaluator.find(id).is_none() {
                evaluator.kept.insert(id, weights.values(id, param)?);
            }
        }
        Ok(evaluator)
    }

    /// The tensor that holds a parameter as it is, and which of its sources that is.
    fn find(&self, id: ParamId) -> Option<(usize, usize)> {
        self.engine.tensors.iter().enumerate().find_map(|(index, tensor)| {
            let source = tensor.sources.iter().position(|&source| source == Source::Param(id))?;
            (tensor.packing != Packing::Scale).then_some((index, source))
        })
    }

    /// Scores as many of `batch`'s tokens as `into` has room for, from `first` on. They follow `base`
    /// cached ones.
    fn score_pass(&self, batch: &Batch, first: usize, base: usize, into: &mut [f64]) -> Result<()> {
        let (engine, count) = (&self.engine, into.len());
        let tokens: Vec<_> =
            (first..first + count).map(|i| [batch.tokens[i], batch.positions[i]]).collect();
        engine.context.queue.submit([engine.start_pass(&tokens, base).finish()]);

        let targets = (0..).zip(&batch.targets[first..first + count]);
        let trained = targets.filter(|&(_, &target)| target != Batch::UNTRAINED);
        let picks: Vec<_> = trained.map(|(token, &target)| [token, target]).collect();
        let mut losses = vec![0.0; picks.len()];
        let rows = engine.sizes.picks;
        for (picks, losses) in picks.chunks(rows).zip(losses.chunks_mut(rows)) {
            engine.classify(engine.context.encoder(), picks, losses)?;
        }
        for ([token, _], loss) in picks.into_iter().zip(losses) {
            into[token as usize] = -f64::from(loss);
        }
        Ok(())
    }
}

/// The evaluator's weights, with one of them replaced.
struct Rewritten<'a> {
    evaluator: &'a Evaluator,
    id: ParamId,
    values: &'a [f32],
}

impl Weights for Rewritten<'_> {
    fn read(&self, param: ParamId, into: &mut [f32]) -> Result<()> {
        if param != self.id {
            return self.evaluator.read(Slot::Weight(param), into);
        }
        into.copy_from_slice(self.values);
        Ok(())
    }
}

impl Executable for Evaluator {
    fn write(&mut self, slot: Slot, data: &[f32]) -> Result<()> {
        let Engine { context, program, sizes, tensors, .. } = &self.engine;
        slot.check(program, &self.workload, data.len())?;
        let id = slot.param();
        let weights = Rewritten { evaluator: self, id, values: data };
        let weights = WithTokenRows(program, &weights);
        let changed = program.table_of_rows(id).unwrap_or(id);
        let is_changed = |source: &Source| source.params(&sizes.schedule).contains(&changed);
        for tensor in tensors.iter().filter(|tensor| tensor.sources.iter().any(is_changed)) {
            context.guarded(|| tensor.upload(context, program, &sizes.schedule, &weights))?;
        }
        self.kept.entry(id).and_modify(|kept| kept.copy_from_slice(data));
        Ok(())
    }

    fn read(&self, slot: Slot, into: &mut [f32]) -> Result<()> {
        let Engine { context, program, sizes, tensors, .. } = &self.engine;
        slot.check(program, &self.workload, into.len())?;
        let Some((tensor, source)) = self.find(slot.param()) else {
            into.copy_from_slice(&self.kept[&slot.param()]);
            return Ok(());
        };
        context.guarded(|| tensors[tensor].download(context, &sizes.schedule, source, into))
    }

    /// The caches hold a whole number of rows. Each such group goes through in one pass or more.
    fn score(&mut self, batch: &Batch) -> Result<&[f64]> {
        let Engine { context, program, sizes, .. } = &self.engine;
        batch.check(&self.workload, program.vocabulary())?;
        let mut scores = vec![0.0; batch.tokens.len()];
        context.guarded(|| {
            let Sizes { capacity, pass_tokens, .. } = *sizes;
            for (first, group) in (0..).step_by(capacity).zip(scores.chunks_mut(capacity)) {
                for (base, pass) in (0..).step_by(pass_tokens).zip(group.chunks_mut(pass_tokens)) {
                    self.score_pass(batch, first + base, base, pass)?;
                }
            }
            Ok(())
        })?;
        self.log_probabilities = scores;
        Ok(&self.log_probabilities)
    }

    fn forward(&mut self, _: &Batch) -> Result<&[f64]> {
        Err(cannot_train())
    }

    fn backward(&mut self, _: &[f32], _: Option<&mut dyn GradientSum>) -> Result<()> {
        Err(cannot_train())
    }

    fn gradient_norm(&mut self) -> Result<f64> {
        Err(cannot_train())
    }

    fn update(&mut self, _: &Update) -> Result<()> {
        Err(cannot_train())
    }

    fn placement(&self) -> Vec<Placement> {
        self.placement.clone()
    }
}
