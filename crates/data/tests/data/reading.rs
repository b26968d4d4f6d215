use anetrain_data::{Dataset, ReadOptions, SplitOptions};
use anetrain_text::Tokenizer;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::fixtures::*;

fn text_of(data: &Dataset, tokenizer: &Tokenizer) -> Vec<String> {
    examples(data).iter().map(|(ids, _)| tokenizer.decode(ids)).collect()
}

/// Data with both splits, marks and ids past 16 bits, and the bytes of its token file.
fn token_file(tokenizer: &Tokenizer) -> (Dataset, Vec<u8>) {
    let folder = Folder::new();
    folder.write("train.jsonl", "{\"prompt\": \"a\", \"completion\": \"he\"}\n{\"text\": \"b\"}");
    folder.write("valid.txt", "the end");
    let (data, path) = (folder.read(tokenizer).unwrap(), folder.0.path().join("new/out"));
    data.write(&path).unwrap();
    (data, std::fs::read(path).unwrap())
}

#[test]
fn a_long_text_has_the_ids_of_the_whole_with_any_line_ends() {
    // Its period is odd, so reads end at many places in a character and in a line end.
    let text = "the 猫 hé\n\n".repeat(12_000);
    for tokenizer in [Tokenizer::bytes(), with_markers()] {
        let saved = format!("\u{FEFF}{}", text.replace('\n', "\r\n"));
        let ids = examples(&read("a.txt", saved, &tokenizer).unwrap()).remove(0).0;
        assert!(ids == tokenizer.encode(&text).unwrap());
    }
    for shift in 0..3 {
        let text = "x".repeat(shift) + &"a\r\n".repeat(30_000);
        let data = read("a.txt", text, &Tokenizer::bytes()).unwrap();
        assert_eq!(data.corpora()[0].tokens(), shift as u64 + 60_000);
    }
}

#[test]
fn what_is_not_utf8_text_is_refused_by_line() {
    let bytes = Tokenizer::bytes();
    assert_fails(read("a.txt", b"ok\ncaf\xE9\n", &bytes), &["a.txt, line 2", "UTF-8"]);
    assert_fails(read("a.txt", b"o\0k\0", &bytes), &["a.txt, line 1", "UTF-16"]);
    assert_fails(read("a.jsonl", b"{\"text\": \"\xE9\"}", &bytes), &["a.jsonl, line 1", "UTF-8"]);
    assert_fails(read("a.csv", b"text\nok\ncaf\xE9", &bytes), &["a.csv, line 3", "CSV UTF-8"]);
}

#[test]
fn rows_under_another_name_get_a_warning() {
    let data = read("a.txt", r#"{"text": "a"}"#, &Tokenizer::bytes()).unwrap();
    assert!(data.warnings()[0].contains("*.jsonl"));
    let data = read("a.txt", "prompt\tcompletion\na\tb", &Tokenizer::bytes()).unwrap();
    assert!(data.warnings()[0].contains("*.tsv"));
}

#[test]
fn a_bad_token_file_is_an_error_with_file_position_and_id() {
    let (bytes, folder) = (Tokenizer::bytes(), Folder::new());
    assert_fails(read("a.bin", [1, 0, 2], &bytes), &["a.bin", "3 bytes", "position 1"]);
    let options = ReadOptions { vocabulary: 512, ..options(&bytes) };
    let result = Dataset::open(&folder.write("a.bin", bare([511, 0, 512])), None, &options);
    assert_fails(result, &["a.bin", "id 512 at position 2"]);
}

#[test]
fn a_token_file_keeps_large_ids_marks_and_splits_under_any_name() {
    let tokenizer = with_markers();
    let (data, file) = token_file(&tokenizer);
    let back = read("tokens.bin", file, &tokenizer).unwrap();
    let (ids, trained) = examples(&back).remove(0);
    assert_eq!((&ids[..1], &ids[ids.len() - 2..]), (&[START][..], &[HE, END][..]));
    assert_eq!(trained[ids.len() - 3..], [false, true, true]);
    assert_eq!((examples(&back), back.fingerprint()), (examples(&data), data.fingerprint()));
}

#[test]
fn a_token_file_is_written_through_a_link() {
    let folder = Folder::new();
    let (file, link) = (folder.write("large disk/tokens", ""), folder.0.path().join("link"));
    std::os::unix::fs::symlink(&file, &link).unwrap();
    counting(5).write(&link).unwrap();
    assert!(link.is_symlink() && std::fs::read(file).unwrap().starts_with(b"ANETOKEN"));
}

#[test]
fn a_token_file_of_another_tokenizer_or_a_newer_version_is_refused() {
    let (_, mut file) = token_file(&with_markers());
    assert_fails(read("a", &file, &Tokenizer::bytes()), &["another tokenizer"]);
    file[8] = 2;
    assert_fails(read("a", &file, &Tokenizer::bytes()), &["version 2"]);
}

#[test]
fn token_files_in_one_folder_must_share_a_tokenizer_even_if_none_is_given() {
    let (bytes, folder) = (Tokenizer::bytes(), Folder::new());
    for (name, tokenizer) in [("train.tokens", &bytes), ("valid.tokens", &with_markers())] {
        read("a.txt", "text", tokenizer).unwrap().write(&folder.0.path().join(name)).unwrap();
    }
    let options = ReadOptions { tokenizer: None, ..options(&bytes) };
    assert_fails(
        Dataset::open(folder.0.path(), None, &options),
        &["valid.tokens", "another tokenizer"],
    );
}

#[test]
fn a_valid_split_that_another_hides_is_a_warning() {
    let (tokenizer, folder) = (with_markers(), Folder::new());
    folder.write("train.tokens", token_file(&tokenizer).1);
    folder.write("valid.txt", "other");
    let data = folder.read(&tokenizer).unwrap();
    assert_eq!(text_of(&data, &tokenizer).last().unwrap(), "<s>other");
    assert!(data.warnings().concat().contains("train.tokens is not used"));
}

#[test]
fn a_mutated_token_file_is_refused_or_gives_sound_batches() {
    let (file, folder, bytes) = (token_file(&with_markers()).1, Folder::new(), Tokenizer::bytes());
    let options = ReadOptions { tokenizer: None, ..options(&bytes) };
    let (mut random, mut usable) = (ChaCha8Rng::seed_from_u64(1), 0);
    for round in 0..1000 {
        let (mut file, at) = (file.clone(), random.random_range(8..file.len()));
        if round % 8 == 0 {
            file.truncate(at)
        } else {
            file[at] ^= 1 << random.random_range(0..8)
        }
        let rows =
            Dataset::open(&folder.write("a", file), None, &options).and_then(|d| d.all_rows(3));
        for row in rows.iter().flat_map(|(rows, _)| epoch(rows, 0)) {
            assert!(row.trained_tokens() > 0 && row.tokens.iter().all(|&id| id < 151_936));
            usable += 1;
        }
    }
    assert!(usable > 0);
}

#[test]
fn the_fingerprint_follows_the_tokens_and_not_the_file() {
    let of =
        |name, contents: &[u8]| read(name, contents, &Tokenizer::bytes()).unwrap().fingerprint();
    assert_eq!(of("a.txt", b"ab"), of("b.bin", &bare([97, 98])));
    assert_ne!(of("a.txt", b"ab"), of("a.txt", b"ac"));
    assert_ne!(
        of("a.jsonl", br#"{"prompt": "a", "completion": "bc"}"#),
        of("a.jsonl", br#"{"prompt": "ab", "completion": "c"}"#)
    );
}

#[test]
fn the_sample_needs_no_file() {
    let bytes = Tokenizer::bytes();
    let data = Dataset::open("sample".as_ref(), None, &options(&bytes)).unwrap();
    let prompt = data.split(&in_order(64)).unwrap().sample_prompt(&bytes).unwrap();
    assert_eq!(bytes.decode(&prompt), "Once upon");
}

#[test]
fn the_only_example_that_fits_is_not_held_out() {
    let line = |prompt: &str| format!("{{\"prompt\": \"{prompt}\", \"completion\": \"b\"}}\n");
    let lines = line(&"a".repeat(40)).repeat(9) + &line("a");
    let data = read("a.jsonl", lines, &Tokenizer::bytes()).unwrap();
    let split = data.split(&SplitOptions { share: None, ..in_order(8) }).unwrap();
    assert!(split.train.len() == 1 && split.valid.is_none());
    assert!(split.warnings.concat().contains("no held-out loss"));
}
