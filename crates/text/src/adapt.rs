//! Fits a tokenizer to the chats that a model is tuned on.
//!
//! Each change goes into the files that are saved with the model, so that every program which
//! loads it writes prompts as they were trained, and stops where an answer ends.

use serde_json::{Map, Value, json};

use crate::hugging_face::HuggingFace;
use crate::settings::{DEFAULT, Templates};
use crate::tokenizer::Model;
use crate::{Chat, Error, Result, Tokenizer};

const CHATML: &str = include_str!("chatml.jinja");
const CHATML_START: &str = "<|im_start|>";
/// The marker with which ChatML ends a turn.
pub const CHATML_END: &str = "<|im_end|>";

impl Tokenizer {
    /// With the built-in ChatML template. Its two markers become tokens if they are not.
    pub fn with_chatml(&self) -> Result<Self> {
        self.with_markers([CHATML_START, CHATML_END])?.with_template(CHATML)
    }

    /// With `source` as its only chat template.
    pub fn with_template(&self, source: &str) -> Result<Self> {
        self.with_templates([(DEFAULT.into(), source.into())].into())
    }

    /// With the chat templates of `other`, and with the markers that they write as tokens.
    pub fn with_templates_of(&self, other: &Self) -> Result<Self> {
        let sources: String = other.chat_templates().map(|(_, source)| source).collect();
        let added = (0..other.len() as u32).filter(|&id| other.is_special(id));
        let markers: Vec<_> = added.map(|id| other.decode(&[id])).collect();
        let written = markers.iter().map(String::as_str).filter(|marker| sources.contains(marker));
        self.with_markers(written)?.with_templates(other.settings().templates.clone())
    }

    /// With templates that take these `arguments`, and this `system` message, unless whoever
    /// renders them gives others.
    pub fn with_template_defaults(
        &self,
        system: Option<&str>,
        arguments: &Map<String, Value>,
    ) -> Result<Self> {
        let mut opening = String::new();
        for (name, value) in arguments {
            let is_name = name.starts_with(|c: char| c.is_ascii_alphabetic())
                && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
            if !is_name {
                return Err(Error::Template(format!(
                    "{name:?} in --chat-template-kwargs cannot be the name of a template's argument"
                )));
            }
            opening += &set_if(&format!("{name} is not defined"), name, &literal(value));
        }
        if let Some(text) = system {
            let first = literal(&json!([{ "role": "system", "content": text }]));
            let has_none = "messages[0]['role'] not in ['system', 'developer']";
            opening += &set_if(has_none, "messages", &format!("{first} + messages"));
        }
        if opening.is_empty() {
            return Ok(self.clone());
        }
        // A run that is resumed or continued with the same options already has the opening.
        let opened = |(name, source): (&str, &str)| {
            (name.into(), format!("{opening}{}", source.strip_prefix(&opening).unwrap_or(source)))
        };
        self.with_templates(self.chat_templates().map(opened).collect())
    }

    /// With the token that ends an answer in its chat template among its stop tokens.
    pub fn stopping_at_end_of_turn(&self) -> Result<Self> {
        let missing = Chat::new(self)?.end_of_turn().filter(|id| !self.stop_tokens().contains(id));
        let Some(id) = missing else { return Ok(self.clone()) };
        let mut settings = self.settings().clone();
        settings.set_stop_ids([&[id], self.stop_tokens()].concat());
        // Many programs stop at `eos_token` alone. A template that writes it must keep its own.
        if !self.chat_templates().any(|(_, source)| source.contains("eos_token")) {
            settings.set_end_token(self.decode(&[id]));
        }
        Ok(self.with_settings(settings))
    }

    fn with_templates(&self, templates: Templates) -> Result<Self> {
        let mut settings = self.settings().clone();
        settings.set_templates(templates);
        let tokenizer = self.with_settings(settings);
        Chat::new(&tokenizer).map(|_| tokenizer)
    }

    /// With each of `markers` as a special token. A new one takes the next id.
    fn with_markers<'a>(&self, markers: impl IntoIterator<Item = &'a str>) -> Result<Self> {
        let known = |marker: &str| match self.model() {
            Model::HuggingFace(model) => model.id(marker),
            Model::Bytes | Model::Llama2c(_) => None,
        };
        let is_missing = |marker: &&str| !known(marker).is_some_and(|id| self.is_added(id));
        let missing: Vec<_> = markers.into_iter().filter(is_missing).collect();
        if missing.is_empty() {
            return Ok(self.clone());
        }
        let cannot = |cause: String| {
            Error::Tokenizer(format!("cannot add {} to the tokenizer: {cause}", missing[0]))
        };
        let mut file: Value =
            serde_json::from_str(self.json()).map_err(|cause| cannot(cause.to_string()))?;
        let mut added = file["added_tokens"].as_array().cloned().unwrap_or_default();
        let mut new_ids = self.len() as u32..;
        for marker in &missing {
            added.push(json!({
                "id": known(marker).or_else(|| new_ids.next()), "content": marker, "special": true,
                "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
            }));
        }
        file["added_tokens"] = added.into();
        let text = file.to_string();
        let model = HuggingFace::parse(&text, &self.settings().markers).map_err(cannot)?;
        let mut settings = self.settings().clone();
        settings.stop_ids = self.stop_tokens().to_vec();
        Ok(Self::assemble(Model::HuggingFace(Box::new(model)), settings, text.into()))
    }
}

/// Jinja that sets a variable on a condition. It ends with an empty expression, because Jinja would
/// drop a newline that came straight after a block.
fn set_if(condition: &str, name: &str, value: &str) -> String {
    format!("{{% if {condition} %}}{{% set {name} = {value} %}}{{% endif %}}{{{{ '' }}}}")
}

/// `value` as a Jinja expression.
fn literal(value: &Value) -> String {
    let list = |items: Vec<String>| items.join(", ");
    match value {
        Value::Null => "none".into(),
        Value::Array(items) => format!("[{}]", list(items.iter().map(literal).collect())),
        Value::Object(fields) => {
            let field = |(key, item): (&String, _)| format!("{}: {}", json!(key), literal(item));
            format!("{{{} }}", list(fields.iter().map(field).collect()))
        }
        Value::Bool(_) | Value::Number(_) | Value::String(_) => value.to_string(),
    }
}
