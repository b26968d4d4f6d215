//! Runs on a quantised base, and in bf16.

use anetrain_kernels::Bf16Unit;
use serde_json::json;

use crate::on_both_devices;
use crate::project::{Project, TRAIN, field};

on_both_devices!(a_run_on_an_int4_base_learns_resumes_and_is_scored_on_that_base);

const ON_INT4: &str = "--lora-rank 4 --base-dtype int4 --lr 1e-2 --schedule constant --warmup 0";

/// Its rows fit the groups, and its products are large enough for bf16.
fn project() -> Project {
    let project = Project::new();
    let config = json!({
        "model_type": "llama", "vocab_size": 256, "hidden_size": 32, "intermediate_size": 64,
        "num_hidden_layers": 3, "num_attention_heads": 2, "initializer_range": 0.1,
    });
    project.write("config.json", config.to_string());
    project
}

fn a_run_on_an_int4_base_learns_resumes_and_is_scored_on_that_base(device: &str) {
    let project = project();
    let train = format!("{TRAIN} {ON_INT4} --device {device} --valid text.txt --eval-batches 0");
    let events = project.json(&format!("{train} --steps 6 --out whole"));
    assert!(events.iter().any(|event| event["event"] == "sample"));
    let held_out = field(&events, "eval", "loss");
    let (first, last) = (held_out[0], held_out[held_out.len() - 1]);
    assert!(last < first - 0.3, "{held_out:?}");

    project.json(&format!("{train} --steps 3 --out cut"));
    project.says("train --out cut --resume --base-dtype int8", 1, &["--base-dtype was \"int4\""]);
    project.json("train --out cut --resume --steps 6 --accept-changes");
    let adapter = |run| project.read(&format!("{run}/adapter/adapter_model.safetensors"));
    assert!(adapter("cut") == adapter("whole"));

    let score = |options: &str| {
        let command =
            format!("eval --model whole --data text.txt --seq 16 --device {device} {options}");
        project.result(command.trim())["loss"].as_f64().unwrap()
    };
    let (on_its_base, on_another) =
        ((score("") - last).abs(), (score("--base-dtype f32") - last).abs());
    assert!(on_its_base < 1e-3 && on_another > 3e-3, "{on_its_base} and {on_another}");
}

#[test]
fn a_base_type_needs_frozen_weights() {
    project().says(
        &format!("{TRAIN} --base-dtype int4 --out run"),
        1,
        &["--base-dtype int4", "--lora-rank"],
    );
}

#[test]
fn a_run_in_bf16_stays_near_f32_and_resumes_in_bf16() {
    let project = project();
    let train = format!("{TRAIN} --device cpu --schedule constant --warmup 0");
    let losses =
        |options: &str| field(&project.json(&format!("{train} {options}")), "step", "loss");
    let (exact, rounded) =
        (losses("--steps 4 --out f32"), losses("--steps 4 --out bf16 --precision bf16"));
    assert!(
        exact.iter().zip(&rounded).all(|(a, b)| a != b && (a / b - 1.0).abs() < 2e-3),
        "{exact:?} {rounded:?}"
    );

    losses("--steps 2 --out cut --precision bf16");
    project.json("train --out cut --resume --steps 4 --accept-changes");
    assert_eq!(project.weights("cut"), project.weights("bf16"));
    let eval = "eval --model bf16 --data text.txt --precision bf16 --device";
    project.says(&format!("{eval} sim"), 0, &["no effect on sim"]);
    let said = project.says(&format!("{eval} cpu"), 0, &[]);
    assert_eq!(said.contains("is no faster"), Bf16Unit::best() == Bf16Unit::None, "{said}");
}

#[test]
fn qwen3_on_an_int4_base_is_planned_to_fit_small_machines() {
    let project = Project::new();
    for ([width, hidden, layers, heads], options, most_mib) in [
        ([1024, 3072, 28, 16], "--seq 256 --device cpu --threads 2", 1100),
        ([2560, 9728, 36, 32], "--seq 1024 --recompute --device sim:m1", 4608),
    ] {
        let config = json!({
            "model_type": "qwen3", "vocab_size": 151_936, "tie_word_embeddings": true,
            "hidden_size": width, "intermediate_size": hidden, "num_hidden_layers": layers,
            "num_attention_heads": heads, "num_key_value_heads": 8, "head_dim": 128,
        });
        project.write("config.json", config.to_string());
        let plan = "plan --model config.json --lora-rank 8 --base-dtype int4 --batch 1";
        let mib =
            project.result(&format!("{plan} {options}"))["memory_bytes"].as_u64().unwrap() >> 20;
        assert!(mib < most_mib, "{mib} MiB with {options}");
    }
}
