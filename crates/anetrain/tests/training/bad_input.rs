//! Mistakes, each of which must end in a message that names the cause, and leave nothing behind.

use crate::project::{Project, TRAIN};

#[test]
fn a_mistyped_model_is_never_a_random_start() {
    let project = Project::new();
    project.write("runs/note.txt", "");
    for name in ["./typo", "typo", "/no/such/model", "runs", "text.txt"] {
        project.says(&format!("train --model {name} --data text.txt --out run"), 1, &[name]);
        project.says(&format!("eval --model {name} --data text.txt"), 1, &[name]);
        project.says(&format!("plan --model {name}"), 1, &[name]);
    }
    assert!(!project.path("run").exists());
}

#[test]
fn a_random_start_and_the_cpu_are_announced() {
    let project = Project::new();
    let stderr = project.says(&format!("{TRAIN} --steps 1 --out run"), 0, &["random weights"]);
    assert_eq!(stderr.matches("Using the CPU").count(), 1);
    project.says(
        &format!("{TRAIN} --device ane --out other"),
        1,
        &["--device cpu", "--device sim"],
    );
    let stderr = project.says(
        "train --model run --data text.txt --seq 16 --steps 1 --device cpu --out next",
        0,
        &[],
    );
    assert!(!stderr.contains("random") && !stderr.contains("Using the CPU"));
}

#[test]
fn values_out_of_range_are_usage_errors() {
    let project = Project::new();
    for bad in [
        "--steps 0",
        "--seq 0",
        "--batch 0",
        "--accum 0",
        "--threads 0",
        "--epochs 0",
        "--lr nan",
        "--lr -1",
        "--lr inf",
        "--clip -1",
        "--val-fraction 1",
        "--optimizer lion",
        "--schedule linear",
        "--device tpu",
        "--device sim:m9",
        "--lora-rank 0",
        "--steps 1 --epochs 1",
    ] {
        let option = bad.split(' ').next().unwrap();
        project.says(&format!("train --model tiny --data text.txt --out run {bad}"), 2, &[option]);
    }
    project.says("train --model tiny --out run", 2, &["--data"]);
}

#[test]
fn settings_that_cannot_work_are_refused_before_a_folder_is_made() {
    let project = Project::new();
    for (bad, cause) in [
        ("--lora-alpha 4", "--lora-rank"),
        ("--lora-rank 2 --lora-targets nose", "nose"),
        ("--batch 18446744073709551615", "--batch"),
        ("--accum 18446744073709551615", "--accum"),
        ("--seq 100000", "100001 tokens"),
    ] {
        project.says(&format!("train --model tiny --data text.txt --out run {bad}"), 1, &[cause]);
    }
    project.says("train --model tiny --data missing.txt --out run", 1, &["missing.txt"]);
    assert!(!project.path("run").exists());
}

#[test]
fn settings_that_are_probably_slips_get_a_note() {
    let project = Project::new();
    project.write(
        "config.json",
        String::from_utf8(project.read("config.json"))
            .unwrap()
            .replace('{', r#"{"max_position_embeddings": 100,"#),
    );
    let train = "train --model config.json --tokenizer bytes --data text.txt --out run";
    let notes = ["ends at step 10;", "only 3 of --batch 7", "context of 100"];
    project.says(&format!("{train} --seq 200 --batch 7"), 0, &notes);
}

#[test]
fn files_in_the_output_folder_are_never_overwritten() {
    let project = Project::new();
    project.write("mine/model/notes.txt", "keep");
    project.says(&format!("{TRAIN} --out mine"), 1, &["mine already holds `model`"]);
    project.says(&format!("{TRAIN} --out text.txt"), 1, &["not a folder"]);
    assert_eq!(project.read("mine/model/notes.txt"), b"keep");
    project.json(&format!("{TRAIN} --steps 1 --out ."));
}

#[test]
fn a_run_that_cannot_fit_is_refused_with_options_that_do() {
    let project = Project::new();
    project.write("text.txt", project.read("text.txt").repeat(8));
    let bytes = |options: &str| {
        let plan = project.result(&format!("plan --model tiny --device cpu --seq 64 {options}"));
        plan["memory_bytes"].as_f64().unwrap() / f64::from(1 << 30)
    };
    let limit = (bytes("--batch 2") + bytes("--batch 4")) / 2.0;
    let train = format!(
        "train --model tiny --data text.txt --device cpu --seq 64 --steps 1 --out run --memory-limit {limit}"
    );
    let advice = project.says(&format!("{train} --batch 8"), 1, &["needs about", "--lora-rank 8"]);
    assert!(advice.contains("\n  --batch 2 --accum 4 ("), "{advice}");
    assert!(!project.path("run").exists());
    project.json(&format!("{train} --batch 2 --accum 4"));
    project.says("bench train --model tiny --memory-limit 0.001", 1, &["smaller --model"]);
}

#[test]
fn the_flags_of_maderix_name_their_equivalents() {
    let project = Project::new();
    project.says("train --scratch", 2, &["--model stories110m"]);
    project.says("train --ckpt old.bin --resume", 2, &["--out", "--model"]);
    project.json(&format!("{TRAIN} --scratch --steps 1 --out run"));
    project.says("train --scratch --model run --data text.txt --out next", 2, &["config.json"]);
}

#[test]
fn a_tokenizer_with_more_ids_than_the_model_is_announced() {
    let project = Project::new();
    let eval = "eval --model config.json --tokenizer bytes --data text.txt --seq 16";
    assert!(!project.says(eval, 0, &[]).contains("tokenizer"));
    let config = String::from_utf8(project.read("config.json")).unwrap();
    project.write("config.json", config.replace("256", "128"));
    project.says(eval, 0, &["256 ids", "only 128"]);
}

#[test]
fn a_token_file_is_not_written_where_its_own_data_would_read_it() {
    let project = Project::new();
    project.write("m/a.txt", "some text");
    let tokenize = |out| format!("tokenize --model tiny --data m --out {out}");
    for out in ["m/all.tokens", "./m/new/all", "m/valid.tokens"] {
        project.says(&tokenize(out), 1, &["read as part of m"]);
        assert!(!project.path(out).exists());
    }
    project.json(&tokenize("m.tokens"));
    project.write("m/train.txt", "the only split");
    project.json(&tokenize("m/all.tokens"));
}

#[test]
fn a_trace_or_a_report_replaces_only_its_own_kind() {
    let project = Project::new();
    let text = project.read("text.txt");
    project.says(&format!("{TRAIN} --steps 1 --out a --trace text.txt"), 1, &["earlier trace"]);
    for out in ["a", "b"] {
        project.json(&format!("{TRAIN} --steps 1 --out {out} --trace trace.json"));
        project.json(&format!("report {out}"));
    }
    project.says("report a --out text.txt", 1, &["not an HTML page"]);
    assert_eq!(project.read("text.txt"), text);
}

#[test]
fn a_model_too_large_for_memory_is_neither_exported_nor_calibrated() {
    let project = Project::new();
    let config = serde_json::json!({
        "model_type": "llama", "vocab_size": 4_000_000, "hidden_size": 65_536,
        "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 512,
    });
    project.write("config.json", config.to_string());
    for command in [
        "export --format hf --out out",
        "export --format gguf --out out",
        "export --format coreml --out out",
        "eval --quantize int8 --data text.txt --seq 16",
    ] {
        let command = format!("{command} --model config.json --tokenizer bytes");
        project.says(&command, 1, &["of memory", "smaller --model"]);
    }
    assert!(!project.path("out").exists() && !project.path(".out.partial").exists());
}
