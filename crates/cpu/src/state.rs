//! The gradients and the optimizer's state, in the layout of the trained weights.

use std::slice::from_raw_parts_mut;

use anetrain_ir::{Optimizer, ParamId, Result, Slot, Update};
use anetrain_kernels::optimizer::{GRADIENT, GradientStatus, OptimizerState};
use anetrain_kernels::{Panels, sum_of_squares};

use crate::model::LoadedModel;
use crate::offsets::WeightOffsets;

/// The floats in one task of a pass over the state.
const RUN: usize = 1 << 16;

pub(crate) struct State {
    optimizer: Optimizer,
    buffers: OptimizerState,
    /// By parameter.
    pub(crate) status: Vec<GradientStatus>,
}

impl State {
    pub(crate) fn new(
        offsets: &WeightOffsets,
        params: usize,
        optimizer: Optimizer,
    ) -> Result<Self> {
        let buffers = OptimizerState::new(optimizer, offsets.trained)?;
        Ok(Self { optimizer, buffers, status: vec![GradientStatus::Stale; params] })
    }

    /// The memory of a slot that has passed [`Slot::check`], and is no packed weight.
    pub(crate) fn slot(&self, model: &LoadedModel, slot: Slot) -> Panels {
        match slot {
            Slot::Weight(id) => model.floats(id),
            Slot::Gradient(id) => model.param_in(self.buffers.address(GRADIENT), id),
            Slot::State(id, name) => model.param_in(self.buffers.address(name), id),
        }
    }

    /// A trained parameter's gradient, and the same again if a writer must add to it.
    pub(crate) fn gradient(&self, model: &LoadedModel, param: ParamId) -> (Panels, Option<Panels>) {
        let gradient = self.slot(model, Slot::Gradient(param));
        (gradient, (self.status[param.0] != GradientStatus::Stale).then_some(gradient))
    }

    /// Puts real zeros in a trained parameter's gradient if it is stale.
    pub(crate) fn zero_if_stale(&mut self, model: &LoadedModel, param: ParamId) {
        if self.status[param.0] == GradientStatus::Stale {
            let (buffers, span) = (&self.buffers, model.offsets.span(param));
            // SAFETY: the tasks take disjoint parts of the parameter's span.
            model.pool.split(span.len(), 1, |part| unsafe {
                buffers.address(GRADIENT).add(span.start + part.start).write_bytes(0, part.len())
            });
            self.status[param.0] = GradientStatus::Measured(0.0);
        }
    }

    pub(crate) fn gradient_norm(&self, model: &LoadedModel) -> f64 {
        let squares = |(index, status): (usize, &GradientStatus)| match *status {
            GradientStatus::Stale => 0.0,
            GradientStatus::Measured(squares) => squares,
            GradientStatus::Unmeasured => {
                let gradient = &self.buffers.buffer(GRADIENT)[model.offsets.span(ParamId(index))];
                let run = |task: usize| &gradient[task * RUN..gradient.len().min((task + 1) * RUN)];
                model.pool.sum(gradient.len().div_ceil(RUN), |task| sum_of_squares(run(task)))
            }
        };
        self.status.iter().enumerate().map(squares).sum::<f64>().sqrt()
    }

    pub(crate) fn update(&mut self, model: &LoadedModel, update: &Update) {
        for (id, _) in model.program.each_param().filter(|(_, param)| param.trainable) {
            self.zero_if_stale(model, id);
        }
        let WeightOffsets { trained_matrices, trained_vectors, trained, .. } = model.offsets;
        let token_rows = model.program.token_rows.as_ref();
        let of_rows = token_rows.map_or(*update, |rows| rows.update(self.optimizer, update));
        let groups = [
            (0..trained_matrices, update, true),
            (trained_matrices..trained_vectors, update, false),
            (trained_vectors..trained, &of_rows, true),
        ];
        let (buffers, weights) = (&self.buffers, &model.weights);
        for (span, update, decays) in groups {
            model.pool.run(span.len().div_ceil(RUN), |task, _| {
                let start = span.start + task * RUN;
                // SAFETY: each task has its own run of the weights and of the buffers.
                unsafe {
                    let run = from_raw_parts_mut(weights.at(start), RUN.min(span.end - start));
                    buffers.step(update, decays, start, run);
                }
            });
        }
        model.place_token_rows();
        self.status.fill(GradientStatus::Stale);
    }
}
