//! The gradients and the optimizer's moments.

use std::slice::{from_raw_parts, from_raw_parts_mut};

use anetrain_ir::{Optimizer, ParamId, Result, Slot, Update};

use crate::kernels::Panels;
use crate::memory::Memory;
use crate::model::{Layout, Model};
use crate::{optimizer_step, sum_of_squares};

/// The floats in one task of a pass over the state.
const RUN: usize = 1 << 16;

/// What is known about a gradient. An update only marks it stale: the next write replaces it,
/// which saves a pass to zero it and a pass to read those zeros.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Contents {
    /// It stands for zero, whatever its memory holds.
    Stale,
    Unmeasured,
    /// The sum of its squares, from the kernel that last wrote it.
    Measured(f64),
}

pub(crate) struct State {
    optimizer: Optimizer,
    memory: Memory,
    /// The floats from the gradients to the first moments, and from those to the second.
    apart: usize,
    /// By parameter.
    pub(crate) contents: Vec<Contents>,
}

impl State {
    /// Shifts the buffers against each other, so that equal offsets fall in different cache sets.
    const STAGGER: usize = 272;

    /// The floats of the gradients, and of the moments.
    pub(crate) fn floats(layout: &Layout, optimizer: Optimizer) -> [usize; 2] {
        let one = layout.trained + Self::STAGGER;
        [one, if optimizer == Optimizer::Sgd { 0 } else { 2 * one }]
    }

    pub(crate) fn new(layout: &Layout, params: usize, optimizer: Optimizer) -> Result<Self> {
        let [apart, moments] = Self::floats(layout, optimizer);
        let memory = Memory::new(apart + moments, "the gradients and the optimizer")?;
        Ok(Self { optimizer, memory, apart, contents: vec![Contents::Stale; params] })
    }

    /// Buffer 0 holds the gradients, and 1 and 2 the moments.
    fn buffer(&self, index: usize) -> *mut f32 {
        self.memory.at(index * self.apart + Self::STAGGER)
    }

    /// The memory of a slot that has passed [`Slot::check`].
    pub(crate) fn slot(&self, model: &Model, slot: Slot) -> Panels {
        match slot {
            Slot::Weight(param) => model.weight(param),
            Slot::Gradient(param) => model.param_in(self.buffer(0), param),
            Slot::FirstMoment(param) => model.param_in(self.buffer(1), param),
            Slot::SecondMoment(param) => model.param_in(self.buffer(2), param),
        }
    }

    /// A trained parameter's gradient, and the same again if a writer must add to it.
    pub(crate) fn gradient(&self, model: &Model, param: ParamId) -> (Panels, Option<Panels>) {
        let gradient = self.slot(model, Slot::Gradient(param));
        (gradient, (self.contents[param.0] != Contents::Stale).then_some(gradient))
    }

    /// A trained parameter's gradient with its padding, as one vector.
    fn flat_gradient(&self, model: &Model, param: ParamId) -> Panels {
        let span = model.layout.span(param);
        Panels::new(self.buffer(0).wrapping_add(span.start), span.len(), 1, model.isa.lanes())
    }

    /// Makes the memory of a trained parameter's gradient hold what it stands for.
    pub(crate) fn settle(&mut self, model: &Model, param: ParamId) {
        if self.contents[param.0] == Contents::Stale {
            let gradient = self.flat_gradient(model, param);
            // SAFETY: the tasks take disjoint parts of the parameter's span.
            model.pool.split(gradient.rows, 1, |part| unsafe {
                gradient.shifted(part.start).data.write_bytes(0, part.len())
            });
            self.contents[param.0] = Contents::Measured(0.0);
        }
    }

    pub(crate) fn gradient_norm(&self, model: &Model) -> f64 {
        let squares = |(index, contents): (usize, &Contents)| match *contents {
            Contents::Stale => 0.0,
            Contents::Measured(squares) => squares,
            Contents::Unmeasured => {
                let gradient = self.flat_gradient(model, ParamId(index));
                // SAFETY: nothing writes to the gradient while `self` is borrowed.
                let gradient = unsafe { from_raw_parts(gradient.data, gradient.rows) };
                let run = |task: usize| &gradient[task * RUN..gradient.len().min((task + 1) * RUN)];
                model.pool.sum(gradient.len().div_ceil(RUN), |task| sum_of_squares(run(task)))
            }
        };
        self.contents.iter().enumerate().map(squares).sum::<f64>().sqrt()
    }

    pub(crate) fn update(&mut self, model: &Model, update: &Update) {
        for (id, _) in model.program.each_param().filter(|(_, param)| param.trainable) {
            self.settle(model, id);
        }
        let Layout { trained_matrices, trained_vectors, trained, .. } = model.layout;
        let (optimizer, token_rows) = (self.optimizer, model.program.token_rows.as_ref());
        let buffers = [model.weights.at(0), self.buffer(0), self.buffer(1), self.buffer(2)];
        let buffers = buffers.map(|data| Panels::new(data, trained, 1, model.isa.lanes()));
        let of_rows = token_rows.map_or(*update, |rows| rows.update(optimizer, update));
        let groups = [
            (0..trained_matrices, update, true),
            (trained_matrices..trained_vectors, update, false),
            (trained_vectors..trained, &of_rows, true),
        ];
        for (span, update, decays) in groups {
            model.pool.run(span.len().div_ceil(RUN), |task, _| {
                let start = span.start + task * RUN;
                let run = |index: usize| match (optimizer, index) {
                    (Optimizer::Sgd, 2..) => &mut [],
                    // SAFETY: each task has its own run of each buffer that the optimizer keeps.
                    _ => unsafe {
                        from_raw_parts_mut(
                            buffers[index].shifted(start).data,
                            RUN.min(span.end - start),
                        )
                    },
                };
                optimizer_step(optimizer, update, decays, run(0), run(1), [run(2), run(3)]);
            });
        }
        model.place_token_rows();
        self.contents.fill(Contents::Stale);
    }
}
