//! The gradients and the optimizer's state, in the layout of the trained weights.

use std::ops::Range;
use std::slice::from_raw_parts_mut;

use anetrain_ir::{Optimizer, ParamId, Result, Slot, Update};
use anetrain_kernels::optimizer::{GRADIENT, GradientStatus, OptimizerState};
use anetrain_kernels::{Panels, Weight, orthogonalize, sum_of_squares};

use crate::model::LoadedModel;
use crate::offsets::{Group, WeightOffsets};

/// The floats in one task of a pass over the state.
const RUN: usize = 1 << 16;

pub(crate) struct State {
    optimizer: Optimizer,
    /// For each group that has parameters: its part of the weights, and its buffers.
    groups: Vec<(Group, Range<usize>, OptimizerState)>,
    /// By parameter.
    pub(crate) status: Vec<GradientStatus>,
}

impl State {
    pub(crate) fn new(
        offsets: &WeightOffsets,
        params: usize,
        optimizer: Optimizer,
    ) -> Result<Self> {
        let with_buffers = |(group, span): (Group, Range<usize>)| {
            let buffers = OptimizerState::new(group.optimizer(optimizer), span.len())?;
            Ok((group, span, buffers))
        };
        let groups = offsets.trained.iter().cloned().map(with_buffers).collect::<Result<_>>()?;
        Ok(Self { optimizer, groups, status: vec![GradientStatus::Stale; params] })
    }

    /// The floats of the gradients, and those of the optimizer's state.
    pub(crate) fn floats(offsets: &WeightOffsets, optimizer: Optimizer) -> [usize; 2] {
        offsets.trained.iter().fold([0; 2], |sums, (group, span)| {
            let [gradients, state] = OptimizerState::floats(group.optimizer(optimizer), span.len());
            [sums[0] + gradients, sums[1] + state]
        })
    }

    /// The buffers of a trained parameter's group, and its part of those.
    fn buffers(&self, model: &LoadedModel, param: ParamId) -> (&OptimizerState, Range<usize>) {
        let own = model.offsets.span(param);
        let group = self.groups.iter().find(|(_, span, _)| span.contains(&own.start));
        let (_, span, buffers) = group.expect("the parameter trains");
        (buffers, own.start - span.start..own.end - span.start)
    }

    /// The memory of a slot that has passed [`Slot::check`], and is no packed weight.
    pub(crate) fn slot(&self, model: &LoadedModel, slot: Slot) -> Panels {
        let name = match slot {
            Slot::Weight(id) => return model.floats(id),
            Slot::Gradient(_) => GRADIENT,
            Slot::State(_, name) => name,
        };
        let (buffers, span) = self.buffers(model, slot.param());
        model.param_at(buffers.address(name).wrapping_add(span.start), slot.param())
    }

    /// A trained parameter's gradient, and the same again if a writer must add to it.
    pub(crate) fn gradient(&self, model: &LoadedModel, param: ParamId) -> (Panels, Option<Panels>) {
        let gradient = self.slot(model, Slot::Gradient(param));
        (gradient, (self.status[param.0] != GradientStatus::Stale).then_some(gradient))
    }

    /// Puts real zeros in a trained parameter's gradient if it is stale.
    pub(crate) fn zero_if_stale(&mut self, model: &LoadedModel, param: ParamId) {
        if self.status[param.0] == GradientStatus::Stale {
            let (buffers, span) = self.buffers(model, param);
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
                let (buffers, span) = self.buffers(model, ParamId(index));
                let gradient = &buffers.buffer(GRADIENT)[span];
                let run = |task: usize| &gradient[task * RUN..gradient.len().min((task + 1) * RUN)];
                model.pool.sum(gradient.len().div_ceil(RUN), |task| sum_of_squares(run(task)))
            }
        };
        self.status.iter().enumerate().map(squares).sum::<f64>().sqrt()
    }

    pub(crate) fn update(&mut self, model: &LoadedModel, update: &Update) {
        for (id, _) in model.program.each_param().filter(|(_, param)| param.trainable) {
            self.zero_if_stale(model, id);
            if let Optimizer::Muon { .. } = model.program.optimizer_of(id, self.optimizer) {
                self.orthogonalize(model, id, update);
            }
        }
        let token_rows = model.program.token_rows.as_ref();
        let of_rows = token_rows.map_or(*update, |rows| rows.update(self.optimizer, update));
        for (group, span, buffers) in &self.groups {
            let update = if *group == Group::TokenRows { &of_rows } else { update };
            let weights = &model.weights;
            model.pool.run(span.len().div_ceil(RUN), |task, _| {
                let (start, length) = (task * RUN, RUN.min(span.len() - task * RUN));
                // SAFETY: each task has its own run of the weights and of the buffers.
                unsafe {
                    let run = from_raw_parts_mut(weights.at(span.start + start), length);
                    buffers.step(update, *group != Group::Vectors, start, run);
                }
            });
        }
        model.place_token_rows();
        self.status.fill(GradientStatus::Stale);
    }

    /// Replaces a matrix's gradient with Muon's update.
    fn orthogonalize(&self, model: &LoadedModel, id: ParamId, update: &Update) {
        let (buffers, span) = self.buffers(model, id);
        let gradient = Weight::Floats(self.slot(model, Slot::Gradient(id)));
        let mut plain = vec![0.0; model.program.param(id).elements()];
        // SAFETY: nothing else uses the parameter's part of the buffers, and `plain` has its size.
        unsafe {
            buffers.add_momentum(update, span);
            model.read_param(gradient, &mut plain);
            orthogonalize(&mut plain, gradient.shape());
            model.write_param(id, &plain, gradient);
        }
    }
}
