//! Training and evaluation: which kernels a program needs, and the order in which they run.

mod backward;
mod blueprint;
mod buffers;
mod forward;
mod plan;
mod state;
mod token_rows;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anetrain_ir::{
    Activity, Batch, Error, Executable, GradientSum, ParamId, Placement, Program, Result, Slot,
    Update, Weights, Workload,
};

use crate::WeightGrads;
use crate::buffer::Buffer;
use crate::engine::Engine;
use crate::inline::known_params;
use crate::kernel::Kernel;
use crate::parameters::Parameter;
use crate::recipe::{Recipe, Work};
use crate::self_check::checked_kernel;
use crate::tables::Tables;
use blueprint::Blueprint;
use buffers::Buffers;
use forward::Pass;
pub use plan::plan;
use token_rows::RowsInTable;

/// Spans beyond this many are dropped until the caller takes them.
const MOST_SPANS: usize = 4096;

type Parameters = BTreeMap<ParamId, Parameter>;

pub struct Trainer {
    engine: Arc<Engine>,
    blueprint: Blueprint,
    /// All but those that are compiled in.
    parameters: Parameters,
    token_rows: Vec<RowsInTable>,
    tables: Tables,
    buffers: Buffers<Buffer>,
    /// The kernels that run one after another.
    chain: Vec<Kernel>,
    /// The kernels for weight gradients, which run beside the chain.
    side: Vec<Kernel>,
    /// Threads for those kernels, if the caller is one of rayon's own. It blocks while it waits
    /// for them, so on a shared pool several such callers could leave no thread to do the work.
    side_pool: Option<rayon::ThreadPool>,
    loss_scale: Option<f64>,
    activity: Vec<Activity>,
}

fn chain_kernels(
    engine: &Arc<Engine>,
    blueprint: &Blueprint,
    weights: &dyn Weights,
    tables: &mut Tables,
) -> Result<Vec<Kernel>> {
    let (program, mut kernels) = (&blueprint.program, Vec::new());
    for (index, mut recipe) in blueprint.chain.iter().cloned().enumerate() {
        if blueprint.has_constants
            && let Work::Function(_, known) = &mut recipe.work
        {
            *known = known_params(program, &program.calls[index].params, weights)?;
        }
        let mut kernel = checked_kernel(engine, recipe, tables)?;
        kernel.shed();
        kernels.push(kernel);
    }
    Ok(kernels)
}

/// These keep their spare routes, so that a resumed run can move them to where they ran before.
fn side_kernels(
    engine: &Arc<Engine>,
    blueprint: &Blueprint,
    tables: &mut Tables,
) -> Result<Vec<Kernel>> {
    let kernel = |recipe: &Recipe| match engine.options.weight_grads {
        WeightGrads::Cpu => Kernel::on_cpu(engine, recipe.clone(), &recipe.lower(), tables),
        WeightGrads::Auto | WeightGrads::Ane => checked_kernel(engine, recipe.clone(), tables),
    };
    blueprint.side.iter().map(kernel).collect()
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
        let blueprint = Blueprint::new(program, workload, engine.info.chip)?;
        let program = &blueprint.program;
        let mut tables = Tables::new(blueprint.geometry);
        let chain = chain_kernels(&engine, &blueprint, weights, &mut tables)?;
        let side = side_kernels(&engine, &blueprint, &mut tables)?;
        engine.free_scratch();
        let mut parameters = Parameters::new();
        for (id, _) in program.each_param().filter(|&(id, _)| !blueprint.is_compiled_in(id)) {
            parameters
                .insert(id, Parameter::load(&engine, program, id, weights, workload.optimizer)?);
        }
        let in_table = |(table, rows)| RowsInTable::new(table, rows, &parameters);
        let token_rows = program.tables_with_rows().map(in_table).collect();
        let buffers = Buffers::new(&blueprint, |shape| engine.buffer(shape))?;
        for (shard, padding) in buffers.padding.iter().enumerate() {
            let rows = blueprint.vocabulary.rows_of(shard).len();
            padding.fill(|row, _| f32::from(u8::from(row >= rows)))?;
        }
        let mut trainer = Self {
            engine,
            blueprint,
            parameters,
            token_rows,
            tables,
            buffers,
            chain,
            side,
            side_pool: side_pool()?,
            loss_scale: None,
            activity: Vec::new(),
        };
        trainer.place_weight_grads(trainer.cpu_is_faster());
        trainer.place_token_rows()?;
        Ok(trainer)
    }

    fn place_token_rows(&mut self) -> Result<()> {
        let Self { blueprint, parameters, token_rows, .. } = self;
        token_rows.iter_mut().try_for_each(|rows| rows.refresh(&blueprint.program, parameters))
    }

    /// By the self-check's times. On the engine, weight gradients add to the chain's time; on the
    /// CPU, they only matter if they take longer than the chain's backward half.
    fn cpu_is_faster(&self) -> bool {
        let total = |kernels: &[Kernel], time: fn(&Kernel) -> Duration| -> Duration {
            kernels.iter().map(|kernel| time(kernel) * kernel.recipe.calls as u32).sum()
        };
        let backward = total(&self.chain, |kernel| kernel.engine_time) / 2;
        let on_engine = backward + total(&self.side, |kernel| kernel.engine_time);
        !self.engine.info.simulated && total(&self.side, |kernel| kernel.cpu_time) < on_engine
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

    fn passes(&self, batch: &Batch) -> Result<Vec<Pass>> {
        let Blueprint { workload, program, geometry, passes, .. } = &self.blueprint;
        batch.check(workload, program.vocabulary())?;
        Ok((0..*passes).map(|index| Pass::new(batch, workload.seq, *geometry, index)).collect())
    }

    fn check(&self, slot: Slot, length: usize) -> Result<()> {
        slot.check(&self.blueprint.program, &self.blueprint.workload, length)?;
        if self.blueprint.has_constants {
            return Err(Error::Unsupported(
                "the weights of an int8 model are compiled in; load it for training to read or \
                 change them"
                    .into(),
            ));
        }
        Ok(())
    }

    fn optimizer(&self) -> Result<anetrain_ir::Optimizer> {
        self.blueprint
            .workload
            .optimizer
            .ok_or_else(|| Error::Input("this program was loaded only to evaluate".into()))
    }
}

impl Executable for Trainer {
    fn write(&mut self, slot: Slot, data: &[f32]) -> Result<()> {
        self.check(slot, data.len())?;
        self.parameters.get_mut(&slot.param()).expect("the slot was checked").write(slot, data)?;
        for rows in &mut self.token_rows {
            if slot == Slot::Weight(rows.table) {
                *rows = RowsInTable::new(rows.table, rows.rows, &self.parameters);
            } else if slot != Slot::Weight(rows.rows) {
                continue;
            }
            rows.refresh(&self.blueprint.program, &mut self.parameters)?;
        }
        Ok(())
    }

    fn read(&self, slot: Slot, into: &mut [f32]) -> Result<()> {
        self.check(slot, into.len())?;
        self.parameters[&slot.param()].read(slot, into)
    }

    fn evaluate(&mut self, batch: &Batch) -> Result<f64> {
        let histories: Vec<_> = self.chain.iter().map(|kernel| kernel.history.clone()).collect();
        let loss = self.passes(batch)?.iter().map(|pass| Ok(self.forward(pass)?.loss)).sum();
        // Training must take the same course with or without evaluations in between.
        if self.blueprint.workload.optimizer.is_some() {
            self.chain
                .iter_mut()
                .zip(histories)
                .for_each(|(kernel, history)| kernel.history = history);
        }
        loss
    }

    fn accumulate(
        &mut self,
        batch: &Batch,
        weight: f32,
        mut sum: Option<&mut dyn GradientSum>,
    ) -> Result<f64> {
        self.optimizer()?;
        let (passes, mut loss) = (self.passes(batch)?, 0.0);
        for (index, pass) in passes.iter().enumerate() {
            let tape = self.forward(pass)?;
            self.backward(pass, &tape, weight, sum.take_if(|_| index + 1 == passes.len()))?;
            loss += tape.loss;
        }
        Ok(loss)
    }

    fn gradient_norm(&mut self) -> Result<f64> {
        self.optimizer()?;
        let squares: f64 = self.timed("optimizer", |trainer| {
            let trained = trainer.parameters.values().filter(|parameter| parameter.is_trained());
            trained.map(Parameter::gradient_squares).sum()
        });
        Ok(squares.sqrt())
    }

    fn update(&mut self, update: &Update) -> Result<()> {
        let optimizer = self.optimizer()?;
        self.timed("optimizer", |trainer| {
            let Self { blueprint, parameters, .. } = trainer;
            for (&id, parameter) in parameters.iter_mut().filter(|(_, it)| it.is_trained()) {
                parameter.update(optimizer, &blueprint.program.update_of(id, optimizer, update))?;
            }
            trainer.place_token_rows()
        })
    }

    fn save_state(&self) -> Vec<u8> {
        self.state()
    }

    fn restore_state(&mut self, state: &[u8]) -> Result<()> {
        self.restore(state);
        Ok(())
    }

    fn loss_scale(&self) -> Option<f64> {
        self.loss_scale
    }

    fn placement(&self) -> Vec<Placement> {
        let kernels = self.chain.iter().chain(&self.side).flat_map(Kernel::placement);
        kernels.chain(self.blueprint.host_placement()).collect()
    }

    fn take_activity(&mut self, into: &mut Vec<Activity>) {
        into.clear();
        into.append(&mut self.activity);
    }

    fn take_notices(&mut self) -> Vec<String> {
        self.engine.take_notices()
    }
}
