use anetrain_data::{HoldOut, Rows, SplitOptions};
use anetrain_ir::{Batch, Workload};
use anetrain_text::Tokenizer;
use serde_json::json;

use crate::fixtures::*;

const NO: u32 = Batch::UNTRAINED;

fn first_tokens(rows: &Rows, number: u64) -> Vec<u32> {
    epoch(rows, number).iter().map(|row| row.tokens[0]).collect()
}

#[test]
fn a_window_needs_one_token_more_than_the_sequence() {
    for found in [0, 10, 256] {
        let parts = ["ids.bin", "needs 257 tokens", &format!("has {found};")];
        assert_fails(counting(found).split(&in_order(256)), &parts);
    }
    let split = counting(257).split(&SplitOptions { share: None, ..in_order(256) }).unwrap();
    assert_eq!((split.train.len(), split.valid.is_none()), (1, true));
}

#[test]
fn windows_are_consecutive_and_the_last_batch_is_padded() {
    let rows = counting(12).split(&in_order(3)).unwrap().train;
    assert_eq!((rows.len(), rows.steps_per_epoch(2), rows.trained_tokens()), (3, 2, 9));
    let first = rows.micro_batch(0, 1, 0, 2).unwrap();
    assert_eq!(
        (&*first.tokens, &*first.targets),
        (&[0, 1, 2, 3, 4, 5][..], &[1, 2, 3, 4, 5, 6][..])
    );
    let last = rows.micro_batch(1, 1, 0, 2).unwrap();
    assert_eq!((last.targets, last.positions), (vec![7, 8, 9, NO, NO, NO], vec![0, 1, 2, 0, 0, 0]));
    assert_eq!(rows.micro_batch(2, 1, 0, 2).unwrap(), first);
}

#[test]
fn each_epoch_takes_every_row_once_in_an_order_set_by_the_seed() {
    let rows = |count: u16, seed| {
        counting(count + 1)
            .split(&SplitOptions { shuffle: true, seed, ..in_order(1) })
            .unwrap()
            .train
    };
    for count in (1..40).chain([255, 256, 257]) {
        let mut seen = first_tokens(&rows(count, 7), 1);
        seen.sort_unstable();
        assert_eq!(seen, Vec::from_iter(0..count.into()));
    }
    let order = first_tokens(&rows(50, 7), 0);
    assert_eq!(order, first_tokens(&rows(50, 7), 0));
    assert_ne!(order, first_tokens(&rows(50, 7), 1));
    assert_ne!(order, first_tokens(&rows(50, 8), 0));
}

#[test]
fn a_step_has_the_same_rows_however_it_is_accumulated() {
    let rows =
        counting(23).split(&SplitOptions { shuffle: true, seed: 1, ..in_order(2) }).unwrap().train;
    for step in 0..7 {
        let parts = (0..4).flat_map(|index| rows.micro_batch(step, 4, index, 1).unwrap().targets);
        assert_eq!(rows.micro_batch(step, 1, 0, 4).unwrap().targets, Vec::from_iter(parts));
    }
}

#[test]
fn the_end_of_a_stream_is_held_out_and_a_row_always_remains() {
    let sizes = |windows: u16, held_out| {
        let split =
            counting(windows + 1).split(&SplitOptions { share: held_out, ..in_order(1) }).unwrap();
        let valid = split.valid.map(|rows| first_tokens(&rows, 0)).unwrap_or_default();
        assert_eq!(valid, Vec::from_iter(split.train.len() as u32..windows.into()));
        valid.len()
    };
    assert_eq!([sizes(100, Some(0.1)), sizes(100, Some(0.0)), sizes(100, None)], [10, 0, 5]);
    assert_eq!([sizes(3, Some(0.01)), sizes(3, Some(0.99)), sizes(1, Some(0.5))], [1, 2, 0]);
    assert_eq!([sizes(9, None), sizes(10, None)], [0, 1]);
    assert_fails(
        counting(9).split(&SplitOptions { share: Some(1.0), ..in_order(1) }),
        &["fraction"],
    );
}

#[test]
fn packed_examples_keep_apart_and_fill_their_rows() {
    let texts = (0..300).map(|index| char::from(b'a' + (index % 26) as u8).to_string());
    let mut texts: Vec<_> = texts.enumerate().map(|(at, c)| c.repeat(2 + at * 7 % 60)).collect();
    let lines: String = texts.iter().map(|text| format!("{}\n", json!({ "text": text }))).collect();
    let data = read("a.jsonl", lines, &Tokenizer::bytes()).unwrap();
    for shuffle in [false, true] {
        let rows = data.split(&SplitOptions { shuffle, ..in_order(128) }).unwrap().train;
        let mut found: Vec<String> = Vec::new();
        for row in epoch(&rows, 0) {
            row.check(&Workload { batch: 1, seq: 128, optimizer: None, recompute: false }, 256)
                .unwrap();
            for at in (0..128).filter(|&at| row.targets[at] != NO) {
                if row.positions[at] == 0 {
                    found.push(char::from(row.tokens[at] as u8).into());
                }
                found.last_mut().unwrap().push(char::from(row.targets[at] as u8));
            }
        }
        if shuffle {
            assert!(rows.trained_tokens() as f64 > 0.98 * 128.0 * rows.len() as f64);
            found.sort();
            texts.sort();
        }
        assert_eq!(found, texts);
    }
}

#[test]
fn examples_that_do_not_fit_are_counted_and_none_fitting_is_an_error() {
    let line = |prompt: usize, completion: usize| {
        format!(
            "{}\n",
            json!({ "prompt": "p".repeat(prompt), "completion": "c".repeat(completion) })
        )
    };
    let split = |lines: String| read("a.jsonl", lines, &Tokenizer::bytes())?.split(&in_order(128));
    let mixed = split([line(300, 5), line(128, 1), line(100, 50), line(0, 300)].concat()).unwrap();
    assert_eq!(mixed.train.trained_tokens(), 1 + 29 + 299);
    let counted: usize = epoch(&mixed.train, 0).iter().map(Batch::trained_tokens).sum();
    assert_eq!(counted, 1 + 29 + 299);
    for (warning, verb) in mixed.warnings.iter().zip(["skipped", "cut the end off", "split"]) {
        assert!(warning.contains(&format!("{verb} 1 of 4 examples")), "{warning}");
    }
    assert_eq!(mixed.warnings.len(), 3);
    assert_fails(split(line(300, 5).repeat(2)), &["skipped 2 of 2", "--seq 304"]);
}

#[test]
fn padding_is_masked_by_position_and_large_ids_reach_the_batch() {
    let data = read("a.jsonl", r#"{"text": "he"}"#, &with_markers()).unwrap();
    let row = data.split(&in_order(4)).unwrap().train.micro_batch(0, 1, 0, 1).unwrap();
    assert_eq!((&row.tokens[..2], &*row.targets), (&[START, HE][..], &[HE, END, NO, NO][..]));
}

#[test]
fn a_score_takes_every_token_of_a_stream_but_the_first() {
    for tokens in [2, 10, 256, 257, 512] {
        let (rows, _) = counting(tokens).all_rows(256).unwrap();
        let mut targets: Vec<_> = epoch(&rows, 0).into_iter().flat_map(|row| row.targets).collect();
        targets.retain(|&target| target != NO);
        assert_eq!(targets, Vec::from_iter(1..tokens.into()));
        assert_eq!(rows.trained_tokens(), u64::from(tokens) - 1);
    }
    assert_fails(counting(1).all_rows(256), &["needs 2 tokens"]);
}

/// Lines whose texts are these bytes, each twice over, so that an example fills a row of one token.
fn lines_of(bytes: impl IntoIterator<Item = u8>) -> String {
    let line = |byte| format!("{}\n", json!({ "text": char::from(byte).to_string().repeat(2) }));
    bytes.into_iter().map(line).collect()
}

/// The sorted first tokens of the examples that train, and of those that are held out.
fn sides(data: &anetrain_data::Dataset, options: &SplitOptions) -> [Vec<u32>; 2] {
    let split = data.split(options).unwrap();
    [Some(split.train), split.valid].map(|rows| {
        let mut tokens = rows.map(|rows| first_tokens(&rows, 0)).unwrap_or_default();
        tokens.sort_unstable();
        tokens
    })
}

#[test]
fn examples_are_held_out_from_all_over_by_the_seed_or_else_from_the_end() {
    let data = read("a.jsonl", lines_of(0..100), &Tokenizer::bytes()).unwrap();
    let options = |seed| SplitOptions { share: Some(0.2), seed, ..in_order(1) };
    let [train, held] = sides(&data, &options(0));
    assert_eq!((train.len(), held.len()), (80, 20));
    assert!((0..4).all(|quarter| held.iter().any(|token| token / 25 == quarter)), "{held:?}");
    assert_eq!(held, sides(&data, &options(0))[1]);
    assert_ne!(held, sides(&data, &options(1))[1]);
    let from_the_end = SplitOptions { hold_out: HoldOut::End, ..options(0) };
    assert_eq!(sides(&data, &from_the_end)[1], Vec::from_iter(80..100));
}

#[test]
fn no_example_that_is_held_out_also_trains() {
    let thrice = || (0..40).chain(0..40).chain(0..40);
    let mostly_one = || std::iter::repeat_n(0, 100).chain(1..21);
    for lines in [lines_of(thrice()), lines_of(mostly_one())] {
        let data = read("a.jsonl", lines, &Tokenizer::bytes()).unwrap();
        for seed in 0..20 {
            let [train, held] = sides(&data, &SplitOptions { share: None, seed, ..in_order(1) });
            assert_eq!((train.len(), held.len()), (114, 6));
            assert!(held.iter().all(|token| !train.contains(token)));
        }
    }
    let alike = read("a.jsonl", lines_of([7; 20]), &Tokenizer::bytes()).unwrap();
    assert_eq!(sides(&alike, &SplitOptions { share: None, ..in_order(1) }), [vec![7; 20], vec![]]);

    let folder = Folder::new();
    folder.write("train.jsonl", lines_of([1, 2, 3, 2]));
    folder.write("valid.jsonl", lines_of([2, 4]));
    let data = folder.read(&Tokenizer::bytes()).unwrap();
    assert_eq!(sides(&data, &in_order(1)), [[1, 3], [2, 4]]);
    assert!(data.split(&in_order(1)).unwrap().warnings[0].contains("2 of 4 training examples"));
}
