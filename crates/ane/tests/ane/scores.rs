//! Attention scores that fp16 cannot tell apart.

use std::sync::Arc;

use anetrain_ane::{Ane, AneOptions, Form, core_ml_module};
use anetrain_ane_sim::Simulator;
use anetrain_ane_sys::Chip;
use anetrain_conformance::{
    ADAMW, Case, FP16_TOLERANCE, Llama, random_tokens, read_slot, relative_error,
};
use anetrain_cpu::Cpu;
use anetrain_ir::{Device, Error, Executable, Function, Op, Reference, Slot, Type, Workload};

use crate::deployment::{assert_core_ml_gives_the_right_logits, expected_logits, logits};
use crate::{accumulated, strict};

const SIZE: usize = Llama::ALIGNED.heads.size;

/// A model whose last RoPE pair hardly turns, as at a base of a million. In its first layer, each
/// query and key head has a bias in `pair` that gives scores of about `score`.
fn biased(pair: usize, score: f32) -> Case {
    let mut case = Case::new("biased", Llama { biases: true, ..Llama::ALIGNED }.program());
    let old = &case.program.functions[0];
    let mut attention = Function::new(old.name(), &old.types_of(old.inputs()));
    for node in old.nodes() {
        let mut op = node.op.clone();
        if let Op::Rope { rotation, .. } = &mut op {
            Arc::make_mut(&mut rotation.frequencies)[SIZE / 2 - 1] = 2e-6;
        }
        attention.push(op).unwrap();
    }
    case.program.functions[0] = attention.extract(old.name(), old.inputs(), old.outputs());
    for (id, param) in case.program.each_param() {
        if ["layers.0.attention.q_bias", "layers.0.attention.k_bias"].contains(&&*param.name) {
            let bias = (score * (SIZE as f32).sqrt()).sqrt();
            case.weights[id.0].chunks_mut(SIZE).for_each(|head| head[pair] = bias);
        }
    }
    case
}

fn in_a_slow_pair() -> Case {
    biased(SIZE / 2 - 1, 200.0)
}

fn in_a_fast_pair() -> Case {
    biased(SIZE / 2 - 2, 6000.0)
}

fn lenient(chip: Chip) -> Ane {
    Ane::new(Arc::new(Simulator::new(chip)), AneOptions::default())
}

/// A key bias's gradient is nearly zero, so only the matrices have a relative error.
#[track_caller]
fn assert_right_matrix_gradients(actual: &dyn Executable, case: &Case) {
    let expected = accumulated(&Reference, case).unwrap();
    for (id, param) in case.program.each_param().filter(|(_, it)| matches!(it.ty, Type::Matrix(..)))
    {
        let [actual, expected] = [actual, &*expected]
            .map(|it| read_slot(it, &case.program, Slot::Gradient(id)).unwrap());
        let error = relative_error(&actual, &expected);
        assert!(error < FP16_TOLERANCE, "{} is off by {error}", param.name);
    }
}

#[test]
fn centred_keys_keep_a_bias_in_a_slow_pair_on_the_engine() {
    let case = in_a_slow_pair();
    for (chip, form) in [(Chip::M1, Form::Packed), (Chip::M4, Form::Fused)] {
        assert_right_matrix_gradients(&*accumulated(&strict(chip, form), &case).unwrap(), &case);
    }
    assert_core_ml_gives_the_right_logits(&case, 9);
}

#[test]
fn a_layer_that_is_still_too_coarse_moves_to_the_host_and_a_resume_keeps_it_there() {
    let case = in_a_fast_pair();
    let on_host = |it: &dyn Executable| {
        it.placement().iter().find(|part| part.name == "attention_in_f32").map(|part| part.calls)
    };
    for (chip, recompute) in [(Chip::M1, false), (Chip::M4, true)] {
        let workload = Workload { recompute, ..case.workload(Some(ADAMW)) };
        let load = || lenient(chip).load(&case.program, &workload, &case.weights).unwrap();
        let (mut executable, mut resumed) = (load(), load());
        executable.evaluate(&case.batch(2)).unwrap();
        assert_eq!(on_host(&*executable), None, "an evaluation must not change the training");
        executable.accumulate(&case.batch(1), 1.0, None).unwrap();
        assert_right_matrix_gradients(&*executable, &case);
        let notices = executable.take_notices();
        assert!(
            matches!(&notices[..], [one] if one.contains("scores of layers.0.attention")),
            "{notices:?}"
        );
        resumed.restore_state(&executable.save_state()).unwrap();
        assert_eq!([on_host(&*executable), on_host(&*resumed)], [Some(2); 2]);
    }
}

#[test]
fn strict_and_core_ml_refuse_scores_that_are_too_coarse_or_overflow() {
    // On M1 an overflow can turn into zero, so a check for infinity would not see it.
    for (chip, score) in [(Chip::M4, 1000.0), (Chip::M1, 1e9), (Chip::M4, 1e9)] {
        let case = biased(0, score);
        let error = accumulated(&strict(chip, Form::Fused), &case).err().unwrap();
        let is_named = |why: &str| why.contains("layers.0.attention");
        assert!(
            matches!(&error, Error::Numeric(why) if is_named(why) && why.contains("--strict")),
            "{error}"
        );
        let why = core_ml_module(&case.program, &case.weights, &[1, 2, 3]).unwrap_err().to_string();
        assert!(is_named(&why) && why.contains("Core ML"), "{why}");
    }
}

#[test]
fn generation_is_right_with_either_bias_and_after_a_truncation() {
    for (case, notices) in [(in_a_slow_pair(), 0), (in_a_fast_pair(), 1)] {
        let tokens = random_tokens(41, case.program.vocabulary(), 2);
        let mut decoder = lenient(Chip::M1).load_decoder(&case.program, 50, &case.weights).unwrap();
        logits(&mut *decoder, &case, &[&tokens[..35], &[9, 8, 7]].concat());
        decoder.truncate(0, 35);
        for length in 36..=41 {
            let actual = logits(&mut *decoder, &case, &tokens[length - 1..length]);
            let error = relative_error(&actual, &expected_logits(&case, &tokens[..length]));
            assert!(error < FP16_TOLERANCE, "{error} at {length}");
        }
        assert_eq!(decoder.take_notices().len(), notices);
    }
}

#[test]
fn another_devices_keys_are_centred_or_else_refused() {
    for (case, is_taken) in [(biased(SIZE / 2 - 1, 20.0), true), (in_a_slow_pair(), false)] {
        let tokens = random_tokens(9, case.program.vocabulary(), 2);
        let mut reader = Cpu::new(1).load_decoder(&case.program, 9, &case.weights).unwrap();
        let mut decoder = lenient(Chip::M4).load_decoder(&case.program, 9, &case.weights).unwrap();
        let mut first = vec![0.0; case.program.vocabulary()];
        let adopted =
            decoder.adopt_cache(8, &mut |into| reader.prefill_into(&tokens[..8], &mut first, into));
        assert_eq!(adopted.is_ok(), is_taken);
        let rest = &tokens[decoder.position(0)..];
        let error =
            relative_error(&logits(&mut *decoder, &case, rest), &expected_logits(&case, &tokens));
        assert!(error < FP16_TOLERANCE, "{error}");
    }
}
