//! `tokenizer`.

use crate::project::{Project, field};

#[test]
fn a_trained_tokenizer_shortens_its_text_and_sizes_a_preset() {
    let project = Project::new();
    let trained = project.result("tokenizer --data sample --vocab 600 --out words");
    assert_eq!(trained["vocab"], 600);
    project.result("tokenizer --data sample --vocab 600 --out again --threads 1");
    assert!(project.read("words/tokenizer.json") == project.read("again/tokenizer.json"));

    let count = |tokenizer: &str| {
        let lines =
            project.json(&format!("tokenize --model tiny --tokenizer {tokenizer} --data sample"));
        lines[0]["token_ids"].as_array().unwrap().len() as f64
    };
    let ratio = count("bytes") / count("words");
    assert!(
        ratio > 2.0 && (ratio / trained["bytes_per_token"].as_f64().unwrap() - 1.0).abs() < 0.05,
        "{ratio}"
    );
    let events = project
        .json("train --model tiny --tokenizer words --data sample --steps 1 --seq 16 --out run");
    assert!((field(&events, "step", "loss")[0] - 600f64.ln()).abs() < 0.3);
}

#[test]
fn rows_teach_their_words_and_not_their_keys() {
    let project = Project::new();
    project.write("rows.csv", format!("question,answer\n{}", "zebra,quagga\n".repeat(9)));
    let command =
        "tokenizer --data rows.csv --prompt-field question --completion-field answer --out words";
    project.says(command, 0, &["not 4096"]);
    let file = String::from_utf8(project.read("words/tokenizer.json")).unwrap();
    assert!(
        file.contains("\"zebra\"") && file.contains("\"quagga\"") && !file.contains("question")
    );
}

#[test]
fn it_replaces_nothing_and_needs_text() {
    let project = Project::new();
    project.write("taken/tokenizer.json", "mine");
    project.write("ids.bin", [1, 0, 2, 0]);
    project.write("empty.txt", "");
    for (options, cause) in [
        ("--data text.txt --out taken", "not an empty folder"),
        ("--data text.txt --out text.txt", "not an empty folder"),
        ("--data text.txt --out new --vocab 258", "from 259"),
        ("--data ids.bin --out new", "token ids"),
        ("--data empty.txt --out new", "no text"),
    ] {
        project.says(&format!("tokenizer {options}"), 1, &[cause]);
    }
    assert!(project.read("taken/tokenizer.json") == b"mine" && !project.path("new").exists());
}
