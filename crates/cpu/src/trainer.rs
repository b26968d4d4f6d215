//! A loaded program that evaluates and trains.

use std::time::Instant;

use anetrain_ir::{
    Activity, Batch, Decoder, Dropout, Executable, GradientSum, Highest, Lend, ParamId, Placement,
    Program, Repeats, Result, Schedule, Slot, TopK, Update, Weights, Workload, cross_entropy,
    take_forward, whole_decoder,
};
use anetrain_kernels::memory::Memory;
use anetrain_kernels::optimizer::GradientStatus;
use anetrain_kernels::product::{self, Product};
use anetrain_kernels::simd::{Simd, with_isa};
use anetrain_kernels::{Layout, Weight};

use crate::Cpu;
use crate::decoder::CachedDecoder;
use crate::loan::LentGradient;
use crate::model::LoadedModel;
use crate::offsets::WeightOffsets;
use crate::ops::classifier::{Backward, classify};
use crate::ops::elementwise::{Elementwise, map};
use crate::ops::embedding;
use crate::pass::{Pass, Tokens};
use crate::schedule::{Action, Sizes, Step, Unrolled};
use crate::state::State;
use crate::targets::Targets;

/// The spans kept until somebody takes them.
const MOST_SPANS: usize = 4096;

/// The schedules of a workload, which share one arena.
pub(crate) struct Schedules {
    sizes: Sizes,
    scoring: Unrolled,
    /// Empty if the workload only evaluates.
    training: Unrolled,
    pub(crate) placement: Vec<Placement>,
}

impl Schedules {
    pub(crate) fn new(
        threads: usize,
        layout: Layout,
        program: &Program,
        workload: &Workload,
    ) -> Result<Self> {
        program.verify()?;
        let sizes = Sizes::new(workload.batch, workload.seq, threads, layout)?;
        let schedule = match workload.optimizer {
            // RoPE is one quick pass here.
            Some(_) if !workload.recompute => Schedule::training(program, Repeats::CheapOpsAndRope),
            _ => Schedule::of(program, workload),
        };
        let training = workload.optimizer.map(|_| Unrolled::new(program, &schedule, sizes));
        Ok(Self {
            sizes,
            scoring: Unrolled::new(program, &Schedule::forward(program), sizes),
            training: training.unwrap_or_default(),
            placement: schedule.placement(program, "cpu", workload.batch, workload.seq),
        })
    }

    pub(crate) fn arena_floats(&self) -> usize {
        self.scoring.floats.max(self.training.floats)
    }
}

/// Which steps one call runs.
#[derive(Clone, Copy, PartialEq)]
enum Extent {
    Scoring,
    Forward,
    Backward,
    /// Forward and backward. It skips `Score`, as `ScoreGrad` finds the same log-probabilities.
    Both,
}

pub(crate) struct Trainer {
    model: LoadedModel,
    workload: Workload,
    schedules: Schedules,
    arena: Memory,
    /// `None` if the workload only evaluates.
    state: Option<State>,
    tokens: Tokens,
    targets: Targets,
    dropout: Dropout,
    /// Set while the arena holds a forward pass that a backward pass can follow.
    kept: Option<()>,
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
        let schedules = Schedules::new(cpu.threads, cpu.isa.layout(), program, workload)?;
        let arena = Memory::new(schedules.arena_floats(), "the activations")?;
        let offsets = WeightOffsets::new(program, cpu.isa.layout());
        let new_state = |optimizer| State::new(&offsets, program.params.len(), optimizer);
        let state = workload.optimizer.map(new_state);
        let tokens = workload.tokens();
        Ok(Self {
            state: state.transpose()?,
            model: LoadedModel::load(cpu, program, weights)?,
            workload: *workload,
            tokens: Tokens::with_capacity(schedules.sizes.tokens),
            schedules,
            arena,
            targets: Targets::with_capacity(tokens),
            dropout: Dropout::default(),
            kept: None,
            spans: Spans { closed: Vec::with_capacity(MOST_SPANS), open: None },
        })
    }

    fn take_batch(&mut self, batch: &Batch, choices: &[u32], dropout: Dropout) -> Result<()> {
        batch.check_choices(choices, &self.workload, self.model.program.vocabulary())?;
        self.kept = None;
        self.tokens.take_batch(batch, self.schedules.sizes.layout.lanes);
        self.tokens.dropout = dropout;
        self.targets.take(batch, choices);
        Ok(())
    }

    /// Runs steps on the batch that was last taken.
    fn run(&mut self, extent: Extent, lend: Option<Lend<'_, 'static>>) {
        let Schedules { sizes, scoring, training, .. } = &self.schedules;
        let schedule = if extent == Extent::Scoring { scoring } else { training };
        let score = schedule.steps.iter().position(|step| step.action == Action::Score);
        let score = score.expect("every schedule has a score");
        let (model, tokens) = (&self.model, &self.tokens);
        let pass = Pass { model, schedule, arena: &self.arena, sizes: *sizes, tokens };
        let mut training = self.state.as_mut().map(|state| Training { state, lend });
        for (index, step) in schedule.steps.iter().enumerate() {
            let is_wanted = match extent {
                Extent::Scoring | Extent::Forward => index <= score,
                Extent::Backward => index > score,
                // The step before the score begins its phase.
                Extent::Both => index + 1 != score && index != score,
            };
            if let (true, Action::Phase(phase)) = (is_wanted, &step.action) {
                self.spans.switch(Some(phase));
            } else if is_wanted {
                let (targets, training) = (&mut self.targets, training.as_mut());
                // SAFETY: the schedule was placed for this model, arena and number of tokens, and
                // the batch's ids and positions were checked.
                with_isa!(model.isa, S => unsafe { run_step::<S>(&pass, step, targets, training) });
            }
        }
        self.spans.switch(None);
    }

    /// Likewise for steps that end with the backward pass.
    fn run_and_sum(&mut self, extent: Extent, sum: Option<&mut dyn GradientSum>) -> Result<()> {
        let program = self.model.program.clone();
        let mut run = |lend: Option<Lend<'_, 'static>>| {
            self.run(extent, lend);
            Ok(())
        };
        match sum {
            Some(sum) => sum.during(&program, Box::new(|lend| run(Some(lend)))),
            None => run(None),
        }
    }

    fn slot(&self, slot: Slot, length: usize) -> Result<Weight> {
        slot.check(&self.model.program, &self.workload, length)?;
        Ok(match (slot, &self.state) {
            (Slot::Weight(_), _) | (_, None) => self.model.weight(slot.param()),
            (_, Some(state)) => Weight::Floats(state.slot(&self.model, slot)),
        })
    }

    fn optimize<R>(&mut self, work: impl FnOnce(&mut State, &LoadedModel) -> R) -> Result<R> {
        self.workload.trains()?;
        self.spans.switch(Some("optimizer"));
        let result = work(self.state.as_mut().expect("the workload trains"), &self.model);
        self.spans.switch(None);
        Ok(result)
    }
}

unsafe fn run_step<S: Simd>(
    pass: &Pass<'_>,
    step: &Step,
    targets: &mut Targets,
    training: Option<&mut Training<'_, '_>>,
) {
    let model = pass.model;
    let mut classify = |backward| {
        let operands = (pass.tensor(step.operands[0]), pass.weight(step.operands[1]));
        let workspace = pass.workspace(step).data;
        classify::<S>(model, operands, targets, backward, workspace)
    };
    match (&step.action, training) {
        (Action::Compute(kernel), _) => pass.compute::<S>(kernel, step),
        (Action::Score, _) => _ = classify(None),
        (Action::ScoreGrad, Some(Training { state, .. })) => {
            let table = model.program.trained_classifier();
            let gradient = table.map(|table| state.gradient(model, table));
            let squares = classify(Some(Backward {
                d_hidden: step.results.first().map(|&id| pass.tensor(id)),
                d_table: gradient.map(|(gradient, sums)| (gradient, sums.is_some())),
            }));
            if let (Some(table), Some(squares)) = (table, squares) {
                state.status[table.0] = GradientStatus::Measured(squares);
            }
        }
        (_, training) => training.expect("the workload trains").run_step::<S>(pass, step),
    }
}

impl Training<'_, '_> {
    /// Runs a step that concerns a parameter's gradient.
    unsafe fn run_step<S: Simd>(&mut self, pass: &Pass<'_>, step: &Step) {
        let (model, pool, state) = (pass.model, &pass.model.pool, &mut *self.state);
        match step.action {
            Action::Accumulate(param) => {
                let (term, (gradient, sums)) =
                    (pass.tensor(step.operands[0]), state.gradient(model, param));
                let add_or_copy =
                    if sums.is_some() { Elementwise::Add } else { Elementwise::Scale(1.0) };
                map::<S>(pool, add_or_copy, term, gradient, gradient);
                state.status[param.0] = GradientStatus::Unmeasured;
            }
            Action::AccumulateProduct(param, orientation) => {
                let (gradient, addend) = state.gradient(model, param);
                let product =
                    Product { addend, measure: true, ..pass.product(step, orientation, gradient) };
                state.status[param.0] = GradientStatus::Measured(product::parallel::<S>(
                    pool,
                    &product,
                    model.precision,
                ));
            }
            Action::AccumulateRows(param) => {
                state.zero_if_stale(model, param);
                let (rows, (gradient, _)) =
                    (pass.tensor(step.operands[0]), state.gradient(model, param));
                let program = &model.program;
                let places = pass.tokens.ids.iter().map(|&id| program.trained_row(id));
                let growth = embedding::scatter_add::<S>(pool, rows, places, gradient);
                state.status[param.0] = match state.status[param.0] {
                    // A sum that mostly cancels has lost its precision.
                    GradientStatus::Measured(squares) if growth > -0.9 * squares => {
                        GradientStatus::Measured(squares + growth)
                    }
                    _ => GradientStatus::Unmeasured,
                };
            }
            Action::Finish(param) => self.lend_gradient(model, param),
            Action::Compute(_) | Action::Score | Action::ScoreGrad | Action::Phase(_) => {
                unreachable!("the caller runs it")
            }
        }
    }

    unsafe fn lend_gradient(&mut self, model: &LoadedModel, param: ParamId) {
        let Some(lend) = &mut self.lend else { return };
        self.state.zero_if_stale(model, param);
        self.state.status[param.0] = GradientStatus::Unmeasured;
        // No later step uses this gradient, and the loan ends with the backward pass.
        lend(param, Box::new(LentGradient::new(self.state.gradient(model, param).0, model.isa)));
    }
}

impl Executable for Trainer {
    fn write(&mut self, slot: Slot, data: &[f32]) -> Result<()> {
        // SAFETY: `slot` checks that the slot exists and has this length.
        unsafe { self.model.write_param(slot.param(), data, self.slot(slot, data.len())?) };
        self.kept = None;
        if let Slot::Weight(_) = slot {
            self.model.place_token_rows();
        }
        if let (Slot::Gradient(param), Some(state)) = (slot, &mut self.state) {
            state.status[param.0] = GradientStatus::Unmeasured;
        }
        Ok(())
    }

    fn read(&self, slot: Slot, into: &mut [f32]) -> Result<()> {
        let from = self.slot(slot, into.len())?;
        let status = self.state.as_ref().map(|state| state.status[slot.param().0]);
        match (slot, status) {
            (Slot::Gradient(_), Some(GradientStatus::Stale)) => into.fill(0.0),
            // SAFETY: `slot` checked that the slot exists and has this length.
            _ => unsafe { self.model.read_param(from, into) },
        }
        Ok(())
    }

    fn score(&mut self, batch: &Batch) -> Result<&[f64]> {
        self.score_choices(batch, &batch.targets)
    }

    fn forward(&mut self, batch: &Batch) -> Result<&[f64]> {
        self.forward_choices(batch, &batch.targets)
    }

    fn score_choices(&mut self, batch: &Batch, choices: &[u32]) -> Result<&[f64]> {
        self.take_batch(batch, choices, Dropout::default())?;
        self.run(Extent::Scoring, None);
        Ok(&self.targets.log_probabilities)
    }

    fn forward_choices(&mut self, batch: &Batch, choices: &[u32]) -> Result<&[f64]> {
        self.workload.trains()?;
        self.take_batch(batch, choices, self.dropout)?;
        self.run(Extent::Forward, None);
        self.kept = Some(());
        Ok(&self.targets.log_probabilities)
    }

    fn likeliest(&mut self, batch: &Batch, wanted: TopK) -> Result<Vec<(u32, f32)>> {
        wanted.check(self.model.program.vocabulary())?;
        self.take_batch(batch, &batch.targets, Dropout::default())?;
        self.targets.likeliest = vec![Highest::new(wanted); self.targets.tokens.len()];
        self.run(Extent::Scoring, None);
        let of_tokens = self.targets.likeliest.drain(..).map(Highest::finish);
        Ok(of_tokens.collect::<Result<Vec<_>>>()?.concat())
    }

    fn set_dropout(&mut self, dropout: Dropout) {
        self.dropout = dropout;
    }

    fn backward(&mut self, weights: &[f32], sum: Option<&mut dyn GradientSum>) -> Result<()> {
        take_forward(&mut self.kept, weights, &self.targets.log_probabilities)?;
        self.targets.weights.copy_from_slice(weights);
        self.run_and_sum(Extent::Backward, sum)
    }

    fn accumulate(
        &mut self,
        batch: &Batch,
        weight: f32,
        sum: Option<&mut dyn GradientSum>,
    ) -> Result<f64> {
        self.workload.trains()?;
        self.take_batch(batch, &batch.targets, self.dropout)?;
        self.targets.weights.fill(weight);
        self.run_and_sum(Extent::Both, sum)?;
        Ok(cross_entropy(&self.targets.log_probabilities))
    }

    fn gradient_norm(&mut self) -> Result<f64> {
        self.optimize(|state, model| state.gradient_norm(model))
    }

    fn update(&mut self, update: &Update) -> Result<()> {
        self.kept = None;
        self.optimize(|state, model| state.update(model, update))
    }

    fn decoder(&mut self, capacity: usize) -> Result<Option<Box<dyn Decoder + '_>>> {
        let program = self.model.program.clone();
        Ok(Some(whole_decoder(&program, CachedDecoder::new(&mut self.model, capacity)?)))
    }

    fn placement(&self) -> Vec<Placement> {
        self.schedules.placement.clone()
    }

    fn take_activity(&mut self, into: &mut Vec<Activity>) {
        into.clear();
        into.append(&mut self.spans.closed);
    }
}
