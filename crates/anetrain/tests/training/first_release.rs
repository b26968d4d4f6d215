//! Runs that anetrain 0.1 stopped midway. Their files were written by that release, and every
//! later one must resume them, so never make them again.

use std::path::Path;

use serde_json::Value;

use crate::project::{Project, field};

const RESUME: &str = "train --out run --resume";

/// A project with the fixture as its run, and what `expected.json` has of the unbroken run.
fn stored(fixture: &str) -> (Project, Value) {
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/training").join(fixture);
    let project = Project::new();
    for folder in ["", "model"] {
        for entry in fixture.join(folder).read_dir().unwrap().map(Result::unwrap) {
            if let Ok(bytes) = std::fs::read(entry.path()) {
                project.write(&format!("run/{folder}/{}", entry.file_name().display()), bytes);
            }
        }
    }
    let expected = serde_json::from_slice(&project.read("run/expected.json")).unwrap();
    (project, expected)
}

/// The run on prompts and completions, whose tokenizer is bytes with a chat template.
fn stored_examples() -> (Project, Value) {
    let (project, expected) = stored("run-v1-examples");
    project.write("run/model/tokenizer.json", anetrain_text::Tokenizer::bytes().json());
    (project, expected)
}

#[track_caller]
fn assert_close(losses: &[f64], expected: &[Value]) {
    assert_eq!(losses.len(), expected.len());
    for (loss, expected) in losses.iter().zip(expected) {
        assert!(
            (loss / expected.as_f64().unwrap() - 1.0).abs() < 1e-5,
            "{loss} against {expected}"
        );
    }
}

#[test]
fn a_run_on_a_stream_resumes() {
    let (project, expected) = stored("run-v1");
    let events = project.json(&format!("{RESUME} --data run/tokens.bin"));
    assert_eq!(field(&events, "step", "step"), [4.0, 5.0, 6.0]);
    assert_close(&field(&events, "step", "loss"), &expected.as_array().unwrap()[3..]);
}

#[test]
fn a_run_on_examples_keeps_its_held_out_rows_and_joins_prompts_as_it_did() {
    let (project, expected) = stored_examples();
    let events = project.json(&format!("{RESUME} --data run/sums.jsonl"));
    assert_close(&field(&events, "step", "loss")[..3], expected["losses"].as_array().unwrap());
    assert_close(&field(&events, "eval", "loss")[..1], &[expected["eval"]["loss"].clone()]);

    let record: Value = serde_json::from_slice(&project.read("run/run.json")).unwrap();
    let settings = ["hold_out", "chat_template"].map(|name| record["settings"][name].as_str());
    assert_eq!((settings, record["version"].as_u64()), ([Some("end"), Some("none")], Some(2)));
    project.json(&format!("{RESUME} --steps 301 --accept-changes"));
}

#[test]
fn tokens_that_this_release_reads_differently_must_be_accepted_once() {
    let (project, _) = stored_examples();
    // The first release read no weights, so this row trained like any other.
    let rows = String::from_utf8(project.read("run/sums.jsonl")).unwrap();
    project.write("sums.jsonl", rows.replacen('}', r#", "weight": 0}"#, 1));
    let resume = format!("{RESUME} --data sums.jsonl");
    project.says(&resume, 1, &["other tokens", "--accept-changes"]);
    project.says(&format!("{resume} --accept-changes"), 0, &["goes on with the new tokens"]);
    assert_eq!(project.events("run").pop().unwrap()["step"], 300);

    project.write("sums.jsonl", rows);
    project.says(&format!("{resume} --steps 301 --accept-changes"), 1, &["data has changed"]);
}

#[test]
fn a_run_that_read_a_table_as_prose_goes_on_by_the_commands_that_its_errors_give() {
    let (project, _) = stored_examples();
    project.write(
        "a.csv",
        format!("ask,reply\n{}", (0..40).map(|n| format!("{n},a\n")).collect::<String>()),
    );
    let fields = "--prompt-field ask --completion-field reply";
    project.says(&format!("{RESUME} --data a.csv"), 1, &["anetrain 0.1", fields]);
    project.says(&format!("{RESUME} --data a.csv {fields}"), 1, &["--accept-changes"]);
    project.json(&format!("{RESUME} --data a.csv {fields} --accept-changes"));
}

#[test]
fn a_preset_keeps_the_vocabulary_that_its_run_began_with() {
    let project = Project::new();
    project.write("ids.bin", [1, 0].repeat(20));
    project.json("train --model stories15m --data ids.bin --seq 4 --batch 1 --lora-rank 1 --steps 1 --out run");
    // The first release gave this preset 32,000 rows with any smaller tokenizer.
    project
        .json(&format!("{RESUME} --tokenizer bytes --steps 2 --accept-changes --sample-tokens 0"));
}
