//! JSON Lines: one example a line, as `text`, `prompt` and `completion`, or `messages`.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;
use std::sync::OnceLock;

use anetrain_disk::{self as disk, BYTE_ORDER_MARK};
use anetrain_text::{Chat, Marked, Tokenizer};
use rayon::prelude::*;
use serde_json::{Map, Value};

use crate::corpus::{Builder, check_ids};
use crate::plain_text::NOT_UTF8;
use crate::{Error, ReadOptions, Result};

const MAX_LINE_BYTES: u64 = 16 << 20;
/// How much is encoded in parallel at a time.
const ROUND_BYTES: usize = 1 << 20;
const SHAPES: &str = r#"expected one object a line: {"text": "..."}, {"prompt": "...", "completion": "..."} or {"messages": [{"role": "...", "content": "..."}]}"#;
const ROLES: [&str; 6] = ["system", "user", "assistant", "tool", "developer", "ipython"];

/// Adds each line of the file as an example. Returns how many lines had no text.
pub fn read(
    path: &Path,
    tokenizer: &Tokenizer,
    options: &ReadOptions,
    to: &mut Builder,
) -> Result<usize> {
    let mut file = BufReader::new(File::open(path).map_err(disk::Error::reading(path))?);
    let encoder = Encoder { tokenizer, options, chat: OnceLock::new() };
    let (mut line, mut empty) = (0, 0);
    loop {
        let lines = read_round(&mut file).map_err(disk::Error::reading(path))?;
        if lines.is_empty() {
            return Ok(empty);
        }
        // Stopping early keeps a template that fails slowly from doing so for every line.
        for group in lines.chunks(16 * rayon::current_num_threads()) {
            for example in group.par_iter().map(|line| encoder.line(line)).collect::<Vec<_>>() {
                line += 1;
                if let Some(example) = example.map_err(|cause| Error::line(path, line, cause))? {
                    empty += usize::from(example.ids.is_empty());
                    to.extend(&example.ids, Some(&example.trained))?;
                    to.end_example();
                }
            }
        }
    }
}

/// Only a line feed ends a line: U+2028 and the like may stand in a string.
fn read_round(file: &mut impl BufRead) -> std::io::Result<Vec<Vec<u8>>> {
    let (mut lines, mut bytes) = (Vec::new(), 0);
    while bytes < ROUND_BYTES {
        let mut line = Vec::new();
        if file.take(MAX_LINE_BYTES + 1).read_until(b'\n', &mut line)? == 0 {
            break;
        }
        bytes += line.len();
        lines.push(line);
    }
    Ok(lines)
}

struct Encoder<'a> {
    tokenizer: &'a Tokenizer,
    options: &'a ReadOptions<'a>,
    chat: OnceLock<Result<Chat, String>>,
}

impl Encoder<'_> {
    /// The example on a line that is not blank, or what is wrong with it.
    fn line(&self, line: &[u8]) -> Result<Option<Marked>, String> {
        if line.len() as u64 > MAX_LINE_BYTES {
            return Err(format!("the line is longer than {} MiB; {SHAPES}", MAX_LINE_BYTES >> 20));
        }
        let line = str::from_utf8(line).map_err(|_| NOT_UTF8)?;
        let line = line.trim_start_matches(BYTE_ORDER_MARK).trim_end();
        if line.is_empty() {
            return Ok(None);
        }
        if line.starts_with('[') {
            return Err(format!("this is a list, which `jq -c '.[]'` turns into lines; {SHAPES}"));
        }
        if line.contains("}\r{") {
            return Err(
                "the lines end in a carriage return alone; save them with LF or CRLF".into()
            );
        }
        let mut example = match serde_json::from_str(line).map_err(invalid_json)? {
            Value::Object(row) => self.row(&row)?,
            other => return Err(format!("the line holds {}; {SHAPES}", describe(&other))),
        };
        if self.options.train_on_prompts {
            example.trained.fill(true);
        }
        check_ids(&example.ids, 0, self.options.vocabulary)?;
        Ok(Some(example))
    }

    fn row(&self, row: &Map<String, Value>) -> Result<Marked, String> {
        // A table with a column for each shape has nulls in those that a row does not use.
        let has = |key: &str| row.get(key).is_some_and(|value| !value.is_null());
        if let Some(field) = self.options.text_field {
            let shape = format!("--text-field expects {{{field:?}: \"...\"}}");
            self.completion("", string(row, field, &shape)?)
        } else if has("messages") {
            self.chat(&row["messages"], optional_list(row, "tools")?)
        } else if has("completion") || has("prompt") && !has("text") {
            self.completion(string(row, "prompt", SHAPES)?, string(row, "completion", SHAPES)?)
        } else if row.contains_key("text") {
            self.completion("", string(row, "text", SHAPES)?)
        } else {
            Err(format!("{}; {SHAPES}, or a field named by --text-field", fields(row)))
        }
    }

    /// The two are encoded as one text, so a token that spans the join belongs to the completion.
    fn completion(&self, prompt: &str, completion: &str) -> Result<Marked, String> {
        if prompt.is_empty() && completion.is_empty() {
            return Ok(Marked::default());
        }
        let encode = |text: &str| self.tokenizer.encode(text).map_err(|cause| cause.to_string());
        let mut ids = encode(&[prompt, completion].concat())?;
        let given = ids.iter().zip(&encode(prompt)?).take_while(|(a, b)| a == b).count();
        if let Some(end) = self.tokenizer.end() {
            // Text that a template wrote may have a newline after its end marker.
            let is_blank = |id: u32| self.tokenizer.decode(&[id]).chars().all(char::is_whitespace);
            let last = ids[given..].iter().rfind(|&&id| id == end || !is_blank(id));
            ids.extend((last != Some(&end)).then_some(end));
        }
        Ok(Marked { trained: (0..ids.len()).map(|index| index >= given).collect(), ids })
    }

    fn chat(&self, messages: &Value, tools: Option<&Value>) -> Result<Marked, String> {
        let Some(messages) = messages.as_array().filter(|messages| !messages.is_empty()) else {
            return Err(format!("\"messages\" is {}; {SHAPES}", describe(messages)));
        };
        let checked = |(number, message): (usize, &Value)| {
            plain_message(message).map_err(|cause| format!("in message {number}, {cause}"))
        };
        let messages: Vec<_> = (1..).zip(messages).map(checked).collect::<Result<_, _>>()?;
        let chat = self.chat.get_or_init(|| Chat::new(self.tokenizer).map_err(|e| e.to_string()));
        chat.as_ref()?.example(&messages, tools).map_err(|cause| cause.to_string())
    }
}

/// Checks a message, and joins content that comes as a list of text parts.
fn plain_message(message: &Value) -> Result<Value, String> {
    const SHAPE: &str = r#"expected {"role": "...", "content": "..."}"#;
    let Some(mut message) = message.as_object().cloned() else {
        return Err(format!("there is {}; {SHAPE}", describe(message)));
    };
    let role = string(&message, "role", SHAPE)?;
    if !ROLES.contains(&role) {
        return Err(format!("the role is {role:?}; expected system, user, assistant or tool"));
    }
    let calls_tools = optional_list(&message, "tool_calls")?.is_some();
    let content = match message.get("content") {
        None | Some(Value::Null) if calls_tools => String::new(),
        Some(Value::Array(parts)) => {
            let text: Option<String> = parts.iter().map(|part| part["text"].as_str()).collect();
            text.ok_or(format!("\"content\" has a part that is not text; {SHAPE}"))?
        }
        _ => string(&message, "content", SHAPE)?.to_owned(),
    };
    message.insert("content".into(), content.into());
    Ok(message.into())
}

fn string<'a>(object: &'a Map<String, Value>, key: &str, shape: &str) -> Result<&'a str, String> {
    match object.get(key) {
        Some(Value::String(text)) => Ok(text),
        Some(other) => Err(format!("{key:?} is {}, not a string; {shape}", describe(other))),
        None => Err(format!("{key:?} is missing and {}; {shape}", fields(object))),
    }
}

/// A template loops over such a field, and would take a string a character at a time.
fn optional_list<'a>(
    object: &'a Map<String, Value>,
    key: &str,
) -> Result<Option<&'a Value>, String> {
    match object.get(key) {
        None | Some(Value::Null) => Ok(None),
        // Templates take an empty string for no list.
        Some(Value::String(text)) if text.is_empty() => Ok(None),
        Some(list @ Value::Array(_)) => Ok(Some(list)),
        Some(other) => Err(format!("{key:?} is {}; expected a list, or null", describe(other))),
    }
}

fn fields(object: &Map<String, Value>) -> String {
    let short = |key: &String| format!("{:?}", &key[..key.floor_char_boundary(40)]);
    match object.keys().take(12).map(short).collect::<Vec<_>>().join(", ") {
        none if none.is_empty() => "there are no fields".into(),
        names => format!("the fields are {names}"),
    }
}

fn describe(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "a boolean",
        Value::Number(_) => "a number",
        Value::String(_) => "a string",
        Value::Array(items) if items.is_empty() => "an empty list",
        Value::Array(_) => "a list",
        Value::Object(_) => "an object",
    }
}

fn invalid_json(error: serde_json::Error) -> String {
    if error.is_eof() {
        return format!("the line ends before its JSON does; {SHAPES}");
    }
    // The parser saw one line, so its own line number would mislead.
    let message = error.to_string();
    let cause = message.split(" at line ").next().unwrap_or_default();
    format!("invalid JSON at column {}: {cause}; {SHAPES}", error.column())
}
