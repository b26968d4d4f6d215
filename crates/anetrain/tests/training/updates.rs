//! What a step does to the weights.

use std::collections::BTreeMap;

use serde_json::json;

use crate::project::{Project, TRAIN, field};

type Tensors = BTreeMap<String, Vec<f32>>;

/// Plain gradient descent, whose update is the gradient itself.
const DESCENT: &str =
    "--optimizer sgd --weight-decay 0 --schedule constant --warmup 0 --val-fraction 0 --no-shuffle";

crate::on_both_devices!(
    lora_moves_every_factor_and_no_base_weight,
    accumulation_weighs_examples_by_their_trained_tokens,
    a_last_partial_step_is_applied,
    recomputation_gives_the_same_update,
);

fn distance(a: &Tensors, b: &Tensors) -> f64 {
    let pairs = a.values().flatten().zip(b.values().flatten());
    pairs.map(|(a, b)| f64::from(a - b).powi(2)).sum::<f64>().sqrt()
}

/// A project whose run `start` holds the model's first weights.
fn with_start() -> Project {
    let project = Project::new();
    project.json(&format!("{TRAIN} --steps 1 --lr 0 --out start"));
    project
}

#[track_caller]
fn assert_same_update(project: &Project, device: &str, runs: [&str; 2]) {
    let [a, b] = runs.map(|run| project.weights(run));
    let error = distance(&a, &b) / distance(&a, &project.weights("start"));
    // Sums in another order differ by f32's rounding on the CPU, and by fp16's on the simulator.
    assert!(error < if device == "cpu" { 1e-5 } else { 1e-2 }, "the updates differ by {error}");
}

fn lora_moves_every_factor_and_no_base_weight(device: &str) {
    let project = with_start();
    let base = project.read("start/model/model.safetensors");
    let lora = format!(
        "train --model start --data text.txt --seq 16 --device {device} --steps 2 --lora-rank 2 \
         --lora-targets q_proj,v_proj --weight-decay 0"
    );
    project.json(&format!("{lora} --lr 0 --out before"));
    let events = project.json(&format!("{lora} --lr 0.05 --out after"));
    let [before, after] = ["before", "after"]
        .map(|run| project.tensors(&format!("{run}/adapter/adapter_model.safetensors")));
    assert_eq!(after.len(), 8, "two factors of two linears in two layers");
    for (name, values) in &after {
        assert_ne!(*values, before[name], "{name} did not train");
    }
    assert_eq!(events[0]["trained_parameters"], after.values().map(Vec::len).sum::<usize>());

    // The base on disk and this adapter give the loss that the run saw, so its base had not moved.
    assert!(project.read("start/model/model.safetensors") == base);
    project.write("held.txt", &project.read("text.txt")[..65]);
    let next = lora
        .replace("text.txt", "held.txt")
        .replace("--steps 2", "--batch 4 --lr 0.05 --val-fraction 0 --schedule constant");
    project.json(&format!("{next} --steps 2 --out two"));
    let third = field(&project.json(&format!("{next} --steps 3 --out three")), "step", "loss")[2];
    let score = project.result("eval --model two --data held.txt --seq 16");
    let tolerance = if device == "cpu" { 1e-5 } else { 2e-3 };
    assert!(
        (score["loss"].as_f64().unwrap() / third - 1.0).abs() < tolerance,
        "{score} against {third}"
    );
}

fn accumulation_weighs_examples_by_their_trained_tokens(device: &str) {
    let project = with_start();
    // The prompts keep the two examples from sharing a row.
    let example =
        |answer: String| json!({ "prompt": "Say something, please: ", "completion": answer });
    project.write(
        "two.jsonl",
        format!("{}\n{}\n", example("ok".into()), example("many words".repeat(10))),
    );
    let train = format!(
        "train --model start --data two.jsonl --seq 128 --epochs 1 --lr 1 --clip 0 {DESCENT} --device {device}"
    );
    for (run, shape) in [("batched", "--batch 2"), ("accumulated", "--batch 1 --accum 2")] {
        let events = project.json(&format!("{train} {shape} --out {run}"));
        assert_eq!(field(&events, "step", "tokens"), [102.0]);
    }
    assert_same_update(&project, device, ["batched", "accumulated"]);
}

fn a_last_partial_step_is_applied(device: &str) {
    let project = with_start();
    let text = project.read("text.txt");
    for (name, windows) in [("three", 0..3), ("first", 0..2), ("last", 2..3)] {
        project.write(&format!("{name}.txt"), &text[16 * windows.start..=16 * windows.end]);
    }
    let train = format!("train --seq 16 --batch 1 --epochs 1 --lr 0.5 {DESCENT} --device {device}");
    let events =
        project.json(&format!("{train} --model start --data three.txt --accum 2 --out all"));
    assert_eq!(field(&events, "step", "tokens"), [32.0, 16.0]);
    project.json(&format!("{train} --model start --data first.txt --accum 2 --out first"));
    project.json(&format!("{train} --model first --data last.txt --out last"));
    assert_same_update(&project, device, ["all", "last"]);
}

fn recomputation_gives_the_same_update(device: &str) {
    let project = with_start();
    let train = format!("{TRAIN} {DESCENT} --lr 1 --steps 1 --device {device}");
    project.json(&format!("{train} --out kept"));
    project.json(&format!("{train} --recompute --out repeated"));
    assert_same_update(&project, device, ["kept", "repeated"]);
}

#[test]
fn the_reported_norm_is_before_clipping_and_the_update_after() {
    let project = with_start();
    let start = project.weights("start");
    for (run, clip) in [("free", 0.0), ("clipped", 0.25)] {
        let events =
            project.json(&format!("{TRAIN} {DESCENT} --lr 1 --steps 1 --clip {clip} --out {run}"));
        let norm = field(&events, "step", "grad_norm")[0];
        assert!(norm > 0.5);
        let expected = if clip > 0.0 { clip } else { norm };
        assert!((distance(&project.weights(run), &start) / expected - 1.0).abs() < 1e-4);
    }
}

#[test]
fn the_seed_alone_decides_the_run() {
    let project = Project::new();
    for (run, seed) in [("a", 1), ("b", 1), ("c", 2)] {
        project.json(&format!("{TRAIN} --steps 3 --seed {seed} --out {run}"));
    }
    assert!(project.weights("a") == project.weights("b"));
    assert!(project.weights("a") != project.weights("c"));
}

#[test]
fn evaluations_and_samples_do_not_disturb_training() {
    let project = Project::new();
    for device in ["cpu", "sim"] {
        let train = format!("{TRAIN} --steps 4 --device {device}");
        project.json(&format!("{train} --eval-every 1 --save-every 1 --out busy-{device}"));
        project.json(&format!("{train} --eval-every 0 --sample-tokens 0 --out quiet-{device}"));
        assert!(
            project.weights(&format!("busy-{device}"))
                == project.weights(&format!("quiet-{device}"))
        );
    }
}
