//! `--config`.

use serde_json::{Value, json};

use crate::project::Project;

const CONFIG: &str = "model: config.json\ntokenizer: bytes\ndata: text.txt\nout: 007\nseq: 16\nepochs: 1\n\
    lr: 1e-3 # a comment\nlora-rank: 2\nlora_targets: [q_proj, v_proj]\nshuffle: false\nrecompute: true\n\
    seed: 5\nvalid:\n";

fn settings(project: &Project, run: &str) -> Value {
    serde_json::from_slice::<Value>(&project.read(&format!("{run}/run.json"))).unwrap()["settings"]
        .take()
}

#[test]
fn a_file_gives_the_run_of_its_flags_however_it_was_saved() {
    let project = Project::new();
    project.json(
        "train --model config.json --tokenizer bytes --data text.txt --seq 16 --epochs 1 --lr 1e-3 --lora-rank 2 \
         --lora-targets q_proj v_proj --no-shuffle --recompute --seed 5 --out flags",
    );
    project.write("run.yaml", format!("\u{FEFF}{}", CONFIG.replace('\n', "\r\n")));
    project.json("train --config run.yaml");
    assert_eq!(settings(&project, "007"), settings(&project, "flags"));
    project.json("--config run.yaml train --resume");

    project
        .write("eval.json", json!({ "model": "007", "data": "text.txt", "seq": 16 }).to_string());
    assert_eq!(
        project.json("eval --config eval.json"),
        project.json("eval --model flags --data text.txt --seq 16")
    );
}

#[test]
fn flags_win_even_over_an_option_that_excludes_them() {
    let project = Project::new();
    project.write("run.yaml", CONFIG);
    project.json("--seed 1 train --config run.yaml --steps 2 --lora-targets o_proj --out run");
    let settings = settings(&project, "run");
    let got = ["seed", "steps", "epochs", "lora_targets", "lr"].map(|name| settings[name].clone());
    assert_eq!(json!(got), json!([1, 2, null, ["o_proj"], 1e-3]));
}

#[test]
fn a_fault_is_told_with_the_file_and_the_key() {
    let project = Project::new();
    for (text, cause) in [
        ("lora_rnak: 8", "did you mean lora_rank?"),
        ("lr: fast", "lr is \"fast\": give a finite number"),
        ("recompute: 3", "recompute takes true or false"),
        ("lora_rank: 2\nlora-rank: 4", "given twice"),
        ("config: other.yaml", "no option \"config\""),
        ("lr = 1e-3", "is not YAML"),
        ("steps: [1, 2]", "line 1"),
    ] {
        project.write("bad.yaml", text);
        project.says("train --config bad.yaml", 2, &["bad.yaml", cause]);
    }
    project.says("train --config missing.yaml", 1, &["missing.yaml"]);
}

#[test]
fn a_tilde_is_the_home_folder() {
    let project = Project::new();
    project.write("run.yaml", CONFIG.replace("007", "~/run"));
    crate::project::finish(
        project.command("train --config run.yaml").env("HOME", project.path("home")),
        0,
    );
    assert!(project.path("home/run/adapter").exists() && !project.path("~").exists());
}
