//! Reads the tool calls that a model writes.
//!
//! Each family spells them in its own way, and a model writes them as its template does. So the template
//! writes a few trial calls, and whatever stands between their parts is the syntax.

use serde_json::{Map, Value, json};

use super::dialect::Dialect;
use super::{Conversation, Lesson, Message};
use crate::{Error, Result, Tokenizer};

/// The words of the trial calls. No template has them, and none needs escaping.
const NAME: &str = "qzname";
const KEYS: [&str; 2] = ["qzkeya", "qzkeyb"];
const TEXT: &str = "qztext";
const NUMBER: &str = "80731";
const ANSWER: &str = "qzanswer";
/// The most places that are tried as the end of one value.
const MOST_ENDS: usize = 256;

/// A function that a model asks to have called.
#[derive(Clone, Debug, PartialEq)]
pub struct ToolCall {
    /// One of the tools that it was offered.
    pub name: String,
    /// By name.
    pub arguments: Map<String, Value>,
}

/// How one template writes tool calls.
#[derive(Clone, Debug)]
pub struct CallSyntax {
    /// What comes before the first call's name.
    opener: String,
    /// What comes right before a later call's name, if the template takes several.
    reopener: Option<String>,
    /// What follows a name, up to the arguments' brace or their first key.
    after_name: String,
    /// For texts, and for other values. `None` if the arguments are one JSON object.
    spellings: Option<[Spelling; 2]>,
    /// The special tokens in it.
    pub markers: Vec<u32>,
}

/// What stands around one kind of value.
#[derive(Clone, Debug)]
struct Spelling {
    after_key: String,
    before_next_key: String,
    after_last: String,
}

impl CallSyntax {
    pub(super) fn learn(dialect: &Dialect, tokenizer: &Tokenizer) -> Result<Self> {
        let remedy =
            "give a --chat-template that has them, such as chatml, and tune the model on it";
        let unknown = || {
            Error::Template(format!(
                "this chat template has no tool calls that can be read; {remedy}"
            ))
        };
        let answer = trial(dialect, json!({ "content": ANSWER }));
        let lead = answer
            .split_once(ANSWER)
            .map(|(lead, _)| lead)
            .filter(|lead| lead.contains(NAME))
            .ok_or_else(unknown)?;
        // The calls alone, each with a text and a number in the order of its flag.
        let written = |texts_first: &[bool]| {
            let call = |&is_first: &bool| {
                let [text, number] = [json!(TEXT), NUMBER.parse().expect("it is a number")];
                let [a, b] = if is_first { [text, number] } else { [number, text] };
                json!({ "id": "call00001", "type": "function", "function": { "name": NAME, "arguments": { KEYS[0]: a, KEYS[1]: b } } })
            };
            let all = trial(
                dialect,
                json!({ "tool_calls": texts_first.iter().map(call).collect::<Value>() }),
            );
            let calls = &all[common_start(lead, &all).len()..];
            let closing = Some(&dialect.closing.end_of_turn).filter(|it| !it.is_empty());
            closing
                .and_then(|it| calls.rsplit_once(it))
                .map_or(calls, |(calls, _)| calls)
                .to_owned()
        };
        let mut syntax = Self::of_trials(&written).ok_or_else(unknown)?;
        syntax.markers = tokenizer.encode_bare(&(written(&[true]) + &written(&[true, true])))?;
        syntax.markers.retain(|&id| tokenizer.is_special(id));
        Ok(syntax)
    }

    fn of_trials(written: &dyn Fn(&[bool]) -> String) -> Option<Self> {
        let [one, turned, two, two_turned] =
            [&[true][..], &[false], &[true, true], &[false, false]].map(written);
        let (opener, rest) = one.split_once(NAME)?;
        let is_json = |at: &usize| {
            first_object(&rest[*at..]).is_some_and(|(object, _)| object.contains_key(KEYS[0]))
        };
        let brace = rest.find('{').filter(is_json);
        let spelling = |value: &str, first: &str, last: &str, twice: &str| {
            let end = last.split_once(value)?.1;
            let end = between(twice, value, NAME).map_or(end, |to_next| common_start(end, to_next));
            Some(Spelling {
                after_key: between(first, KEYS[0], value)?.into(),
                before_next_key: between(first, value, KEYS[1])?.into(),
                after_last: end.trim_end().into(),
            })
        };
        let spellings = match brace {
            Some(_) => None,
            None => Some([
                spelling(TEXT, &one, &turned, &two_turned)?,
                spelling(NUMBER, &turned, &one, &two)?,
            ]),
        };
        // What both end with is no part of the call before, such as its id.
        let reopener = between(&two, NUMBER, NAME).map(|separator| {
            match common_end(opener, separator).trim() {
                "" => separator
                    .strip_prefix(spellings.as_ref().map_or("", |it| &it[1].after_last))
                    .unwrap_or(separator)
                    .into(),
                shared => shared.into(),
            }
        });
        let after_name = rest[..brace.or(rest.find(KEYS[0]))?].into();
        Some(Self { opener: opener.into(), reopener, after_name, spellings, markers: Vec::new() })
    }

    /// The text after which a model can only go on with a call, of the tool `name` if one is given.
    pub fn opening(&self, name: Option<&str>) -> String {
        // A space at the end belongs to the next token.
        let rest = name.map(|name| format!("{name}{}", self.after_name)).unwrap_or_default();
        format!("{}{rest}", self.opener).trim_end_matches(' ').into()
    }

    /// The first byte from which `text` is a call, or could still become one.
    pub fn possible_start(&self, text: &str) -> Option<usize> {
        let may_open =
            |&at: &usize| visible(&text[at..]).zip(visible(&self.opener)).all(|(a, b)| a == b);
        text.char_indices().map(|(at, _)| at).find(may_open)
    }

    /// Where the calls in `text` start, and what they are. `None` unless it has whole calls of `tools`.
    pub fn parse(&self, text: &str, tools: &Value) -> Option<(usize, Vec<ToolCall>)> {
        let (start, mut rest) = find(text, &self.opener)?;
        let mut calls = Vec::new();
        loop {
            let (call, after) = self.call(rest, tools)?;
            calls.push(call);
            let leads = [Some(&self.opener), self.reopener.as_ref()].into_iter().flatten();
            let next = leads
                .filter(|lead| !lead.trim().is_empty())
                .filter_map(|lead| find(after, lead))
                .min_by_key(|it| it.0);
            match next {
                Some((_, name)) => rest = name,
                None => return Some((start, calls)),
            }
        }
    }

    /// The call whose name starts `text`, and what follows it.
    fn call<'a>(&self, text: &'a str, tools: &Value) -> Option<(ToolCall, &'a str)> {
        let (name, rest) = word(text.trim_start());
        let mut functions =
            tools.as_array()?.iter().map(|tool| tool.get("function").unwrap_or(tool));
        let function = functions.find(|function| function["name"] == name)?;
        let (arguments, rest) = match &self.spellings {
            None => first_object(&rest[rest.find('{')?..])?,
            Some(spellings) => {
                self.spelt_arguments(spellings, rest, &function["parameters"]["properties"])?
            }
        };
        Some((ToolCall { name: name.into(), arguments }, rest))
    }

    fn spelt_arguments<'a>(
        &self,
        [text, other]: &[Spelling; 2],
        after_name: &'a str,
        schemas: &Value,
    ) -> Option<(Map<String, Value>, &'a str)> {
        let mut arguments = Map::new();
        let Some(mut rest) =
            skip(after_name, &self.after_name).filter(|it| !word(it.trim_start()).0.is_empty())
        else {
            // A call with no arguments, unless it was cut off.
            let is_cut = skip(&self.after_name, after_name).is_some();
            return (!is_cut).then_some((arguments, after_name));
        };
        loop {
            let (key, after_key) = word(rest.trim_start());
            let is_marked = text.after_key != other.after_key;
            let is_text = if is_marked {
                after_key.starts_with(&text.after_key)
            } else {
                is_string(&schemas[key])
            };
            let spelling = if is_text { text } else { other };
            let start = after_key.strip_prefix(&spelling.after_key)?;
            let read = |(length, _): (usize, bool)| match is_text {
                true if text.after_key.ends_with('"') => {
                    serde_json::from_str(&format!("\"{}\"", &start[..length])).ok()
                }
                true => Some(start[..length].into()),
                false => literal(&start[..length]),
            };
            let first_read = spelling.ends(start).find_map(|end| Some((read(end)?, end)));
            // Quotes may hold a text as it is, and with no schema so may a bare value.
            let may_be_raw = is_text || !is_marked && schemas[key].get("type").is_none();
            let raw = || {
                spelling
                    .ends(start)
                    .next()
                    .filter(|_| may_be_raw)
                    .map(|end| (start[..end.0].into(), end))
            };
            let (value, (length, is_last)) = first_read.or_else(raw)?;
            arguments.insert(key.into(), value);
            rest = &start[length
                + if is_last { &spelling.after_last } else { &spelling.before_next_key }.len()..];
            if is_last {
                return Some((arguments, rest));
            }
        }
    }
}

impl Spelling {
    /// Each length that a value at the start of `text` could have, and whether it would be the last.
    fn ends(&self, text: &str) -> impl Iterator<Item = (usize, bool)> {
        let end = move |at: usize| match text[at..].strip_prefix(&self.before_next_key) {
            Some(next) if !word(next).0.is_empty() => Some((at, false)),
            _ => text[at..].starts_with(&self.after_last).then_some((at, true)),
        };
        text.char_indices().filter_map(move |(at, _)| end(at)).take(MOST_ENDS)
    }
}

/// A chat with one tool, whose last message is an answer with these fields.
fn trial(dialect: &Dialect, fields: Value) -> String {
    let mut answer =
        Message { fields: fields.as_object().cloned().unwrap_or_default(), lesson: Lesson::Answer };
    answer.fields.insert("role".into(), "assistant".into());
    let properties = json!({ "value": { "type": "string", "description": "A value" } });
    let parameters = json!({ "type": "object", "properties": properties, "required": ["value"] });
    let tools = json!([{ "type": "function", "function": { "name": NAME, "description": "A tool", "parameters": parameters } }]);
    dialect.trial(&Conversation {
        messages: vec![Message::new("user", "?"), answer],
        tools: Some(tools),
        ..Conversation::default()
    })
}

fn is_string(schema: &Value) -> bool {
    schema["type"] == "string"
        || schema["type"].as_array().is_some_and(|types| types.contains(&json!("string")))
}

/// JSON, or one of Python's constants.
fn literal(text: &str) -> Option<Value> {
    match text.trim() {
        "True" => Some(true.into()),
        "False" => Some(false.into()),
        "None" => Some(Value::Null),
        json => serde_json::from_str(json).ok(),
    }
}

/// The JSON object that `text` starts with, and what follows it.
fn first_object(text: &str) -> Option<(Map<String, Value>, &str)> {
    let mut objects = serde_json::Deserializer::from_str(text).into_iter();
    Some((objects.next()?.ok()?, &text[objects.byte_offset()..]))
}

/// The name that `text` starts with, and what follows it.
fn word(text: &str) -> (&str, &str) {
    text.split_at(
        text.find(|c: char| !c.is_alphanumeric() && !"_-.".contains(c)).unwrap_or(text.len()),
    )
}

fn visible(text: &str) -> impl Iterator<Item = char> {
    text.chars().filter(|c| !c.is_whitespace())
}

/// What follows `pattern` at the start of `text`. Models are free with white space, so that does not count.
fn skip<'a>(text: &'a str, pattern: &str) -> Option<&'a str> {
    visible(pattern).try_fold(text, |text, wanted| text.trim_start().strip_prefix(wanted))
}

/// The first byte at which `pattern` starts in that way, and what follows it.
fn find<'a>(text: &'a str, pattern: &str) -> Option<(usize, &'a str)> {
    text.char_indices().find_map(|(at, _)| Some((at, skip(&text[at..], pattern)?)))
}

fn between<'a>(text: &'a str, after: &str, before: &str) -> Option<&'a str> {
    Some(text.split_once(after)?.1.split_once(before)?.0)
}

/// It never ends inside a tag, since two tags often start alike, as `<|tool_call>` and `<|tool_response>` do.
fn common_start<'a>(a: &'a str, b: &str) -> &'a str {
    let shared = a.chars().zip(b.chars()).take_while(|(a, b)| a == b);
    let shared = &a[..shared.map(|(a, _)| a.len_utf8()).sum()];
    let open_tag = shared.rfind('<').filter(|&at| shared != a && !shared[at..].contains('>'));
    &shared[..open_tag.unwrap_or(shared.len())]
}

fn common_end<'a>(a: &'a str, b: &str) -> &'a str {
    let shared = a.chars().rev().zip(b.chars().rev()).take_while(|(a, b)| a == b);
    &a[a.len() - shared.map(|(a, _)| a.len_utf8()).sum::<usize>()..]
}
