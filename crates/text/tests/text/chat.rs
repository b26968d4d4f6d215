use anetrain_text::{Chat, Marked, Tokenizer};
use serde_json::{Value, json};

use crate::fixtures::*;

const PLAIN: &str = "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content | trim }}<|end|>\n\
    {% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}";

fn with_template(json: &str, template: &str) -> Tokenizer {
    open(&[("tokenizer.json", json), ("chat_template.jinja", template)]).unwrap()
}

fn chat(template: &str) -> anetrain_text::Result<Chat> {
    Chat::new(&with_template(&byte_level_json().to_string(), template))
}

/// Turns that alternate, starting with the user's.
fn turns(contents: &[&str]) -> Vec<Value> {
    let roles = ["user", "assistant"].into_iter().cycle();
    roles.zip(contents).map(|(role, text)| json!({ "role": role, "content": text })).collect()
}

/// The text of each run of trained tokens.
fn answers(tokenizer: &Tokenizer, example: Marked) -> Vec<String> {
    let marked: Vec<_> = example.ids.into_iter().zip(example.trained).collect();
    let runs = marked.chunk_by(|a, b| a.1 == b.1).filter(|run| run[0].1);
    runs.map(|run| tokenizer.decode(&run.iter().map(|&(id, _)| id).collect::<Vec<_>>())).collect()
}

fn answers_under(template: &str, messages: &[Value]) -> Vec<String> {
    answers(&byte_level(), chat(template).unwrap().example(messages, None).unwrap())
}

#[test]
fn every_answer_trains_with_its_end_of_turn_and_nothing_else_does() {
    let messages = turns(&["yes", "yes", "assistant", " the é\n", "q", "", "unanswered"]);
    assert_eq!(answers_under(PLAIN, &messages), ["yes<|end|>", "the é<|end|>", "<|end|>"]);
    assert_eq!(chat(PLAIN).unwrap().end_of_turn(), Some(END));
}

#[test]
fn answers_are_found_when_the_template_rewrites_earlier_ones() {
    let template = "{% for m in messages %}{{ m.role }}: {% generation %}\
        {{ m.content if loop.last else m.content.split('</think>')[-1] }}\
        {%- endgeneration %}<|end|>{% endfor %}";
    let messages = turns(&["a", "<think>x</think>b", "c", "<think>y</think>d"]);
    assert_eq!(answers_under(template, &messages), ["b<|end|>", "<think>y</think>d<|end|>"]);
}

#[test]
fn a_tool_call_trains_with_the_marker_that_ends_it() {
    let template = "{% for m in messages %}[{{ m.role }}]{% if m.tool_calls %}\
        {{ m.tool_calls[0] | tojson }}<|start|>{% else %}{{ m.content }}<|end|>{% endif %}{% endfor %}";
    let mut messages = turns(&["a", "", "b"]);
    messages[1]["tool_calls"] = json!([{ "name": "<é>", "with": [1, 2] }]);
    assert_eq!(answers_under(template, &messages), [r#"{"name": "<é>", "with": [1, 2]}<|start|>"#]);
}

#[test]
fn a_template_works_beside_a_saved_bytes_tokenizer() {
    let tokenizer = with_template(Tokenizer::bytes().json(), PLAIN);
    let example = Chat::new(&tokenizer).unwrap().example(&turns(&["é", "b", "c"]), None).unwrap();
    assert_eq!(answers(&tokenizer, example), ["b<|end|>"]);
}

#[test]
fn a_templates_line_ends_do_not_change_the_tokens() {
    let prompt = |tokenizer| Chat::new(&tokenizer).unwrap().prompt(&turns(&["a"])).unwrap();
    let json = byte_level_json().to_string();
    let expected = prompt(with_template(&json, PLAIN));
    assert_eq!(prompt(with_template(&json, &PLAIN.replace('\n', "\r"))), expected);
    let config = json!({ "chat_template": PLAIN.replace('\n', "\r\n") }).to_string();
    let files = [("tokenizer.json", &*json), ("tokenizer_config.json", &config)];
    assert_eq!(prompt(open(&files).unwrap()), expected);
}

#[test]
fn a_template_that_fails_or_never_ends_gives_an_error() {
    let error = |template: &str| {
        chat(template).and_then(|chat| chat.prompt(&turns(&["a"]))).unwrap_err().to_string()
    };
    let nested = "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}";
    assert!(error(nested).contains("limit"));
    assert!(error("{% for a in range(9999) %}{{ 'x' * 99999 }}{% endfor %}").contains("limit"));
    let doubling = "{% set n = namespace(s='xx') %}\
        {% for a in range(30) %}{% set n.s = n.s + n.s %}{% endfor %}";
    assert!(error(doubling).contains("limit"));
    assert!(error("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}").contains("recursion"));
    assert!(
        error("{{ raise_exception('roles must alternate') }}").contains("roles must alternate")
    );
    assert!(error("\n{% if %}").contains("line 2"));
    assert!(error("\n").contains("no chat template"));
    assert!(Chat::new(&byte_level()).err().unwrap().to_string().contains("no chat template"));
}
