//! From a user's file to a model that answers, and what the commands say on the way.

use serde_json::{Value, json};

use crate::project::{Project, TRAIN, field, finish};

const MODEL: &str = "--model config.json --tokenizer bytes --device cpu";
const FIELDS: &str = "--prompt-field animal --completion-field says";

fn with_sounds() -> Project {
    let project = Project::new();
    let rows = (0..30).map(|n| format!("{n} cats,meow\n{n} dogs,woof\n"));
    project.write("sounds.csv", format!("animal,says\n{}", rows.collect::<String>()));
    project
}

fn stdout(project: &Project, words: &str) -> String {
    finish(&mut project.command(words), 0).0
}

#[test]
fn a_model_with_no_template_learns_from_a_table_and_stops_by_itself() {
    let project = with_sounds();
    let train =
        format!("train {MODEL} --data sounds.csv {FIELDS} --chat-template chatml --system Hi");
    let (said, told) =
        finish(&mut project.command(&format!("{train} --lr 0.02 --epochs 20 --out run")), 0);
    assert!(said.trim_end().ends_with(" --chat"), "{said}");
    for part in [
        "named prompt and completion",
        "template: chatml",
        "57 to train, 3 held out",
        "<|im_end|>⟧",
    ] {
        assert!(told.contains(part), "{told}");
    }
    let stop: Value =
        serde_json::from_slice(&project.read("run/model/generation_config.json")).unwrap();
    assert_eq!(stop["eos_token_id"], json!([257]));

    // The saved template has the system message, so no later command needs it.
    project.write("test.csv", "animal,says\n7 cats, meow \n21 dogs,woof\n3 dogs,moo\n");
    let result = project.result(&format!("eval --model run --data test.csv {FIELDS} --generate"));
    assert_eq!((&result["exact_match"], &result["stopped"]), (&json!(2.0 / 3.0), &json!(3)));
    let miss = json!([{ "row": 3, "prompt": "3 dogs", "expected": "moo", "completion": "woof" }]);
    assert_eq!(result["misses"], miss);

    project.write("new.json", r#"[{"animal": "4 dogs"}, {"animal": "5 cats"}, {"animal": ""}]"#);
    let generate = "generate --model run --data new.json --prompt-field animal --temperature 0";
    assert_eq!(stdout(&project, generate), "woof\nmeow\n\n");
    let lines = project.json(generate);
    assert_eq!((&lines[1]["row"], &lines[1]["completion"]), (&json!(2), &json!("meow")));
    let events = project.events("run");
    let sample = events.iter().rfind(|event| event["event"] == "sample").unwrap();
    assert!(["meow", "woof"].contains(&sample["text"].as_str().unwrap()), "{sample}");
    let [trained, read] = ["tokens", "input_tokens"].map(|name| field(&events, "step", name)[0]);
    assert!(trained > 0.0 && read > 5.0 * trained && read < 4.0 * 256.0);
}

#[test]
fn a_run_that_joined_its_prompts_is_scored_on_joined_prompts() {
    let project = with_sounds();
    project.json("export --model tiny --format hf --out chatty");
    project.write(
        "chatty/chat_template.jinja",
        "{% for m in messages %}{{ m.content }}...{% endfor %}",
    );
    let data = format!("--data sounds.csv {FIELDS}");
    project.json(&format!("train --model chatty {data} --chat-template none --steps 1 --out run"));
    let tokens =
        |model: &str| project.result(&format!("eval --model {model} {data}"))["tokens"].as_u64();
    assert_eq!(["chatty", "run", "run/best"].map(tokens), [60 * 7, 60 * 4, 60 * 4].map(Some));
}

#[test]
fn a_token_file_of_chats_gives_the_model_its_template_too() {
    let project = Project::new();
    project.write("a.jsonl", r#"{"instruction": "a", "output": "b"}"#);
    project.json(&format!("tokenize {MODEL} --data a.jsonl --out a.tokens"));
    let said = stdout(&project, &format!("train {MODEL} --data a.tokens --steps 1 --out run"));
    assert!(said.contains("--chat") && project.path("run/model/chat_template.jinja").exists());
}

#[test]
fn the_command_that_an_unknown_layout_suggests_works() {
    let project = with_sounds();
    for wrong in ["", "--prompt-field=beast --completion-field says"] {
        let words = format!("train {MODEL} --data sounds.csv {wrong} --steps 1 --out run");
        let error = project.says(&words, 1, &["\"animal\", \"says\""]);
        let suggested = error.lines().find_map(|line| line.strip_prefix("  anetrain ")).unwrap();
        assert!(suggested.ends_with(FIELDS), "{suggested}");
        project.json(&suggested.replace("--out run", &format!("--out run{}", wrong.len())));
    }
}

#[test]
fn small_data_gets_smaller_batches_and_then_epochs_and_large_data_neither() {
    let project = Project::new();
    let shape = |windows: usize, options: &str| {
        project.write("a.txt", "a".repeat(4 * windows + 1));
        let out = format!("{windows}{}", options.replace(' ', ""));
        let words =
            format!("train {MODEL} --data a.txt --seq 4 --val-fraction 0 {options} --out {out}");
        let settings = project.json(&words).remove(0)["settings"].take();
        ["batch", "epochs", "steps"].map(|name| settings[name].as_u64().unwrap_or(0))
    };
    assert_eq!(shape(400, ""), [4, 1, 100]);
    assert_eq!(shape(200, ""), [2, 1, 100]);
    assert_eq!(shape(32, ""), [1, 3, 96]);
    assert_eq!(shape(2, ""), [1, 10, 20]);
    assert_eq!(shape(32, "--batch 2"), [2, 6, 96]);
    assert_eq!(shape(32, "--epochs 1"), [1, 1, 32]);
    assert_eq!(shape(32, "--steps 3"), [4, 0, 3]);

    // A trained model would soon know a small text by heart, but not short answers.
    project.json("export --model config.json --tokenizer bytes --format hf --out trained");
    let rows = (100..260).map(|n| format!("{n},ab\n")).collect::<String>();
    project.write("a.csv", format!("prompt,completion\n{rows}"));
    for (data, expected) in [("a.txt --seq 4", [4, 2, 60]), ("a.csv", [32, 5, 95])] {
        let words = format!("train --model trained --out run{} --data {data}", expected[0]);
        let settings = project.json(&words).remove(0)["settings"].take();
        assert_eq!(
            ["seq", "epochs", "steps"].map(|name| settings[name].as_u64().unwrap()),
            expected
        );
    }
}

#[test]
fn a_run_that_overfits_runs_out_of_patience_and_points_to_its_best_weights() {
    let project = Project::new();
    project.write("a.txt", "ab".repeat(100));
    project.write("other.txt", "abababab and so on".repeat(5));
    let train = format!(
        "train {MODEL} --data a.txt --valid other.txt --seq 8 --steps 1000 --lr 0.02 --warmup 0 \
         --eval-every 2 --sample-tokens 0 --patience 3 --out run"
    );
    let said = stdout(&project, &train);
    assert!(said.ends_with("Next: anetrain generate --model run/best\n"), "{said}");
    let end = project.events("run").pop().unwrap();
    let best = end["best_step"].as_u64().unwrap();
    assert!(best > 0 && end["step"] == best + 6 && end["stopped_early"] == true, "{end}");

    project.says("train --out run --resume", 0, &["stopped early"]);
    assert_eq!(project.result("train --out run --resume --patience 4")["step"], best + 8);
    project.says(&format!("{TRAIN} --val-fraction 0 --patience 1 --out b"), 1, &["held-out"]);
}

#[test]
fn eval_scores_one_split_and_says_which() {
    let project = Project::new();
    for (name, bytes) in [("train", 100), ("validation", 30), ("test", 20)] {
        project.write(&format!("data/{name}.txt"), "a".repeat(bytes));
    }
    let eval = format!("eval {MODEL} --data data --seq 16");
    for (option, split, tokens) in
        [("", "test", 19), ("--split val", "valid", 29), ("--split train", "train", 99)]
    {
        let result = project.result(&format!("{eval} {option}"));
        assert_eq!((&result["split"], &result["tokens"]), (&json!(split), &json!(tokens)));
    }
    assert!(stdout(&project, &eval).contains("of the test split"));
    project.says(&format!("{eval} --generate"), 1, &["no rows to answer"]);
}

#[test]
fn a_template_for_tools_is_saved_and_exported_and_another_model_can_lend_both() {
    let project = Project::new();
    project.json("export --model tiny --format hf --out base");
    let template =
        |word: &str| format!("{word}{{% for m in messages %}}{{{{ m.content }}}}.{{% endfor %}}");
    project.write("base/chat_template.jinja", template("plain"));
    project.write("base/additional_chat_templates/tool_use.jinja", template("tools"));
    project.write("a.jsonl", r#"{"prompt": "a", "completion": "b", "tools": [{"name": "f"}]}"#);
    project.json(&format!("train {MODEL} --chat-template base --data a.jsonl --steps 1 --out run"));
    project.json("export --model run --format hf --out out");
    assert!(stdout(&project, "tokenize --model out --data a.jsonl").contains("toolsa.⟦b.⟧"));
    project.says(&format!("tokenize {MODEL} --data a.jsonl --chat-template typo"), 1, &["typo"]);
}

#[test]
fn a_preset_has_a_row_for_each_id_of_its_tokenizer_and_no_more() {
    let project = Project::new();
    let bytes = |options: &str| {
        project.result(&format!("plan --model stories15m --device cpu {options}"))["memory"]["weights"].as_u64()
    };
    assert!(bytes("").unwrap() - bytes("--tokenizer bytes").unwrap() >= 4 * 288 * (32_000 - 256));
}

#[test]
fn escape_codes_in_an_options_value_do_not_reach_the_terminal() {
    let project = Project::new();
    for (words, status) in
        [("--steps \x1b[2J\x07", 2), ("--\x1b]0;a\x07", 2), ("--split \x1b[2J", 1)]
    {
        let mut command = project.command(&format!("{TRAIN} --out run {words}"));
        let (_, error) = finish(command.env("CLICOLOR_FORCE", "1"), status);
        assert!(!error.contains(['\x1b', '\x07']), "{error:?}");
    }
}

#[test]
fn a_micro_batch_may_have_as_many_tokens_as_the_manual_says() {
    let project = Project::new();
    let plan = "plan --model config.json --device cpu --seq 4096 --batch";
    project.json(&format!("{plan} 4096"));
    project.says(&format!("{plan} 4097"), 1, &["16777216"]);
}

#[cfg(feature = "hub")]
#[test]
fn a_data_set_on_the_hub_downloads_only_the_splits_that_are_read() {
    let (project, hub) = (Project::new(), crate::mock_hub::Hub::start());
    for (split, rows) in [("train", 3), ("validation", 2), ("test", 1)] {
        let lines = (0..rows).map(|n| format!("{{\"text\": \"{split} {n}\"}}\n"));
        project
            .write(&format!("served/data/{split}-00000-of-00001.jsonl"), lines.collect::<String>());
    }
    project.write("served/README.md", "# Rows\n");
    hub.add_dataset("owner/rows", project.path("served"));
    let train = format!("train {MODEL} --data owner/rows --steps 2 --out run");
    let (told, requests) = hub.run(&project, &train, 0);
    assert!(told.contains("3 to train, 2 held out"), "{told}");
    assert!(!requests.iter().any(|request| request.path.contains("test-")));
    // What was downloaded serves offline.
    project.json("train --out run --resume --steps 3 --accept-changes");
    hub.run(&project, "eval --model run --data owner/rows", 0);
    assert_eq!(project.result("eval --model run --data owner/rows")["tokens"], "test 0".len() - 1);
    assert!(hub.run(&project, "eval --model run --data owner/typo", 1).0.contains("owner/typo"));
}
