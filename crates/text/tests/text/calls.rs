//! Reading tool calls back, in each style that templates write them in.

use anetrain_text::{CallSyntax, Chat, Tokenizer};
use serde_json::{Value, json};

/// Each is the Jinja for a message's calls, and what a model writes for the two of [`expected`].
const STYLES: [(&str, &str); 6] = [
    (
        "{% for c in calls %}<call>\n{{ c | tojson }}\n</call>{% endfor %}",
        r#"<call>{"name":"find","arguments":{"text":"a \"b\", c","limit":[1, 2],"exact":true}} </call><call> {"name": "now", "arguments": {}}</call>"#,
    ),
    (
        "[CALLS][{% for c in calls %}{{ (c | tojson)[:-1] }}, \"id\": \"x\"}{{ ', ' if not loop.last }}{% endfor %}]",
        r#"[CALLS][{"name": "find", "arguments": {"text": "a \"b\", c", "limit": [1, 2], "exact": true}}, {"name": "now", "arguments": {}}]"#,
    ),
    (
        "{% for c in calls %}[CALL]{{ c.name }}[ARGS]{{ c.arguments | tojson }}{% endfor %}",
        r#"[CALL]find[ARGS]{"text": "a \"b\", c", "limit": [1, 2], "exact": true}[CALL]now[ARGS]{}"#,
    ),
    (
        "{% for c in calls %}<f={{ c.name }}>{% for k, v in c.arguments.items() %}<p={{ k }}>{{ v }}</p>{% endfor %}</f>{% endfor %}",
        r#"<f=find><p=text>a "b", c</p><p=limit>[1, 2]</p><p=exact>True</p></f><f=now></f>"#,
    ),
    (
        "<s>[{% for c in calls %}{{ c.name }}({% for k, v in c.arguments.items() %}{{ k }}={{ v | tojson }}\
         {{ ', ' if not loop.last }}{% endfor %}){{ ', ' if not loop.last }}{% endfor %}]<e>",
        r#"<s>[find(text="a \"b\", c", limit=[1, 2], exact=True), now()]<e>"#,
    ),
    (
        "{% for c in calls %}<|call>{{ c.name }}({% for k, v in c.arguments.items() %}{{ k }}:\
         {{ '~' ~ v ~ '~' if v is string else v | tojson }}{{ ',' if not loop.last }}{% endfor %})<call|>{% endfor %}<|called>",
        r#"<|call>find(text:~a "b", c~,limit:[1, 2],exact:true)<call|><|call>now()<call|>"#,
    ),
];

fn expected() -> Value {
    json!([["find", { "text": "a \"b\", c", "limit": [1, 2], "exact": true }], ["now", {}]])
}

fn tools() -> Value {
    let properties = json!({ "text": { "type": "string" }, "limit": { "type": "array" }, "exact": { "type": "boolean" } });
    json!([{ "function": { "name": "find", "parameters": { "properties": properties } } }, { "function": { "name": "now" } }])
}

fn chat(tools: &str, calls: &str) -> Chat {
    let template = format!(
        "{tools}{{% for m in messages %}}{{{{ m.role }}}}: {{{{ m.content }}}}{{% if m.tool_calls %}}\
         {{% set calls = m.tool_calls | map(attribute='function') | list %}}{calls}{{% endif %}}<|im_end|>{{% endfor %}}"
    );
    Chat::new(&Tokenizer::untrained().with_template(&template).unwrap()).unwrap()
}

fn syntax(calls: &str) -> CallSyntax {
    chat("{{ tools | tojson }}", calls).call_syntax().unwrap().clone()
}

#[test]
fn calls_in_each_style_are_read_with_their_types() {
    for (style, written) in STYLES {
        let text = format!("Let me see.\n{written}");
        let (start, calls) = syntax(style).parse(&text, &tools()).expect(written);
        let calls: Value =
            calls.into_iter().map(|call| json!([call.name, call.arguments])).collect();
        assert_eq!((&text[..start], calls), ("Let me see.", expected()), "{written}");
    }
}

#[test]
fn a_call_that_is_cut_off_is_held_back_and_never_read_with_fewer_arguments() {
    for (style, written) in STYLES {
        let syntax = syntax(style);
        for end in 1..written.find("exact").unwrap() {
            assert_eq!(syntax.possible_start(&format!("So:{}", &written[..end])), Some(3));
            assert_eq!(syntax.parse(&written[..end], &tools()), None, "{}", &written[..end]);
        }
        assert_eq!(syntax.possible_start("a < [b] {c}"), None);
        assert_eq!(syntax.parse(&written.replace("find", "other"), &tools()), None);
    }
}

#[test]
fn a_template_that_drops_the_tools_or_the_calls_has_no_syntax() {
    for (tools, calls) in [("", STYLES[0].0), ("{{ tools | tojson }}", "")] {
        assert!(
            chat(tools, calls).call_syntax().unwrap_err().to_string().contains("--chat-template")
        );
    }
}
