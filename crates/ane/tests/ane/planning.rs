//! What `plan` promises is what a step does, and a long run uses no more.

use std::sync::Arc;

use anetrain_ane::{Ane, AneOptions, Form, WeightGrads};
use anetrain_ane_sim::Simulator;
use anetrain_ane_sys::Chip;
use anetrain_conformance::{ADAMW, Case, Llama};
use anetrain_ir::{Device, Heads, Placement, Plan, Update, Workload};
use anetrain_mil::Data;
use anetrain_mil::graph::{Binary, Op, Reduction};

use crate::{accumulated, assert_right_gradients, strict};

const STORIES_110M: Llama = Llama {
    vocabulary: 32000,
    width: 768,
    hidden: 2048,
    layers: 12,
    heads: Heads::new(12, 12, 64),
    tied: true,
    ..Llama::ALIGNED
};

fn plan(chip: Chip, form: Form, llama: Llama, batch: usize) -> Plan {
    let workload = Workload { batch, seq: 256, optimizer: Some(ADAMW), recompute: false };
    strict(chip, form).plan(&llama.program(), &workload).unwrap()
}

fn on_engine(plan: &Plan) -> impl Iterator<Item = &Placement> {
    plan.placement.iter().filter(|part| part.unit == "ane")
}

fn flop_share(plan: &Plan) -> f64 {
    on_engine(plan).map(|part| part.flops).sum::<u64>() as f64
        / plan.placement.iter().map(|part| part.flops).sum::<u64>() as f64
}

#[test]
fn stories_110m_takes_few_programs_few_calls_and_no_copies() {
    let plan = plan(Chip::M4, Form::Fused, STORIES_110M, 8);
    assert_eq!((on_engine(&plan).count(), on_engine(&plan).map(|part| part.calls).sum()), (18, 99));
    assert_eq!(plan.host_activation_bytes, 0);
    assert!(flop_share(&plan) > 0.99);
}

#[test]
fn a_large_vocabulary_and_a_long_batch_fit_an_m1() {
    let llama = Llama { vocabulary: 151_936, head_norms: true, ..STORIES_110M };
    for form in [Form::Fused, Form::Plain, Form::Packed] {
        let plan = plan(Chip::M1, form, llama, 100);
        assert!(flop_share(&plan) > 0.99, "{form}");
        assert!(on_engine(&plan).count() <= 50, "{form}");
    }
}

#[test]
fn a_split_vocabulary_and_a_split_batch_keep_their_gradients() {
    let small = Llama {
        width: 4,
        hidden: 4,
        layers: 1,
        heads: Heads::new(1, 1, 4),
        tied: true,
        ..Llama::ODD
    };
    let wide = Case::new("two shards", Llama { vocabulary: 16_400, ..small }.program());
    let long = Case::new("two passes", small.program()).shaped(513, 3);
    for case in [wide, long] {
        assert_right_gradients(
            &*accumulated(&strict(Chip::M1, Form::Fused), &case).unwrap(),
            &case,
        );
    }
}

#[test]
fn the_plan_counts_the_programs_calls_and_surfaces_of_a_real_step() {
    let case = Case::new("odd", Llama::ODD.program());
    let choices = [
        (Form::Fused, WeightGrads::Auto),
        (Form::Fused, WeightGrads::Cpu),
        (Form::Plain, WeightGrads::Ane),
        (Form::Packed, WeightGrads::Ane),
    ];
    for (form, weight_grads) in choices {
        let simulator = Simulator::new(Chip::M4);
        let device = Ane::new(
            Arc::new(simulator.clone()),
            AneOptions { form, weight_grads, ..AneOptions::default() },
        );
        let plan = device.plan(&case.program, &case.workload(Some(ADAMW))).unwrap();
        assert_eq!(simulator.counters(), Default::default());

        // The first pass repeats calls while it finds its scales.
        let mut executable = accumulated(&device, &case).unwrap();
        assert_right_gradients(&*executable, &case);
        let before = simulator.counters();
        executable.accumulate(&case.batch(1), 1.0, None).unwrap();
        assert_eq!(
            simulator.counters().evaluations - before.evaluations,
            on_engine(&plan).map(|part| part.calls).sum::<usize>()
        );
        assert_eq!([before.compiles, plan.sources.len()], [on_engine(&plan).count(); 2]);
        assert_eq!(executable.placement(), plan.placement);
        assert_eq!(plan.host_activation_bytes == 0, form == Form::Fused);

        let in_surfaces =
            |(purpose, _): &&(&str, u64)| ["fp16 weights", "activations"].contains(purpose);
        assert_eq!(
            plan.memory.iter().filter(in_surfaces).map(|(_, bytes)| bytes).sum::<u64>(),
            before.surface_bytes as u64
        );
    }
}

#[test]
fn two_thousand_steps_compile_nothing_and_leak_nothing() {
    let case = Case::new("small", Llama { layers: 1, ..Llama::ALIGNED }.program()).shaped(1, 8);
    let simulator = Simulator::new(Chip::M1);
    let mut executable =
        accumulated(&Ane::new(Arc::new(simulator.clone()), AneOptions::default()), &case).unwrap();
    let start = simulator.counters();
    let mut losses = Vec::new();
    for step in 1..=2000 {
        losses.push(executable.accumulate(&case.batch(step % 4), 0.125, None).unwrap());
        executable
            .update(&Update { step, learning_rate: 1e-3, weight_decay: 0.1, gradient_scale: 1.0 })
            .unwrap();
    }
    assert!(losses[1996] < 0.2 * losses[0], "{} to {}", losses[0], losses[1996]);
    let end = simulator.counters();
    assert_eq!(anetrain_ane_sim::Counters { evaluations: start.evaluations, ..end }, start);
    drop(executable);
    assert_eq!((simulator.counters().loaded_programs, simulator.counters().live_surfaces), (0, 0));
}

#[test]
fn a_resumed_run_keeps_the_place_of_its_weight_gradients() {
    let case = Case::new("odd", Llama::ODD.program());
    let load = |weight_grads| {
        let device = Ane::new(
            Arc::new(Simulator::new(Chip::M4)),
            AneOptions { weight_grads, ..AneOptions::default() },
        );
        device.load(&case.program, &case.workload(Some(ADAMW)), &case.weights).unwrap()
    };
    let (on_cpu, mut resumed) = (load(WeightGrads::Cpu), load(WeightGrads::Auto));
    assert_ne!(resumed.placement(), on_cpu.placement());
    resumed.restore_state(&on_cpu.save_state()).unwrap();
    assert_eq!(resumed.placement(), on_cpu.placement());
    resumed.accumulate(&case.batch(1), 1.0, None).unwrap();
    assert_right_gradients(&*resumed, &case);
}

#[test]
fn runs_on_every_thread_of_the_global_pool_all_finish() {
    let case = Case::new("wide", Llama { vocabulary: 2048, ..Llama::ALIGNED }.program());
    let norms = rayon::broadcast(|_| {
        accumulated(&strict(Chip::M4, Form::Fused), &case).unwrap().gradient_norm().unwrap()
    });
    assert!(norms.iter().all(|&norm| norm > 0.0 && norm == norms[0]));
}

#[test]
fn the_last_form_has_one_input_one_output_and_only_ops_on_record() {
    let llama = Llama { head_norms: true, biases: true, ..STORIES_110M };
    for (name, text) in plan(Chip::M1, Form::Packed, llama, 2).sources {
        let graph = anetrain_mil::resolve(&anetrain_mil::parse(&text).unwrap()).unwrap();
        assert_eq!([graph.inputs.len(), graph.outputs.len()], [1, 1], "{name}");
        for (_, node) in graph.nodes() {
            let is_on_record = match &node.op {
                Op::Matmul { x, y, .. } => graph.shape(*x)[..2] == graph.shape(*y)[..2],
                Op::Binary { function: Binary::Pow, y, .. } => {
                    graph.data(*y) == Some(&Data::Floats(vec![-0.5]))
                }
                Op::Reduce { function, reduced, .. } => {
                    *function == Reduction::Sum && !reduced[0] && !reduced[2]
                }
                Op::Binary { function, .. } => {
                    matches!(function, Binary::Add | Binary::Sub | Binary::Mul)
                }
                Op::Concat { axis, .. } => *axis == 1,
                op => matches!(
                    op,
                    Op::Softmax { .. }
                        | Op::Reshape { .. }
                        | Op::Transpose { .. }
                        | Op::Slice { .. }
                ),
            };
            assert!(is_on_record, "{name} has {:?}", node.op);
        }
    }
}
