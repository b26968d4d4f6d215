//! Runs that are killed, interrupted, starved of disk or resumed with something else.

use std::time::{Duration, Instant};

use crate::project::{Project, TRAIN, field, finish};

/// With these, a run that stopped after some step must equal a run of that many steps.
const FLAT: &str = "--schedule constant --warmup 0 --eval-every 0 --sample-tokens 0";
const ENDLESS: &str = "--steps 1000000000";
const RESUME: &str = "train --out run --resume";

crate::on_both_devices!(
    a_kill_and_a_resume_give_the_unbroken_run,
    a_kill_and_a_resume_give_the_unbroken_adapter,
    a_kill_and_a_resume_give_the_unbroken_int8_scales,
    kills_during_saves_lose_no_checkpoint,
    ctrl_c_loses_no_step,
    a_full_disk_keeps_the_last_checkpoint,
    a_saved_model_scores_as_it_did_in_the_run,
    divergence_stops_the_run_and_keeps_the_checkpoint,
);

fn kill_and_resume(device: &str, options: &str, weights: &str) {
    let project = Project::new();
    // 24 steps cross the end of the first epoch.
    let train = format!(
        "{TRAIN} --device {device} --steps 24 --save-every 4 --eval-every 3 --seed 5 {options}"
    );
    let unbroken = project.json(&format!("{train} --out whole"));
    let mut run = project.spawn(&format!("{train} --out run"));
    while run.next("step") < 10 {}
    drop(run);
    project.json(RESUME);

    assert!(project.read(&format!("run/{weights}")) == project.read(&format!("whole/{weights}")));
    let events = project.events("run");
    for (kind, name) in [("step", "step"), ("step", "loss"), ("step", "lr"), ("eval", "loss")] {
        assert_eq!(field(&events, kind, name), field(&unbroken, kind, name), "{kind} {name}");
    }
}

fn a_kill_and_a_resume_give_the_unbroken_run(device: &str) {
    kill_and_resume(device, "", "model/model.safetensors");
}

fn a_kill_and_a_resume_give_the_unbroken_adapter(device: &str) {
    kill_and_resume(device, "--lora-rank 2", "adapter/adapter_model.safetensors");
}

fn a_kill_and_a_resume_give_the_unbroken_int8_scales(device: &str) {
    kill_and_resume(device, "--qat int8 --lr 0.05", "model/int8_scales.json");
    kill_and_resume(device, "--qat int8 --lr 0.05 --lora-rank 2", "adapter/int8_scales.json");
}

#[track_caller]
fn assert_equals_a_run_of(steps: u64, project: &Project, device: &str) {
    let unbroken =
        project.json(&format!("{TRAIN} {FLAT} --device {device} --steps {steps} --out whole"));
    assert!(project.weights("run") == project.weights("whole"));
    assert_eq!(field(&project.events("run"), "step", "loss"), field(&unbroken, "step", "loss"));
}

fn kills_during_saves_lose_no_checkpoint(device: &str) {
    let project = Project::new();
    let mut command =
        format!("{TRAIN} {FLAT} {ENDLESS} --device {device} --save-every 1 --out run");
    for partial in ["run/.model.partial", "run/.checkpoint.partial"].map(|name| project.path(name))
    {
        // A kill may come just too late, so go on until one leaves a half-written save behind.
        let has_struck = (0..100).any(|_| {
            let mut run = project.spawn(&command);
            let saved = run.next("checkpoint");
            let start = Instant::now();
            while !partial.exists() && start.elapsed() < Duration::from_millis(200) {}
            drop(run);
            let has_struck = partial.exists();
            project.result("eval --model run --data text.txt --seq 16");
            command = RESUME.into();
            assert!(project.spawn(RESUME).next("resume") >= saved);
            has_struck
        });
        assert!(has_struck, "no kill came during a write of {}", partial.display());
    }
    let mut run = project.spawn(RESUME);
    run.next("step");
    assert_equals_a_run_of(run.interrupt("INT"), &project, device);
}

fn ctrl_c_loses_no_step(device: &str) {
    let project = Project::new();
    let mut run = project.spawn(&format!("{TRAIN} {FLAT} {ENDLESS} --device {device} --out run"));
    run.next("step");
    let stopped = run.interrupt("INT");
    let mut run = project.spawn(RESUME);
    assert_eq!(run.next("step"), stopped + 1);
    let stopped = run.interrupt("TERM");
    let mut run = project.spawn(RESUME);
    assert_eq!(run.next("step"), stopped + 1);
    assert_equals_a_run_of(run.interrupt("HUP"), &project, device);
}

#[test]
fn a_run_under_nohup_outlives_its_terminal() {
    let project = Project::new();
    let script =
        r#"trap '' HUP; "$@" & until [ -s run/events.jsonl ]; do :; done; kill -HUP $!; wait $!"#;
    let train = format!("{TRAIN} {FLAT} --steps 1000 --out run");
    finish(&mut project.command_under(&["/bin/sh", "-c", script, "sh"], &train), 0);
    assert_eq!(project.events("run").pop().unwrap()["step"], 1000);
}

fn a_full_disk_keeps_the_last_checkpoint(device: &str) {
    let project = Project::new();
    let mut run = project
        .spawn(&format!("{TRAIN} {FLAT} {ENDLESS} --device {device} --save-every 2 --out run"));
    run.next("checkpoint");
    let stopped = run.interrupt("INT");
    let checkpoint = project.read("run/checkpoint");

    // The first limit stops the weights, and the second only the checkpoint, which is larger.
    for bytes in [project.read("run/model/model.safetensors").len() / 2, checkpoint.len() / 2] {
        let limit = format!("ulimit -f {} && exec \"$@\"", bytes / 512);
        let (_, stderr) =
            finish(&mut project.command_under(&["/bin/sh", "-c", &limit, "sh"], RESUME), 1);
        assert!(stderr.contains("too large"), "{stderr}");
        assert!(project.read("run/checkpoint") == checkpoint);
        assert!(!project.path("run/.checkpoint.partial").exists());
    }
    let mut run = project.spawn(RESUME);
    assert_eq!(run.next("step"), stopped + 1);
    assert_equals_a_run_of(run.interrupt("INT"), &project, device);
}

fn a_saved_model_scores_as_it_did_in_the_run(device: &str) {
    let project = Project::new();
    project.write("data/train.txt", project.read("text.txt"));
    project.write("data/valid.txt", "7 and 8 make 15. 9 and 3 make 12. 50 and 50 make 100.\n");
    let common = format!("--seq 16 --batch 2 --device {device}");
    let train = "train --model config.json --tokenizer bytes --data data --out run";
    let events = project.json(&format!("{train} {common} --steps 12 --eval-every 2 --lr 0.3"));
    let losses = field(&events, "eval", "loss");
    assert_eq!(field(&events, "eval", "step"), [0.0, 2.0, 4.0, 6.0, 8.0, 10.0, 12.0]);
    assert_eq!(field(&events, "sample", "step"), field(&events, "eval", "step")[1..]);

    let best = losses.iter().copied().fold(f64::MAX, f64::min);
    for (model, expected) in [("run", losses[6]), ("run/best", best)] {
        let score = project.result(&format!("eval --model {model} --data data/valid.txt {common}"));
        // A new process on the simulator finds its fp16 scales afresh.
        let tolerance = if device == "cpu" { 0.0 } else { 2e-3 * expected };
        assert!(
            (score["loss"].as_f64().unwrap() - expected).abs() <= tolerance,
            "{model}: {score}"
        );
    }
}

fn divergence_stops_the_run_and_keeps_the_checkpoint(device: &str) {
    let project = Project::new();
    // Decay multiplies each matrix by about -100 a step, so the first steps are still finite.
    let wild = "--lr 0.001 --weight-decay 100000 --save-every 1 --val-fraction 0 --steps 60";
    let stderr = project.says(
        &format!("{TRAIN} {FLAT} {wild} --device {device} --out run"),
        1,
        &["is kept"],
    );
    let events = project.events("run");
    let end = events.last().unwrap();
    assert_eq!(end["outcome"], "failed");
    assert!(stderr.contains(end["error"].as_str().unwrap()));
    assert!(field(&events, "step", "loss").iter().all(|loss| loss.is_finite()));
    assert!(project.weights("run").values().flatten().all(|weight| weight.is_finite()));
    let saved = *field(&events, "checkpoint", "step").last().unwrap();
    assert_eq!(project.spawn("train --out run --resume --device cpu").next("resume") as f64, saved);
}

/// A run that has a checkpoint and is not finished.
fn interrupted(options: &str) -> (Project, u64) {
    let project = Project::new();
    let mut run = project.spawn(&format!("{TRAIN} {FLAT} {ENDLESS} {options} --out run"));
    run.next("step");
    let step = run.interrupt("INT");
    (project, step)
}

#[test]
fn a_run_goes_on_on_another_device_and_says_so() {
    let (project, _) = interrupted("--device cpu");
    for device in ["sim:m1", "cpu"] {
        let mut run = project.spawn(&format!("{RESUME} --device {device}"));
        run.next("step");
        run.interrupt("INT");
    }
    let events = project.events("run");
    assert!(events.iter().any(|event| event["message"].to_string().contains("saved on sim:m1")));
    let losses = field(&events, "step", "loss");
    let unbroken = project.json(&format!("{TRAIN} {FLAT} --steps {} --out whole", losses.len()));
    for (loss, expected) in losses.iter().zip(field(&unbroken, "step", "loss")) {
        assert!((loss / expected - 1.0).abs() < 0.01, "{loss} against {expected}");
    }
}

#[test]
fn two_runs_cannot_share_a_folder() {
    let project = Project::new();
    let train = format!("{TRAIN} {FLAT} {ENDLESS} --out run");
    let mut first = project.spawn(&train);
    first.next("step");
    project.says(&train, 1, &["another run is using run"]);
    project.says(RESUME, 1, &["another run is using run"]);
    let steps = first.interrupt("INT");
    project.says(&train, 1, &["already holds a run", "--resume"]);
    assert_equals_a_run_of(steps, &project, "cpu");
}

#[test]
fn a_kill_before_the_first_save_starts_the_run_again() {
    let project = Project::new();
    project.spawn(&format!("{TRAIN} {FLAT} {ENDLESS} --out run")).next("step");
    project.says("eval --model run --data text.txt", 1, &["no model yet"]);
    let mut run = project.spawn(RESUME);
    assert_eq!(run.next("step"), 1);
    assert_equals_a_run_of(run.interrupt("INT"), &project, "cpu");
}

#[test]
fn changed_settings_data_or_models_are_reported_and_change_nothing() {
    let (project, step) = interrupted("--lr 0.01");
    let files =
        || ["run/checkpoint", "run/events.jsonl", "run/run.json"].map(|name| project.read(name));
    let before = files();
    let changes = ["--lr was 0.01 and is now 0.02", "--seed was 0 and is now 1"];
    project.says(&format!("{RESUME} --lr 0.02 --seed 1"), 1, &changes);
    project.says(&format!("{RESUME} --lora-rank 2"), 1, &["--lora-rank was not given"]);
    project.says(&format!("{RESUME} --model tiny"), 1, &["model has changed"]);
    let text = project.read("text.txt");
    project.write("text.txt", [&text[..], b"more"].concat());
    project.says(RESUME, 1, &["data has changed", "text.txt"]);
    assert!(files() == before);

    // The same tokens under another name are the same data, and the config is in the run too.
    project.write("moved.txt", text);
    std::fs::remove_file(project.path("config.json")).unwrap();
    let same = format!("{RESUME} --data moved.txt --lr 0.01 --seq 16 --save-every 7 {FLAT}");
    assert_eq!(project.spawn(&same).next("step"), step + 1);
}

#[test]
fn an_adapter_does_not_resume_on_other_base_weights() {
    let project = Project::new();
    project.json(&format!("{TRAIN} --steps 1 --out base"));
    project.json(&format!("{TRAIN} --steps 2 --out other"));
    let mut run = project.spawn(&format!(
        "train --model base --data text.txt --seq 16 --lora-rank 2 {ENDLESS} --out run"
    ));
    run.next("step");
    run.interrupt("INT");
    project.write("base/model/model.safetensors", project.read("other/model/model.safetensors"));
    project.says(RESUME, 1, &["model has changed", "weights"]);
}

#[test]
fn a_finished_run_resumes_to_nothing() {
    let project = Project::new();
    let train = format!("{TRAIN} --steps 2 --out run");
    let end = project.result(&train);
    let (events, checkpoint) = (project.events("run"), project.read("run/checkpoint"));
    for resume in [RESUME, &format!("{train} --resume")] {
        let again = project.result(resume);
        assert_eq!([&again["outcome"], &again["loss"]], [&end["outcome"], &end["loss"]]);
    }
    assert!(project.events("run") == events && project.read("run/checkpoint") == checkpoint);
    project.says("train --out nowhere --resume", 1, &["no run to resume in nowhere"]);
}

#[test]
fn a_finished_run_needs_its_checkpoint_only_to_train_on() {
    let project = Project::new();
    let end = project.result(&format!("{TRAIN} --steps 2 --out run"));
    let (events, weights) = (project.events("run"), project.weights("run"));
    std::fs::remove_file(project.path("run/checkpoint")).unwrap();
    let again = project.result(RESUME);
    assert_eq!([&again["outcome"], &again["loss"]], [&end["outcome"], &end["loss"]]);
    project.says(
        &format!("{RESUME} --steps 3 --accept-changes"),
        1,
        &["run/checkpoint", "--model"],
    );
    assert!(project.events("run") == events && project.weights("run") == weights);
}

#[test]
fn a_finished_run_does_not_need_its_data_and_says_if_it_has_changed() {
    let project = Project::new();
    let end = project.result(&format!("{TRAIN} --steps 2 --out run"));
    let other = [&project.read("text.txt")[..], b"more"].concat();
    project.write("other.txt", &other);
    project.says(&format!("{RESUME} --data other.txt"), 1, &["data has changed"]);
    project.write("text.txt", other);
    project.says(RESUME, 0, &["already finished", "data has changed"]);
    std::fs::remove_file(project.path("text.txt")).unwrap();
    assert_eq!(project.result(RESUME)["loss"], end["loss"]);
}

#[test]
fn a_run_that_has_lost_its_checkpoint_is_not_started_again() {
    let (project, _) = interrupted("");
    std::fs::remove_file(project.path("run/checkpoint")).unwrap();
    let (events, weights) = (project.events("run"), project.weights("run"));
    project.says(RESUME, 1, &["cannot resume from run/checkpoint", "--model"]);
    assert!(project.events("run") == events && project.weights("run") == weights);

    // A kill during the first save leaves the weights, and no event of a save.
    project.write("run/events.jsonl", format!("{}\n", events[0]));
    assert_eq!(project.spawn(RESUME).next("step"), 1);
}

#[test]
fn events_that_cannot_be_read_are_not_replaced() {
    let (project, _) = interrupted("");
    // Root can read any file, but nobody can open a link to itself.
    let events = project.path("run/events.jsonl");
    std::fs::remove_file(&events).unwrap();
    std::os::unix::fs::symlink(&events, &events).unwrap();
    project.says(&format!("{RESUME} --steps 1 --accept-changes"), 1, &["read run/events.jsonl"]);
    assert!(events.is_symlink());
}

#[test]
fn a_run_grows_longer_only_when_the_change_is_accepted() {
    let project = Project::new();
    project.json(&format!("{TRAIN} {FLAT} --steps 3 --out run"));
    project.says(&format!("{RESUME} --steps 5"), 1, &["--steps was 3", "--accept-changes"]);
    project.says(&format!("{RESUME} --steps 5 --seq 8 --accept-changes"), 1, &["--seq was 16"]);
    project.says(&format!("{RESUME} --steps 5 --accept-changes"), 0, &["was 3 and is now 5"]);
    assert_equals_a_run_of(5, &project, "cpu");

    let events = project.json(&format!("{RESUME} --epochs 1 --lr 0.001 --accept-changes"));
    assert_eq!(field(&events, "step", "lr"), [0.001; 17]);
    assert_eq!(project.result(RESUME)["step"], 22, "43 windows in pairs");
}

#[test]
fn a_resume_names_only_the_lora_options_that_it_was_given() {
    let project = Project::new();
    project.result(&format!("{TRAIN} --device cpu --steps 1 --out run"));
    let said = project.says(&format!("{RESUME} --lora-rank 8"), 1, &["--lora-rank was not given"]);
    assert!(!said.contains("--lora-alpha") && !said.contains("--lora-targets"), "{said}");
    project.says(&format!("{RESUME} --lora-alpha 4"), 1, &["--lora-alpha was not given"]);
}

#[test]
fn a_damaged_or_newer_checkpoint_is_refused_by_name() {
    let (project, _) = interrupted("");
    let whole = project.read("run/checkpoint");
    let changed = |at: usize, byte: u8| [&whole[..at], &[byte], &whole[at + 1..]].concat();
    let middle = whole.len() / 2;
    for (bytes, cause) in [
        (Vec::new(), "too short"),
        (whole[..middle].to_vec(), "length"),
        (changed(middle, whole[middle] ^ 1), "checksum"),
        (changed(23, 0x7f), "header is too long"),
        (changed(12, 99), "format version 99"),
    ] {
        project.write("run/checkpoint", bytes);
        project.says(RESUME, 1, &["run/checkpoint", cause]);
    }
    project.write("run/run.json", r#"{"version": 3}"#);
    project.says(RESUME, 1, &["run.json", "format version 3", "update anetrain"]);
}

#[test]
fn a_run_that_is_named_after_its_preset_resumes_before_its_first_save() {
    let project = Project::new();
    let train = format!("train --model tiny --data text.txt --seq 8 {FLAT} {ENDLESS} --out tiny");
    project.spawn(&train).next("step");
    project.result("plan --model tiny");
    assert_eq!(project.spawn("train --out tiny --resume").next("step"), 1);
}

#[test]
fn an_adapter_stays_the_same_when_the_run_under_it_trains_on() {
    let project = Project::new();
    project.json(&format!("{TRAIN} --steps 1 --out base"));
    project.json("train --model base --data text.txt --seq 16 --lora-rank 2 --steps 1 --out run");
    let score = || project.result("eval --model run --data text.txt --seq 16 --device cpu");
    let before = score();
    project.json("train --out base --resume --steps 4 --accept-changes");
    assert_eq!(score(), before);
    project.json(&format!("{RESUME} --model run/adapter/base --steps 2 --accept-changes"));
}

#[test]
fn a_run_inside_its_data_folder_is_not_part_of_the_data() {
    for out in ["run", "."] {
        let project = Project::new();
        project.json(&format!("{} --steps 1 --out {out}", TRAIN.replace("text.txt", ".")));
        project.json(&format!("train --out {out} --resume --steps 2 --accept-changes"));
        let score =
            |data| project.result(&format!("eval --model {out}/model --data {data} --seq 16"));
        assert_eq!(score(".")["loss"], score("text.txt")["loss"]);
    }
}

#[test]
fn resuming_a_copy_made_of_links_leaves_the_original_run_alone() {
    let project = Project::new();
    project.json(&format!("{TRAIN} {FLAT} --device cpu --steps 1 --out original"));
    std::fs::create_dir(project.path("run")).unwrap();
    let files = ["checkpoint", "run.json", "events.jsonl"];
    let originals = || files.map(|name| project.read(&format!("original/{name}")));
    for name in files {
        let link = project.path("run").join(name);
        std::os::unix::fs::symlink(project.path("original").join(name), link).unwrap();
    }
    let before = originals();

    assert_eq!(project.result(&format!("{RESUME} --steps 2 --accept-changes"))["step"], 2);
    assert!(originals() == before);
}
