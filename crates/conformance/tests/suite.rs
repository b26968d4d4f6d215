//! The suite's own tests: it passes a device that is right, and catches ones that are wrong.

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};

use anetrain_conformance::{F32_TOLERANCE, FP16_TOLERANCE, Suite, cases};
use anetrain_ir::{
    Decoder, Device, Executable, Function, Fused, Op, Plan, Program, Reference, Result, Weights,
    Workload, passes,
};
use strum::VariantNames;

/// The reference, after each op of the program has been through a rewrite.
struct Faulty(fn(Op) -> Op);

impl Faulty {
    fn spoil(&self, program: &Program) -> Program {
        let spoil = |function: &Function| {
            let types: Vec<_> = function.inputs().iter().map(|&input| function.ty(input)).collect();
            let mut spoiled = Function::new(function.name(), &types);
            for node in function.nodes() {
                spoiled.push(self.0(node.op.clone())).unwrap();
            }
            spoiled.extract(function.name(), function.inputs(), function.outputs())
        };
        Program { functions: program.functions.iter().map(spoil).collect(), ..program.clone() }
    }
}

impl Device for Faulty {
    fn name(&self) -> String {
        "faulty".into()
    }

    fn plan(&self, program: &Program, workload: &Workload) -> Result<Plan> {
        Reference.plan(program, workload)
    }

    fn load(
        &self,
        of: &Program,
        work: &Workload,
        from: &dyn Weights,
    ) -> Result<Box<dyn Executable>> {
        Reference.load(&self.spoil(of), work, from)
    }

    fn load_decoder(
        &self,
        of: &Program,
        size: usize,
        from: &dyn Weights,
    ) -> Result<Box<dyn Decoder>> {
        Reference.load_decoder(&self.spoil(of), size, from)
    }
}

/// Each group must notice the fault in `case` even at the loose tolerance, and name the case.
fn assert_caught(case: &str, fault: fn(Op) -> Op) {
    let device = Faulty(fault);
    let suite = Suite::new(&device, FP16_TOLERANCE).only(case);
    for group in [Suite::forward, Suite::gradients, Suite::decoding] {
        let panic = catch_unwind(AssertUnwindSafe(|| group(&suite))).expect_err(case);
        let message = panic.downcast_ref::<String>().unwrap();
        assert!(
            message.contains(&format!("  {case}")) && message.contains("is off by"),
            "{message}"
        );
    }
}

#[test]
fn the_reference_keeps_the_contracts() {
    let suite = Suite::new(&Reference, F32_TOLERANCE);
    suite.evaluation_contract();
    suite.training_contract();
    suite.decoding_contract();
    suite.optimizer();
}

#[test]
fn the_reference_runs_every_case() {
    let suite = Suite::new(&Reference, F32_TOLERANCE);
    suite.recomputed_gradients();
    suite.decoding();
    suite.forward_on_random_shapes(2);
}

/// A new op or fused op with no case fails here.
#[test]
fn the_cases_use_every_op() {
    let mut names = BTreeSet::<&str>::new();
    for derivative in
        cases().iter().flat_map(|case| case.program.derivatives(anetrain_ir::Repeats::CheapOps))
    {
        let written = [derivative.forward, derivative.backward];
        let fused = written.each_ref().map(|function| passes::fuse(function, &|_| true));
        for node in written.iter().chain(&fused).flat_map(Function::nodes) {
            names.insert((&node.op).into());
            if let Op::Fused { kind, .. } = &node.op {
                names.insert(kind.into());
            }
        }
    }
    assert_eq!(names, Op::VARIANTS.iter().chain(Fused::VARIANTS).copied().collect());
}

#[test]
fn rope_that_turns_the_wrong_way_is_caught() {
    assert_caught("rope", |op| match op {
        Op::Rope { x, rotation, inverse } => Op::Rope { x, rotation, inverse: !inverse },
        other => other,
    });
}

#[test]
fn a_norm_that_drops_epsilon_is_caught() {
    assert_caught("rms_norm_large_epsilon", |op| match op {
        Op::RmsNorm { x, gain, .. } => Op::RmsNorm { x, gain, epsilon: 1e-12 },
        other => other,
    });
}

#[test]
fn swapped_keys_and_values_are_caught() {
    assert_caught("attention_grouped", |op| match op {
        Op::Attention { q, k, v, heads } => Op::Attention { q, k: v, v: k, heads },
        other => other,
    });
}

#[test]
fn skipped_quantization_is_caught() {
    for case in ["activations", "clamped", "merged_weight", "product"] {
        assert_caught(&format!("fake_quant_{case}"), |op| match op {
            Op::FakeQuant { x, .. } => Op::Scale { x, factor: 1.0 },
            other => other,
        });
    }
}

/// The reference keeps its weights in f64, which its f32 slots cannot carry.
#[test]
#[should_panic(expected = "a resumed run ends with other weights")]
fn state_that_the_slots_do_not_hold_is_caught() {
    Suite::new(&Reference, F32_TOLERANCE).resumption();
}
