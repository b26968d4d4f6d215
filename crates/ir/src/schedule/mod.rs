//! The order of a whole model's forward and backward pass, which every device follows.

mod passes;

use std::collections::HashMap;

pub use passes::Buffers;

use crate::{
    Call, Function, Op, Operand, ParamId, Placement, Program, Repeats, Skip, Type, Workload,
};

/// A value that passes between steps: an index into [`Schedule::types`]. The parameters come
/// first, so a parameter's id is also its value's.
pub type ValueId = usize;

/// What a step does.
#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// Looks the tokens up in its operand. The embedding is first, and any other tables follow at once.
    Embed,
    /// Makes the dropout mask with this number, for the next call. The backward pass makes it again.
    Mask(usize),
    /// Runs a function.
    Call(Callee),
    /// Finds each target's log-probability from the last hidden state and the classifier. It ends
    /// the forward pass.
    Score,
    /// Starts the backward pass. It takes the same operands, adds to the gradient of
    /// [`Program::trained_classifier`], and gives that of the hidden state.
    ScoreGrad,
    /// Adds each token's row of its operand to this parameter's gradient.
    EmbedGrad(ParamId),
    /// Nothing more will be added to this parameter's gradient.
    Finish(ParamId),
}

/// What an [`Action::Call`] runs, and for which layer.
#[derive(Clone, Debug, PartialEq)]
pub struct Callee {
    /// An index into [`Schedule::functions`].
    pub function: usize,
    /// An index into [`Program::calls`].
    pub call: usize,
    /// Names the layer in messages.
    pub name: String,
    /// The function's last outputs are these parameters' gradients, and are not in `Step::results`.
    pub trained: Vec<ParamId>,
}

/// One action, with the values that it reads and those that it defines.
#[derive(Clone, Debug, PartialEq)]
#[expect(missing_docs, reason = "the comment above describes the fields")]
pub struct Step {
    pub action: Action,
    pub operands: Vec<ValueId>,
    pub results: Vec<ValueId>,
}

impl Step {
    /// Whether the step is a call that adds to parameters' gradients.
    pub fn trains(&self) -> bool {
        self.callee().is_some_and(|callee| !callee.trained.is_empty())
    }

    /// What the step calls, if it is a call.
    pub fn callee(&self) -> Option<&Callee> {
        if let Action::Call(callee) = &self.action { Some(callee) } else { None }
    }
}

/// The steps of one micro-batch, in order.
#[derive(Clone, Debug)]
pub struct Schedule {
    /// Each is compiled once, for all of its calls. One may have none.
    pub functions: Vec<Function>,
    /// The type of every value. Only parameters are not activations.
    pub types: Vec<Type>,
    /// Each comes after those whose results it reads.
    pub steps: Vec<Step>,
}

impl Schedule {
    /// Both passes if the workload trains, and else the forward pass. The program is verified.
    pub fn of(program: &Program, workload: &Workload) -> Self {
        match workload.optimizer {
            Some(_) => Self::training(program, Repeats::all_if(workload.recompute)),
            None => Self::forward(program),
        }
    }

    /// The embedding, each call and the score.
    pub fn forward(program: &Program) -> Self {
        Self::forward_with(program, program.functions.clone(), |function| function)
    }

    /// `replacement` gives the index in `functions` that stands for each of the program's.
    fn forward_with(
        program: &Program,
        functions: Vec<Function>,
        replacement: impl Fn(usize) -> usize,
    ) -> Self {
        let types = program.params.iter().map(|param| param.ty).collect();
        let mut schedule = Self { functions, types, steps: Vec::new() };
        let hidden_type = Type::Activation(program.width());
        let mut hidden = schedule.push(Action::Embed, vec![program.embedding.0], &[hidden_type])[0];
        for table in program.calls.iter().flat_map(Call::tables) {
            let rows = Type::Activation(program.param(table).ty.width());
            schedule.push(Action::Embed, vec![table.0], &[rows]);
        }
        let (mut lookups, mut masks, mut outputs) = (1.., 0.., Vec::<Vec<ValueId>>::new());
        for (index, call) in program.calls.iter().enumerate() {
            let skipped = call.skips.iter().map(|skip| match *skip {
                Skip::Embedding => schedule.steps[0].results[0],
                Skip::Lookup(_) => schedule.steps[lookups.next().expect("no end")].results[0],
                Skip::Output { call, output } => outputs[call][output],
                Skip::Mask { width } => {
                    let mask = Action::Mask(masks.next().expect("no end"));
                    schedule.push(mask, Vec::new(), &[Type::Activation(width)])[0]
                }
            });
            let params = call.params.iter().map(|param| param.0);
            let operands = [hidden].into_iter().chain(params).chain(skipped).collect();
            let (function, name) = (replacement(call.function), call.name.clone());
            let callee = Callee { function, call: index, name, trained: Vec::new() };
            outputs.push(schedule.call(callee, operands));
            hidden = outputs[index][0];
        }
        schedule.push(Action::Score, vec![hidden, program.classifier.0], &[]);
        schedule
    }

    /// The forward pass, and the backward pass as far back as anything trains.
    pub fn training(program: &Program, repeats: Repeats) -> Self {
        let (first, derivatives) = (program.first_trained_call(), program.derivatives(repeats));
        // A function that the backward pass reaches becomes two: its forward, then its backward.
        let (mut functions, mut forward_of) = (Vec::new(), Vec::new());
        for (index, derivative) in derivatives.iter().enumerate() {
            forward_of.push(functions.len());
            match program.calls[first..].iter().any(|call| call.function == index) {
                true => functions.extend([derivative.forward.clone(), derivative.backward.clone()]),
                false => functions.push(program.functions[index].clone()),
            }
        }
        let mut schedule = Self::forward_with(program, functions, |function| forward_of[function]);
        let (forward, first_call) = (schedule.steps.clone(), schedule.first_call());
        let call_steps = schedule.forward_calls();
        let last_additions = last_additions(program, &forward);
        let finish = |schedule: &mut Self, step: usize| {
            for &param in last_additions[step].iter().rev() {
                schedule.push(Action::Finish(param), Vec::new(), &[]);
            }
        };

        let scored = forward[forward.len() - 1].operands.clone();
        let (hidden, hidden_type) = (scored[0], schedule.types[scored[0]]);
        let gradient = schedule.push(Action::ScoreGrad, scored, &[hidden_type])[0];
        let mut gradients = HashMap::from([(hidden, gradient)]);
        finish(&mut schedule, forward.len() - 1);

        for (index, call) in program.calls.iter().enumerate().skip(first).rev() {
            let Step { operands: inputs, results: outputs, .. } = &forward[call_steps[index]];
            let derivative = &derivatives[call.function];
            let fetch = |operand: &Operand| match *operand {
                Operand::Gradient(output) => gradients[&outputs[output]],
                Operand::Input(input) => match forward
                    .iter()
                    .find(|step| step.results == [inputs[input]])
                {
                    Some(Step { action: mask @ Action::Mask(_), .. }) => {
                        schedule.push(mask.clone(), Vec::new(), &[schedule.types[inputs[input]]])[0]
                    }
                    _ => inputs[input],
                },
                Operand::Saved(output) => outputs[output],
            };
            let operands = derivative.operands.iter().map(fetch).collect();
            let differentiated = derivative.gradient_of.iter().map(|&input| inputs[input]);
            let (activations, params): (Vec<ValueId>, Vec<ValueId>) =
                differentiated.partition(|&value| schedule.types[value].is_activation());
            let (function, name) = (forward_of[call.function] + 1, call.name.clone());
            let trained = params.into_iter().map(ParamId).collect();
            let callee = Callee { function, call: index, name, trained };
            let results = schedule.call(callee.clone(), operands);
            for (value, gradient) in activations.into_iter().zip(results) {
                let earlier = gradients.get(&value).copied();
                let sum =
                    earlier.map_or(gradient, |earlier| schedule.add(&callee, [earlier, gradient]));
                gradients.insert(value, sum);
            }
            finish(&mut schedule, call_steps[index]);
        }

        for (index, lookup) in forward[..first_call].iter().enumerate().skip(1).rev() {
            let table = ParamId(lookup.operands[0]);
            if program.param(table).trainable {
                schedule.push(Action::EmbedGrad(table), vec![gradients[&lookup.results[0]]], &[]);
            }
            finish(&mut schedule, index);
        }

        if let Some(embedding) = program.trained_embedding() {
            let gradient = gradients[&forward[0].results[0]];
            schedule.push(Action::EmbedGrad(embedding), vec![gradient], &[]);
        }
        finish(&mut schedule, 0);
        schedule
    }

    fn push(&mut self, action: Action, operands: Vec<ValueId>, types: &[Type]) -> Vec<ValueId> {
        let results: Vec<ValueId> = (self.types.len()..).take(types.len()).collect();
        self.types.extend(types);
        self.steps.push(Step { action, operands, results: results.clone() });
        results
    }

    fn call(&mut self, callee: Callee, operands: Vec<ValueId>) -> Vec<ValueId> {
        let function = &self.functions[callee.function];
        let types = function.types_of(function.outputs());
        let results = types.len() - callee.trained.len();
        self.push(Action::Call(callee), operands, &types[..results])
    }

    /// Sums two gradients of a value that several layers read, after the layer `of`.
    fn add(&mut self, of: &Callee, terms: [ValueId; 2]) -> ValueId {
        let add = Function::binary("add_gradients", terms.map(|term| self.types[term]), Op::Add);
        let function = self.functions.iter().position(|known| *known == add).unwrap_or_else(|| {
            self.functions.push(add);
            self.functions.len() - 1
        });
        self.call(Callee { function, trained: Vec::new(), ..of.clone() }, terms.into())[0]
    }

    /// The index of the first step after the lookups.
    pub fn first_call(&self) -> usize {
        self.steps.iter().take_while(|step| step.action == Action::Embed).count()
    }

    /// By call of the program: the index of its step in the forward pass.
    pub fn forward_calls(&self) -> Vec<usize> {
        let steps = self.halves().0.iter().enumerate();
        steps.filter(|(_, step)| step.callee().is_some()).map(|(index, _)| index).collect()
    }

    /// The steps of the forward pass, and those of the backward pass.
    pub fn halves(&self) -> (&[Step], &[Step]) {
        let score = self.steps.iter().position(|step| step.action == Action::Score);
        self.steps.split_at(score.expect("every schedule has a score") + 1)
    }

    /// The steps that call a function.
    pub fn calls_of(&self, function: usize) -> impl Iterator<Item = &Step> {
        self.steps
            .iter()
            .filter(move |step| step.callee().is_some_and(|it| it.function == function))
    }

    /// The work of each function and of the classifier, for a device that runs it all on `unit`.
    pub fn placement(
        &self,
        program: &Program,
        unit: &'static str,
        batch: usize,
        seq: usize,
    ) -> Vec<Placement> {
        let part = |name: &str, calls, flops: u64| {
            Placement::new(name, unit, calls, flops.saturating_mul(calls as u64))
        };
        let layers = self.functions.iter().enumerate().map(|(index, function)| {
            part(function.name(), self.calls_of(index).count(), function.flops(batch * seq, seq))
        });
        let table = program.param(program.classifier);
        let products = if self.halves().1.is_empty() { 1 } else { 2 + u64::from(table.trainable) };
        let flops = (2 * products * (batch * seq) as u64).saturating_mul(table.elements() as u64);
        layers.filter(|part| part.calls > 0).chain([part("classifier", 1, flops)]).collect()
    }
}

/// For each forward step, the trained parameters that it is the first to read. Its backward step
/// is then the last to add to their gradients.
fn last_additions(program: &Program, forward: &[Step]) -> Vec<Vec<ParamId>> {
    // No step lists the classifier's token rows as an operand, so they default to the last, `Score`.
    let mut first_reader = vec![forward.len() - 1; program.params.len()];
    for (index, step) in forward.iter().enumerate().rev() {
        let params = step.operands.iter().filter(|&&value| value < program.params.len());
        params.for_each(|&param| first_reader[param] = index);
    }
    if let Some(embedding) = program.trained_embedding() {
        first_reader[embedding.0] = 0;
    }
    let mut by_step = vec![Vec::new(); forward.len()];
    for (id, _) in program.each_param().filter(|(_, param)| param.trainable) {
        by_step[first_reader[id.0]].push(id);
    }
    by_step
}
