use anetrain_text::{Caveat, Chat, Conversation, Lesson, Marked, Message, Tokenizer};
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
fn turns(contents: &[&str]) -> Conversation {
    let roles = ["user", "assistant"].into_iter().cycle();
    let messages = roles.zip(contents).map(|(role, text)| Message::new(role, text)).collect();
    Conversation { messages, ..Conversation::default() }
}

/// A question, and an answer that only calls a tool.
fn call(arguments: &str) -> Conversation {
    let arguments = anetrain_text::json::parse(arguments).unwrap();
    let mut chat = turns(&["a", ""]);
    let call = json!([{ "function": { "name": "lamp", "arguments": arguments } }]);
    chat.messages[1].fields.insert("tool_calls".into(), call);
    chat.messages[1].fields.remove("content");
    chat
}

/// A template that writes `answer` for each of the assistant's turns, and `prompt` before a new one.
fn template(answer: &str, prompt: &str) -> String {
    format!(
        "{{% for m in messages %}}{{% if m.role == 'assistant' %}}A:{answer}<|end|>{{% else %}}\
         U:{{{{ m.content }}}}<|end|>{{% endif %}}{{% endfor %}}\
         {{% if add_generation_prompt %}}A:{prompt}{{% endif %}}"
    )
}

fn example(template: &str, conversation: &Conversation) -> Marked {
    chat(template).unwrap().example(conversation, false).unwrap()
}

fn refusal(template: &str, conversation: &Conversation) -> String {
    chat(template).unwrap().example(conversation, false).unwrap_err().to_string()
}

/// The text of each run of trained tokens.
fn answers(tokenizer: &Tokenizer, example: Marked) -> Vec<String> {
    let marked: Vec<_> = example.ids.into_iter().zip(example.trained).collect();
    let runs = marked.chunk_by(|a, b| a.1 == b.1).filter(|run| run[0].1);
    runs.map(|run| tokenizer.decode(&run.iter().map(|&(id, _)| id).collect::<Vec<_>>())).collect()
}

fn answers_under(template: &str, conversation: &Conversation) -> Vec<String> {
    answers(&byte_level(), example(template, conversation))
}

#[test]
fn every_answer_trains_with_its_end_of_turn_and_nothing_else_does() {
    let messages = turns(&["yes", "yes", "assistant", " the é\n", "q", "", "unanswered"]);
    assert_eq!(answers_under(PLAIN, &messages), ["yes<|end|>", "the é<|end|>", "<|end|>"]);
    assert_eq!(chat(PLAIN).unwrap().end_of_turn(), Some(END));
}

#[test]
fn an_unwanted_answer_never_trains() {
    let mut messages = turns(&["a", "bad", "c", "good"]);
    messages.messages[1].lesson = Lesson::Unwanted;
    assert_eq!(answers_under(PLAIN, &messages), ["good<|end|>"]);
    let all = answers(&byte_level(), chat(PLAIN).unwrap().example(&messages, true).unwrap());
    assert!(all.len() == 2 && !all.concat().contains("bad") && all[1].contains("user\nc"));
}

#[test]
fn reasoning_that_earlier_turns_lose_is_counted() {
    let answer = "{% generation %}{{ m.content if loop.last else m.content.split('</think>')[-1] }}\
        {%- endgeneration %}";
    let messages = turns(&["a", "<think>x</think>b", "c", "<think>y</think>d"]);
    let example = example(&template(answer, ""), &messages);
    assert_eq!(example.caveats, [Caveat::EarlierReasoningDropped]);
    assert_eq!(answers(&byte_level(), example), ["b<|end|>", "<think>y</think>d<|end|>"]);
}

#[test]
fn all_after_the_generation_prompt_trains_and_arguments_move_that_place() {
    let empty = "<think></think>";
    let prompt = format!("{{{{ '{empty}' if enable_thinking is false }}}}");
    let template = template(&format!("{empty}{{{{ m.content }}}}"), &prompt);
    let mut messages = turns(&["a", "b"]);
    assert_eq!(answers_under(&template, &messages), ["<think></think>b<|end|>"]);
    messages.arguments.insert("enable_thinking".into(), false.into());
    assert_eq!(answers_under(&template, &messages), ["b<|end|>"]);
}

#[test]
fn reasoning_that_a_template_always_drops_trains_after_its_prompt() {
    let template = template("{{ m.content.split('</think>')[-1] }}", "<think>\n");
    let mut in_field = turns(&["a", "Because."]);
    in_field.messages[1].fields.insert("reasoning_content".into(), "Hm.".into());
    for messages in [turns(&["a", "<think>\nHm.\n</think>\n\nBecause."]), in_field.clone()] {
        let example = example(&template, &messages);
        let text = "U:a<|end|>A:<think>\nHm.\n</think>\n\nBecause.<|end|>";
        assert_eq!(byte_level().decode(&example.ids), text);
        assert_eq!(answers(&byte_level(), example), ["Hm.\n</think>\n\nBecause.<|end|>"]);
    }
    assert!(refusal(PLAIN, &in_field).contains("drops the reasoning in message 2"));
    assert_eq!(example(&template, &turns(&["a", "b"])).caveats, [Caveat::PromptNotContinued]);
}

#[test]
fn a_system_message_that_only_a_prompt_gets_is_kept() {
    let only_last = "{% for m in messages[1:] %}{% if m.role == 'user' %}\
        [{{ messages[0].content ~ ': ' if loop.last }}{{ m.content }}]\
        {% else %}{{ m.content }}<|end|>{% endif %}{% endfor %}";
    let mut messages = turns(&["a", "b", "c", "d"]);
    // The short message also occurs in the chat by chance.
    messages.messages.insert(0, Message::new("system", "a"));
    let example = example(only_last, &messages);
    assert_eq!(byte_level().decode(&example.ids), "[a]b<|end|>[a: c]d<|end|>");
    assert_eq!(answers(&byte_level(), example), ["b<|end|>", "d<|end|>"]);
    let never = only_last.replace("loop.last", "false");
    assert!(refusal(&never, &messages).contains("drops the system's text in message 1"));
}

#[test]
fn a_tool_call_trains_with_pythons_numbers_and_the_marker_that_ends_it() {
    let arguments = r#"{"<é>": [1, 2.0, 1e-05, 1.5e+20], "id": -12345678901234567890123}"#;
    let template = "{% for m in messages %}{% if m.tool_calls %}\
        {% set f = m.tool_calls[0].function %}{{ f.name }}{{ f.arguments | tojson }}<|start|>\
        {% else %}{{ m.content }}<|end|>{% endif %}{% endfor %}";
    assert_eq!(answers_under(template, &call(arguments)), [format!("lamp{arguments}<|start|>")]);
    // This one can only add a string.
    let joining = template.replace("f.arguments | tojson", "'' + f.arguments");
    assert_eq!(answers_under(&joining, &call(arguments)), [format!("lamp{arguments}<|start|>")]);
}

#[test]
fn a_template_without_tool_calls_refuses_them_unless_it_has_a_twin_for_tools() {
    let error = refusal(PLAIN, &call("{}"));
    assert!(error.contains("has no tool calls") && error.contains("--chat-template"), "{error}");

    let for_tools = template("{{ m.tool_calls | tojson if m.tool_calls else m.content }}", "");
    let named = [("default", PLAIN), ("tool_use", &for_tools)];
    let named = named.map(|(name, template)| json!({ "name": name, "template": template }));
    let (json, config) = (byte_level_json().to_string(), json!({ "chat_template": named }));
    let tokenizer =
        open(&[("tokenizer.json", &json), ("tokenizer_config.json", &config.to_string())]).unwrap();
    let text = |chat: &Conversation| {
        tokenizer.decode(&Chat::new(&tokenizer).unwrap().example(chat, false).unwrap().ids)
    };
    let with_tools = Conversation { tools: Some(json!([{}])), ..turns(&["a", "b"]) };
    assert!(text(&turns(&["a", "b"])).starts_with("<|start|>user"));
    assert!(text(&with_tools).starts_with("U:a") && text(&call("{}")).contains("lamp"));
}

#[test]
fn a_template_that_demands_alternating_roles_takes_a_call_and_its_result() {
    let strict = "{% set n = namespace(at=0) %}{% for m in messages %}\
        {% if m.role != 'tool' and not m.tool_calls %}\
        {% if (m.role == 'user') != (n.at % 2 == 0) %}{{ raise_exception('alternate') }}{% endif %}\
        {% set n.at = n.at + 1 %}{% endif %}\
        {% if m.role == 'assistant' %}{{ m.tool_calls | tojson if m.tool_calls else m.content }}<|end|>\
        {% else %}[{{ m.content }}]{% endif %}{% endfor %}";
    let mut messages = call("{}");
    messages.messages.extend([Message::new("tool", "22"), Message::new("assistant", "Mild.")]);
    let call = r#"[{"function": {"name": "lamp", "arguments": {}}}]<|end|>"#;
    assert_eq!(answers_under(strict, &messages), [call, "Mild.<|end|>"]);
}

#[test]
fn a_greeting_trains_without_its_header_though_the_template_needs_a_message() {
    let needy = format!("{{{{ messages[0].role[:0] }}}}{}", template("{{ m.content }}", ""));
    let mut messages = turns(&["a", "b"]);
    messages.messages.insert(0, Message::new("assistant", "Hi"));
    assert_eq!(answers_under(&needy, &messages), ["Hi<|end|>", "b<|end|>"]);
}

#[test]
fn a_template_that_looks_into_the_text_still_gives_its_own_ids() {
    let counting = template("{{ m.content | length }} {{ m.content }}", "");
    assert_eq!(answers_under(&counting, &turns(&["a", "bcd"])), ["3 bcd<|end|>"]);
}

#[test]
fn chatml_adds_its_markers_and_the_saved_files_keep_defaults_and_the_stop_token() {
    let arguments = json!({ "mood": [true, null, { "a": "%}\"" }] });
    for base in [byte_level(), Tokenizer::bytes(), llama2c()] {
        let tuned = base.with_chatml().unwrap();
        let tuned =
            tuned.with_template_defaults(Some("Be {{brief}}\n"), arguments.as_object().unwrap());
        let tuned = tuned.unwrap().stopping_at_end_of_turn().unwrap();
        let files = tuned.files().map(|(name, text)| (name, str::from_utf8(text).unwrap()));
        let saved = open(&files.collect::<Vec<_>>()).unwrap();

        let end = base.len() as u32 + 1;
        assert_eq!(saved.stop_tokens(), [&[end], base.stop_tokens()].concat());
        assert_eq!(saved.end(), Some(end));
        assert_eq!(saved.encode("the and").unwrap(), base.encode("the and").unwrap());
        let prompt = Chat::new(&saved).unwrap().prompt(&turns(&["a"])).unwrap();
        assert!(saved.decode(&prompt).contains("system\nBe {{brief}}\n<|im_end|>"));
    }
    let echo = with_template(&byte_level_json().to_string(), "{{ mood | tojson }}");
    let echo = echo.with_template_defaults(None, arguments.as_object().unwrap()).unwrap();
    let prompt = echo.decode(&Chat::new(&echo).unwrap().prompt(&turns(&["a"])).unwrap());
    assert_eq!(serde_json::from_str::<Value>(&prompt).unwrap(), arguments["mood"]);
}

#[test]
fn a_template_works_beside_a_saved_bytes_tokenizer() {
    let tokenizer = with_template(Tokenizer::bytes().json(), PLAIN);
    let example = Chat::new(&tokenizer).unwrap().example(&turns(&["é", "b", "c"]), false).unwrap();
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
