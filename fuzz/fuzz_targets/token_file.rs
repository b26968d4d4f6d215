//! Any token file, ours or bare, gives batches that are safe to run, or an error.

#![no_main]

use anetrain_data::{Dataset, ReadOptions};

const VOCABULARY: usize = 300;

libfuzzer_sys::fuzz_target!(|input: (bool, u8, &[u8])| {
    let (ours, seq, contents) = input;
    let header: &[u8] = if ours { b"ANETOKEN\x01\0\0\0" } else { b"" };
    let file = tempfile::Builder::new().suffix(".bin").tempfile().unwrap();
    std::fs::write(&file, [header, contents].concat()).unwrap();

    let options = ReadOptions {
        tokenizer: None,
        vocabulary: VOCABULARY,
        may_grow: false,
        tuned_joined: false,
        data: &Default::default(),
        fetch: None,
        text_field: None,
        train_on_prompts: false,
        feedback: Default::default(),
    };
    let rows =
        Dataset::open(file.path(), None, &options).and_then(|data| data.all_rows(seq.into()));
    let Ok((rows, _)) = rows else { return };
    for step in 0..rows.steps_per_epoch(1) {
        let batch = rows.micro_batch(step, 1, 0, 1).unwrap();
        assert!(batch.tokens.iter().all(|&id| (id as usize) < VOCABULARY));
        assert!(batch.trained_tokens() > 0);
    }
});
