use anetrain_data::{Dataset, ReadOptions};
use anetrain_text::Tokenizer;

use crate::fixtures::*;

/// The one example in `line`, with the tokens that train in capitals.
fn shown(line: &str, adjust: impl Fn(&mut ReadOptions)) -> String {
    let (tokenizer, folder) = (with_markers(), Folder::new());
    let mut options = options(&tokenizer);
    adjust(&mut options);
    let data = Dataset::open(&folder.write("a.jsonl", line), &options).unwrap();
    let (ids, trained) = examples(&data).remove(0);
    let show = |(id, trains)| match tokenizer.decode(&[id]) {
        text if trains => text.to_uppercase(),
        text => text,
    };
    ids.into_iter().zip(trained).map(show).collect()
}

#[test]
fn a_text_has_one_start_token_and_one_trained_end_token() {
    for text in ["ab", "<s>ab", "ab</s>", "<s>ab</s>"] {
        assert_eq!(shown(&format!(r#"{{"text": "{text}"}}"#), |_| ()), "<s>AB</S>");
    }
    assert_eq!(shown(r#"{"prompt": "<s>a", "completion": "b</s>"}"#, |_| ()), "<s>aB</S>");
    assert_eq!(shown(r#"{"prompt": "a</s>", "completion": ""}"#, |_| ()), "<s>a</s></S>");
}

#[test]
fn only_answers_train_unless_prompts_are_asked_for() {
    let line = r#"{"prompt": "a th", "completion": "en"}"#;
    assert_eq!(shown(line, |_| ()), "<s>a tHEN</S>");
    assert_eq!(shown(line, |options| options.train_on_prompts = true), "<s>A THEN</S>");
    assert_eq!(shown(line, |options| options.text_field = Some("prompt")), "<s>A TH</S>");
}

#[test]
fn a_chat_trains_each_answer_even_if_it_ends_on_the_user() {
    let turn = |role, text| serde_json::json!({ "role": role, "content": text });
    let mut turns = ["user", "assistant", "user", "assistant", "user"].map(|role| turn(role, "x"));
    turns[3]["content"] = serde_json::json!([{ "type": "text", "text": "y" }]);
    let line = serde_json::json!({ "messages": turns }).to_string();
    assert_eq!(shown(&line, |_| ()), "<s>u:x</s>a:X</S>u:x</s>a:Y</S>u:x</s>");
}

#[test]
fn a_bad_line_is_an_error_with_file_line_and_expected_shape() {
    let tokenizer = with_markers();
    let cases = [
        (r#"{"text": "cut"#, "ends before"),
        (r#"{"text": null}"#, "\"text\" is null"),
        (r#"{"text": "a"} {"text": "b"}"#, "column 15"),
        (r#"["text"]"#, "a list"),
        (r#"{"body": "a"}"#, "--text-field"),
        (r#"{"prompt": "a"}"#, "\"completion\" is missing"),
        (r#"{"messages": []}"#, "an empty list"),
        (r#"{"messages": [{"role": "user"}]}"#, "message 1"),
        (r#"{"messages": [{"role": "gpt", "content": "a"}]}"#, "\"gpt\""),
        (r#"{"messages": [{"role": "user", "content": "a"}], "tools": "[{}]"}"#, "is a string"),
        (r#"{"messages": [{"role": "assistant", "content": "", "tool_calls": {}}]}"#, "an object"),
        (&r#"{"a":"#.repeat(100_000), "recursion limit"),
    ];
    for (line, cause) in cases {
        let result = read("a.jsonl", format!("{{\"text\": \"ok\"}}\n\n{line}\n"), &tokenizer);
        assert_fails(result, &["a.jsonl, line 3", "expected", cause]);
    }
}

#[test]
fn the_way_that_lines_were_saved_does_not_change_the_tokens() {
    let tokens = |text| examples(&read("a.jsonl", text, &Tokenizer::bytes()).unwrap());
    let clean = tokens("{\"text\": \"a\\u2028b\"}\n{\"text\": \"cd\"}\n");
    assert_eq!(clean.len(), 2);
    assert_eq!(tokens("\u{FEFF}{\"text\": \"a\u{2028}b\"}\r\n\r\n \n{\"text\":\"cd\"}"), clean);
}
