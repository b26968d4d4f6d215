//! Unrolls a program's calls into steps.

use anetrain_ir::{Call, Function, Op, Operand, Program, Rotation, Stage, Type, Unfinished};

use super::{Action, Home, Id, Kernel, Orientation, Schedule, Step, Tensor};
use crate::kernels::elementwise::Map;

pub(super) fn forward(program: &Program) -> Schedule {
    let (mut lowering, mut hidden) = Lowering::embed(program);
    for call in &program.calls {
        hidden = lowering.inline(&program.functions[call.function], inputs(call, hidden))[0];
    }
    lowering.push(Action::Phase("classifier"), vec![], &[]);
    lowering.push(Action::Classify, vec![hidden, program.classifier.0], &[]);
    lowering.schedule
}

pub(super) fn forward_and_backward(program: &Program, recompute: bool) -> Schedule {
    let derivatives = program.derivatives(recompute);
    let (mut lowering, mut hidden) = Lowering::embed(program);
    let mut tape = Vec::new();
    for call in &program.calls {
        let outputs = lowering.inline(&derivatives[call.function].forward, inputs(call, hidden));
        tape.push((inputs(call, std::mem::replace(&mut hidden, outputs[0])), outputs));
    }
    lowering.push(Action::Phase("classifier"), vec![], &[]);
    let mut operands = vec![hidden, program.classifier.0];
    operands.extend(program.token_rows.iter().map(|rows| rows.classifier.0));
    let ty = Type::Activation(program.width());
    let mut gradient = lowering.push(Action::Classify, operands, &[ty])[0];

    lowering.push(Action::Phase("backward"), vec![], &[]);
    let mut unfinished = Unfinished::new(program);
    let mut finish = |lowering: &mut Lowering, stage| {
        for param in unfinished.finish(stage) {
            lowering.push(Action::Finished(param), vec![], &[]);
        }
    };
    finish(&mut lowering, Stage::Classifier);
    let trained = program.calls.iter().zip(tape).enumerate().skip(program.first_trained_call());
    for (index, (call, (inputs, outputs))) in trained.rev() {
        let derivative = &derivatives[call.function];
        let fetch = |operand: &Operand| match *operand {
            Operand::Gradient => gradient,
            Operand::Input(index) => inputs[index],
            Operand::Saved(index) => outputs[index],
        };
        let results =
            lowering.inline(&derivative.backward, derivative.operands.iter().map(fetch).collect());
        gradient = results[0];
        for (input, &result) in derivative.trained.iter().zip(&results[1..]) {
            lowering.push(Action::Accumulate(call.params[input - 1]), vec![result], &[]);
        }
        finish(&mut lowering, Stage::Call(index));
    }
    if let Some(embedding) = program.trained_embedding() {
        lowering.push(Action::AccumulateRows(embedding), vec![gradient], &[]);
    }
    finish(&mut lowering, Stage::Embedding);
    lowering.schedule
}

fn inputs(call: &Call, hidden: Id) -> Vec<Id> {
    std::iter::once(hidden).chain(call.params.iter().map(|param| param.0)).collect()
}

/// The first tensors are the parameters, so that a parameter's id is also its tensor's.
struct Lowering {
    schedule: Schedule,
    angles: Vec<(Rotation, Id)>,
}

impl Lowering {
    /// Begins a pass, and returns the first hidden state.
    fn embed(program: &Program) -> (Self, Id) {
        let weights =
            program.each_param().map(|(id, param)| Tensor { ty: param.ty, home: Home::Weight(id) });
        let schedule = Schedule { tensors: weights.collect(), ..Schedule::default() };
        let mut lowering = Self { schedule, angles: Vec::new() };
        lowering.push(Action::Phase("forward"), vec![], &[]);
        let (table, ty) = (program.embedding.0, Type::Activation(program.width()));
        let hidden = lowering.push(Action::Compute(Kernel::Embed), vec![table], &[ty])[0];
        (lowering, hidden)
    }

    fn push(&mut self, action: Action, operands: Vec<Id>, types: &[Type]) -> Vec<Id> {
        let Schedule { steps, tensors, .. } = &mut self.schedule;
        let results: Vec<Id> = (tensors.len()..tensors.len() + types.len()).collect();
        tensors.extend(types.iter().map(|&ty| Tensor { ty, home: Home::Arena(0) }));
        steps.push(Step { action, operands, results: results.clone(), workspace: 0 });
        results
    }

    /// Appends the nodes of `function`, and returns its outputs.
    fn inline(&mut self, function: &Function, inputs: Vec<Id>) -> Vec<Id> {
        let mut values = inputs;
        for node in function.nodes() {
            let mut operands: Vec<Id> =
                node.op.operands().iter().map(|value| values[value.index()]).collect();
            if let Op::Rope { rotation, .. } = &node.op {
                operands.push(self.angles(rotation));
            }
            let types: Vec<Type> = node.results.iter().map(|&value| function.ty(value)).collect();
            values.extend(self.push(Action::Compute(kernel(&node.op)), operands, &types));
        }
        function.outputs().iter().map(|value| values[value.index()]).collect()
    }

    fn angles(&mut self, rotation: &Rotation) -> Id {
        if let Some(&(_, id)) = self.angles.iter().find(|(known, _)| known == rotation) {
            return id;
        }
        let ty = Type::Activation(rotation.head_size());
        let id = self.push(Action::Compute(Kernel::Angles(rotation.clone())), vec![], &[ty])[0];
        self.angles.push((rotation.clone(), id));
        id
    }
}

/// The kernel that takes the op's operands in their order.
fn kernel(op: &Op) -> Kernel {
    let product = |transpose_a, transpose_b| {
        Kernel::Product(Orientation { transpose_a, transpose_b, factor: 1.0 })
    };
    match *op {
        Op::Add(..) => Kernel::Map(Map::Add),
        Op::Mul(..) => Kernel::Map(Map::Mul),
        Op::Scale { factor, .. } => Kernel::Map(Map::Scale(factor)),
        Op::AddBias { .. } => Kernel::Map(Map::AddBias),
        Op::SwiGlu { .. } => Kernel::Map(Map::SwiGlu),
        Op::FakeQuant { .. } => Kernel::Map(Map::FakeQuant),
        Op::Linear { .. } => product(false, true),
        Op::LinearInputGrad { .. } => product(false, false),
        Op::LinearWeightGrad { .. } => product(true, false),
        Op::MatMul { transpose_a, transpose_b, .. } => product(transpose_a, transpose_b),
        Op::RmsNorm { epsilon, .. } => Kernel::Norm { epsilon },
        Op::RmsNormInputGrad { epsilon, .. } => Kernel::NormInputGrad { epsilon },
        Op::RmsNormGainGrad { epsilon, .. } => Kernel::NormGainGrad { epsilon },
        Op::SumTokens(..) => Kernel::SumTokens,
        Op::Rope { inverse, .. } => Kernel::Rope { inverse },
        Op::Attention { heads, .. } => Kernel::Attention(heads),
        Op::AttentionGrad { heads, .. } => Kernel::AttentionGrad(heads),
        Op::SwiGluGrad { .. } => Kernel::SwiGluGrad,
    }
}
