//! What the CPU promises beyond its results: its allocations, its bits and its refusals.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering};

use anetrain_conformance::{
    ADAMW, Llama, packed_batch, random_tokens, random_weights, read_slot, relative_error,
    whole_batch, with_token_rows,
};
use anetrain_cpu::Cpu;
use anetrain_ir::{Batch, Device, Error, KvCache, ParamId, Reference, Slot, Update, Workload};

const UPDATE: Update =
    Update { step: 1, learning_rate: 0.01, weight_decay: 0.1, gradient_scale: 0.5 };

/// Large enough that every kernel is shared among threads.
const WIDE: Llama = Llama {
    vocabulary: 700,
    width: 136,
    hidden: 264,
    layers: 1,
    tied: true,
    biases: true,
    head_norms: true,
    ..Llama::ALIGNED
};

fn training(batch: usize, seq: usize) -> Workload {
    Workload { batch, seq, optimizer: Some(ADAMW), recompute: false }
}

struct CountingAllocator;

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Ordering::Relaxed);
        // SAFETY: as above.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, data: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(data, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

/// The count covers every thread, so this test runs in a process where no other does.
#[test]
fn steps_and_decoding_allocate_nothing() {
    const ALONE: &str = "ANETRAIN_TEST_ALONE";
    if std::env::var_os(ALONE).is_none() {
        let mut alone = std::process::Command::new(std::env::current_exe().unwrap());
        let output = alone
            .args(["--exact", "steps_and_decoding_allocate_nothing"])
            .env(ALONE, "1")
            .output()
            .unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        return assert!(report.contains("1 passed"), "{report}");
    }
    let program = WIDE.program();
    let mut executable =
        Cpu::new(3).load(&program, &training(2, 100), &random_weights(&program, 1)).unwrap();
    let batches =
        [whole_batch(2, 100, WIDE.vocabulary, 1), packed_batch(2, 100, WIDE.vocabulary, 2)];
    let mut spans = Vec::with_capacity(64);
    let step = |batch: &Batch| {
        executable.accumulate(batch, 0.01, None).unwrap();
        executable.gradient_norm().unwrap();
        executable.update(&UPDATE).unwrap();
        executable.evaluate(batch).unwrap();
        executable.take_activity(&mut spans);
    };
    let before = ALLOCATIONS.load(Ordering::Relaxed);
    batches.iter().for_each(step);
    assert_eq!(ALLOCATIONS.load(Ordering::Relaxed), before);

    let (prompt, mut logits) = (random_tokens(90, WIDE.vocabulary, 3), vec![0.0; WIDE.vocabulary]);
    let mut decoder = executable.decoder(100).unwrap().unwrap();
    let before = ALLOCATIONS.load(Ordering::Relaxed);
    decoder.feed(&prompt, &mut logits).unwrap();
    decoder.feed(&[5], &mut logits).unwrap();
    assert_eq!(ALLOCATIONS.load(Ordering::Relaxed), before);
}

#[test]
fn the_decoder_of_a_run_sees_trained_token_rows_and_no_other_row_moves() {
    let adapted = Llama { lora: Some(2), ..Llama::ODD }.program();
    let program = with_token_rows(adapted, vec![3, 17]);
    let mut weights = random_weights(&program, 1);
    let mut executable = Cpu::new(2).load(&program, &training(2, 40), &weights).unwrap();
    executable.accumulate(&whole_batch(2, 40, program.vocabulary(), 2), 1.0, None).unwrap();
    executable.update(&UPDATE).unwrap();
    let read = |id: ParamId| read_slot(&*executable, &program, Slot::Weight(id)).unwrap();
    for (id, _) in program.each_param().filter(|(_, param)| param.trainable) {
        assert_ne!(weights[id.0], read(id));
        weights[id.0] = read(id);
    }
    for (table, rows) in program.tables_with_rows() {
        let mut expected = weights[table.0].clone();
        program.place_token_rows(&read(rows), &mut expected);
        assert_eq!(read(table), expected);
    }

    let [mut actual, mut expected] = [0; 2].map(|_| vec![0.0; program.vocabulary()]);
    executable.decoder(3).unwrap().unwrap().feed(&[3, 4, 17], &mut actual).unwrap();
    let mut reference = Reference.load_decoder(&program, 3, &weights).unwrap();
    reference.feed(&[3, 4, 17], &mut expected).unwrap();
    assert!(relative_error(&actual, &expected) < anetrain_conformance::F32_TOLERANCE);
}

#[test]
fn a_cache_handed_over_in_fp16_gives_nearly_the_same_logits() {
    let program = Llama::ODD.program();
    let (weights, prompt) =
        (random_weights(&program, 9), random_tokens(21, program.vocabulary(), 10));
    let [mut reader, mut heir] =
        [0; 2].map(|_| Cpu::new(1).load_decoder(&program, 30, &weights).unwrap());
    let [mut expected, mut actual] = [0; 2].map(|_| vec![0.0; program.vocabulary()]);
    heir.adopt_cache(prompt.len(), &mut |caches| {
        reader.prefill_into(&prompt, &mut expected, caches)
    })
    .unwrap();
    reader.feed(&[3], &mut expected).unwrap();
    heir.feed(&[3], &mut actual).unwrap();
    // Each key and value is off by at most 2⁻¹¹, in each of two layers.
    assert!(relative_error(&actual, &expected) < 4.0 / 2048.0);
}

#[test]
fn keys_that_overflow_fp16_are_not_taken_over() {
    let program = Llama::ODD.program();
    let mut weights = random_weights(&program, 9);
    let keys = program.params.iter().position(|param| param.name.ends_with(".k")).unwrap();
    weights[keys].iter_mut().for_each(|weight| *weight *= 1e6);
    let [mut reader, mut heir] =
        [0; 2].map(|_| Cpu::new(1).load_decoder(&program, 30, &weights).unwrap());
    let mut logits = vec![0.0; program.vocabulary()];
    let result =
        heir.adopt_cache(3, &mut |caches| reader.prefill_into(&[1; 3], &mut logits, caches));
    assert!(matches!(result, Err(Error::Numeric(_))), "{result:?}");
    assert_eq!(heir.position(0), 0);
}

#[test]
fn a_prompt_that_cannot_be_handed_over_is_refused_and_changes_nothing() {
    let program = Llama { layers: 1, ..Llama::ODD }.program();
    let mut decoder = Cpu::new(1).load_decoder(&program, 30, &random_weights(&program, 9)).unwrap();
    let mut logits = vec![0.0; program.vocabulary()];
    decoder.feed(&[1, 2, 3], &mut logits).unwrap();
    let (keys, values) = (&mut [0; 1000], &mut [0; 1000]);
    let mut caches = [KvCache { keys, values, head_stride: 48, channel_stride: 8 }];
    // No tokens, more than a channel holds, and no cache.
    for (tokens, count) in [(0, 1), (9, 1), (8, 0)] {
        let result = decoder.prefill_into(&vec![1; tokens], &mut logits, &mut caches[..count]);
        assert!(matches!(result, Err(Error::Input(_))), "{tokens} tokens give {result:?}");
        assert_eq!(decoder.position(0), 3);
    }
    decoder.prefill_into(&[1; 8], &mut logits, &mut caches).unwrap();
}

#[test]
fn racing_threads_give_the_same_bits_every_time() {
    let program = WIDE.program();
    let (weights, batch) = (random_weights(&program, 11), packed_batch(4, 90, WIDE.vocabulary, 12));
    let train = |_| {
        let mut executable = Cpu::new(7).load(&program, &training(4, 90), &weights).unwrap();
        let mut step = |_| {
            let loss = executable.accumulate(&batch, 0.01, None).unwrap();
            let norm = executable.gradient_norm().unwrap();
            executable.update(&UPDATE).unwrap();
            [loss, norm].map(f64::to_bits)
        };
        [0; 4].map(&mut step)
    };
    let runs = [0; 4].map(train);
    assert_eq!(runs, [runs[0]; 4]);
}

#[test]
fn the_placement_counts_the_flops_of_the_program() {
    for lora in [None, Some(4)] {
        let program = Llama { lora, ..Llama::ODD }.program();
        let plan = Cpu::new(1).plan(&program, &training(3, 20)).unwrap();
        assert_eq!(
            plan.placement.iter().map(|part| part.flops).sum::<u64>(),
            program.training_flops(3, 20)
        );
    }
}

#[test]
fn sizes_that_no_machine_can_hold_are_errors() {
    let refusal = |llama: Llama, workload| {
        Cpu::new(1).load(&llama.program(), &workload, &Vec::new()).err().unwrap().to_string()
    };
    let huge = Llama { hidden: 1 << 28, ..Llama::ALIGNED };
    assert!(refusal(huge, training(1000, 1000)).contains("MiB of memory for the activations"));
    assert!(refusal(Llama::ODD, training(usize::MAX, 2)).contains("at most 16777216 tokens"));
    assert!(refusal(Llama::ODD, training(0, 2)).contains("at least one token"));
}
