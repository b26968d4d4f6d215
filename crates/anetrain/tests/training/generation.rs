//! `generate`, `tokenize` and `bench generate`.

use std::fs::File;

use serde_json::{Value, json};

use crate::project::{Project, finish};

const GENERATE: &str = "generate --model config.json --tokenizer bytes --device cpu";

fn ids(result: &Value) -> Vec<u64> {
    serde_json::from_value(result["token_ids"].clone()).unwrap()
}

fn set_context(project: &Project, tokens: usize) {
    let mut config: Value = serde_json::from_slice(&project.read("config.json")).unwrap();
    config["max_position_embeddings"] = tokens.into();
    project.write("config.json", config.to_string());
}

/// Trains until the model knows by heart that "a" is followed by "bé", and leaves it in `run`.
fn learn_by_heart(project: &Project) {
    project.write("loop.txt", "abé".repeat(200));
    project.json(
        "train --model config.json --tokenizer bytes --data loop.txt --seq 16 --steps 60 --lr 0.02 \
         --out run",
    );
}

#[test]
fn the_prompt_is_streamed_with_whole_characters_after_it() {
    let project = Project::new();
    learn_by_heart(&project);
    let words = "generate --model run --prompt a --temperature 0 --max-tokens 6";
    let (stdout, stderr) = finish(&mut project.command(words), 0);
    assert_eq!(stdout, "abéab\n");
    assert!(stderr.contains("to first token") && stderr.contains("tokens/s"), "{stderr}");
    let result = project.result(words);
    assert_eq!(ids(&result), [98, 0xC3, 0xA9, 97, 98, 0xC3]);
    assert_eq!((&result["text"], &result["finish"]), (&json!("abéab"), &json!("max_tokens")));
}

#[test]
fn a_stop_token_ends_the_text_and_is_not_part_of_it() {
    let project = Project::new();
    learn_by_heart(&project);
    // With the space, it is an ordinary tokenizer.json, which takes stop tokens from beside it.
    project.write(
        "own/tokenizer.json",
        [project.read("run/model/tokenizer.json"), vec![b' ']].concat(),
    );
    project.write("own/generation_config.json", r#"{"eos_token_id": [0, 97]}"#);
    let result = project.result("generate --model run --tokenizer own --prompt a --temperature 0");
    assert_eq!(ids(&result), [98, 0xC3, 0xA9, 97]);
    assert_eq!((&result["text"], &result["finish"]), (&json!("abé"), &json!("stop_token")));
}

#[test]
fn the_seed_decides_what_is_drawn() {
    let project = Project::new();
    project.json(&format!("{} --steps 1 --out run", crate::project::TRAIN));
    let draw =
        |seed| ids(&project.result(&format!("generate --model run --max-tokens 20 --seed {seed}")));
    assert_eq!(draw(1), draw(1));
    assert_ne!(draw(1), draw(2));
}

#[test]
fn generation_stops_at_the_context_and_a_prompt_past_it_is_refused() {
    let project = Project::new();
    set_context(&project, 10);
    let result = project.result(&format!("{GENERATE} --prompt abcd --max-tokens {}", usize::MAX));
    assert_eq!((ids(&result).len(), &result["finish"]), (6, &json!("context")));
    project.says(&format!("{GENERATE} --prompt abcdefghijk"), 1, &["11 tokens", "context of 10"]);
    assert_eq!(project.result(&format!("{GENERATE} --prompt ab --max-tokens 0"))["text"], "ab");
}

#[test]
fn bad_options_are_refused_by_name() {
    let project = Project::new();
    project.says(&format!("{GENERATE} --temperature -1"), 2, &["--temperature"]);
    project.says(&format!("{GENERATE} --top-p 1.5"), 2, &["--top-p"]);
    project.says(&format!("{GENERATE} --chat --prompt hi"), 1, &["no chat template"]);
    project.says("generate --model config.json", 1, &["--tokenizer"]);
}

#[test]
fn a_chat_reads_each_turn_once_and_answers_as_it_would_without_a_cache() {
    let project = Project::new();
    learn_by_heart(&project);
    project.write(
        "run/model/chat_template.jinja",
        "{% for m in messages %}{{ m.content }}{% endfor %}",
    );
    project.write("turns.txt", "a\r\n\r\nabéa\r\n");
    let options = "generate --model run --temperature 0 --max-tokens 3 --json";
    let mut chat = project.command(&format!("{options} --chat"));
    let (stdout, _) = finish(chat.stdin(File::open(project.path("turns.txt")).unwrap()), 0);
    let turns: Vec<Value> = stdout.lines().map(|line| line.parse().unwrap()).collect();
    assert_eq!(turns.len(), 2);
    assert_eq!((&turns[1]["prompt_tokens"], &turns[1]["cached_tokens"]), (&json!(9), &json!(3)));
    let (whole, _) = finish(&mut project.command(&format!("{options} --prompt abéabéa")), 0);
    assert_eq!(ids(&turns[1]), ids(&whole.parse().unwrap()));
}

#[test]
fn a_prompt_handed_over_to_the_simulator_continues_alike() {
    let project = Project::new();
    learn_by_heart(&project);
    let words = "generate --model run --prompt abéa --temperature 0 --max-tokens 7 --device sim";
    let result = project.result(&format!("{words} --prefill-device cpu"));
    assert_eq!((&result["completion"], &result["simulated"]), (&json!("béabé"), &json!(true)));
}

#[test]
fn a_token_file_scores_as_its_text_does_and_overwrites_nothing_else() {
    let project = Project::new();
    let model = "--model config.json --tokenizer bytes";
    project.says(&format!("tokenize {model} --data text.txt --out text.tokens"), 0, &["Wrote"]);
    let score = |data| project.result(&format!("eval {model} --seq 16 --data {data}"));
    assert_eq!(score("text.tokens"), score("text.txt"));

    let text = project.read("text.txt");
    project.says(&format!("tokenize {model} --data text.txt --out text.txt"), 1, &["--out"]);
    let shown = project.result(&format!("tokenize {model} --data text.txt"));
    assert_eq!(shown["token_ids"], json!(text));
}

#[test]
fn the_benchmark_fits_itself_to_the_context() {
    let project = Project::new();
    set_context(&project, 40);
    let report = project.result("bench generate --model config.json --device sim --repeats 1");
    assert_eq!((&report["prompt_tokens"], &report["new_tokens"]), (&json!(20), &json!(20)));
    assert!(report["tokens_per_s"].as_f64().unwrap() > 0.0 && report["simulated"] == true);
    assert!(report.get("power").is_some(), "it is null where there are no counters");
    project.says("bench generate --model config.json --prompt-tokens 40", 1, &["context of 40"]);
}

#[test]
fn rows_that_decode_together_get_the_answers_that_each_gets_alone() {
    let project = Project::new();
    project.json(&format!("{} --steps 30 --lr 0.01 --out run", crate::project::TRAIN));
    let prompts: Vec<String> =
        (0..11).map(|n| format!("the-same-long-start-{}", "7".repeat(n % 5 * 9 + n))).collect();
    project.write(
        "rows.json",
        json!(prompts.iter().map(|it| json!({ "text": it })).collect::<Value>()).to_string(),
    );
    let generate = "generate --model run --temperature 0 --max-tokens 12 --device cpu";
    let together = project.json(&format!("{generate} --data rows.json"));
    assert_eq!(together.len(), prompts.len());
    for (prompt, row) in prompts.iter().zip(&together) {
        assert_eq!(
            ids(row),
            ids(&project.result(&format!("{generate} --prompt {prompt}"))),
            "{prompt}"
        );
        assert!(row["row"] == 1 || row["cached_tokens"].as_u64() >= Some(20), "{row}");
    }
}

#[test]
fn a_recurrent_model_counts_no_prefix_as_cached_that_it_reads_again() {
    let project = Project::new();
    let mut config: Value = serde_json::from_slice(&project.read("config.json")).unwrap();
    config["model_type"] = "lfm2".into();
    config["num_hidden_layers"] = 2.into();
    config["layer_types"] = json!(["conv", "full_attention"]);
    project.write("config.json", config.to_string());
    project.write("rows.json", r#"[{"text": "the same start, a"}, {"text": "the same start, b"}]"#);
    let rows = project.json(&format!("{GENERATE} --max-tokens 2 --data rows.json"));
    assert_eq!(Vec::from_iter(rows.iter().map(|row| &row["cached_tokens"])), [0, 0]);

    // A conversation only goes on, so its state is kept.
    project.write("turns.txt", "a\nb\n");
    project.write("plain.jinja", "{% for m in messages %}{{ m.content }}{% endfor %}");
    let chat = format!("{GENERATE} --max-tokens 1 --chat --chat-template plain.jinja --json");
    let turns = File::open(project.path("turns.txt")).unwrap();
    let (stdout, _) = finish(project.command(&chat).stdin(turns), 0);
    let second: Value = stdout.lines().nth(1).unwrap().parse().unwrap();
    assert_eq!(second["cached_tokens"], 1);
}

#[test]
fn rows_with_the_same_prompt_draw_apart() {
    let project = Project::new();
    project.write("rows.jsonl", "{\"text\": \"a\"}\n".repeat(2));
    let rows = project.json(&format!("{GENERATE} --data rows.jsonl --max-tokens 9"));
    assert_ne!(ids(&rows[0]), ids(&rows[1]));
}
