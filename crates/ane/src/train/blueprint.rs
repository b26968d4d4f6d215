//! The recipes of a workload. `plan` counts them and the trainer builds them, so the two cannot
//! drift apart.

use anetrain_ane_sys::Chip;
use anetrain_ir::{
    Call, Derivative, Error, Function, Op, ParamId, Placement, Program, Result, Type, Value,
    Workload,
};

use crate::graph::{MOST_ROWS, padded};
use crate::inline::inline;
use crate::lower::Geometry;
use crate::parameters::{Sharding, is_table};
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
    /// What runs one after another.
    pub chain: Vec<Recipe>,
    /// The weight gradients, which run beside the chain.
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

#[derive(Clone, Copy)]
enum Lane {
    Chain,
    Side,
}

impl Blueprint {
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
            let layer = blueprint.add_layer(index, derivative);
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

    /// Whether a parameter exists only as a constant, with no surface of its own.
    pub fn is_compiled_in(&self, id: ParamId) -> bool {
        let is_token_rows = self.program.table_of_rows(id).is_some();
        self.has_constants && !is_table(&self.program, id) && !is_token_rows
    }

    pub fn layer_of(&self, call: &Call) -> &Layer {
        self.layers[call.function].as_ref().expect("a called function has a layer")
    }

    fn add_layer(&mut self, index: usize, derivative: Derivative) -> Option<Layer> {
        let count = |calls: &[Call]| calls.iter().filter(|call| call.function == index).count();
        let (calls, trained_calls) =
            (count(&self.program.calls), count(&self.program.calls[self.first_trained_call()..]));
        let plain = self.program.functions[index].clone();
        if trained_calls == 0 {
            return (calls > 0).then(|| Layer {
                forward: self.add_function(plain, calls, Lane::Chain),
                backward: None,
            });
        }
        let forward = self.add_function(derivative.forward.clone(), calls, Lane::Chain);
        let (chain, side) = split(&derivative.backward, &format!("{}_weight_grads", plain.name()));
        let chain = self.add_function(chain, trained_calls, Lane::Chain);
        let side = side.map(|side| self.add_function(side, trained_calls, Lane::Side));
        Some(Layer { forward, backward: Some(Backward { derivative, chain, side }) })
    }

    fn add_classifier(&mut self) {
        let (rows, width, shards) =
            (self.vocabulary.shard_rows, self.program.width(), self.vocabulary.count());
        let table = self.program.param(self.program.classifier);
        let training = self.workload.optimizer.is_some();
        let (trained, flops) =
            (training && table.trainable, 2 * (self.workload.tokens() * table.elements()) as u64);
        let mut add = |name: &str, work, lane| self.add(name, work, shards, flops, lane);
        let forward = add(
            "classifier_forward",
            Work::ClassifierForward { rows, width, training },
            Lane::Chain,
        );
        let backward = training.then(|| {
            add(
                "classifier_backward",
                Work::ClassifierBackward { rows, width, trained },
                Lane::Chain,
            )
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
                Lane::Side,
            )
        });
        self.classifier = Classifier { forward, backward, side };
    }

    fn add_function(&mut self, function: Function, calls: usize, lane: Lane) -> usize {
        let flops = calls as u64 * function.flops(self.workload.tokens(), self.workload.seq);
        let name = function.name().to_owned();
        self.add(&name, Work::Function(function, Vec::new()), calls, flops, lane)
    }

    fn add(&mut self, name: &str, work: Work, calls: usize, flops: u64, lane: Lane) -> usize {
        let is_free =
            |name: &String| self.chain.iter().chain(&self.side).all(|recipe| recipe.name != *name);
        let numbered = (2..).map(|number| format!("{name}_{number}"));
        let name = std::iter::once(name.to_owned())
            .chain(numbered)
            .find(is_free)
            .expect("numbers do not run out");
        let recipes = match lane {
            Lane::Chain => &mut self.chain,
            Lane::Side => &mut self.side,
        };
        recipes.push(Recipe {
            name,
            work,
            geometry: self.geometry,
            calls: calls * self.passes,
            flops,
        });
        recipes.len() - 1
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
