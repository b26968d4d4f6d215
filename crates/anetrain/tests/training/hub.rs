//! Hub ids, against a mock of the hub.

mod cache;
mod network;

use crate::mock_hub::{Hub, Reply, Request};
use crate::project::{Project, TRAIN, finish};

const EVAL: &str = "eval --model owner/small --data text.txt --seq 16 --device cpu";
const PLAN: &str = "plan --model owner/small --device cpu";
/// Where the model is cached, inside the project.
const CACHED: &str = "cache/hub/models--owner--small";

/// A project whose `run/model` a hub serves as `owner/small`, and the folder of its snapshot.
fn published() -> (Project, Hub, String) {
    let (project, hub) = (Project::new(), Hub::start());
    project.json(&format!("{TRAIN} --steps 1 --device cpu --out run"));
    let commit = hub.add_model("owner/small", project.path("run/model"));
    (project, hub, format!("{CACHED}/snapshots/{commit}"))
}

/// The names of the files that were downloaded.
fn downloads(requests: &[Request]) -> Vec<&str> {
    let gets = requests.iter().filter(|r| r.method == "GET" && r.path.contains("/resolve/"));
    gets.map(|request| request.path.rsplit('/').next().unwrap()).collect()
}

#[track_caller]
fn assert_says(stderr: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| stderr.contains(part)), "{parts:?} in: {stderr}");
}

#[test]
fn a_hub_model_is_downloaded_once_and_then_works_offline() {
    let (project, hub, _) = published();
    project.says(EVAL, 1, &["owner/small", "HF_HUB_OFFLINE"]);

    let (_, requests) = hub.run(&project, PLAN, 0);
    assert!(!requests.is_empty() && !format!("{requests:?}").contains("safetensors"));
    assert_eq!(downloads(&hub.run(&project, EVAL, 0).1), ["model.safetensors"]);
    assert!(hub.run(&project, EVAL, 0).1.is_empty());
    assert_eq!(project.result(EVAL), project.result(&EVAL.replace("owner/small", "run")));
}

#[test]
fn a_branch_or_a_commit_gives_its_own_weights_offline_too() {
    let (project, hub, _) = published();
    project.json(&format!("{TRAIN} --steps 2 --device cpu --out other"));
    let commit = hub.add_model("owner/small@refs/pr/1", project.path("other/model"));
    for (revision, local) in [("refs/pr/1", "other"), ("main", "run"), (&commit, "other")] {
        let eval = EVAL.replace("small", &format!("small@{revision}"));
        hub.run(&project, &eval, 0);
        assert_eq!(project.result(&eval), project.result(&EVAL.replace("owner/small", local)));
    }
    let (stderr, _) = hub.run(&project, &EVAL.replace("small", "small@v9"), 1);
    assert_says(&stderr, &["no revision \"v9\""]);
    let (stderr, requests) = hub.run(&project, &EVAL.replace("small", "small@../main"), 1);
    assert!(stderr.contains("not a hub id") && requests.is_empty(), "{stderr}");
}

#[test]
fn a_model_that_we_cannot_run_costs_only_its_config() {
    let (project, hub, _) = published();
    let config = String::from_utf8(project.read("run/model/config.json")).unwrap();
    let cases = [
        (config.replace("\"llama\"", "\"gpt2\""), "gpt2"),
        (config.replacen('{', "{\"quantization_config\": {},", 1), "quantization_config"),
        ("not JSON".into(), "JSON"),
    ];
    for (config, cause) in cases {
        project.write("run/model/config.json", config);
        let (stderr, requests) = hub.run(&project, EVAL, 1);
        assert_says(&stderr, &[cause]);
        assert_eq!(downloads(&requests), ["config.json"]);
        std::fs::remove_dir_all(project.path("cache")).unwrap();
    }
}

#[test]
fn a_tokenizer_comes_from_any_kind_of_repository_without_its_weights() {
    let (project, hub, _) = published();
    let tokenize = "tokenize --model config.json --data text.txt --tokenizer";
    let expected = project.json(&format!("{tokenize} bytes"));
    project.write("run/model/config.json", r#"{"model_type": "gpt2"}"#);
    project.write("bare/tokenizer.json", project.read("run/model/tokenizer.json"));
    hub.add_model("owner/bare", project.path("bare"));
    for id in ["owner/small", "owner/bare"] {
        let (_, requests) = hub.run(&project, &format!("{tokenize} {id}"), 0);
        assert!(!format!("{requests:?}").contains("safetensors"));
        assert!(hub.run(&project, &format!("{tokenize} {id}"), 0).1.is_empty());
        assert_eq!(project.json(&format!("{tokenize} {id}")), expected);
    }
    let (stderr, _) = hub.run(&project, &EVAL.replace("small", "bare"), 1);
    assert_says(&stderr, &["is on the hub, but has no config.json"]);
}

#[test]
fn every_named_template_is_downloaded() {
    let (project, hub, snapshot) = published();
    let names = ["tool_use", "rag", "a name #1"];
    let path = |name| format!("additional_chat_templates/{name}.jinja");
    for name in names {
        project.write(&format!("run/model/{}", path(name)), name);
    }
    hub.run(&project, PLAN, 0);
    for name in names {
        assert_eq!(project.read(&format!("{snapshot}/{}", path(name))), name.as_bytes());
    }
    std::fs::remove_file(project.path(&format!("{snapshot}/{}", path("rag")))).unwrap();
    hub.run(&project, PLAN, 0);
    assert_eq!(project.read(&format!("{snapshot}/{}", path("rag"))), b"rag");
}

#[test]
fn a_listed_path_that_leaves_the_snapshot_is_refused() {
    let (project, hub, _) = published();
    for path in ["additional_chat_templates/../../x.jinja", "/x.jinja", "a\u{1b}[2J.jinja"] {
        hub.tamper(move |request, reply| {
            if request.path.contains("/tree/") {
                let listing = serde_json::json!([{ "type": "file", "path": path }]);
                *reply = Reply::new(200).with_body(listing.to_string());
            }
        });
        let (stderr, _) = hub.run(&project, PLAN, 1);
        assert!(stderr.contains("unsafe path") && !stderr.contains('\u{1b}'), "{stderr}");
    }
}

#[test]
fn a_refusal_is_shown_in_the_hubs_own_words() {
    let (project, hub, _) = published();
    let (stderr, _) = hub.run(&project, &EVAL.replace("small", "other"), 1);
    assert_says(&stderr, &["owner/other", "Repository not found", "HF_TOKEN"]);

    const MESSAGE: &str = "Your request to access owner/small is awaiting a review.";
    // A gated repository may leave its config open to all.
    for closed in ["config.json", "tokenizer.json", "model.safetensors"] {
        hub.tamper(move |request, reply| {
            if request.path.ends_with(closed) {
                let gated = Reply::new(403).with("X-Error-Code", "GatedRepo");
                *reply = gated.with("X-Error-Message", MESSAGE);
            }
        });
        let (stderr, _) = hub.run(&project, EVAL, 1);
        assert_says(&stderr, &[MESSAGE, "ask for access"]);
        assert!(!stderr.contains("check the name"), "{stderr}");
    }
}

#[test]
fn the_token_comes_from_the_variable_or_else_from_the_file_that_is_named() {
    let (project, hub, _) = published();
    project.write("cache/token", "usual\n");
    project.write("elsewhere", "named\n");
    let cases = [
        ("", "", "usual"),
        ("", "elsewhere", "named"),
        ("", "~/elsewhere", "named"),
        ("set", "elsewhere", "set"),
    ];
    for (variable, file, expected) in cases {
        let mut command = hub.command(&project, &PLAN.replace("small", "other"));
        command.env("HOME", project.path("")).env("HF_TOKEN", variable).env("HF_TOKEN_PATH", file);
        finish(&mut command, 1);
        let requests = hub.server.take_requests();
        assert_eq!(requests[0].headers["authorization"], format!("Bearer {expected}"));
    }
}

#[test]
fn a_mistyped_path_makes_no_request() {
    let (project, hub) = (Project::new(), Hub::start());
    project.write("runs/note.txt", "");
    for name in ["./typo", "../typo/model", "typo", "runs/typo", "models/typo.bin"] {
        for option in ["--model", "--model tiny --tokenizer"] {
            let (stderr, requests) =
                hub.run(&project, &format!("eval {option} {name} --data text.txt"), 1);
            assert!(stderr.contains(name) && requests.is_empty(), "{stderr}");
        }
    }
}
