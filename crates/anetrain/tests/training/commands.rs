//! What `train`, `eval`, `plan` and `bench train` print and write.

use std::process::Stdio;

use serde_json::Value;

use crate::project::{Project, TRAIN, field, finish};

fn number(value: &Value, key: &str) -> f64 {
    value[key].as_f64().unwrap_or_else(|| panic!("no number {key} in {value}"))
}

#[test]
fn an_epoch_takes_every_window_and_stdout_is_the_event_file() {
    let project = Project::new();
    let windows = (project.read("text.txt").len() - 1) / 16;
    let events = project.json(&format!("{TRAIN} --val-fraction 0 --epochs 1 --out run"));
    assert_eq!(events, project.events("run"));
    assert_eq!(field(&events, "step", "tokens").iter().sum::<f64>(), (16 * windows) as f64);
    assert_eq!(events.last().unwrap()["step"], windows.div_ceil(2));
    assert!(field(&events, "eval", "loss").is_empty() && !project.path("run/best").exists());

    let twice = project.json(&format!("{TRAIN} --val-fraction 0 --epochs 2 --out twice"));
    assert_eq!(field(&twice, "step", "tokens").iter().sum::<f64>(), (32 * windows) as f64);
}

#[test]
fn eval_scores_every_token_whatever_the_batch() {
    let project = Project::new();
    let eval = "eval --model config.json --tokenizer bytes --data text.txt --seq 16";
    let [one, many] = [1, 7].map(|batch| project.result(&format!("{eval} --batch {batch}")));
    assert_eq!(one["tokens"], project.read("text.txt").len() - 1);
    assert_eq!(one["tokens"], many["tokens"]);
    assert!((number(&one, "loss") - number(&many, "loss")).abs() < 1e-6);
    assert_eq!(number(&one, "perplexity"), number(&one, "loss").exp());
}

#[test]
fn an_evaluation_can_be_bounded() {
    let project = Project::new();
    let events =
        project.json(&format!("{TRAIN} --steps 1 --val-fraction 0.5 --eval-batches 3 --out run"));
    assert_eq!(field(&events, "eval", "tokens"), [96.0, 96.0]);
}

#[test]
fn token_files_train_with_no_tokenizer_and_no_samples() {
    let project = Project::new();
    let ids: Vec<u8> = (0..400u16).flat_map(|n| (n % 256).to_le_bytes()).collect();
    project.write("ids.bin", ids);
    let events =
        project.json("train --model config.json --data ids.bin --seq 16 --steps 2 --out run");
    assert_eq!(field(&events, "eval", "step"), [0.0, 2.0]);
    assert!(field(&events, "sample", "step").is_empty());
}

#[test]
fn a_closed_stdout_does_not_stop_a_run() {
    let project = Project::new();
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut train = project.command(&format!("{TRAIN} --steps 3 --out run --json"));
    finish(train.stdout(writer).stderr(Stdio::piped()), 0);
    assert_eq!(project.events("run").last().unwrap()["outcome"], "finished");
}

#[test]
fn a_trace_has_the_first_steps_and_their_phases() {
    let project = Project::new();
    project.json(&format!("{TRAIN} --device cpu --steps 7 --trace trace.json --out run"));
    let trace: Value = serde_json::from_slice(&project.read("trace.json")).unwrap();
    let spans = trace["traceEvents"].as_array().unwrap();
    let count = |name: &str| spans.iter().filter(|span| span["name"] == name).count();
    assert_eq!([count("step 5"), count("step 6")], [1, 0]);
    assert!(count("optimizer") >= 5);
}

#[test]
fn plan_counts_what_a_simulated_run_places_and_emits_valid_mil() {
    let project = Project::new();
    let shape = "--model config.json --seq 16 --batch 2 --device sim:m1";
    let plan = project.result(&format!("plan {shape} --emit mil"));
    let start = &project
        .json(&format!("train {shape} --tokenizer bytes --data text.txt --steps 1 --out run"))[0];
    assert_eq!(plan["placement"], start["placement"]);
    assert!(number(&plan, "ane_flop_share") > 0.9 && number(&plan, "memory_bytes") > 0.0);
    assert!(number(&plan, "calls_per_micro_batch") >= number(&plan, "programs"));

    let files: Vec<_> = std::fs::read_dir(project.path("mil")).unwrap().collect();
    assert_eq!(plan["programs"], files.len());
    for file in files {
        let name = file.unwrap().file_name().into_string().unwrap();
        project.says(&format!("mil check mil/{name} --chip m1"), 0, &[]);
    }
}

#[test]
fn plan_needs_no_memory_for_the_model_and_shows_the_cpu_too() {
    let project = Project::new();
    let config = String::from_utf8(project.read("config.json")).unwrap();
    let huge = config
        .replace(":16,", ":8192,")
        .replace(":24,", ":262144,")
        .replace("layers\":2", "layers\":200");
    project.write("huge.json", huge);
    let plan = project.result("plan --model huge.json --device cpu");
    assert!(number(&plan, "memory_bytes") > 1e13);
    assert_eq!(["programs", "ane_flop_share"].map(|key| plan[key].to_string()), ["0", "0.0"]);
    assert!(number(&project.result("plan --model stories15m"), "programs") > 0.0);
}

#[test]
fn bench_reports_the_median_and_labels_the_simulator() {
    let project = Project::new();
    let bench = "bench train --model config.json --seq 16 --batch 2 --accum 3 --steps 3";
    let report = project.result(&format!("{bench} --device cpu"));
    let mut times: Vec<f64> = serde_json::from_value(report["step_ms"].clone()).unwrap();
    times.sort_by(f64::total_cmp);
    assert_eq!((times.len(), times[1]), (3, number(&report, "ms_per_step")));
    assert!((number(&report, "tokens_per_s") * times[1] / 96_000.0 - 1.0).abs() < 1e-9);
    for key in ["gflops", "peak_rss_mib", "peak_gflops"] {
        assert!(number(&report, key) > 0.0);
    }
    assert_eq!(report["simulated"], false);

    let (text, _) = finish(&mut project.command(&format!("{bench} --device sim --layers 1")), 0);
    assert!(text.contains("not the hardware's"), "{text}");
}

#[test]
fn common_options_are_accepted_where_they_have_no_effect() {
    let project = Project::new();
    let common = "--model config.json --tokenizer bytes --seq 8 --batch 2 --device cpu";
    for command in [
        "tokenize --data text.txt",
        "export --format hf --out out",
        "generate --prompt a --max-tokens 1",
        "bench generate --max-tokens 1 --repeats 1",
    ] {
        project.json(&format!("{command} {common}"));
    }
}

#[test]
fn a_folder_may_have_more_token_files_than_a_process_can_open() {
    let project = Project::new();
    for part in 0..300 {
        project.write(&format!("parts/{part:03}.bin"), [7, 0, 8, 0]);
    }
    let limited = ["/bin/sh", "-c", "ulimit -n 256 && exec \"$@\"", "sh"];
    let train = "train --model config.json --data parts --seq 16 --batch 2 --steps 1 --out run";
    crate::project::finish(&mut project.command_under(&limited, train), 0);
}
