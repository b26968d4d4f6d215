//! Every instruction set against the interpreter. These are unit tests so that they also run under
//! emulation, and with the portable stand-in for AVX-512.

mod memory;

use anetrain_conformance::{
    ADAMW, F32_TOLERANCE, Llama, Suite, packed_batch, random_tokens, random_weights, read_slot,
    relative_error, whole_batch, with_token_rows,
};
use anetrain_ir::{Device, Executable, Heads, Reference, Slot, Workload};

use crate::Cpu;
use anetrain_kernels::simd::Isa;

fn on_each_instruction_set(threads: usize) -> impl Iterator<Item = Cpu> {
    Isa::available().map(move |isa| Cpu { isa, ..Cpu::new(threads) })
}

macro_rules! groups {
    ($($test:ident: $group:ident($($argument:expr)?);)+) => {$(
        #[test]
        fn $test() {
            for cpu in on_each_instruction_set(3) {
                println!("{cpu:?}");
                Suite::new(&cpu, F32_TOLERANCE).$group($($argument)?);
            }
        }
    )+};
}

groups! {
    losses_match_the_interpreter: forward();
    gradients_match_the_interpreter: gradients();
    recomputed_gradients_match_the_interpreter: recomputed_gradients();
    choices_and_dropout_match_the_interpreter: objectives();
    updates_match_the_interpreter: optimizer();
    evaluation_keeps_its_contract: evaluation_contract();
    training_keeps_its_contract: training_contract();
    a_resumed_run_has_the_same_bits: resumption();
    cached_decoding_matches_the_interpreter: decoding();
    decoding_keeps_its_contract: decoding_contract();
    gradients_match_on_random_shapes: gradients_on_random_shapes(12);
    decoding_matches_on_random_shapes: decoding_on_random_shapes(12);
}

fn assert_close(what: &str, actual: &[f32], expected: &[f32]) {
    let error = relative_error(actual, expected);
    assert!(error < F32_TOLERANCE, "{what} is off by {error}");
}

#[test]
fn gradients_match_the_interpreter_across_blocks_chunks_and_threads() {
    let wide = Llama {
        vocabulary: 700,
        width: 136,
        hidden: 136,
        layers: 1,
        tied: true,
        biases: true,
        head_norms: true,
        ..Llama::ALIGNED
    };
    let small = Llama {
        width: 24,
        hidden: 40,
        layers: 1,
        heads: Heads::new(3, 1, 6),
        vocabulary: 401,
        ..Llama::ODD
    };
    let adapted = Llama { lora: Some(5), ..wide }.program();
    let token_rows = with_token_rows(adapted.clone(), (0..700).step_by(9).collect());
    for (program, rows, seq) in [
        (wide.program(), 3, 77),
        (adapted, 1, 130),
        (token_rows, 3, 77),
        (small.program(), 1, 1001),
    ] {
        let workload = Workload { batch: rows, seq, optimizer: Some(ADAMW), recompute: false };
        let weights = random_weights(&program, 4);
        let batches = [
            whole_batch(rows, seq, program.vocabulary(), 5),
            packed_batch(rows, seq, program.vocabulary(), 6),
        ];
        let run = |device: &dyn Device| {
            let mut executable = device.load(&program, &workload, &weights).unwrap();
            let losses = batches
                .each_ref()
                .map(|batch| executable.accumulate(batch, 0.01, None).unwrap() as f32);
            (losses, executable.gradient_norm().unwrap() as f32, executable)
        };
        let (losses, norm, expected) = run(&Reference);
        for cpu in on_each_instruction_set(5).chain([Cpu::new(1), Cpu::new(16)]) {
            let actual = run(&cpu);
            assert_close("the loss", &actual.0, &losses);
            assert_close("the norm", &[actual.1], &[norm]);
            for (id, param) in program.each_param().filter(|(_, param)| param.trainable) {
                let read =
                    |from: &dyn Executable| read_slot(from, &program, Slot::Gradient(id)).unwrap();
                let what = format!("{} on {cpu:?}", param.name);
                assert_close(&what, &read(&*actual.2), &read(&*expected));
            }
        }
    }
}

#[test]
fn a_prompt_of_several_chunks_and_the_token_after_it_match_the_interpreter() {
    let program = Llama { layers: 2, head_norms: true, biases: true, ..Llama::ODD }.program();
    let (weights, tokens) =
        (random_weights(&program, 7), random_tokens(600, program.vocabulary(), 8));
    let logits = |device: &dyn Device, cuts: &[usize]| {
        let mut decoder = device.load_decoder(&program, 600, &weights).unwrap();
        let mut logits = vec![0.0; program.vocabulary()];
        cuts.windows(2).for_each(|cut| decoder.feed(&tokens[cut[0]..cut[1]], &mut logits).unwrap());
        logits
    };
    let expected = logits(&Reference, &[0, 600]);
    for cpu in on_each_instruction_set(3) {
        for cuts in [&[0, 600][..], &[0, 3, 599, 600], &[0, 71, 600]] {
            assert_close(&format!("{cuts:?} on {cpu:?}"), &logits(&cpu, cuts), &expected);
        }
    }
}

#[test]
fn decoding_with_large_groups_of_heads_and_a_window_matches_the_interpreter() {
    for heads in [Heads::new(9, 1, 6), Heads { window: Some(60), ..Heads::new(8, 2, 16) }] {
        let program = Llama { layers: 1, heads, ..Llama::ODD }.program();
        let (weights, vocabulary) = (random_weights(&program, 9), program.vocabulary());
        let tokens = random_tokens(162, vocabulary, 10);
        let logits = |device: &dyn Device| {
            let mut decoder = device.load_decoder(&program, tokens.len(), &weights).unwrap();
            let mut logits = vec![0.0; 8 * vocabulary];
            let feeds = [&tokens[..155]].into_iter().chain(tokens[155..].chunks(1));
            for (tokens, row) in feeds.zip(logits.chunks_mut(vocabulary)) {
                decoder.feed(tokens, row).unwrap();
            }
            logits
        };
        let expected = logits(&Reference);
        for cpu in on_each_instruction_set(1).chain(on_each_instruction_set(2)) {
            assert_close(&format!("{heads:?} on {cpu:?}"), &logits(&cpu), &expected);
        }
    }
}
