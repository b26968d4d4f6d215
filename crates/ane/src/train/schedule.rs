//! The IR's schedule for a workload, with a kernel for each function. `plan` counts these kernels
//! and the trainer builds them, so the two cannot drift apart.

use std::collections::HashMap;

use anetrain_ane_sys::Chip;
use anetrain_ir::{
    Action, Error, Function, Op, ParamId, Placement, Program, Result, Schedule, Step, Type,
    Workload,
};

use crate::graph::{MOST_ROWS, padded};
use crate::kernel_spec::{KernelSpec, Work};
use crate::lower::{Geometry, is_residual};
use crate::sharding::{Sharding, is_table};

/// A micro-batch is split so that no tensor of scores or logits has more elements (R16).
const MOST_ELEMENTS: usize = 1 << 28;
/// Layers with their weights compiled in cannot share programs, so they are joined (R10).
const MOST_CONSTANT_PROGRAMS: usize = 32;

pub struct EngineSchedule {
    pub program: Program,
    pub workload: Workload,
    /// Each layer's weight gradients are a step of their own.
    pub ir: Schedule,
    /// The shape of one group of rows.
    pub geometry: Geometry,
    /// How many groups of rows a micro-batch runs as.
    pub groups: usize,
    pub vocabulary: Sharding,
    /// Whether the layers have their weights compiled in.
    pub has_constants: bool,
    /// The kernels of the main lane, which run one after another.
    pub main: Vec<KernelSpec>,
    /// The kernels of the side lane: the weight gradients, which run beside the main lane.
    pub side: Vec<KernelSpec>,
    /// By function of the schedule: its index in `main` or `side`, if anything calls it.
    pub kernel_of: HashMap<usize, usize>,
    pub classifier: Classifier,
}

/// The classifier's kernels, which each run once for every shard of the vocabulary.
#[derive(Default)]
pub struct Classifier {
    /// These two are indices into `main`.
    pub forward: usize,
    pub backward: Option<usize>,
    /// An index into `side`.
    pub weight_grads: Option<usize>,
}

#[derive(Clone, Copy)]
enum Lane {
    Main,
    Side,
}

impl EngineSchedule {
    pub fn new(program: &Program, workload: &Workload, chip: Chip) -> Result<Self> {
        program.verify()?;
        let nodes = || program.functions.iter().flat_map(Function::nodes);
        let has_constants = workload.optimizer.is_none()
            && nodes().any(|node| matches!(node.op, Op::FakeQuant { .. }));
        let vocabulary = Sharding::of(program, program.classifier);

        let (seq, longest) = (padded(workload.seq), anetrain_mil::Limits::of(chip).axis);
        if seq > longest || workload.tokens() == 0 {
            return Err(Error::Unsupported(format!(
                "this Neural Engine takes rows of 1 to {longest} tokens, not {}; change --seq, \
                 or use --device cpu",
                workload.seq
            )));
        }
        let heads = nodes().filter_map(|node| {
            if let Op::Attention { heads, .. } = node.op { Some(heads.query) } else { None }
        });
        let per_token = vocabulary.shard_rows.max(heads.max().unwrap_or(0) * seq);
        let groups =
            workload.batch.div_ceil((MOST_ROWS.min(MOST_ELEMENTS / per_token) / seq).max(1));

        let mut schedule = Self {
            program: program.clone(),
            ir: match Schedule::of(program, workload) {
                schedule if has_constants => schedule.join(MOST_CONSTANT_PROGRAMS, "int8_part"),
                schedule => schedule.split(),
            },
            workload: *workload,
            geometry: Geometry { sequences: workload.batch.div_ceil(groups), seq },
            groups,
            vocabulary,
            has_constants,
            main: Vec::new(),
            side: Vec::new(),
            kernel_of: HashMap::new(),
            classifier: Classifier::default(),
        };
        (0..schedule.ir.functions.len()).for_each(|index| schedule.add_function(index));
        schedule.add_classifier();
        Ok(schedule)
    }

    /// Whether a step gives the side lane work, which goes on reading the step's operands.
    pub fn uses_side_lane(&self, step: &Step) -> bool {
        step.trains() || step.action == Action::ScoreGrad && self.classifier.weight_grads.is_some()
    }

    /// Whether a parameter exists only as a constant, with no surface of its own.
    pub fn is_compiled_in(&self, id: ParamId) -> bool {
        let is_token_rows = self.program.table_of_rows(id).is_some();
        self.has_constants && !is_table(&self.program, id) && !is_token_rows
    }

    fn add_function(&mut self, index: usize) {
        let Some(call) = self.ir.calls_of(index).next() else { return };
        let lane = if call.trains() { Lane::Side } else { Lane::Main };
        let (function, calls) = (self.ir.functions[index].clone(), self.ir.calls_of(index).count());
        let flops = calls as u64 * function.flops(self.workload.tokens(), self.workload.seq);
        let name = function.name().to_owned();
        let is_forward = self.ir.halves().0.contains(call);
        let work = match is_forward && !self.has_constants && is_residual(&function) {
            true => Work::ResidualBlock(function),
            false => Work::Function(function, Vec::new()),
        };
        let kernel = self.add(&name, work, calls, flops, lane);
        self.kernel_of.insert(index, kernel);
    }

    fn add_classifier(&mut self) {
        let (rows, width) = (self.vocabulary.shard_rows, self.program.width());
        let table = self.program.param(self.program.classifier);
        let training = self.workload.optimizer.is_some();
        let trained = training && table.trainable;
        let flops = 2 * (self.workload.tokens() * table.elements()) as u64;
        let mut add = |name, work, lane| self.add(name, work, self.vocabulary.count(), flops, lane);
        let work = Work::ClassifierForward { rows, width, training };
        let forward = add("classifier_forward", work, Lane::Main);
        let work = Work::ClassifierBackward { rows, width, trained };
        let backward = training.then(|| add("classifier_backward", work, Lane::Main));
        let (name, types) = ("classifier_weight_grads", [rows, width].map(Type::Activation));
        let product = Function::binary(name, types, |a, b| Op::matmul(a, b, [true, false]));
        let weight_grads =
            trained.then(|| add(name, Work::Function(product, Vec::new()), Lane::Side));
        self.classifier = Classifier { forward, backward, weight_grads };
    }

    fn add(&mut self, name: &str, work: Work, calls: usize, flops: u64, lane: Lane) -> usize {
        let is_free = |name: &String| self.main.iter().chain(&self.side).all(|it| it.name != *name);
        let numbered = (2..).map(|number| format!("{name}_{number}"));
        let mut names = std::iter::once(name.to_owned()).chain(numbered);
        let name = names.find(is_free).expect("numbers do not run out");
        let specs = match lane {
            Lane::Main => &mut self.main,
            Lane::Side => &mut self.side,
        };
        let calls = calls * self.groups;
        specs.push(KernelSpec { name, work, geometry: self.geometry, calls, flops });
        specs.len() - 1
    }

    /// The work that stays on the host in every form.
    pub fn host_placement(&self) -> Vec<Placement> {
        let on_host = |name, flops: usize| Placement::new(name, "cpu", self.groups, flops as u64);
        let mut parts =
            vec![on_host("embedding_and_loss", self.workload.tokens() * self.program.width())];
        if self.workload.optimizer.is_some() {
            let trained = self.program.params.iter().filter(|param| param.trainable);
            let elements: usize = trained.map(|param| param.elements()).sum();
            parts.push(on_host("gradient_sums", 4 * self.groups * elements));
        }
        parts
    }
}
