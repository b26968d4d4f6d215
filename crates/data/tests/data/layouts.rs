//! From a row to one conversation or text.

use anetrain_data::{DataOptions, Dataset, Questions, ReadOptions, Result};
use anetrain_text::Tokenizer;
use serde_json::{Value, json};

use crate::fixtures::*;

fn read_with(row: &Value, tokenizer: &Tokenizer, data: &DataOptions) -> Result<Dataset> {
    let (folder, options) = (Folder::new(), ReadOptions { data, ..options(tokenizer) });
    Dataset::open(&folder.write("a.jsonl", row.to_string()), None, &options)
}

/// The one example in `row`, under the tokenizer with markers.
fn one(row: Value, data: &DataOptions) -> String {
    let tokenizer = with_markers();
    shown(&read_with(&row, &tokenizer, data).unwrap(), &tokenizer).remove(0)
}

fn plain() -> DataOptions {
    DataOptions::default()
}

fn joined() -> DataOptions {
    let mut data = plain();
    data.chat_template = Some("none".into());
    data
}

fn turn(role: &str, content: impl Into<Value>) -> Value {
    json!({ "role": role, "content": content.into() })
}

#[test]
fn a_text_has_one_start_token_and_one_trained_end_token() {
    for text in ["ab", "<s>ab", "ab</s>", "<s>ab</s>"] {
        assert_eq!(one(json!({ "text": text }), &plain()), "<s>⟦ab</s>⟧");
    }
    let pair = |prompt, completion| json!({ "prompt": prompt, "completion": completion });
    assert_eq!(one(pair("<s>a", "b</s>"), &joined()), "<s>a⟦b</s>⟧");
    assert_eq!(one(pair("a</s>", ""), &joined()), "<s>a</s>⟦</s>⟧");
    assert_eq!(one(pair("a th", "en"), &joined()), "<s>a t⟦hen</s>⟧");
}

#[test]
fn prompts_train_if_they_are_asked_for_and_any_field_can_be_the_text() {
    let (tokenizer, folder, data) = (with_markers(), Folder::new(), joined());
    let path = folder.write("a.jsonl", r#"{"prompt": "a", "completion": "b"}"#);
    let base = ReadOptions { data: &data, ..options(&tokenizer) };
    let all = ReadOptions { train_on_prompts: true, ..base };
    let field = ReadOptions { text_field: Some("prompt"), ..base };
    let read = |options| shown(&Dataset::open(&path, None, &options).unwrap(), &tokenizer);
    assert_eq!([read(all), read(field)], [["<s>⟦ab</s>⟧"], ["<s>⟦a</s>⟧"]]);
}

#[test]
fn every_layout_of_one_conversation_gives_the_same_tokens() {
    let (system, user, answer) =
        (turn("system", "S"), turn("user", "Q\n\nI"), turn("assistant", "7"));
    let from = |from: &str, value: &str| json!({ "from": from, "value": value });
    let parts = json!([{ "type": "text", "text": "Q\n" }, { "type": "text", "value": "\nI" }]);
    let rows = [
        json!({ "messages": [system, user, answer] }),
        json!({ "messages": json!([system, user, answer]).to_string() }),
        json!({ "messages": [turn("user", parts), answer], "system": "S", "tools": null }),
        json!({ "conversations": [from("system", "S"), from("human", "Q\n\nI"), from("gpt", "7")] }),
        json!({ "instruction": "Q", "input": "I", "output": "7", "system": "S", "text": "all" }),
        json!({ "prompt": [system, user], "completion": [answer], "label": true }),
        json!({ "prompt": json!([system, user]).to_string(), "completion": json!([answer]).to_string() }),
        json!({ "Prompt": "Q\n\nI", "Completion": 7, "System": "S" }),
    ];
    let expected = "<s>s:S</s>u:Q\n\nI</s>a:⟦7</s>⟧";
    for row in rows {
        assert_eq!(one(row, &plain()), expected);
    }
    let mut data = named("ask", "label");
    data.system = Some("S".into());
    assert_eq!(one(json!({ "ask": "Q\n\nI", "label": 7 }), &data), expected);
    assert!(one(json!({ "ask": "Q", "label": false, "system": "own" }), &data).contains("s:own"));
}

#[test]
fn every_spelling_of_a_tool_call_gives_the_same_tokens() {
    let tokenizer = with_markers().with_chatml().unwrap();
    let function = json!({ "name": "lamp", "arguments": { "level": 20 } });
    let quoted = json!({ "name": "lamp", "arguments": r#"{"level":20}"# });
    let (tool, user) = (json!({ "name": "lamp" }), turn("user", "Dim it."));
    let tools = json!([{ "type": "function", "function": tool }]);
    let calling =
        |key: &str, call: Value| json!({ "role": "assistant", "content": null, key: call });
    let from = |from: &str, value: String| json!({ "from": from, "value": value });
    let typed = json!([{ "type": "tool_call", "value": function.to_string() }]);
    let result = turn("tool", json!({ "ok": true }));
    let rows = [
        json!({ "tools": tools, "messages": [user, calling("tool_calls", json!([{ "function": function }])), result] }),
        json!({ "tools": tools.to_string(), "messages": [user, calling("tool_calls", json!([quoted])), result] }),
        json!({ "functions": [tool], "messages": [user, calling("function_call", quoted), turn("function", r#"{"ok": true}"#)] }),
        json!({ "tools": tools, "messages": [user, turn("assistant", typed), result] }),
        json!({ "tools": json!([tool]).to_string(), "conversations": [
            from("human", "Dim it.".into()),
            from("function_call", function.to_string()),
            from("observation", r#"{"ok": true}"#.into()),
        ] }),
    ];
    let read = |row| shown(&read_with(row, &tokenizer, &plain()).unwrap(), &tokenizer).remove(0);
    let call = "⟦<tool_call>\n{\"name\": \"lamp\", \"arguments\": {\"level\": 20}}\n</tool_call><|im_end|>⟧";
    assert!(read(&rows[0]).contains(call) && read(&rows[0]).contains("{\"ok\": true}"));
    rows.iter().for_each(|row| assert_eq!(read(row), read(&rows[0])));
}

#[test]
fn only_the_answers_that_are_wanted_train() {
    let [user, answer] = [turn("user", "x"), turn("assistant", "y")];
    let both = json!({ "messages": [user, answer, user, answer, user] });
    assert_eq!(one(both, &plain()), "<s>u:x</s>a:⟦y</s>⟧u:x</s>a:⟦y</s>⟧u:x</s>");
    let only_last = "<s>u:x</s>a:y</s>u:x</s>a:⟦y</s>⟧";
    for (key, zero) in [("weight", json!(0)), ("loss_weight", json!(0.0)), ("label", json!(false))]
    {
        let bad = json!({ "role": "assistant", "content": "y", key: zero });
        assert_eq!(one(json!({ "messages": [user, bad, user, answer] }), &plain()), only_last);
    }
    assert_eq!(
        one(json!({ "prompt": [user, answer, user], "completion": [answer] }), &plain()),
        only_last
    );
}

#[test]
fn what_does_not_train_is_counted_or_named() {
    let lines = [
        json!({ "text": "fine", "label": 3, "id": null }),
        json!({ "prompt": "a", "completion": "bad", "weight": 0 }),
        json!({ "prompt": "a", "completion": null }),
        json!({ "prompt": "a", "completion": " " }),
    ];
    let data =
        read("a.jsonl", lines.map(|line| format!("{line}\n")).concat(), &with_markers()).unwrap();
    assert_eq!(examples(&data).len(), 2);
    let said = data.warnings().join("\n");
    for part in
        ["not used: \"label\";", "1 of 4 rows that have a weight of 0", "no answer", "is empty"]
    {
        assert!(said.contains(part), "{said}");
    }
}

#[test]
fn a_bad_row_is_an_error_with_file_line_and_cause() {
    let tokenizer = with_markers();
    let chat = |message: &str| format!(r#"{{"messages": [{message}]}}"#);
    let cases = [
        (r#"{"text": ["a"]}"#.into(), "\"text\" is a list"),
        (r#"{"body": "a"}"#.into(), "--text-field body"),
        (r#"{"id": 1, "answer": "b", "my ask": "a"}"#.into(), "'my ask' --completion-field answer"),
        (r#"{"prompt": "a"}"#.into(), "\"completion\" is missing"),
        (r#"{"prompt": "a", "completion": "b", "label": false}"#.into(), "KTO"),
        (r#"{"prompt": "a", "completion": "b", "label": 0}"#.into(), "as bad"),
        (r#"{"prompt": "a", "chosen": "b", "rejected": "c"}"#.into(), "preference pair"),
        (r#"{"prompt": "a", "completion": "b", "weight": 0.5}"#.into(), "0 or 1"),
        (r#"{"prompt": "[{'role': 'user'}]", "completion": "b"}"#.into(), "as Python prints"),
        (r#"{"prompt": {"0": "a"}, "completion": {"0": "b"}}"#.into(), "records"),
        (r#"{"data": [{"text": "a"}]}"#.into(), "jq "),
        (chat(""), "an empty list"),
        (chat(r#"{"role": "user"}"#), "message 1"),
        (chat(r#"{"role": "narrator", "content": "a"}"#), "\"narrator\""),
        (chat(r#"{"role": "user", "content": [{"type": "image"}]}"#), "\"image\""),
        (chat(r#"{"role": "assistant", "content": "a", "weight": 0.5}"#), "0 or 1"),
        (chat(r#"{"role": "assistant", "content": "", "tool_calls": {}}"#), "an object"),
        (chat(r#"{"role": "assistant", "tool_calls": [{"name": "f"}]}"#), "has no tool calls"),
    ];
    for (line, cause) in cases {
        let result = read("a.jsonl", format!("{{\"text\": \"ok\"}}\n\n{line}\n"), &tokenizer);
        assert_fails(result, &["a.jsonl, line 3", cause]);
    }
}

#[test]
fn a_model_without_a_template_gets_chatml_for_chats_and_joins_prompt_and_completion() {
    let folder = Folder::new();
    let base = Tokenizer::open(&folder.write("tokenizer.json", with_markers().json())).unwrap();
    let read =
        |row: Value, data: &DataOptions| shown(&read_with(&row, &base, data).unwrap(), &base);
    let chatml = ["<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n⟦a<|im_end|>⟧\n"];
    let messages = json!({ "messages": [turn("user", "q"), turn("assistant", "a")] });
    assert_eq!(read(messages.clone(), &plain()), chatml);
    assert_eq!(read(json!({ "instruction": "q", "output": "a" }), &plain()), chatml);
    assert_eq!(read(json!({ "x": "q", "y": "a" }), &named("x", "y")), chatml);
    assert_eq!(read(json!({ "prompt": "q", "completion": "a" }), &plain()), ["<s>q⟦a</s>⟧"]);
    assert_fails(read_with(&messages, &base, &joined()), &["needs a template"]);
}

#[test]
fn a_question_is_the_prompt_that_its_answer_trained_after() {
    let (tokenizer, folder) = (with_markers(), Folder::new());
    let [user, answer] = [turn("user", "x"), turn("assistant", "y")];
    let rows = [
        json!({ "messages": [user, answer, turn("user", "z"), turn("assistant", "w")] }),
        json!({ "messages": [user, answer, user] }),
        json!({ "prompt": "x", "completion": null }),
    ];
    let path = folder.write("a.json", json!(rows).to_string());
    let ask = |needs_answers| {
        let (options, mut asked) = (options(&tokenizer), Vec::new());
        let questions = Questions::open(&path, &options, needs_answers).unwrap();
        let note = |question: anetrain_data::Question| -> Result<_> {
            let prompt = tokenizer.decode(&question.ids);
            asked.push(format!(
                "{} {prompt}{}",
                question.row,
                question.answer.unwrap_or("?".into())
            ));
            Ok(std::ops::ControlFlow::Continue(()))
        };
        questions.ask_each(note).map(|()| asked).unwrap()
    };
    let first = "1 <s>u:x</s>a:y</s>u:z</s>a:w";
    assert_eq!(ask(true), [first, "2 <s>u:x</s>a:y"]);
    assert_eq!(ask(false), [first, "2 <s>u:x</s>a:y</s>u:x</s>a:?", "3 <s>u:x</s>a:?"]);
}
