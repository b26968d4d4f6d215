//! Programs with their weights compiled in: decoding, int8 evaluation and Core ML's.

use std::sync::{Arc, Mutex};

use anetrain_ane::{Ane, AneOptions, core_ml_module};
use anetrain_ane_sim::Simulator;
use anetrain_ane_sys::{Chip, Driver, Port};
use anetrain_conformance::{
    Case, FP16_TOLERANCE, Llama, cases, random_tokens, read_slot, relative_error,
};
use anetrain_cpu::Cpu;
use anetrain_ir::{Decoder, Device, Error, Op, Param, ParamId, Reference, Slot, Type};
use anetrain_mil_eval::{read_port, write_port};

/// A device, its simulator, and the text of every program that it has compiled.
fn watched() -> (Ane, Simulator, Arc<Mutex<Vec<String>>>) {
    let (driver, simulator, texts) = crate::recording_driver();
    (
        Ane::new(Arc::new(driver), AneOptions { strict: true, ..AneOptions::default() }),
        simulator,
        texts,
    )
}

pub fn logits(decoder: &mut dyn Decoder, case: &Case, tokens: &[u32]) -> Vec<f32> {
    let mut logits = vec![0.0; case.program.vocabulary()];
    decoder.feed(tokens, &mut logits).unwrap();
    logits
}

pub fn expected_logits(case: &Case, tokens: &[u32]) -> Vec<f32> {
    logits(
        &mut *Reference.load_decoder(&case.program, tokens.len(), &case.weights).unwrap(),
        case,
        tokens,
    )
}

#[test]
fn decoding_compiles_weights_in_while_programs_are_few_and_nothing_later() {
    for (layers, has_constants, programs) in [(2, true, 6), (50, false, 6)] {
        let case = Case::new("deep", Llama { layers, ..Llama::ALIGNED }.program());
        let (device, simulator, texts) = watched();
        let mut decoder = device.load_decoder(&case.program, 200, &case.weights).unwrap();
        logits(&mut *decoder, &case, &random_tokens(130, 128, 1));
        assert_eq!(simulator.counters().compiles, programs);
        assert_eq!(texts.lock().unwrap().iter().any(|text| text.contains("conv(")), has_constants);
    }
}

#[test]
fn decoding_continues_from_another_devices_cache() {
    let case = Case::new("odd", Llama::ODD.program());
    let tokens = random_tokens(141, case.program.vocabulary(), 2);
    let mut reader = Cpu::new(1).load_decoder(&case.program, 141, &case.weights).unwrap();
    let mut decoder = watched().0.load_decoder(&case.program, 141, &case.weights).unwrap();
    let mut first = vec![0.0; case.program.vocabulary()];
    decoder
        .adopt_cache(140, &mut |caches| reader.prefill_into(&tokens[..140], &mut first, caches))
        .unwrap();
    let error = relative_error(
        &logits(&mut *decoder, &case, &tokens[140..]),
        &expected_logits(&case, &tokens),
    );
    assert!(error < FP16_TOLERANCE, "{error}");
}

#[test]
fn a_refused_cache_leaves_the_decoder_fit_for_the_next_prompt() {
    let case = Case::new("odd", Llama::ODD.program());
    let mut decoder = watched().0.load_decoder(&case.program, 8, &case.weights).unwrap();
    let refused = decoder.adopt_cache(8, &mut |caches| {
        caches[0].values[7] = half::f16::INFINITY.to_bits();
        Ok(())
    });
    assert!(matches!(refused, Err(Error::Numeric(_))));

    let error =
        relative_error(&logits(&mut *decoder, &case, &[1, 2]), &expected_logits(&case, &[1, 2]));
    assert!(error < FP16_TOLERANCE, "{error}");
}

#[test]
fn a_token_whose_values_overflow_leaves_the_decoder_fit_for_the_next_prompt() {
    let mut case = Case::new("outlier", Llama { layers: 1, ..Llama::ALIGNED }.program());
    // Only token 0 has a first channel, and the values weigh that one heavily.
    for (id, param) in case.program.each_param() {
        let weights = &mut case.weights[id.0];
        let first_column = weights.iter_mut().step_by(Llama::ALIGNED.width);
        match param.name.as_str() {
            "embedding" => {
                first_column.for_each(|x| *x = 0.0);
                weights[0] = 50.0;
            }
            name if name.ends_with("attention.v") => first_column.for_each(|x| *x = 300.0),
            name if name.ends_with("attention.gain") => weights[0] = 100.0,
            _ => {}
        }
    }
    let mut decoder = watched().0.load_decoder(&case.program, 8, &case.weights).unwrap();
    let refused = decoder.feed(&[1, 2, 0], &mut vec![0.0; case.program.vocabulary()]);
    assert!(matches!(&refused, Err(Error::Numeric(why)) if why.contains("cache")), "{refused:?}");

    let error =
        relative_error(&logits(&mut *decoder, &case, &[1, 2]), &expected_logits(&case, &[1, 2]));
    assert!(error < FP16_TOLERANCE, "{error}");
}

#[test]
fn int8_evaluation_feeds_each_dequantized_tensor_straight_to_an_int8_convolution() {
    let rounds_a_weight = |case: &Case| {
        let mut functions = case.program.functions.iter();
        functions.any(|f| {
            f.nodes()
                .iter()
                .any(|node| matches!(node.op, Op::FakeQuant { x, .. } if !f.ty(x).is_activation()))
        })
    };
    let mut direct = 0;
    for case in cases().into_iter().filter(rounds_a_weight) {
        let (device, _, texts) = watched();
        device.load(&case.program, &case.workload(None), &case.weights).unwrap();
        let text = texts.lock().unwrap().remove(0);
        let result_of = |op: &str| {
            text.lines()
                .find_map(|line| Some(line.split_once(op)?.0.split(' ').next_back()?.to_owned()))
        };
        let weight = result_of(" = constexpr_affine_dequantize(").expect("an int8 weight");
        if let Some(x) = result_of(" = dequantize(") {
            assert!(text.contains(&format!("weight = {weight}, x = {x})")), "{text}");
            direct += 1;
        }
    }
    assert!(direct > 0);
}

#[test]
fn weights_that_are_compiled_in_get_no_surface_and_cannot_be_read() {
    let case = cases().into_iter().find(|case| case.name == "fake_quant_product").unwrap();
    let mut padded = case.clone();
    let ty = Type::Matrix(256, 256);
    padded.program.params.push(Param::new("unused", ty, false));
    padded.weights.push(vec![1.0; 256 * 256]);
    let [before, after] = [case, padded].map(|case| {
        let (device, simulator, _) = watched();
        let executable = device.load(&case.program, &case.workload(None), &case.weights).unwrap();
        let last = Slot::Weight(ParamId(case.weights.len() - 1));
        let read = read_slot(&*executable, &case.program, last);
        assert!(matches!(read, Err(Error::Unsupported(_))));
        simulator.counters().surface_bytes
    });
    assert_eq!(before, after);
}

/// Exports a case for `seq` tokens, and runs it on other tokens than its sample.
pub fn assert_core_ml_gives_the_right_logits(case: &Case, seq: usize) {
    let vocabulary = case.program.vocabulary();
    let (sample, tokens) = (random_tokens(seq, vocabulary, 3), random_tokens(seq, vocabulary, 4));
    let module = core_ml_module(&case.program, &case.weights, &sample);
    if ["delta_rule", "hybrid", "logit_cap", "lookups"].iter().any(|it| case.name.starts_with(it)) {
        return assert!(matches!(module, Err(Error::Unsupported(_))), "{}", case.name);
    }
    let module = module.unwrap();
    let simulator = Simulator::behind_core_ml(Chip::M1);
    let model = simulator.load(&module.program.to_string(), module.blob.as_deref()).unwrap();
    let surface = |port: &Port| simulator.surface(port.bytes()).unwrap();
    let (input, output) = ([surface(&model.inputs()[0])], [surface(&model.outputs()[0])]);
    let ids: Vec<f32> = tokens.iter().map(|&id| id as f32).collect();
    write_port(&model.inputs()[0], &*input[0], &ids).unwrap();
    model.bind(&input, &output).unwrap().evaluate().unwrap();

    let mut actual = vec![0.0; seq * vocabulary];
    read_port(&model.outputs()[0], &*output[0], &mut actual).unwrap();
    let expected: Vec<f32> =
        (1..=seq).flat_map(|length| expected_logits(case, &tokens[..length])).collect();
    let error = relative_error(&actual, &expected);
    assert!(error < FP16_TOLERANCE, "{} is off by {error}", case.name);
}

#[test]
fn the_core_ml_program_gives_the_interpreters_logits_for_other_tokens_than_its_sample() {
    for case in cases() {
        assert_core_ml_gives_the_right_logits(&case, 9);
    }
}

#[test]
fn a_core_ml_program_can_take_a_single_token() {
    assert_core_ml_gives_the_right_logits(&Case::new("odd", Llama::ODD.program()), 1);
}

/// The aligned model, with each parameter whose name has one of these parts times its factor.
fn magnified(factors: &[(&str, f32)]) -> Case {
    let mut case = Case::new("magnified", Llama::ALIGNED.program());
    for &(part, factor) in factors {
        let chosen: Vec<_> =
            case.program.each_param().filter(|(_, param)| param.name.contains(part)).collect();
        assert!(!chosen.is_empty(), "{part}");
        for (id, _) in chosen {
            case.weights[id.0].iter_mut().for_each(|x| *x *= factor);
        }
    }
    case
}

#[test]
fn a_core_ml_program_holds_a_residual_stream_of_millions() {
    let from_the_start = [("embedding", 2e6), ("attention.o", 2e6), ("mlp.down", 2e6)];
    for factors in [&from_the_start[..], &[("layers.0.mlp.down", 2e6)]] {
        assert_core_ml_gives_the_right_logits(&magnified(factors), 9);
    }
}

#[test]
fn what_a_core_ml_program_cannot_hold_is_refused_by_cause() {
    let cases = [
        ("classifier", 1e5, "logits reach"),
        ("classifier", 1e12, "logits reach"),
        ("layers.1.attention.q", 1e6, "layers.1.attention"),
    ];
    for (part, factor, cause) in cases {
        let case = magnified(&[(part, factor)]);
        let error =
            core_ml_module(&case.program, &case.weights, &[1, 2, 3]).unwrap_err().to_string();
        assert!(error.contains(cause) && error.contains("Core ML"), "{error}");
    }
}
