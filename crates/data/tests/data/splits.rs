//! Which files of a folder train, which are held out, and which are no data.

use anetrain_data::{DataOptions, Dataset, ReadOptions};
use anetrain_text::Tokenizer;

use crate::fixtures::*;

/// A folder in which each file holds its own name, as text or as a row.
fn folder_of(names: &[&str]) -> Folder {
    let folder = Folder::new();
    for name in names {
        match name.rsplit('.').next() {
            Some("jsonl" | "json") => folder.write(name, format!("{{\"text\": \"{name}\"}}")),
            Some("csv") => folder.write(name, format!("text\n{name}")),
            _ => folder.write(name, name),
        };
    }
    folder
}

/// The names of the files in each split that was read.
fn names(data: &Dataset) -> Vec<String> {
    let text = |corpus: &anetrain_data::Corpus| {
        let texts = corpus.examples().map(|at| Tokenizer::bytes().decode(&corpus.ids(at).unwrap()));
        texts.collect::<Vec<_>>().join(" ")
    };
    data.corpora().into_iter().map(text).collect()
}

fn trained(files: &[&str]) -> Vec<String> {
    names(&folder_of(files).read(&Tokenizer::bytes()).unwrap())
}

fn scored(folder: &Folder, data: &DataOptions) -> anetrain_data::Result<String> {
    let bytes = Tokenizer::bytes();
    let data = Dataset::open_split(folder.0.path(), &ReadOptions { data, ..options(&bytes) })?;
    Ok(format!("{}: {}", data.split_name.as_deref().unwrap(), names(&data).concat()))
}

fn split(name: &str) -> DataOptions {
    let mut data = DataOptions::default();
    data.split = Some(name.into());
    data
}

#[test]
fn splits_are_found_by_name() {
    let layouts = [
        ["train.txt", "valid.txt", "test.txt"],
        [
            "train-00000-of-00001.jsonl",
            "validation-00000-of-00001.jsonl",
            "test-00000-of-00001.jsonl",
        ],
        [
            "data/train-00000-of-00001.jsonl",
            "data/validation-00000-of-00001.jsonl",
            "data/test-00000-of-00001.jsonl",
        ],
        ["wiki.train.txt", "wiki.valid.txt", "wiki.test.txt"],
        ["Stories-train.txt", "Stories-Valid.txt", "Stories_eval2.txt"],
        ["train/test_notes.txt", "dev/1.txt", "testing/train.txt"],
        ["training_data/a.csv", "training_data/val.csv", "training_data/test.csv"],
        ["train_test_split/train.csv", "train_test_split/dev.csv", "train_test_split/test.csv"],
        ["contest.txt", "valid.txt", "test.txt"],
    ];
    for [train, valid, test] in layouts {
        let files = [train, valid, test, "README.md"];
        assert_eq!(trained(&files), [train, valid]);
        let folder = folder_of(&files);
        assert_eq!(scored(&folder, &DataOptions::default()).unwrap(), format!("test: {test}"));
        assert_eq!(scored(&folder, &split("validation")).unwrap(), format!("valid: {valid}"));
    }
}

#[test]
fn a_split_that_is_not_there_is_an_error_that_lists_those_that_are() {
    let folder =
        folder_of(&["data/train_sft-00000-of-00001.csv", "data/test_sft-00000-of-00001.csv"]);
    assert_fails(folder.read(&Tokenizer::bytes()), &["no train split", "test_sft, train_sft"]);
    assert!(
        scored(&folder, &split("test_sft")).unwrap().ends_with("data/test_sft-00000-of-00001.csv")
    );
    assert_fails(folder_of(&["test.txt"]).read(&Tokenizer::bytes()), &["no train split"]);
    let twice = folder_of(&["train.csv", "train.jsonl"]);
    assert_fails(twice.read(&Tokenizer::bytes()), &["train.csv", "train.jsonl"]);
}

#[test]
fn models_runs_and_notes_beside_the_data_do_not_train() {
    let folder = folder_of(&[
        "b.txt",
        "a/z.md",
        "._b.txt",
        "merges.txt",
        "package.json",
        "base/tokenizer.json",
        "base/notes.txt",
        "run/run.json",
        "run/events.jsonl",
        "test-plan.txt",
    ]);
    folder.write("package.json", "{}");
    let llama2c_header = [64_u32, 172, 5, 8, 4, 512, 512].map(u32::to_le_bytes);
    folder.write("export.bin", llama2c_header.concat());
    let data = folder.read(&Tokenizer::bytes()).unwrap();
    assert_eq!(names(&data), ["a/z.md b.txt"]);
    assert!(
        data.warnings()[0].contains("package.json") && data.warnings()[1].contains("test-plan.txt")
    );
    assert_eq!(trained(&["rows.csv", "notes.txt"]), ["rows.csv"]);
    assert_eq!(trained(&["train.txt", "other.txt"]), ["train.txt"]);
}

#[test]
fn a_card_names_the_files_of_each_subset() {
    let folder = folder_of(&["en/a.csv", "en/b.csv", "fr/train.csv", "fr/test.csv"]);
    let card = "---\nconfigs:\n- config_name: en\n  data_files:\n  - split: train\n    path: en/b*\n  \
                - split: test\n    path: [en/a.csv]\n- config_name: fr\n  data_dir: fr\n---\n# Title\n";
    folder.write("README.md", card);
    assert_fails(folder.read(&Tokenizer::bytes()), &["--subset", "en, fr"]);
    for (subset, expected) in [("en", "train: en/b.csv"), ("fr", "train: fr/train.csv")] {
        let mut data = split("train");
        data.subset = Some(subset.into());
        assert_eq!(scored(&folder, &data).unwrap(), expected);
    }
    folder.write("README.md", card.replace("name: en\n", "name: en\n  default: true\n"));
    assert_eq!(scored(&folder, &DataOptions::default()).unwrap(), "test: en/a.csv");
}

#[test]
fn held_out_data_that_is_given_takes_the_place_of_the_folders_own() {
    let (bytes, folder) =
        (Tokenizer::bytes(), folder_of(&["d/train.txt", "d/valid.txt", "mine.txt"]));
    let path = |name| folder.0.path().join(name);
    let data = Dataset::open(&path("d"), Some(&path("mine.txt")), &options(&bytes)).unwrap();
    assert_eq!(names(&data), ["d/train.txt", "mine.txt"]);

    data.write(&path("tokens")).unwrap();
    let inside = |data: &DataOptions| {
        Dataset::open_split(&path("tokens"), &ReadOptions { data, ..options(&bytes) })
            .map(|d| names(&d))
    };
    assert_eq!(inside(&DataOptions::default()).unwrap(), ["mine.txt"]);
    assert_eq!(inside(&split("train")).unwrap(), ["d/train.txt"]);
    assert_fails(inside(&split("test")), &["no test split"]);
}
