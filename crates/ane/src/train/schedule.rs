//! The IR's schedule for a workload, with a kernel for each function. `plan` counts these kernels
//! and the trainer builds them, so the two cannot drift apart.

use std::collections::{BTreeMap, HashMap};

use anetrain_ane_sys::Chip;
use anetrain_ir::{
    Action, Buffers, Error, Function, Op, ParamId, Placement, Program, Result, Schedule, Step,
    Type, Workload,
};
use serde::{Deserialize, Serialize};

use super::saving;
use crate::engine::Engine;
use crate::form::Form;
use crate::graph::{FULL_RATE_DEPTH, MOST_ROWS, padded};
use crate::kernel_spec::{KernelSpec, Work};
use crate::lower::{
    FunctionWork, Geometry, LARGEST_LOGIT_CAP, Rewrites, Shard, Tiling, is_residual,
};
use crate::sharding::{Sharding, is_table};

/// Layers with their weights compiled in cannot share programs, so they are joined (R10).
const MOST_CONSTANT_PROGRAMS: usize = 32;
/// The classifier is also compiled for these fractions of a call's tokens, for batches in which most
/// have no target.
const NARROW_CLASSIFIERS: [usize; 2] = [2, 4];
/// Under this many tokens, a product waits for its weights, so fewer would save nothing.
const FEWEST_CLASSIFIED: usize = 128;

/// How a micro-batch is presented to the engine. It changes the speed and the rounding, so a run
/// saves it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CallShape {
    /// The most rows in one call.
    pub sequences: usize,
    /// By kernel name. A kernel that is not listed has none.
    pub rewrites: BTreeMap<String, Rewrites>,
    /// The backward functions of the schedule that are given attention's weights, and in which tiles.
    #[serde(default)]
    pub saved_weights: BTreeMap<usize, Tiling>,
}

#[derive(Clone)]
pub struct EngineSchedule {
    pub program: Program,
    pub workload: Workload,
    /// Each layer's weight gradients are a step of their own, and steps have their saved tensors.
    pub ir: Schedule,
    /// Which activations share a buffer.
    pub placed: Buffers,
    pub shape: CallShape,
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
    /// The first takes all of a group's tokens, and each later one fewer.
    pub classifiers: Vec<Classifier>,
    chip: Chip,
}

/// The classifier's kernels for some number of tokens. Each runs once for every shard of the vocabulary.
#[derive(Clone)]
pub struct Classifier {
    pub tokens: usize,
    /// These two are indices into `main`. The last shard has a forward kernel of its own if it has padding.
    pub forward_by_shard: Vec<usize>,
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
    pub fn new(
        engine: &Engine,
        program: &Program,
        workload: &Workload,
        shape: CallShape,
    ) -> Result<Self> {
        program.verify()?;
        let mut nodes = program.functions.iter().flat_map(Function::nodes);
        let has_constants = workload.optimizer.is_none()
            && nodes.any(|node| matches!(node.op, Op::FakeQuant { .. }));

        let chip = engine.info.chip;
        let (seq, longest) = (padded(workload.seq), anetrain_mil::Limits::of(chip).axis);
        if seq > longest || workload.tokens() == 0 {
            return Err(Error::Unsupported(format!(
                "this Neural Engine takes rows of 1 to {longest} tokens, not {}; change --seq, \
                 or use --device cpu",
                workload.seq
            )));
        }
        if let Some(cap) = program.logit_cap.filter(|&cap| cap > LARGEST_LOGIT_CAP) {
            return Err(Error::Unsupported(format!(
                "the Neural Engine takes a cap on logits of up to {LARGEST_LOGIT_CAP}, not {cap}; use --device cpu"
            )));
        }
        let groups = workload.batch.div_ceil(shape.sequences.min(MOST_ROWS / seq).max(1));

        let mut ir = match Schedule::of(program, workload) {
            schedule if has_constants => schedule.join(MOST_CONSTANT_PROGRAMS, "int8_part"),
            schedule => schedule.split(),
        };
        let work_of = |(index, function): (usize, &Function)| {
            let is_forward = ir.calls_of(index).any(|step| ir.halves().0.contains(step));
            let has_remainder = is_forward && !has_constants && is_residual(function);
            FunctionWork { has_remainder, ..FunctionWork::new(function.clone(), Vec::new()) }
        };
        let mut works: Vec<FunctionWork> = ir.functions.iter().enumerate().map(work_of).collect();
        let in_use = if workload.optimizer.is_some() && !workload.recompute {
            saving::save(&mut ir, &mut works, &shape, seq);
            saving::prune(&ir, &mut works, seq)
        } else {
            ir.clone()
        };
        let trains_classifier = program.param(program.classifier).trainable;
        // A job of the side lane goes on reading its step's operands.
        let uses_side_lane =
            |step: &Step| step.trains() || step.action == Action::ScoreGrad && trains_classifier;

        let mut schedule = Self {
            program: program.clone(),
            workload: *workload,
            ir,
            placed: in_use.place(uses_side_lane),
            shape,
            geometry: Geometry { sequences: workload.batch.div_ceil(groups), seq },
            groups,
            vocabulary: Sharding::of(program, program.classifier, FULL_RATE_DEPTH),
            has_constants,
            main: Vec::new(),
            side: Vec::new(),
            kernel_of: HashMap::new(),
            classifiers: Vec::new(),
            chip,
        };
        works.into_iter().enumerate().for_each(|(index, work)| schedule.add_function(index, work));
        schedule.add_classifier(schedule.geometry);
        // The later forms take several programs for each kernel, and have none to spare (R10).
        for fraction in
            NARROW_CLASSIFIERS.into_iter().filter(|_| engine.options.form == Form::Fused)
        {
            let seq = padded(schedule.geometry.tokens() / fraction);
            if seq >= FEWEST_CLASSIFIED {
                schedule.add_classifier(Geometry { sequences: 1, seq });
            }
        }
        Ok(schedule)
    }

    pub fn kernels(&self) -> impl Iterator<Item = &KernelSpec> {
        self.main.iter().chain(&self.side)
    }

    /// Whether the kernel with this index among [`EngineSchedule::kernels`] belongs to the forward pass.
    pub fn is_forward(&self, kernel: usize) -> bool {
        let mut callees = self.ir.halves().0.iter().filter_map(Step::callee);
        callees.any(|callee| self.kernel_of[&callee.function] == kernel)
            || self
                .main
                .get(kernel)
                .is_some_and(|it| matches!(it.work, Work::ClassifierForward { .. }))
    }

    /// Whether a parameter exists only as a constant, with no surface of its own.
    pub fn is_compiled_in(&self, id: ParamId) -> bool {
        let is_token_rows = self.program.table_of_rows(id).is_some();
        self.has_constants && !is_table(&self.program, id) && !is_token_rows
    }

    pub fn sharding(&self, id: ParamId) -> Sharding {
        Sharding::of(&self.program, id, FULL_RATE_DEPTH)
    }

    fn add_function(&mut self, index: usize, work: FunctionWork) {
        let Some(call) = self.ir.calls_of(index).next() else { return };
        let lane = if call.trains() { Lane::Side } else { Lane::Main };
        let calls = self.ir.calls_of(index).count();
        let flops = calls as u64 * work.function.flops(self.workload.tokens(), self.workload.seq);
        let spec =
            KernelSpec::alone(work.function.name().to_owned(), Work::Function(work), self.geometry);
        let kernel = self.add(KernelSpec { calls, flops, ..spec }, lane);
        self.kernel_of.insert(index, kernel);
    }

    fn add_classifier(&mut self, geometry: Geometry) {
        let (vocabulary, is_full) = (self.vocabulary, self.classifiers.is_empty());
        let shard = Shard {
            rows: vocabulary.shard_rows,
            width: self.program.width(),
            logit_cap: self.program.logit_cap,
        };
        let training = self.workload.optimizer.is_some();
        let trained = training && self.program.param(self.program.classifier).trainable;
        let flops_of_word = 2 * (self.workload.tokens() * shard.width) as u64;
        let mut add = |name: &str, work, shards: usize, words: usize, lane| {
            let (suffix, calls, flops) = match is_full {
                true => (String::new(), shards, flops_of_word * words as u64),
                false => (format!("_of_{}", geometry.tokens()), 0, 0),
            };
            let spec = KernelSpec::alone(format!("classifier_{name}{suffix}"), work, geometry);
            self.add(KernelSpec { calls, flops, ..spec }, lane)
        };

        let words: Vec<usize> =
            (0..vocabulary.count()).map(|it| vocabulary.rows_of(it).len()).collect();
        let mut forward_by_shard = Vec::new();
        for (alike, name) in words.chunk_by(usize::eq).zip(["forward", "forward_last"]) {
            let work = Work::ClassifierForward { shard, words: alike[0], training };
            let kernel = add(name, work, alike.len(), alike.iter().sum(), Lane::Main);
            forward_by_shard.extend(alike.iter().map(|_| kernel));
        }
        let mut add_for_all =
            |name, work, lane| add(name, work, words.len(), vocabulary.rows, lane);
        let work = Work::ClassifierBackward { shard, trained };
        let backward = training.then(|| add_for_all("backward", work, Lane::Main));
        let types = [shard.rows, shard.width].map(Type::Activation);
        let product = Function::binary("classifier_weight_grads", types, |a, b| {
            Op::matmul(a, b, [true, false])
        });
        let work = Work::function(product, Vec::new());
        let weight_grads = trained.then(|| add_for_all("weight_grads", work, Lane::Side));
        let tokens = geometry.tokens();
        self.classifiers.push(Classifier { tokens, forward_by_shard, backward, weight_grads });
    }

    /// `spec` has the calls of one group.
    fn add(&mut self, spec: KernelSpec, lane: Lane) -> usize {
        let is_free = |name: &String| self.kernels().all(|it| it.name != *name);
        let numbered = (2..).map(|number| format!("{}_{number}", spec.name));
        let mut names = std::iter::once(spec.name.clone()).chain(numbered);
        let name = names.find(is_free).expect("numbers do not run out");
        let mut rewrites = self.shape.rewrites.get(&name).copied().unwrap_or_default();
        rewrites.unraised_weights = self.chip > Chip::M1;
        let specs = match lane {
            Lane::Main => &mut self.main,
            Lane::Side => &mut self.side,
        };
        specs.push(KernelSpec { name, rewrites, calls: spec.calls * self.groups, ..spec });
        specs.len() - 1
    }

    /// The elements of all parameters that train.
    pub fn trained_elements(&self) -> usize {
        let trained = self.program.params.iter().filter(|param| param.trainable);
        trained.filter(|_| self.workload.optimizer.is_some()).map(|param| param.elements()).sum()
    }

    /// The work that stays on the host in every form.
    pub fn host_placement(&self) -> Vec<Placement> {
        let on_host = |name, flops: usize| Placement::new(name, "cpu", self.groups, flops as u64);
        let mut parts =
            vec![on_host("embedding_and_loss", self.workload.tokens() * self.program.width())];
        if self.workload.optimizer.is_some() {
            parts.push(on_host("gradient_sums", 4 * self.groups * self.trained_elements()));
        }
        parts
    }
}
