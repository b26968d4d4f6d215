//! Takes a row's fields by name, and says what is wrong with them.

use anetrain_text::json;
use serde_json::Value;

use crate::containers::Fields;

/// Stands in an error for the command line that was run. The command line puts its own words there.
pub const SAME_COMMAND: &str = "[the same command]";

/// Names that usually hold a question, and an answer. They only order the advice in an error.
const QUESTIONS: [&str; 9] = [
    "prompt",
    "question",
    "instruction",
    "query",
    "problem",
    "input",
    "text",
    "sentence",
    "source",
];
const ANSWERS: [&str; 10] = [
    "completion",
    "answer",
    "response",
    "output",
    "solution",
    "target",
    "summary",
    "category",
    "label_text",
    "label",
];

/// A row from which a layout takes what it uses. What remains goes unused.
#[derive(Clone)]
pub struct Remaining {
    fields: Fields,
    /// Every field that the row came with, and whether it can be read as text.
    names: Vec<(String, bool)>,
    /// Whether it should judge an answer. Its label is then no answer, and it is no plain text.
    is_judged: bool,
}

impl Remaining {
    pub fn new(fields: Fields, is_judged: bool) -> Self {
        let is_text = |value: &Value| !value.is_object() && !value.is_array();
        let names = fields.iter().map(|(name, value)| (name.clone(), is_text(value))).collect();
        Self { fields, names, is_judged }
    }

    /// The field of this name, or else one that a spreadsheet's user capitalised.
    fn key(&self, name: &str) -> Option<&String> {
        let alike = || self.fields.keys().find(|key| key.trim().eq_ignore_ascii_case(name));
        self.fields.get_key_value(name).map(|(key, _)| key).or_else(alike)
    }

    pub fn get(&self, name: &str) -> Option<&Value> {
        self.fields.get(self.key(name)?)
    }

    /// Whether the field has a value. A table with columns for several layouts has nulls in those
    /// that a row does not use.
    pub fn has(&self, name: &str) -> bool {
        self.get(name).is_some_and(|value| !value.is_null())
    }

    /// The field's value, which may be null.
    pub fn take(&mut self, name: &str) -> Option<Value> {
        let key = self.key(name)?.clone();
        self.fields.shift_remove(&key)
    }

    /// The value of the first of these fields that has one.
    pub fn take_any(&mut self, names: &[&str]) -> Option<Value> {
        let name = names.iter().find(|name| self.has(name))?;
        self.take(name)
    }

    /// Like [`Remaining::take`], for a field that the layout needs.
    pub fn require(&mut self, name: &str) -> Result<Value, String> {
        self.take(name).ok_or_else(|| format!("{name:?} is missing: {}", self.advice()))
    }

    /// The fields that were not taken and have a value.
    pub fn unused(self) -> Vec<String> {
        let with_values = self.fields.into_iter().filter(|(_, value)| !value.is_null());
        with_values.map(|(name, _)| name).collect()
    }

    pub fn len(&self) -> usize {
        self.names.len()
    }

    /// Whether a field that is left holds words.
    pub fn has_words(&self) -> bool {
        self.fields.values().any(Value::is_string)
    }

    /// Lists the fields, and gives the commands that would read them.
    pub fn advice(&self) -> String {
        let short = |name: &String| format!("{:?}", &name[..name.floor_char_boundary(60)]);
        let listed: Vec<_> = self.names.iter().take(30).map(|(name, _)| short(name)).collect();
        let found = match listed.join(", ") {
            none if none.is_empty() => "the row has no fields".into(),
            names => format!("the fields are {names}"),
        };
        let question = self.likeliest(&QUESTIONS, None);
        let answer = self.likeliest(&ANSWERS, question);
        let quote = |name: &str| shlex::try_quote(name).map(String::from).unwrap_or_default();
        let mut commands = String::new();
        if let Some((question, answer)) = question.zip(answer) {
            let (question, answer) = (quote(question), quote(answer));
            commands += &format!(
                "\nFor questions and their answers, name those two:\n  {SAME_COMMAND} \
                 --prompt-field {question} --completion-field {answer}"
            );
        }
        if let Some(text) = question.map(quote).filter(|_| !self.is_judged) {
            commands +=
                &format!("\nFor plain text, name it:\n  {SAME_COMMAND} --text-field {text}");
        }
        if let [(name, false)] = &self.names[..] {
            let filter = quote(&format!(".[{}]", Value::from(name.as_str())));
            commands += &format!(
                "\nIf that field holds the rows, take them out:\n  jq {filter} FILE > rows.json"
            );
        }
        format!(
            "{found}; expected messages, conversations, prompt and completion, instruction and \
             output, chosen and rejected, or text.{commands}"
        )
    }

    /// The field of text that comes first in `usual`, or else the first that is no id or answer.
    fn likeliest(&self, usual: &[&str], taken: Option<&str>) -> Option<&str> {
        let texts = self.names.iter().filter(|(name, is_text)| *is_text && Some(&**name) != taken);
        let is_id = |name: &str| name == "id" || name == "index" || name.ends_with("_id");
        let rank = |name: &&str| {
            let name = name.to_lowercase();
            let unusual = usual.len() + usize::from(ANSWERS.contains(&&*name));
            usual.iter().position(|usual| *usual == name).unwrap_or(unusual)
        };
        let names = texts.map(|(name, _)| name.as_str());
        let is_label = |name: &str| self.is_judged && super::LABELS.contains(&name);
        names
            .filter(|name| !is_id(&name.to_lowercase()) && !is_label(&name.to_lowercase()))
            .min_by_key(rank)
    }
}

/// Text, or a number or boolean as text, as in a column of labels. Null is `None`.
pub fn text_of(name: &str, value: Value) -> Result<Option<String>, String> {
    if let Some(digits) = json::long_integer(&value) {
        return Ok(Some(digits.into()));
    }
    match value {
        Value::Null => Ok(None),
        Value::String(text) => Ok(Some(text)),
        Value::Number(_) | Value::Bool(_) => Ok(Some(value.to_string())),
        // By default pandas writes each column as an object, by row number.
        Value::Object(column) if column.contains_key("0") => Err(format!(
            "{name:?} is a whole column; expected one object for each row, which pandas writes \
             with orient=\"records\""
        )),
        Value::Array(_) | Value::Object(_) => Err(mistyped(name, &value, "text")),
    }
}

/// A list or object, which a cell or an API may hold as JSON in a string. A blank one is null.
pub fn unquoted(name: &str, value: Value) -> Result<Value, String> {
    match value {
        Value::String(text) if text.trim().is_empty() => Ok(Value::Null),
        Value::String(text) => json::parse(&text)
            .map_err(|cause| format!("{name:?} is a string; expected JSON in it ({cause})")),
        value => Ok(value),
    }
}

/// The items of a list. Null has none.
pub fn list_of(name: &str, value: Value) -> Result<Vec<Value>, String> {
    match unquoted(name, value)? {
        Value::Null => Ok(Vec::new()),
        Value::Array(items) => Ok(items),
        other => Err(mistyped(name, &other, "a list")),
    }
}

pub fn object_of(name: &str, value: Value) -> Result<Fields, String> {
    match unquoted(name, value)? {
        Value::Object(fields) => Ok(fields),
        other => Err(mistyped(name, &other, "an object")),
    }
}

/// Yes or no, as JSON, Python or a spreadsheet spells it.
pub fn flag_of(value: &Value) -> Option<bool> {
    let text = value.as_str().map_or_else(|| value.to_string(), str::to_lowercase);
    match text.trim() {
        "true" | "1" | "1.0" => Some(true),
        "false" | "0" | "0.0" => Some(false),
        _ => None,
    }
}

/// A number, which in a table is text.
pub fn number_of(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.trim().parse().ok())
}

pub fn mistyped(name: &str, value: &Value, expected: &str) -> String {
    let found = match value {
        Value::Null => "null",
        Value::Bool(_) => "a boolean",
        Value::Number(_) => "a number",
        Value::String(_) => "a string",
        Value::Array(_) => "a list",
        Value::Object(_) => "an object",
    };
    format!("{name:?} is {found}; expected {expected}")
}
