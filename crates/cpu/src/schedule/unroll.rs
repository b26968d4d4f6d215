//! Inlines the calls of the IR's schedule, with a kernel for each op.

use anetrain_ir::{
    self as ir, Function, Fused, Op, ParamId, Program, Rotation, Schedule, Type, passes,
};

use super::{Action, Home, Kernel, Orientation, Placed, Step, Unrolled, ValueId};
use crate::ops::elementwise::Elementwise;

pub(super) fn unroll(program: &Program, schedule: &Schedule) -> Unrolled {
    let has_kernel = &|op: &Op| kernel(op).is_some();
    let tuned = |function| passes::fuse(&passes::decompose(function, has_kernel), has_kernel);
    let functions: Vec<Function> = schedule.functions.iter().map(tuned).collect();

    let weights =
        program.each_param().map(|(id, param)| Placed { ty: param.ty, home: Home::Weight(id) });
    let unrolled = Unrolled { values: weights.collect(), ..Unrolled::default() };
    let mut unroller = Unroller { unrolled, angles: Vec::new() };
    // By value of the schedule: the unrolled one. A parameter keeps its id.
    let mut renamed: Vec<ValueId> = (0..schedule.types.len()).collect();
    for step in &schedule.steps {
        let operands: Vec<ValueId> = step.operands.iter().map(|&value| renamed[value]).collect();
        let types: Vec<Type> = step.results.iter().map(|&value| schedule.types[value]).collect();
        let (action, phase) = match step.action {
            ir::Action::Call(ref callee) => {
                let results =
                    unroller.inline(&functions[callee.function], operands, &callee.trained);
                step.results.iter().zip(results).for_each(|(&old, new)| renamed[old] = new);
                continue;
            }
            ir::Action::Embed => (
                Action::Compute(Kernel::Embed),
                unroller.unrolled.steps.is_empty().then_some("forward"),
            ),
            ir::Action::Mask(number) => (Action::Compute(Kernel::Mask(number)), None),
            ir::Action::Score => (Action::Score, Some("classifier")),
            ir::Action::ScoreGrad => (Action::ScoreGrad, Some("classifier")),
            ir::Action::EmbedGrad(param) => (Action::AccumulateRows(param), None),
            ir::Action::Finish(param) => (Action::Finish(param), None),
        };
        if let Some(phase) = phase {
            unroller.push(Action::Phase(phase), Vec::new(), &[]);
        }
        let results = unroller.push(action, operands, &types);
        step.results.iter().zip(results).for_each(|(&old, new)| renamed[old] = new);
        if step.action == ir::Action::ScoreGrad {
            unroller.push(Action::Phase("backward"), Vec::new(), &[]);
        }
    }
    unroller.unrolled.pruned()
}

struct Unroller {
    unrolled: Unrolled,
    /// The cosines and sines of each rotation, which all layers share.
    angles: Vec<(Rotation, ValueId)>,
}

impl Unroller {
    fn push(&mut self, action: Action, operands: Vec<ValueId>, types: &[Type]) -> Vec<ValueId> {
        let Unrolled { steps, values, .. } = &mut self.unrolled;
        let results: Vec<ValueId> = (values.len()..values.len() + types.len()).collect();
        values.extend(types.iter().map(|&ty| Placed { ty, home: Home::Arena(0) }));
        steps.push(Step { action, operands, results: results.clone(), workspace: 0 });
        results
    }

    /// Appends the nodes of `function`, whose last outputs are gradients of the `trained`
    /// parameters. Returns its other outputs.
    fn inline(
        &mut self,
        function: &Function,
        inputs: Vec<ValueId>,
        trained: &[ParamId],
    ) -> Vec<ValueId> {
        let (results, gradients) =
            function.outputs().split_at(function.outputs().len() - trained.len());
        let mut pending: Vec<_> = gradients.iter().copied().zip(trained.iter().copied()).collect();
        let mut values = inputs;
        for node in function.nodes() {
            let mut operands: Vec<ValueId> =
                node.op.operands().iter().map(|value| values[value.index()]).collect();
            if let Op::Rope { rotation, .. } = &node.op {
                operands.push(self.angles(rotation));
            }
            let kernel = kernel(&node.op).expect("the function was decomposed");
            // A product that only a gradient needs is written straight to that gradient.
            let gradient = pending.iter().position(|&(value, _)| value == node.results[0]);
            let is_direct = operands.len() == 2 && function.use_count(node.results[0]) == 1;
            let action = match (&kernel, gradient) {
                (&Kernel::Product(orientation), Some(index)) if is_direct => {
                    Action::AccumulateProduct(pending.remove(index).1, orientation)
                }
                _ => Action::Compute(kernel),
            };
            values.extend(self.push(action, operands, &function.types_of(&node.results)));
        }
        for (gradient, param) in pending {
            self.push(Action::Accumulate(param), vec![values[gradient.index()]], &[]);
        }
        results.iter().map(|value| values[value.index()]).collect()
    }

    fn angles(&mut self, rotation: &Rotation) -> ValueId {
        if let Some(&(_, id)) = self.angles.iter().find(|(known, _)| known == rotation) {
            return id;
        }
        let ty = Type::Activation(2 * rotation.pairs());
        let id = self.push(Action::Compute(Kernel::Angles(rotation.clone())), vec![], &[ty])[0];
        self.angles.push((rotation.clone(), id));
        id
    }
}

impl Unrolled {
    /// Drops what nothing reads, such as the gradient of the first trained layer's input.
    fn pruned(mut self) -> Self {
        let mut read = vec![false; self.values.len()];
        self.steps.reverse();
        self.steps.retain_mut(|step| {
            let only_computes = matches!(step.action, Action::Compute(_));
            step.results.retain(|&id| only_computes || read[id]);
            let is_needed = !only_computes || step.results.iter().any(|&id| read[id]);
            step.operands.iter().for_each(|&id| read[id] |= is_needed);
            is_needed
        });
        self.steps.reverse();
        self
    }
}

/// The kernel that takes the op's operands in their order.
fn kernel(op: &Op) -> Option<Kernel> {
    Some(match *op {
        Op::Add(..) => Kernel::Map(Elementwise::Add),
        Op::Mul(..) => Kernel::Map(Elementwise::Mul),
        Op::Scale { factor, .. } => Kernel::Map(Elementwise::Scale(factor)),
        Op::ScaleBy { .. } => Kernel::Map(Elementwise::ScaleBy),
        Op::AddBias { .. } => Kernel::Map(Elementwise::AddBias),
        Op::Glu { .. } => Kernel::Map(Elementwise::Glu),
        Op::FakeQuant { .. } => Kernel::Map(Elementwise::FakeQuant),
        Op::MatMul { transpose_a, transpose_b, .. } => {
            Kernel::Product(Orientation { transpose_a, transpose_b, factor: 1.0 })
        }
        Op::RmsNorm { epsilon, .. } => Kernel::Norm { epsilon },
        Op::RmsNormInputGrad { epsilon, .. } => Kernel::NormInputGrad { epsilon },
        Op::RmsNormGainGrad { epsilon, .. } => Kernel::NormGainGrad { epsilon },
        Op::SumTokens(..) => Kernel::SumTokens,
        Op::Rope { ref rotation, inverse, .. } => {
            Kernel::Rope { head_size: rotation.head_size, inverse }
        }
        Op::Attention { heads, .. } => Kernel::Attention(heads),
        Op::AttentionGrad { heads, .. } => Kernel::AttentionGrad(heads),
        Op::Conv { reversed, .. } => Kernel::Conv { reversed },
        Op::ConvWeightGrad { .. } => Kernel::ConvWeightGrad,
        Op::DeltaRule { heads, .. } => Kernel::DeltaRule(heads),
        Op::DeltaRuleGrad { heads, .. } => Kernel::DeltaRuleGrad(heads),
        Op::Fused { .. } | Op::FusedGrad { .. } => return fused_kernel(op),
    })
}

/// A fused op that is not listed here runs as its decomposition.
fn fused_kernel(op: &Op) -> Option<Kernel> {
    Some(match *op {
        Op::Fused { kind: Fused::Gemm { transpose_a, transpose_b, factor }, .. } => {
            Kernel::Product(Orientation { transpose_a, transpose_b, factor })
        }
        Op::Fused { kind: Fused::RmsNormInputGradPlus { epsilon }, .. } => {
            Kernel::NormInputGrad { epsilon }
        }
        Op::Fused { kind, ref operands } => Kernel::Map(Elementwise::Activate {
            activation: kind.activation()?,
            gated: operands.len() == 2,
        }),
        Op::FusedGrad { kind, .. } => Kernel::ActivationGrad(kind.activation()?),
        _ => return None,
    })
}
