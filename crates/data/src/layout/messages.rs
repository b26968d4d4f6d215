//! Messages in OpenAI's, ShareGPT's and LlamaFactory's spellings, made into the one that chat
//! templates read.

use anetrain_text::{Lesson, Message};
use serde_json::{Value, json};

use super::fields::{flag_of, list_of, mistyped, object_of, text_of, unquoted};
use crate::containers::Fields;

/// The keys with which an answer says whether it should train.
const WEIGHTS: [&str; 4] = ["weight", "loss_weight", "loss", "train"];
/// The keys of an answer's reasoning. The first is the one that templates read.
const REASONING: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

/// The messages in the list `name`.
pub fn messages(name: &str, list: Value) -> Result<Vec<Message>, String> {
    let numbered = |(number, value): (usize, Value)| {
        message(value).map_err(|cause| format!("in message {number} of {name:?}, {cause}"))
    };
    (1..).zip(list_of(name, unquote_list(name, list)?)?).map(numbered).collect()
}

/// The list of messages that a table's cell holds as JSON. Any other value comes back as it is.
pub fn unquote_list(name: &str, value: Value) -> Result<Value, String> {
    let first_key = value.as_str().and_then(|text| text.trim_start().strip_prefix("[{"));
    let has_first_key = |quote: char| {
        let starts =
            |key| first_key.is_some_and(|text| text.starts_with(&format!("{quote}{key}{quote}")));
        ["role", "content", "from"].into_iter().any(starts)
    };
    if has_first_key('\'') {
        return Err(format!(
            "{name:?} holds messages as Python prints them; save the table as JSON Lines or Parquet"
        ));
    }
    if has_first_key('"') { unquoted(name, value) } else { Ok(value) }
}

/// A list of tools, or `None` if there are none. `wrap` puts a bare function into OpenAI's wrapper.
pub fn tools(list: Value, wrap: bool) -> Result<Option<Value>, String> {
    let tool = |tool: Value| {
        let tool = object_of("tools", tool)?;
        Ok(if wrap && !tool.contains_key("function") { wrapped(tool) } else { tool.into() })
    };
    let tools: Result<Vec<_>, String> = list_of("tools", list)?.into_iter().map(tool).collect();
    Ok(Some(tools?).filter(|tools| !tools.is_empty()).map(Value::from))
}

fn message(value: Value) -> Result<Message, String> {
    let shape = |_| "there is no message; expected an object with role and content";
    let mut fields = object_of("message", value).map_err(shape)?;
    // As in `transformers`, a null is a key that is not there.
    fields.retain(|_, value| !value.is_null());
    let mut take = |keys: &[&str]| keys.iter().find_map(|key| fields.shift_remove(*key));
    let speaker =
        take(&["role", "from"]).ok_or(r#""role" is missing; expected role and content"#)?;
    let speaker = text_of("role", speaker)?.unwrap_or_default().to_lowercase();
    let mut content = take(&["content", "value"]);
    let mut calls = list_of("tool_calls", take(&["tool_calls"]).unwrap_or_default())?;
    calls.extend(take(&["function_call"]));
    let weight = take(&WEIGHTS).or(take(&["label"]).filter(Value::is_boolean));
    let role = role(&speaker)?;
    if speaker == "function_call" {
        calls.extend(one_or_more("value", content.take().unwrap_or_default())?);
    }

    let mut reasoning =
        REASONING.iter().find_map(|key| fields.get(*key)?.as_str().map(String::from));
    let is_result = matches!(role, "tool" | "ipython");
    let content = match content {
        Some(Value::Array(parts)) if !is_result || parts.first().is_some_and(is_text_part) => {
            join_parts(parts, &mut reasoning, &mut calls)?
        }
        Some(result @ (Value::Array(_) | Value::Object(_))) if is_result => Some(result),
        Some(text) => text_of("content", text)?.map(Value::from),
        None => None,
    };
    if content.is_none() && calls.is_empty() {
        return Err(r#""content" is missing; expected role and content"#.into());
    }

    let mut spelt = Fields::from_iter([("role".into(), role.into())]);
    spelt.extend(content.map(|content| ("content".into(), content)));
    spelt.extend(fields);
    spelt.extend(reasoning.map(|text| (REASONING[0].into(), text.into())));
    if !calls.is_empty() {
        let calls: Result<Value, String> = calls.into_iter().map(tool_call).collect();
        spelt.insert("tool_calls".into(), calls?);
    }
    Ok(Message { fields: spelt, lesson: lesson(role, weight)? })
}

fn role(speaker: &str) -> Result<&str, String> {
    match speaker {
        "user" | "human" => Ok("user"),
        "assistant" | "gpt" | "chatgpt" | "model" | "bot" | "function_call" => Ok("assistant"),
        "tool" | "observation" | "function" | "function_response" => Ok("tool"),
        "system" | "developer" | "ipython" => Ok(speaker),
        _ => Err(format!("the role is {speaker:?}; expected system, user, assistant or tool")),
    }
}

fn lesson(role: &str, weight: Option<Value>) -> Result<Lesson, String> {
    match weight.as_ref().map(|weight| flag_of(weight).ok_or(weight)) {
        _ if role != "assistant" => Ok(Lesson::Context),
        None | Some(Ok(true)) => Ok(Lesson::Answer),
        Some(Ok(false)) => Ok(Lesson::Unwanted),
        Some(Err(weight)) => Err(format!("the weight is {weight}; expected 0 or 1")),
    }
}

fn is_text_part(part: &Value) -> bool {
    part["type"] == "text"
}

/// The text of content that comes as typed parts. Its reasoning and calls go to their own fields.
fn join_parts(
    parts: Vec<Value>,
    reasoning: &mut Option<String>,
    calls: &mut Vec<Value>,
) -> Result<Option<Value>, String> {
    let mut content: Option<String> = None;
    for part in parts {
        let kind = part["type"].as_str().unwrap_or("text");
        let value = ["text", "value", kind].into_iter().find_map(|key| part.get(key));
        match (kind, value) {
            ("text" | "input_text" | "output_text", Some(Value::String(text))) => {
                content.get_or_insert_default().push_str(text);
            }
            ("reasoning" | "thinking", Some(Value::String(text))) => {
                reasoning.get_or_insert_default().push_str(text);
            }
            ("tool_call", Some(call)) => calls.extend(one_or_more("tool_call", call.clone())?),
            _ => {
                return Err(format!(
                    "\"content\" has a part of type {kind:?} with no text; expected text, \
                     reasoning or tool_call"
                ));
            }
        }
    }
    Ok(content.map(Value::from))
}

fn one_or_more(name: &str, calls: Value) -> Result<Vec<Value>, String> {
    match unquoted(name, calls)? {
        Value::Array(several) => Ok(several),
        one @ Value::Object(_) => Ok(vec![one]),
        other => Err(mistyped(name, &other, "a tool call")),
    }
}

/// A call in OpenAI's wrapper, with its arguments as an object.
fn tool_call(call: Value) -> Result<Value, String> {
    let mut call = object_of("tool_calls", call)?;
    call.retain(|_, value| !value.is_null());
    let mut call = if call.contains_key("function") { call.into() } else { wrapped(call) };
    let mut function = object_of("function", call["function"].take())?;
    if !function.get("name").is_some_and(Value::is_string) {
        return Err("a tool call has no name; expected name and arguments".into());
    }
    let arguments = function.entry("arguments").or_insert(Value::Null);
    *arguments = match unquoted("arguments", arguments.take())? {
        Value::Null => json!({}),
        arguments => arguments,
    };
    call["function"] = function.into();
    Ok(call)
}

fn wrapped(mut function: Fields) -> Value {
    let id = function.shift_remove("id");
    let mut wrapper = json!({ "type": "function", "function": function });
    if let Some(id) = id {
        wrapper["id"] = id;
    }
    wrapper
}
