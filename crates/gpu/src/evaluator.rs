//! Scoring batches.

use std::collections::BTreeMap;

use anetrain_ir::{
    Batch, Error, Executable, GradientSum, ParamId, Placement, Result, Slot, Update, Weights,
    WithTokenRows, Workload,
};

use crate::engine::Engine;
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
    /// The parameters that the GPU holds only as part of something else, such as a merged adapter.
    kept: BTreeMap<ParamId, Vec<f32>>,
}

impl Evaluator {
    pub fn new(engine: Engine, workload: Workload, weights: &dyn Weights) -> Result<Self> {
        let (program, limits) = (&engine.program, &engine.context.limits);
        let placement = engine.layout.plan(program, limits, workload.batch, workload.seq).placement;
        let mut evaluator = Self { engine, workload, placement, kept: BTreeMap::new() };
        for (id, param) in evaluator.engine.program.each_param() {
            if evaluator.find(id).is_none() {
                let mut values = vec![0.0; param.elements()];
                weights.read(id, &mut values)?;
                evaluator.kept.insert(id, values);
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

    /// The summed loss of `batch`'s tokens from `first` on, which follow `base` cached ones.
    fn score_pass(&self, batch: &Batch, first: usize, count: usize, base: usize) -> Result<f64> {
        let engine = &self.engine;
        let tokens: Vec<_> =
            (first..first + count).map(|i| [batch.tokens[i], batch.positions[i]]).collect();
        engine.context.queue.submit([engine.start_pass(&tokens, base).finish()]);

        let targets = (0..).zip(&batch.targets[first..first + count]);
        let trained = targets.filter(|&(_, &target)| target != Batch::UNTRAINED);
        let picks: Vec<_> = trained.map(|(token, &target)| [token, target]).collect();
        let mut losses = vec![0.0; picks.len()];
        let rows = engine.layout.picks;
        for (picks, losses) in picks.chunks(rows).zip(losses.chunks_mut(rows)) {
            engine.classify(engine.context.encoder(), picks, losses)?;
        }
        Ok(losses.into_iter().map(f64::from).sum())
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
        let Engine { context, program, tensors, .. } = &self.engine;
        slot.check(program, &self.workload, data.len())?;
        let id = slot.param();
        let weights = Rewritten { evaluator: self, id, values: data };
        let weights = WithTokenRows(program, &weights);
        let changed = program.table_of_rows(id).unwrap_or(id);
        for tensor in tensors {
            if tensor.sources.iter().any(|source| source.params(program).contains(&changed)) {
                context.guarded(|| tensor.upload(context, program, &weights))?;
            }
        }
        self.kept.entry(id).and_modify(|kept| kept.copy_from_slice(data));
        Ok(())
    }

    fn read(&self, slot: Slot, into: &mut [f32]) -> Result<()> {
        let Engine { context, program, tensors, .. } = &self.engine;
        slot.check(program, &self.workload, into.len())?;
        let Some((tensor, source)) = self.find(slot.param()) else {
            into.copy_from_slice(&self.kept[&slot.param()]);
            return Ok(());
        };
        context.guarded(|| tensors[tensor].download(context, program, source, into))
    }

    /// The caches hold a whole number of rows. Each such group goes through in one pass or more.
    fn evaluate(&mut self, batch: &Batch) -> Result<f64> {
        let Engine { context, program, layout, .. } = &self.engine;
        batch.check(&self.workload, program.vocabulary())?;
        context.guarded(|| {
            let mut loss = 0.0;
            for group in (0..batch.tokens.len()).step_by(layout.capacity) {
                let length = layout.capacity.min(batch.tokens.len() - group);
                for base in (0..length).step_by(layout.pass_tokens) {
                    let count = layout.pass_tokens.min(length - base);
                    loss += self.score_pass(batch, group + base, count, base)?;
                }
            }
            Ok(loss)
        })
    }

    fn accumulate(&mut self, _: &Batch, _: f32, _: Option<&mut dyn GradientSum>) -> Result<f64> {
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
