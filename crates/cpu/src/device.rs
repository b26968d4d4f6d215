//! The CPU as a device.

use std::rc::Rc;

use anetrain_ir::{
    Decoder, Device, Error, Executable, Function, Placement, Plan, Program, Result, Weights,
    Workload,
};

use crate::decoder::CachedDecoder;
use crate::model::{Layout, Model};
use crate::schedule::{Schedule, Sizes};
use crate::simd::Isa;
use crate::state::State;
use crate::trainer::Trainer;

/// Attention's mask compares token indices as f32, which is exact this far.
const MOST_TOKENS: usize = 1 << 24;

/// Trains, evaluates and generates in fp32. Whatever it loads has threads of its own.
#[derive(Clone, Copy, Debug)]
pub struct Cpu {
    pub(crate) threads: usize,
    pub(crate) isa: Isa,
}

impl Cpu {
    /// A device with the widest vectors of this processor. It has at least one thread.
    pub fn new(threads: usize) -> Self {
        Self { threads: threads.max(1), isa: Isa::best() }
    }
}

impl Device for Cpu {
    fn name(&self) -> String {
        "cpu".into()
    }

    fn plan(&self, program: &Program, workload: &Workload) -> Result<Plan> {
        plan(self.threads, self.isa.lanes(), program, workload)
    }

    fn load(
        &self,
        program: &Program,
        workload: &Workload,
        weights: &dyn Weights,
    ) -> Result<Box<dyn Executable>> {
        Ok(Box::new(Trainer::load(self, program, workload, weights)?))
    }

    fn load_decoder(
        &self,
        program: &Program,
        capacity: usize,
        weights: &dyn Weights,
    ) -> Result<Box<dyn Decoder>> {
        program.verify()?;
        Ok(Box::new(CachedDecoder::new(Rc::new(Model::load(self, program, weights)?), capacity)?))
    }
}

/// The cost of a workload with vectors of `lanes` floats, which this processor need not have.
pub(crate) fn plan(
    threads: usize,
    lanes: usize,
    program: &Program,
    workload: &Workload,
) -> Result<Plan> {
    let blueprint = Blueprint::new(threads, lanes, program, workload)?;
    let layout = Layout::new(program, lanes);
    let [gradients, moments] =
        workload.optimizer.map_or([0; 2], |optimizer| State::floats(&layout, optimizer));
    let floats = [
        ("weights", layout.all),
        ("gradients", gradients),
        ("optimizer", moments),
        ("activations", blueprint.arena_floats()),
    ];
    let used = floats.into_iter().filter(|&(_, floats)| floats > 0);
    let memory = used.map(|(purpose, floats)| (purpose, 4 * floats as u64)).collect();
    Ok(Plan { placement: placement(program, workload), memory, ..Plan::default() })
}

/// The schedules of a workload, which share one arena.
pub(crate) struct Blueprint {
    pub(crate) sizes: Sizes,
    pub(crate) evaluation: Schedule,
    /// Empty if the workload only evaluates.
    pub(crate) training: Schedule,
}

impl Blueprint {
    pub(crate) fn new(
        threads: usize,
        lanes: usize,
        program: &Program,
        workload: &Workload,
    ) -> Result<Self> {
        program.verify()?;
        check_token_count(workload.batch.checked_mul(workload.seq))?;
        let sizes = Sizes {
            tokens: workload.tokens().next_multiple_of(lanes),
            span: workload.seq,
            threads,
            lanes,
        };
        let training =
            workload.optimizer.map(|_| Schedule::training(program, workload.recompute, sizes));
        Ok(Self {
            sizes,
            evaluation: Schedule::evaluation(program, sizes),
            training: training.unwrap_or_default(),
        })
    }

    pub(crate) fn arena_floats(&self) -> usize {
        self.evaluation.floats.max(self.training.floats)
    }
}

/// `None` stands for a count that overflowed.
pub(crate) fn check_token_count(tokens: Option<usize>) -> Result<()> {
    match tokens {
        Some(1..=MOST_TOKENS) => Ok(()),
        Some(0) => Err(Error::Input("a batch or a context needs at least one token".into())),
        _ => Err(Error::Unsupported(format!(
            "the CPU takes at most {MOST_TOKENS} tokens in a micro-batch or a context; \
             use a smaller batch or a shorter sequence"
        ))),
    }
}

pub(crate) fn placement(program: &Program, workload: &Workload) -> Vec<Placement> {
    let (tokens, trains) = (workload.tokens(), workload.optimizer.is_some());
    let part = |name: &str, calls: usize, flops: u64| Placement {
        name: name.into(),
        unit: "cpu",
        calls,
        flops: flops.saturating_mul(calls as u64),
    };
    let mut parts = Vec::new();
    for (index, derivative) in program.derivatives(workload.recompute).iter().enumerate() {
        let mut add = |function: &Function, first: usize| {
            let calls = program.calls[first..].iter().filter(|call| call.function == index).count();
            parts.push(part(function.name(), calls, function.flops(tokens, workload.seq)));
        };
        add(&derivative.forward, 0);
        add(
            &derivative.backward,
            if trains { program.first_trained_call() } else { program.calls.len() },
        );
    }
    let table = program.param(program.classifier);
    let products = if trains { 2 + u64::from(table.trainable) } else { 1 };
    parts.push(part(
        "classifier",
        1,
        (2 * products * tokens as u64).saturating_mul(table.elements() as u64),
    ));
    parts.retain(|part| part.calls > 0);
    parts
}
