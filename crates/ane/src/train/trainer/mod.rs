//! A loaded workload: its kernels, its parameters and its buffers.

mod executable;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use anetrain_ir::{
    Activity, BackwardPass, Batch, Dropout, Error, GradientSum, Program, Result, Slot, Weights,
    Workload,
};

use super::backward::{self, TokenWeights};
use super::buffers::Buffers;
use super::forward::{MainLane, Tape, beside_updates};
use super::group::{Request, RowGroup};
use super::rotation::load_parameters;
use super::schedule::{CallShape, EngineSchedule};
use super::state::State;
use super::token_rows::RowsInTable;
use super::{first_batch, kernels, trial};
use crate::WeightGrads;
use crate::buffer::Buffer;
use crate::engine::Engine;
use crate::kernel::Kernel;
use crate::parameters::Parameters;
use crate::tables::Tables;

/// Spans beyond this many are dropped until the caller takes them.
const MOST_SPANS: usize = 4096;

pub struct Trainer {
    engine: Arc<Engine>,
    schedule: EngineSchedule,
    parameters: Parameters,
    token_rows: Vec<RowsInTable>,
    tables: Tables,
    buffers: Buffers<Buffer>,
    main: Vec<Kernel>,
    side: Vec<Kernel>,
    /// The calls of the program whose attention runs on the host.
    host_calls: BTreeSet<usize>,
    /// Whether a batch has been checked against the CPU, and its worst error until that is taken.
    is_checked: bool,
    checked_error: Option<f64>,
    /// Threads for the side lane, if the caller is one of rayon's own. It blocks while it waits
    /// for them, so on a shared pool several such callers could leave no thread to do the work.
    side_pool: Option<rayon::ThreadPool>,
    /// By choice of the last batch.
    log_probabilities: Vec<f64>,
    dropout: Dropout,
    /// The groups of the last forward pass and the tape of the last group, while a backward pass
    /// can follow.
    kept: Option<(Vec<RowGroup>, Tape)>,
    loss_scale: Option<f64>,
    activity: Vec<Activity>,
}

fn side_pool() -> Result<Option<rayon::ThreadPool>> {
    let build =
        |_| rayon::ThreadPoolBuilder::new().num_threads(rayon::current_num_threads()).build();
    let pool = rayon::current_thread_index().map(build).transpose();
    pool.map_err(|cause| Error::Device(format!("cannot start threads: {cause}")))
}

impl Trainer {
    pub fn load(
        engine: Arc<Engine>,
        program: &Program,
        workload: &Workload,
        weights: &dyn Weights,
    ) -> Result<Self> {
        let schedule = trial::by_trial(&engine, program, workload)?;
        let program = &schedule.program;
        let mut tables = Tables::new(schedule.geometry);
        let [main, side] = kernels::both_lanes(&engine, &schedule, weights, &mut tables)?;
        let parameters = load_parameters(&engine, &schedule, weights)?;
        let in_table = |(table, rows)| RowsInTable::new(table, rows, &parameters);
        let token_rows = program.tables_with_rows().map(in_table).collect::<Result<_>>()?;
        let buffers = Buffers::new(&schedule, |shape| engine.buffer(shape))?;
        let mut trainer = Self {
            engine,
            schedule,
            parameters,
            token_rows,
            tables,
            buffers,
            main,
            side,
            host_calls: BTreeSet::new(),
            is_checked: false,
            checked_error: None,
            side_pool: side_pool()?,
            log_probabilities: vec![0.0; workload.tokens()],
            dropout: Dropout::default(),
            kept: None,
            loss_scale: None,
            activity: Vec::new(),
        };
        let Self { engine, main, side, .. } = &trainer;
        trainer.place_weight_grads(
            !engine.info.simulated && kernels::side_lane_is_faster_on_cpu(main, side),
        );
        trainer.place_token_rows()?;
        Ok(trainer)
    }

    /// Builds the kernels and buffers again, for the shape that an earlier process trained with.
    fn reshape(&mut self, shape: CallShape) -> Result<()> {
        let EngineSchedule { program, workload, .. } = &self.schedule;
        let schedule = EngineSchedule::new(&self.engine, program, workload, shape)?;
        // The old programs go first, as the engine holds only so many (R10).
        (self.main, self.side, self.kept) = (Vec::new(), Vec::new(), None);
        // So do the old buffers, which would otherwise double the peak of memory.
        self.buffers = Buffers::new(&schedule, |_| self.engine.buffer([1; 4]))?;
        self.tables = Tables::new(schedule.geometry);
        // Only a model that does not train has weights compiled in.
        let no_weights: Vec<Vec<f32>> = Vec::new();
        [self.main, self.side] =
            kernels::both_lanes(&self.engine, &schedule, &no_weights, &mut self.tables)?;
        self.buffers = Buffers::new(&schedule, |shape| self.engine.buffer(shape))?;
        (self.schedule, self.is_checked) = (schedule, false);
        Ok(())
    }

    fn place_token_rows(&mut self) -> Result<()> {
        let Self { schedule, parameters, token_rows, .. } = self;
        token_rows.iter_mut().try_for_each(|rows| rows.refresh(schedule, parameters))
    }

    fn place_weight_grads(&mut self, on_cpu: bool) {
        if self.engine.options.weight_grads == WeightGrads::Auto {
            self.side.iter_mut().for_each(|kernel| kernel.move_to(on_cpu));
        }
    }

    fn timed<R>(&mut self, phase: &'static str, work: impl FnOnce(&mut Self) -> R) -> R {
        let start = Instant::now();
        let result = work(self);
        self.record([Activity { phase, lane: 0, start, duration: start.elapsed() }]);
        result
    }

    fn record(&mut self, spans: impl IntoIterator<Item = Activity>) {
        let room = MOST_SPANS - self.activity.len();
        self.activity.extend(spans.into_iter().take(room));
    }

    fn groups(&mut self, request: Request) -> Result<Vec<RowGroup>> {
        let EngineSchedule { workload, program, geometry, groups, .. } = &self.schedule;
        request.batch.check_choices(request.choices, workload, program.vocabulary())?;
        self.log_probabilities.resize(request.choices.len(), 0.0);
        self.kept = None;
        Ok((0..*groups)
            .map(|index| RowGroup::new(request, workload.seq, *geometry, index))
            .collect())
    }

    fn groups_to_train(&mut self, batch: &Batch, choices: &[u32]) -> Result<Vec<RowGroup>> {
        self.schedule.workload.trains()?;
        let groups =
            self.groups(Request { dropout: self.dropout, ..Request::new(batch, choices) })?;
        self.check_first_batch(&groups).map(|()| groups)
    }

    /// Fills in the log-probabilities, and returns the likeliest ids if they are asked for.
    fn score_groups(&mut self, request: Request) -> Result<Vec<(u32, f32)>> {
        let (before, mut likeliest) = (self.state(), Vec::new());
        let scored = self.groups(request)?.iter().try_for_each(|group| {
            likeliest
                .extend(self.forward_group(group)?.scores.into_iter().flat_map(|it| it.likeliest));
            Ok(())
        });
        // Training must take the same course with or without evaluations in between.
        if self.schedule.workload.optimizer.is_some() {
            self.return_to(&before);
        }
        scored.map(|()| likeliest)
    }

    /// The main lane, and the kernels of the side lane.
    fn lanes<'a>(
        &'a mut self,
        group: &'a RowGroup,
        tape: &'a mut Tape,
    ) -> (MainLane<'a, 'a>, &'a mut [Kernel]) {
        let Self { engine, schedule, buffers, parameters, main: kernels, host_calls, .. } = self;
        let side_pool = self.side_pool.as_ref();
        (
            MainLane {
                engine,
                schedule,
                buffers,
                parameters,
                group,
                side_pool,
                kernels,
                host_calls,
                tape,
            },
            &mut self.side,
        )
    }

    /// Runs the forward pass, and fills in the group's part of the log-probabilities.
    fn forward_group(&mut self, group: &RowGroup) -> Result<Tape> {
        let (mut tape, start) = (Tape::default(), Instant::now());
        self.tables.set_positions(&group.positions)?;
        let (mut lane, _) = self.lanes(group, &mut tape);
        let mut spans = Vec::new();
        let mut record = |phase, start: Instant| {
            spans.push(Activity { phase, lane: 0, start, duration: start.elapsed() })
        };
        let (scores, update) = beside_updates(lane.parameters, lane.side_pool, || {
            let hidden = lane.run_layers()?;
            record("forward", start);
            let start = Instant::now();
            lane.score(&hidden).inspect(|_| record("classifier", start))
        })?;
        self.record(spans.into_iter().chain(update));
        let mut log_probabilities = vec![0.0; group.choices.len()];
        scores.targets.iter().for_each(|it| log_probabilities[it.choice] = it.log_probability);
        group.unpad(&log_probabilities, &mut self.log_probabilities);
        tape.scores = Some(scores);
        Ok(tape)
    }

    fn backward_group(
        &mut self,
        group: &RowGroup,
        tape: &mut Tape,
        weights: TokenWeights,
        sum: Option<&mut dyn GradientSum>,
    ) -> Result<()> {
        let (lane, side) = self.lanes(group, tape);
        let schedule = lane.schedule;
        let (mut exponent, mut spans) = (0, Vec::new());
        let both_lanes: BackwardPass<'_, '_> = Box::new(|lend| {
            let start = Instant::now();
            (exponent, spans) = backward::run(lane, side, &weights, lend)?;
            spans.push(Activity { phase: "backward", lane: 0, start, duration: start.elapsed() });
            Ok(())
        });
        match sum {
            Some(sum) => sum.during(&schedule.program, both_lanes)?,
            None => both_lanes(&mut |_, _| ())?,
        }
        if weights.largest > 0.0 {
            self.loss_scale = Some(2f64.powi(exponent) / f64::from(weights.largest));
        }
        self.record(spans);
        Ok(())
    }

    /// Takes each group through both passes. Only the last one's gradients are whole, to be summed.
    fn train_groups(
        &mut self,
        groups: &[RowGroup],
        weights: &[f32],
        mut sum: Option<&mut dyn GradientSum>,
    ) -> Result<()> {
        for (index, group) in groups.iter().enumerate() {
            let mut tape = self.forward_group(group)?;
            let sum = sum.take_if(|_| index + 1 == groups.len());
            self.backward_group(group, &mut tape, TokenWeights::new(weights, group), sum)?;
        }
        Ok(())
    }

    /// The self-check on real values, unless it has been made or the batch has no target.
    fn check_first_batch(&mut self, groups: &[RowGroup]) -> Result<()> {
        let has_a_target =
            |group: &&RowGroup| group.targets.iter().any(|&id| id != Batch::UNTRAINED);
        let Some(group) = groups.iter().find(has_a_target).filter(|_| !self.is_checked) else {
            return Ok(());
        };
        let before = self.state();
        loop {
            first_batch::choose_samples(&self.schedule, &mut self.main, &mut self.side);
            let rehearsed = self.forward_group(group).and_then(|mut tape| {
                self.backward_group(group, &mut tape, TokenWeights::rehearsal(group), None)
            });
            if let Err(stalled @ Error::Stalled(_)) = rehearsed {
                return Err(stalled);
            }
            let verdict =
                first_batch::judge(&self.engine, &self.schedule, &mut self.main, &mut self.side)?;
            // A resumed run must go on as if there had been no check. A new one keeps the scales.
            if verdict.moved_a_kernel || !before.is_fresh() {
                self.return_to(&before);
            }
            // What followed a wrong kernel says nothing, so that takes another rehearsal.
            if !verdict.moved_a_kernel {
                self.engine.free_scratch();
                (self.is_checked, self.checked_error) = (rehearsed.is_ok(), verdict.worst_error);
                return rehearsed;
            }
        }
    }

    fn state(&self) -> State {
        State::new(&self.schedule.shape, &self.main, &self.side, &self.host_calls)
    }

    fn return_to(&mut self, state: &State) {
        self.main.iter_mut().chain(&mut self.side).for_each(|kernel| state.restore(kernel));
        self.host_calls.clone_from(&state.host_calls);
    }

    fn check(&self, slot: Slot, length: usize) -> Result<()> {
        slot.check(&self.schedule.program, &self.schedule.workload, length)?;
        if self.schedule.has_constants {
            return Err(Error::Unsupported(
                "the weights of an int8 model are compiled in; load it for training to read or \
                 change them"
                    .into(),
            ));
        }
        Ok(())
    }
}
