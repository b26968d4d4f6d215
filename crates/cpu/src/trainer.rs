//! A loaded program that evaluates and trains.

use std::rc::Rc;
use std::time::Instant;

use anetrain_ir::{
    Activity, BackwardPass, Batch, Decoder, Error, Executable, GradientSum, Lend, ParamId,
    Placement, Program, Result, Slot, Update, Weights, Workload,
};

use crate::Cpu;
use crate::decoder::CachedDecoder;
use crate::device::{Blueprint, placement};
use crate::kernels::classifier::{Backward, classify};
use crate::kernels::elementwise::{Map, map};
use crate::kernels::tile::Product;
use crate::kernels::{Panels, embedding, product};
use crate::loan::LentGradient;
use crate::memory::Memory;
use crate::model::{Layout, Model};
use crate::pass::{Pass, Tokens};
use crate::schedule::{Action, Step};
use crate::simd::{Simd, with_isa};
use crate::state::{Contents, State};

/// The spans kept until somebody takes them.
const MOST_SPANS: usize = 4096;

pub(crate) struct Trainer {
    model: Rc<Model>,
    workload: Workload,
    blueprint: Blueprint,
    arena: Memory,
    /// `None` if the workload only evaluates.
    state: Option<State>,
    tokens: Tokens,
    /// The tokens that have a target, and those targets.
    trained: (Vec<u32>, Vec<u32>),
    spans: Spans,
}

/// The phases so far, and the one that is under way.
struct Spans {
    closed: Vec<Activity>,
    open: Option<(&'static str, Instant)>,
}

impl Spans {
    fn switch(&mut self, next: Option<&'static str>) {
        let now = Instant::now();
        let ended = std::mem::replace(&mut self.open, next.map(|phase| (phase, now)));
        if let Some((phase, start)) = ended.filter(|_| self.closed.len() < MOST_SPANS) {
            self.closed.push(Activity { phase, lane: 0, start, duration: now - start });
        }
    }
}

/// What a backward pass works with, besides the forward pass's.
struct Training<'a, 's> {
    state: &'a mut State,
    weight: f32,
    /// `None` if the gradients stay here.
    lend: Option<Lend<'s, 'static>>,
}

impl Trainer {
    pub(crate) fn load(
        cpu: &Cpu,
        program: &Program,
        workload: &Workload,
        weights: &dyn Weights,
    ) -> Result<Self> {
        let blueprint = Blueprint::new(cpu.threads, cpu.isa.lanes(), program, workload)?;
        let arena = Memory::new(blueprint.arena_floats(), "the activations")?;
        let layout = Layout::new(program, blueprint.sizes.lanes);
        let state = workload
            .optimizer
            .map(|optimizer| State::new(&layout, program.params.len(), optimizer));
        let tokens = blueprint.sizes.tokens;
        Ok(Self {
            state: state.transpose()?,
            model: Rc::new(Model::load(cpu, program, weights)?),
            workload: *workload,
            blueprint,
            arena,
            tokens: Tokens::with_capacity(tokens),
            trained: (Vec::with_capacity(tokens), Vec::with_capacity(tokens)),
            spans: Spans { closed: Vec::with_capacity(MOST_SPANS), open: None },
        })
    }

    fn take_batch(&mut self, batch: &Batch) -> Result<()> {
        batch.check(&self.workload, self.model.program.vocabulary())?;
        self.tokens.take_batch(batch, self.blueprint.sizes.lanes);
        let (trained, targets) = &mut self.trained;
        trained.clear();
        targets.clear();
        for (token, &target) in (0..).zip(&batch.targets) {
            if target != Batch::UNTRAINED {
                trained.push(token);
                targets.push(target);
            }
        }
        Ok(())
    }

    /// Runs the forward pass, and with a `weight` the backward pass too.
    fn run(
        &mut self,
        batch: &Batch,
        weight: Option<f32>,
        lend: Option<Lend<'_, 'static>>,
    ) -> Result<f64> {
        self.take_batch(batch)?;
        let (mut training, schedule) = match weight {
            None => (None, &self.blueprint.evaluation),
            Some(weight) => {
                let state = self.state.as_mut().ok_or_else(only_evaluates)?;
                (Some(Training { state, weight, lend }), &self.blueprint.training)
            }
        };
        let (model, sizes) = (&*self.model, self.blueprint.sizes);
        let pass = Pass { model, schedule, arena: &self.arena, sizes, tokens: &self.tokens };
        let (trained, spans) = ((&self.trained.0[..], &self.trained.1[..]), &mut self.spans);
        let losses = schedule.steps.iter().map(|step| {
            if let Action::Phase(phase) = step.action {
                spans.switch(Some(phase));
            }
            // SAFETY: the schedule was placed for this model, arena and number of tokens, and the
            // batch's ids and positions were checked.
            with_isa!(model.isa, S => unsafe { run_step::<S>(&pass, step, trained, training.as_mut()) })
        });
        let loss = losses.sum();
        self.spans.switch(None);
        Ok(loss)
    }

    fn slot(&self, slot: Slot, length: usize) -> Result<Panels> {
        slot.check(&self.model.program, &self.workload, length)?;
        Ok(match &self.state {
            Some(state) => state.slot(&self.model, slot),
            None => self.model.weight(slot.param()),
        })
    }
}

fn only_evaluates() -> Error {
    Error::Input("the model was loaded with no optimizer, so it cannot train".into())
}

/// Returns what the step adds to the loss.
unsafe fn run_step<S: Simd>(
    pass: &Pass<'_>,
    step: &Step,
    trained: (&[u32], &[u32]),
    training: Option<&mut Training<'_, '_>>,
) -> f64 {
    let (model, table) = (pass.model, pass.model.program.trained_classifier());
    match (&step.action, training) {
        (Action::Compute(kernel), _) => pass.compute::<S>(kernel, step),
        (Action::Classify, training) => {
            let backward = training.as_ref().map(|training| {
                let gradient = table.map(|table| training.state.gradient(model, table));
                let d_table = gradient.map(|(gradient, sums)| (gradient, sums.is_some()));
                let d_hidden = step.results.first().map(|&id| pass.tensor(id));
                let token_rows = model.program.token_row_ids();
                Backward { weight: training.weight, d_hidden, d_table, token_rows }
            });
            let (operands, workspace) = (pass.tensors(&step.operands), pass.workspace(step).data);
            let (loss, squares) =
                classify::<S>(&model.pool, operands, trained, backward, workspace);
            if let (Some(training), Some(table), Some(squares)) = (training, table, squares) {
                training.state.contents[table.0] = Contents::Measured(squares);
            }
            return loss;
        }
        (_, Some(training)) => training.run_step::<S>(pass, step),
        (_, None) => {}
    }
    0.0
}

impl Training<'_, '_> {
    /// Runs a step that concerns a parameter's gradient.
    unsafe fn run_step<S: Simd>(&mut self, pass: &Pass<'_>, step: &Step) {
        let (model, pool, state) = (pass.model, &pass.model.pool, &mut *self.state);
        match step.action {
            Action::Accumulate(param) => {
                let (term, (gradient, sums)) =
                    (pass.tensor(step.operands[0]), state.gradient(model, param));
                let add_or_copy = if sums.is_some() { Map::Add } else { Map::Scale(1.0) };
                map::<S>(pool, add_or_copy, term, gradient, gradient);
                state.contents[param.0] = Contents::Unmeasured;
            }
            Action::AccumulateProduct(param, orientation) => {
                let (gradient, addend) = state.gradient(model, param);
                let product =
                    Product { addend, measure: true, ..pass.product(step, orientation, gradient) };
                state.contents[param.0] =
                    Contents::Measured(product::parallel::<S>(pool, &product));
            }
            Action::AccumulateRows(param) => {
                state.settle(model, param);
                let (rows, (gradient, _)) =
                    (pass.tensor(step.operands[0]), state.gradient(model, param));
                let program = &model.program;
                let places = pass.tokens.ids.iter().map(|&id| program.trained_row(id));
                let growth = embedding::scatter_add::<S>(pool, rows, places, gradient);
                state.contents[param.0] = match state.contents[param.0] {
                    // A sum that mostly cancels has lost its precision.
                    Contents::Measured(squares) if growth > -0.9 * squares => {
                        Contents::Measured(squares + growth)
                    }
                    _ => Contents::Unmeasured,
                };
            }
            Action::Finished(param) => self.hand_over(model, param),
            Action::Compute(_) | Action::Classify | Action::Phase(_) => {}
        }
    }

    unsafe fn hand_over(&mut self, model: &Model, param: ParamId) {
        let Some(lend) = &mut self.lend else { return };
        self.state.settle(model, param);
        self.state.contents[param.0] = Contents::Unmeasured;
        // No later step uses this gradient, and the loan ends before `accumulate` returns.
        lend(param, Box::new(LentGradient::new(self.state.gradient(model, param).0, model.isa)));
    }
}

impl Executable for Trainer {
    fn write(&mut self, slot: Slot, data: &[f32]) -> Result<()> {
        // SAFETY: `slot` checks that the slot exists and has this length.
        unsafe { self.model.write(data, self.slot(slot, data.len())?) };
        if let Slot::Weight(_) = slot {
            self.model.place_token_rows();
        }
        if let (Slot::Gradient(param), Some(state)) = (slot, &mut self.state) {
            state.contents[param.0] = Contents::Unmeasured;
        }
        Ok(())
    }

    fn read(&self, slot: Slot, into: &mut [f32]) -> Result<()> {
        let from = self.slot(slot, into.len())?;
        match (slot, &self.state) {
            (Slot::Gradient(param), Some(state)) if state.contents[param.0] == Contents::Stale => {
                into.fill(0.0)
            }
            // SAFETY: `slot` checked that the slot exists and has this length.
            _ => unsafe { self.model.read(from, into) },
        }
        Ok(())
    }

    fn evaluate(&mut self, batch: &Batch) -> Result<f64> {
        self.run(batch, None, None)
    }

    fn accumulate(
        &mut self,
        batch: &Batch,
        weight: f32,
        sum: Option<&mut dyn GradientSum>,
    ) -> Result<f64> {
        let Some(sum) = sum else { return self.run(batch, Some(weight), None) };
        let (model, mut loss) = (self.model.clone(), 0.0);
        let pass: BackwardPass<'_, '_> = Box::new(|lend| {
            loss = self.run(batch, Some(weight), Some(lend))?;
            Ok(())
        });
        sum.during(&model.program, pass)?;
        Ok(loss)
    }

    fn gradient_norm(&mut self) -> Result<f64> {
        let state = self.state.as_ref().ok_or_else(only_evaluates)?;
        self.spans.switch(Some("optimizer"));
        let norm = state.gradient_norm(&self.model);
        self.spans.switch(None);
        Ok(norm)
    }

    fn update(&mut self, update: &Update) -> Result<()> {
        let state = self.state.as_mut().ok_or_else(only_evaluates)?;
        self.spans.switch(Some("optimizer"));
        state.update(&self.model, update);
        self.spans.switch(None);
        Ok(())
    }

    fn decoder(&mut self, capacity: usize) -> Result<Option<Box<dyn Decoder + '_>>> {
        Ok(Some(Box::new(CachedDecoder::new(self.model.clone(), capacity)?)))
    }

    fn placement(&self) -> Vec<Placement> {
        placement(&self.model.program, &self.workload)
    }

    fn take_activity(&mut self, into: &mut Vec<Activity>) {
        into.clear();
        into.append(&mut self.spans.closed);
    }
}
