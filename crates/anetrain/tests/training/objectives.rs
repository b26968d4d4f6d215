//! Runs on preferences and on a teacher, and with Muon and dropout.

use serde_json::{Value, json};

use crate::on_both_devices;
use crate::project::{Project, field};

on_both_devices!(each_resumes_with_the_bits_of_an_unbroken_run, each_learns_on_an_int4_base);

const OBJECTIVES: [&str; 4] = [
    "--objective dpo --data pairs.jsonl",
    "--objective orpo --data pairs.jsonl",
    "--objective kto --data labels.jsonl",
    "--objective distill --data sums.jsonl --teacher teacher",
];
const TRAIN: &str = "train --model base --seq 16 --sample-tokens 0";
const STEADY: &str = "--schedule constant --warmup 0 --lr 3e-3";

/// It has a model in `base`, a better one in `teacher`, and data for each objective.
fn project() -> Project {
    let project = Project::new();
    let config = json!({
        "model_type": "llama", "vocab_size": 256, "hidden_size": 32, "intermediate_size": 64,
        "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.1,
    });
    project.write("config.json", config.to_string());
    let write = |name: &str, row: &dyn Fn(usize, String) -> Value| {
        let line = |n: usize| format!("{}\n", row(n, format!("{n}+{}:", n % 7)));
        project.write(name, (0..40).map(line).collect::<String>());
    };
    let good = |n: usize| format!(" yes{}", "!".repeat(n % 3));
    write("pairs.jsonl", &|n, it| json!({ "prompt": it, "chosen": good(n), "rejected": " nope" }));
    write("sums.jsonl", &|n, it| json!({ "prompt": it, "completion": good(n) }));
    write("labels.jsonl", &|n, it| {
        let completion = if n % 2 == 0 { good(n) } else { " nope".into() };
        json!({ "prompt": it, "completion": completion, "label": n % 2 == 0 })
    });
    let fresh = "train --model config.json --tokenizer bytes --seq 16 --sample-tokens 0";
    project.json(&format!("{fresh} --data text.txt --steps 3 --out base"));
    project.json(&format!("{fresh} --data sums.jsonl --steps 30 --out teacher"));
    project
}

#[test]
fn any_split_into_micro_batches_gives_the_same_steps() {
    let project = project();
    for (index, objective) in OBJECTIVES.iter().enumerate() {
        let [whole, split] = [(4, 1), (1, 4)].map(|(batch, accum)| {
            project.json(&format!(
                "{TRAIN} {objective} {STEADY} --lora-rank 2 --lora-dropout 0.2 --steps 7 --batch {batch} \
                 --accum {accum} --device cpu --out run{index}-{batch}"
            ))
        });
        for name in ["loss", "grad_norm"] {
            let [whole, split] = [&whole, &split].map(|events| field(events, "step", name));
            let agree = whole.iter().zip(&split).all(|(a, b)| (a / b - 1.0).abs() < 1e-4);
            assert!(agree && whole.len() == 7, "{objective}, {name}: {whole:?} {split:?}");
        }
    }
}

fn each_resumes_with_the_bits_of_an_unbroken_run(device: &str) {
    let project = project();
    for (index, objective) in OBJECTIVES.iter().enumerate() {
        let train = format!(
            "{TRAIN} {objective} {STEADY} --optimizer muon --lora-rank 2 --lora-dropout 0.2 --batch 2 \
             --val-fraction 0 --device {device}"
        );
        project.json(&format!("{train} --steps 5 --out whole{index}"));
        project.json(&format!("{train} --steps 2 --out cut{index}"));
        // The longer run takes rows that have no scores yet.
        project.json(&format!("train --out cut{index} --resume --steps 5 --accept-changes"));
        let adapter =
            |run| project.read(&format!("{run}{index}/adapter/adapter_model.safetensors"));
        assert!(adapter("cut") == adapter("whole"), "{objective}");
    }
}

#[test]
fn damaged_or_deleted_scores_are_made_again_from_the_starting_model() {
    let project = project();
    let train = format!("{TRAIN} {} {STEADY} --batch 2 --device cpu", OBJECTIVES[0]);
    project.json(&format!("{train} --steps 6 --out whole"));
    for run in ["torn", "deleted"] {
        project.json(&format!("{train} --steps 3 --out {run}"));
        let name = format!("{run}/scores");
        let scores = project.read(&name);
        match run {
            "torn" => project.write(&name, &scores[..scores.len() / 2]),
            _ => std::fs::remove_file(project.path(&name)).unwrap(),
        }
        project.json(&format!("train --out {run} --resume --steps 6 --accept-changes"));
        assert!(project.weights(run) == project.weights("whole"), "{run}");
    }
}

#[test]
fn a_teacher_is_needed_again_only_for_rows_that_it_has_not_scored() {
    let project = project();
    let train = format!("{TRAIN} {} --batch 2 --device cpu", OBJECTIVES[3]);
    project.json(&format!("{train} --epochs 1 --out all"));
    project.json(&format!("{train} --steps 1 --out some"));
    std::fs::rename(project.path("teacher"), project.path("moved")).unwrap();
    project.json("train --out all --resume --epochs 2 --accept-changes");
    let longer = "train --out some --resume --steps 4 --accept-changes";
    project.says(longer, 1, &["--teacher"]);
    project.says(&format!("{longer} --teacher base"), 1, &["the teacher has changed"]);
    project.json(&format!("{longer} --teacher moved"));
}

fn each_learns_on_an_int4_base(device: &str) {
    let project = project();
    for (index, objective) in OBJECTIVES.iter().enumerate() {
        let events = project.json(&format!(
            "{TRAIN} {objective} --lora-rank 4 --base-dtype int4 --steps 16 --batch 2 --val-fraction 0.2 \
             --device {device} --out run{index}"
        ));
        let name = if index == 3 { "loss" } else { "margin" };
        let figures = field(&events, "eval", name);
        let gain = (figures[figures.len() - 1] - figures[0]) * if index == 3 { -1.0 } else { 1.0 };
        assert!(gain > 0.01, "{objective}: {name} {figures:?}");
        if index == 0 {
            assert!((field(&events, "step", "loss")[0] - 2f64.ln()).abs() < 1e-12);
        }
    }
}

#[test]
fn dropout_changes_the_steps_and_not_the_evaluations() {
    let project = project();
    let [with, without] = [0.5, 0.0].map(|rate| {
        project.json(&format!(
            "{TRAIN} --data text.txt {STEADY} --lora-rank 2 --lora-dropout {rate} --steps 2 --out run{rate}"
        ))
    });
    assert_eq!(field(&with, "eval", "loss")[0], field(&without, "eval", "loss")[0]);
    assert_ne!(field(&with, "step", "grad_norm")[0], field(&without, "step", "grad_norm")[0]);
}

#[test]
fn data_and_options_of_another_objective_are_refused_by_name() {
    let project = project();
    let wider = json!({
        "model_type": "llama", "vocab_size": 300, "hidden_size": 16, "intermediate_size": 16,
        "num_hidden_layers": 1, "num_attention_heads": 2,
    });
    project.write("wider.json", wider.to_string());
    let mut wide: Value = serde_json::from_slice(&project.read("config.json")).unwrap();
    wide["intermediate_size"] = 200_000.into();
    project.write("wide.json", wide.to_string());
    let too_large = "--data sums.jsonl --objective distill --teacher wide.json --memory-limit 0.1";
    project.says(
        &format!("plan --model base --device cpu {too_large}"),
        0,
        &["--teacher: scoring needs"],
    );
    for (options, cause) in [
        (too_large, "--teacher: scoring needs"),
        ("--data pairs.jsonl", "--objective dpo"),
        ("--data labels.jsonl", "--objective kto"),
        ("--data labels.jsonl --objective dpo", "--objective kto"),
        ("--data pairs.jsonl --objective kto", "--objective dpo"),
        ("--data sums.jsonl --objective orpo", "--objective sft"),
        ("--data text.txt --objective dpo", "--objective sft"),
        ("--data sums.jsonl --beta 0.2", "--beta is for"),
        ("--data sums.jsonl --teacher teacher", "--objective distill"),
        ("--data sums.jsonl --objective distill", "needs --teacher"),
        ("--data sums.jsonl --objective distill --teacher wider.json", "another vocabulary"),
    ] {
        project.says(&format!("{TRAIN} {options} --out run"), 1, &[cause]);
        assert!(!project.path("run/run.json").exists(), "{options}");
    }
}
