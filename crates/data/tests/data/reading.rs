use anetrain_data::{Dataset, Layout, ReadOptions};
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
    assert_fails(read("a.jsonl", b"\xFF\xFE{\0", &bytes), &["a.jsonl, line 1", "UTF-8"]);
}

#[test]
fn json_lines_under_another_name_get_a_warning() {
    let data = read("a.txt", r#"{"text": "a"}"#, &Tokenizer::bytes()).unwrap();
    assert!(data.warnings()[0].contains("*.jsonl"));
}

#[test]
fn a_bad_token_file_is_an_error_with_file_position_and_id() {
    let (bytes, folder) = (Tokenizer::bytes(), Folder::new());
    assert_fails(read("a.bin", [1, 0, 2], &bytes), &["a.bin", "3 bytes", "position 1"]);
    let options = ReadOptions { vocabulary: 512, ..options(&bytes) };
    let result = Dataset::open(&folder.write("a.bin", bare([511, 0, 512])), &options);
    assert_fails(result, &["a.bin", "id 512 at position 2"]);
}

#[test]
fn a_token_file_keeps_large_ids_marks_and_splits_under_any_name() {
    let tokenizer = with_markers();
    let (data, file) = token_file(&tokenizer);
    let back = read("tokens.bin", file, &tokenizer).unwrap();
    assert_eq!(examples(&back)[0], (vec![START, 97, HE, END], vec![false, false, true, true]));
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
    assert_fails(Dataset::open(folder.0.path(), &options), &["valid.tokens", "another tokenizer"]);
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
        let rows = Dataset::open(&folder.write("a", file), &options).and_then(|d| d.all_rows(3));
        for row in rows.iter().flat_map(|(rows, _)| epoch(rows, 0)) {
            assert!(row.trained_tokens() > 0 && row.tokens.iter().all(|&id| id < 151_936));
            usable += 1;
        }
    }
    assert!(usable > 0);
}

#[test]
fn a_folder_is_read_in_order_without_hidden_files_or_its_test_split() {
    let (tokenizer, folder) = (with_markers(), Folder::new());
    for name in ["b.txt", "a/z.md", "._b.txt", "test.txt", "valid.txt", "photo.png"] {
        folder.write(name, name);
    }
    let data = folder.read(&tokenizer).unwrap();
    assert_eq!(text_of(&data, &tokenizer), ["<s>a/z.md", "<s>b.txt", "<s>valid.txt"]);
    assert!(data.warnings()[0].contains("photo.png"));
    assert!(data.split(&in_order(4)).unwrap().valid.is_some());

    folder.write("train.txt", "only this");
    let data = folder.read(&tokenizer).unwrap();
    assert_eq!(text_of(&data, &tokenizer), ["<s>only this", "<s>valid.txt"]);
    assert_eq!(data.all_rows(4).unwrap().0.len(), 4);
    folder.write("train.bin", bare([1]));
    assert_fails(folder.read(&tokenizer), &["train.bin", "train.txt"]);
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
    let data = Dataset::open("sample".as_ref(), &options(&bytes)).unwrap();
    assert_eq!(bytes.decode(&data.sample_prompt(&bytes)), "Once upon");
}

#[test]
fn subfolders_are_splits_and_a_misnamed_split_gets_a_warning() {
    let (tokenizer, folder) = (Tokenizer::bytes(), Folder::new());
    for name in ["a.txt", "validation.txt"] {
        folder.write(name, name);
    }
    let data = folder.read(&tokenizer).unwrap();
    assert!(data.warnings()[0].contains("validation.txt is read as training data"));

    for name in ["train/1.txt", "valid/2.txt", "test/3.txt"] {
        folder.write(name, name);
    }
    let data = folder.read(&tokenizer).unwrap();
    assert_eq!(text_of(&data, &tokenizer), ["train/1.txt", "valid/2.txt"]);
    assert_eq!(data.corpora().len(), 2);
    assert!(data.warnings()[0].contains("test split") && data.warnings()[1].contains("a.txt"));
}

#[test]
fn the_only_example_that_fits_is_not_held_out() {
    let line = |prompt: &str| format!("{{\"prompt\": \"{prompt}\", \"completion\": \"b\"}}\n");
    let lines = line(&"a".repeat(40)).repeat(9) + &line("a");
    let data = read("a.jsonl", lines, &Tokenizer::bytes()).unwrap();
    let split = data.split(&Layout { held_out: None, ..in_order(8) }).unwrap();
    assert!(split.train.len() == 1 && split.valid.is_none());
    assert!(split.warnings.concat().contains("no held-out loss"));
}

#[test]
fn a_valid_split_that_is_too_short_to_score_is_a_warning() {
    let folder = Folder::new();
    folder.write("train.txt", "123456789");
    folder.write("valid.txt", "12");
    let (rows, warnings) = folder.read(&Tokenizer::bytes()).unwrap().all_rows(4).unwrap();
    assert!(rows.len() == 2 && warnings[0].contains("valid.txt"));
}
