//! Values as Python writes them, since chat templates were written for Python's Jinja.

use std::fmt;
use std::sync::Arc;

use minijinja::value::{Kwargs, Object, ObjectRepr, ValueKind};
use minijinja::{Error, ErrorKind, Value};
use serde_json::Value as Json;

use crate::json::{self, MAX_DEPTH};
use crate::template::MAX_OUTPUT_BYTES;

/// A number that `minijinja` would spell differently from Python, in Python's spelling.
#[derive(Debug)]
struct Spelt(String);

impl Object for Spelt {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn render(self: &Arc<Self>, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

/// What a template sees of `value`.
pub fn template_value(value: &Json) -> Value {
    if let Some(digits) = json::long_integer(value) {
        return Value::from_object(Spelt(digits.into()));
    }
    match value {
        Json::Null => Value::from(()),
        Json::Bool(flag) => Value::from(*flag),
        Json::Number(number) => match (number.as_i64(), number.as_u64(), number.as_f64()) {
            (Some(integer), ..) => Value::from(integer),
            (_, Some(integer), _) => Value::from(integer),
            (.., float) => float_value(float.unwrap_or_default()),
        },
        Json::String(text) => Value::from(text.as_str()),
        Json::Array(items) => Value::from(items.iter().map(template_value).collect::<Vec<_>>()),
        Json::Object(fields) => {
            Value::from_pairs(fields.iter().map(|(key, item)| (key.as_str(), template_value(item))))
        }
    }
}

/// Python gives very small and very large floats an exponent, with a sign and two digits.
fn float_value(float: f64) -> Value {
    if float == 0.0 || (1e-4..1e16).contains(&float.abs()) {
        return Value::from(float);
    }
    let spelt = format!("{float:e}");
    let (digits, exponent) = spelt.split_once('e').unwrap_or((&spelt, "0"));
    let exponent: i32 = exponent.parse().unwrap_or_default();
    Value::from_object(Spelt(format!("{digits}e{exponent:+03}")))
}

/// The `tojson` filter of `transformers`, which is `json.dumps`. Jinja's own filter would escape
/// `<`, `>`, `&` and `'` for HTML.
pub fn to_json(value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent: Option<u8> = options.get("indent")?;
    let separators = match options.get::<Option<Vec<String>>>("separators")? {
        Some(given) => given.try_into().map_err(|_| refusal("`tojson` takes two separators"))?,
        None => [if indent.is_some() { "," } else { ", " }, ": "].map(String::from),
    };
    let style = Style {
        indent,
        separators,
        sort_keys: options.get::<Option<bool>>("sort_keys")? == Some(true),
        only_ascii: options.get::<Option<bool>>("ensure_ascii")? == Some(true),
    };
    options.assert_all_used()?;
    style.dumps(value)
}

/// `value` as `json.dumps` writes it by default, but with any character as it is.
pub fn dumps(value: &Json) -> Result<String, Error> {
    let separators = [", ", ": "].map(String::from);
    let style = Style { indent: None, separators, sort_keys: false, only_ascii: false };
    style.dumps(&template_value(value))
}

struct Style {
    indent: Option<u8>,
    /// After an item, and after a key.
    separators: [String; 2],
    sort_keys: bool,
    only_ascii: bool,
}

impl Style {
    fn dumps(&self, value: &Value) -> Result<String, Error> {
        let mut text = String::new();
        self.write(value, 0, &mut text).map(|()| text)
    }

    fn write(&self, value: &Value, depth: usize, to: &mut String) -> Result<(), Error> {
        if depth > 2 * MAX_DEPTH || to.len() > MAX_OUTPUT_BYTES {
            return Err(refusal("the value for `tojson` is past its limit of size or nesting"));
        }
        match value.kind() {
            ValueKind::Undefined | ValueKind::None => to.push_str("null"),
            ValueKind::Bool => to.push_str(if value.is_true() { "true" } else { "false" }),
            ValueKind::String => self.write_string(&value.to_string(), to),
            ValueKind::Map | ValueKind::Seq | ValueKind::Iterable => {
                self.write_items(value, depth, to)?;
            }
            _ => to.push_str(&value.to_string()),
        }
        Ok(())
    }

    fn write_items(&self, value: &Value, depth: usize, to: &mut String) -> Result<(), Error> {
        let is_map = value.kind() == ValueKind::Map;
        let mut items: Vec<Value> = value.try_iter()?.collect();
        if is_map && self.sort_keys {
            items.sort();
        }
        to.push(if is_map { '{' } else { '[' });
        for (index, item) in items.iter().enumerate() {
            if index > 0 {
                to.push_str(&self.separators[0]);
            }
            self.start_line(depth + 1, to);
            if is_map {
                self.write_string(&item.to_string(), to);
                to.push_str(&self.separators[1]);
                self.write(&value.get_item(item)?, depth + 1, to)?;
            } else {
                self.write(item, depth + 1, to)?;
            }
        }
        if !items.is_empty() {
            self.start_line(depth, to);
        }
        to.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn start_line(&self, depth: usize, to: &mut String) {
        if let Some(width) = self.indent {
            to.push('\n');
            to.push_str(&" ".repeat(depth * usize::from(width)));
        }
    }

    fn write_string(&self, text: &str, to: &mut String) {
        for character in Json::from(text).to_string().chars() {
            if character.is_ascii() || !self.only_ascii {
                to.push(character);
            } else {
                let escape = |unit: &u16| format!("\\u{unit:04x}");
                to.extend(character.encode_utf16(&mut [0; 2]).iter().map(escape));
            }
        }
    }
}

fn refusal(cause: &'static str) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause)
}
