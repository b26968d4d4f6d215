//! The kernels and buffers of a workload. `plan` counts them and the trainer makes them, so the
//! two cannot drift apart.

use anetrain_ane_sys::Chip;
use anetrain_ir::{
    Call, Derivative, Error, Function, Op, ParamId, Placement, Program, Result, Type, Value,
    Workload,
};

use crate::graph::{MOST_ROWS, Shape, padded};
use crate::inline::inline;
use crate::lower::{Geometry, port_shape};
use crate::parameters::Sharding;
use crate::recipe::{Recipe, Work};

/// A micro-batch is split so that no tensor of scores or logits has more elements (R16).
const MOST_ELEMENTS: usize = 1 << 28;
/// Layers with their weights compiled in cannot share programs, so they are joined (R10).
const MOST_CONSTANT_PROGRAMS: usize = 32;

pub struct Blueprint {
    pub program: Program,
    pub workload: Workload,
    pub geometry: Geometry,
    /// How many groups of rows a micro-batch runs as.
    pub passes: usize,
    pub vocabulary: Sharding,
    /// If so, the first recipes of `chain` are the calls, with their weights compiled in.
    pub has_constants: bool,
    pub chain: Vec<Recipe>,
    pub side: Vec<Recipe>,
    /// By function. One that nothing calls has none.
    pub layers: Vec<Option<Layer>>,
    pub classifier: Classifier,
}

/// The recipes of one function, as indices into `chain` and `side`.
pub struct Layer {
    pub forward: usize,
    pub backward: Option<Backward>,
}

pub struct Backward {
    pub derivative: Derivative,
    /// Takes the derivative's operands. Gives the hidden state's gradient, then what `side` needs.
    pub chain: usize,
    /// Takes the derivative's operands, then the chain's other results. Gives weight gradients.
    pub side: Option<usize>,
}

#[derive(Default)]
pub struct Classifier {
    pub forward: usize,
    pub backward: Option<usize>,
    pub side: Option<usize>,
}

/// Every buffer that passes between kernels.
pub struct Buffers<B> {
    pub embedded: B,
    /// By call: the forward kernel's results.
    pub forward: Vec<Vec<B>>,
    /// The hidden state's gradient goes round three: one is written, one is read by the chain,
    /// and one is still read on the side.
    pub gradients: Vec<B>,
    /// By recipe of the chain: its other results, in two sets for the same reason.
    pub handed: Vec<[Vec<B>; 2]>,
    /// By recipe of the side: its results.
    pub weight_gradients: Vec<Vec<B>>,
    /// By shard of the vocabulary: the classifier's forward results, and its padding rows.
    pub classified: Vec<Vec<B>>,
    pub padding: Vec<B>,
    pub targets: B,
    pub shares: B,
    pub zeros: B,
}

impl Blueprint {
    pub fn new(program: &Program, workload: &Workload, chip: Chip) -> Result<Self> {
        program.verify()?;
        let nodes = || program.functions.iter().flat_map(Function::nodes);
        let has_constants = workload.optimizer.is_none()
            && nodes().any(|node| matches!(node.op, Op::FakeQuant { .. }));
        let vocabulary = Sharding::new(program.param(program.classifier).ty, MOST_ROWS);

        let (seq, longest) = (padded(workload.seq), anetrain_mil::Limits::of(chip).axis);
        if seq > longest || workload.tokens() == 0 {
            return Err(Error::Unsupported(format!(
                "this Neural Engine takes rows of 1 to {longest} tokens, not {}; change --seq, or use --device cpu",
                workload.seq
            )));
        }
        let heads = nodes().filter_map(|node| {
            if let Op::Attention { heads, .. } = node.op { Some(heads.query) } else { None }
        });
        let per_token = vocabulary.shard_rows.max(heads.max().unwrap_or(0) * seq);
        let passes =
            workload.batch.div_ceil((MOST_ROWS.min(MOST_ELEMENTS / per_token) / seq).max(1));

        let mut blueprint = Self {
            program: if has_constants { joined(program) } else { program.clone() },
            workload: *workload,
            geometry: Geometry { sequences: workload.batch.div_ceil(passes), seq },
            passes,
            vocabulary,
            has_constants,
            chain: Vec::new(),
            side: Vec::new(),
            layers: Vec::new(),
            classifier: Classifier::default(),
        };
        for (index, derivative) in
            blueprint.program.derivatives(workload.recompute).into_iter().enumerate()
        {
            let layer = blueprint.layer(index, derivative);
            blueprint.layers.push(layer);
        }
        blueprint.add_classifier();
        Ok(blueprint)
    }

    /// The first call that the backward pass reaches.
    pub fn first_trained_call(&self) -> usize {
        if self.workload.optimizer.is_some() {
            self.program.first_trained_call()
        } else {
            self.program.calls.len()
        }
    }

    pub fn sharding(&self, id: ParamId) -> Sharding {
        let is_table = id == self.program.embedding || id == self.program.classifier;
        if is_table {
            self.vocabulary
        } else {
            Sharding::new(self.program.param(id).ty, usize::MAX)
        }
    }

    fn layer(&mut self, index: usize, derivative: Derivative) -> Option<Layer> {
        let count = |calls: &[Call]| calls.iter().filter(|call| call.function == index).count();
        let (calls, trained_calls) =
            (count(&self.program.calls), count(&self.program.calls[self.first_trained_call()..]));
        let plain = self.program.functions[index].clone();
        if trained_calls == 0 {
            return (calls > 0).then(|| Layer {
                forward: self.add_function(plain, calls, false),
                backward: None,
            });
        }
        let forward = self.add_function(derivative.forward.clone(), calls, false);
        let (chain, side) = split(&derivative.backward, &format!("{}_weight_grads", plain.name()));
        let chain = self.add_function(chain, trained_calls, false);
        let side = side.map(|side| self.add_function(side, trained_calls, true));
        Some(Layer { forward, backward: Some(Backward { derivative, chain, side }) })
    }

    fn add_classifier(&mut self) {
        let (rows, width, shards) =
            (self.vocabulary.shard_rows, self.program.width(), self.vocabulary.count());
        let table = self.program.param(self.program.classifier);
        let training = self.workload.optimizer.is_some();
        let (trained, flops) =
            (training && table.trainable, 2 * (self.workload.tokens() * table.elements()) as u64);
        let mut add = |name: &str, work, side| self.add(name, work, shards, flops, side);
        let forward =
            add("classifier_forward", Work::ClassifierForward { rows, width, training }, false);
        let backward = training.then(|| {
            add("classifier_backward", Work::ClassifierBackward { rows, width, trained }, false)
        });
        let side = trained.then(|| {
            let mut function =
                Function::new("classifier_weight_grads", &[rows, width].map(Type::Activation));
            let inputs = function.inputs().to_vec();
            let gradient = function
                .push(Op::LinearWeightGrad { dy: inputs[0], x: inputs[1] })
                .expect("any widths fit");
            add(
                function.name(),
                Work::Function(function.extract("", &inputs, &gradient), Vec::new()),
                true,
            )
        });
        self.classifier = Classifier { forward, backward, side };
    }

    fn add_function(&mut self, function: Function, calls: usize, side: bool) -> usize {
        let flops = calls as u64 * function.flops(self.workload.tokens(), self.workload.seq);
        let name = function.name().to_owned();
        self.add(&name, Work::Function(function, Vec::new()), calls, flops, side)
    }

    fn add(&mut self, name: &str, work: Work, calls: usize, flops: u64, side: bool) -> usize {
        let is_free =
            |name: &String| self.chain.iter().chain(&self.side).all(|recipe| recipe.name != *name);
        let numbered = (2..).map(|number| format!("{name}_{number}"));
        let name = std::iter::once(name.to_owned())
            .chain(numbered)
            .find(is_free)
            .expect("numbers do not run out");
        let lane = if side { &mut self.side } else { &mut self.chain };
        lane.push(Recipe {
            name,
            work,
            geometry: self.geometry,
            calls: calls * self.passes,
            flops,
        });
        lane.len() - 1
    }

    /// The work that stays on the host in every form.
    pub fn host_placement(&self) -> Vec<Placement> {
        let on_host = |name: &str, flops: usize| Placement {
            name: name.into(),
            unit: "cpu",
            calls: self.passes,
            flops: flops as u64,
        };
        let mut parts =
            vec![on_host("embedding_and_loss", self.workload.tokens() * self.program.width())];
        if self.workload.optimizer.is_some() {
            let trained = self.program.params.iter().filter(|param| param.trainable);
            parts.push(on_host(
                "gradient_sums",
                4 * self.passes * trained.map(|param| param.elements()).sum::<usize>(),
            ));
        }
        parts
    }

    pub fn buffers<B: Clone>(
        &self,
        mut make: impl FnMut(Shape) -> Result<B>,
    ) -> Result<Buffers<B>> {
        let mut all =
            |shapes: &[Shape]| shapes.iter().map(|&shape| make(shape)).collect::<Result<Vec<B>>>();
        let wide = |width| port_shape(Type::Activation(width), self.geometry);
        let (hidden, logits, row) = (
            wide(self.program.width()),
            wide(self.vocabulary.shard_rows),
            [1, 1, 1, self.geometry.tokens()],
        );
        let is_training = self.workload.optimizer.is_some();

        // Nothing reads the results of an untrained call twice, so calls take turns with two sets.
        let mut shared = std::collections::HashMap::new();
        let mut forward = Vec::new();
        for (index, call) in self.program.calls.iter().enumerate() {
            let recipe =
                self.layers[call.function].as_ref().expect("a called function has a layer").forward;
            let turn = if index + 1 < self.first_trained_call() { index % 2 } else { 2 + index };
            if let std::collections::hash_map::Entry::Vacant(new) = shared.entry((recipe, turn)) {
                new.insert(all(&self.chain[recipe].result_shapes())?);
            }
            forward.push(shared[&(recipe, turn)].clone());
        }
        let backward =
            self.layers.iter().flatten().filter_map(|layer| Some(layer.backward.as_ref()?.chain));
        let mut handed = vec![[Vec::new(), Vec::new()]; self.chain.len()];
        for recipe in backward.chain(self.classifier.backward) {
            let shapes = &self.chain[recipe].result_shapes()[1..];
            handed[recipe] = [all(shapes)?, all(shapes)?];
        }
        let shards = 0..self.vocabulary.count();
        Ok(Buffers {
            forward,
            handed,
            gradients: all(&vec![hidden; if is_training { 3 } else { 0 }])?,
            weight_gradients: self
                .side
                .iter()
                .map(|recipe| all(&recipe.result_shapes()))
                .collect::<Result<_>>()?,
            classified: shards
                .map(|_| all(&self.chain[self.classifier.forward].result_shapes()))
                .collect::<Result<_>>()?,
            padding: all(&vec![[1, logits[1], 1, 1]; self.vocabulary.count()])?,
            embedded: make(hidden)?,
            zeros: make(hidden)?,
            targets: make(logits)?,
            shares: make(row)?,
        })
    }
}

/// Cuts a backward function in two: what the next layer waits for, and the weight gradients.
fn split(backward: &Function, side_name: &str) -> (Function, Option<Function>) {
    let (hidden, weights) = backward.outputs().split_at(1);
    let chain_nodes = backward.nodes_needed(hidden, |_| false);
    let on_chain = |value: Value| {
        backward.ty(value).is_activation()
            && chain_nodes.iter().any(|node| node.results.contains(&value))
    };
    let read =
        backward.nodes_needed(weights, on_chain).into_iter().flat_map(|node| node.op.operands());
    let mut handed: Vec<Value> = read.filter(|&value| on_chain(value)).collect();
    handed.sort();
    handed.dedup();
    let chain = backward.extract(backward.name(), backward.inputs(), &[hidden, &handed].concat());
    let side = backward.extract(side_name, &[backward.inputs(), &handed].concat(), weights);
    (chain, (!weights.is_empty()).then_some(side))
}

/// The same program, with each of a few functions called once.
fn joined(program: &Program) -> Program {
    let length = program.calls.len().div_ceil(MOST_CONSTANT_PROGRAMS);
    let (mut functions, mut calls) = (Vec::new(), Vec::new());
    for (index, group) in program.calls.chunks(length.max(1)).enumerate() {
        let inlined = inline(
            program,
            index * length..index * length + group.len(),
            &format!("int8_part_{index}"),
        );
        let names: Vec<&str> = group.iter().map(|call| call.name.as_str()).collect();
        calls.push(Call { name: names.join(" or "), function: index, params: inlined.params });
        functions.push(inlined.function);
    }
    Program { functions, calls, ..program.clone() }
}
