//! The files beside a `tokenizer.json`, which name its special tokens and its chat template.

use std::path::Path;

use anetrain_disk as disk;
use serde_json::{Map, Value};

use crate::Result;

const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
const GENERATION_CONFIG: &str = "generation_config.json";

#[derive(Default)]
pub struct Settings {
    /// Each file's name and text, kept to be saved unchanged.
    pub files: Vec<(&'static str, String)>,
    /// The text of `bos_token`, `eos_token` and the like, which templates may use.
    pub named_tokens: Map<String, Value>,
    /// Every special token that the files name.
    pub markers: Vec<String>,
    pub start_id: Option<u32>,
    pub stop_ids: Vec<u32>,
    pub template: Option<String>,
}

impl Settings {
    pub fn read(folder: &Path) -> Result<Self> {
        let mut settings = Self::default();
        // Where the two disagree the second holds, as in `transformers`.
        for name in ["special_tokens_map.json", TOKENIZER_CONFIG] {
            if let Some(config) = settings.keep_json(folder, name)? {
                settings.take_tokens(&config);
                settings.template = default_template(&config["chat_template"]);
            }
        }
        if let Some(template) = settings.keep(folder, "chat_template.jinja")? {
            settings.template = Some(template);
        }
        if let Some(config) = settings.keep_json(folder, GENERATION_CONFIG)? {
            settings.take_ids(&config);
        }
        if settings.stop_ids.is_empty()
            && let Some(config) = Self::default().keep_json(folder, "config.json")?
        {
            settings.take_ids(&config);
        }
        Ok(settings)
    }

    /// Supplies the two configuration files, where they are missing, for a tokenizer whose ids
    /// are known. Without them `transformers` would choose a tokenizer class by the model's.
    pub fn complete(&mut self, start: Option<u32>, stop: &[u32]) {
        let mut tokenizer = self.named_tokens.clone();
        tokenizer.insert("tokenizer_class".into(), "PreTrainedTokenizerFast".into());
        tokenizer.insert("clean_up_tokenization_spaces".into(), false.into());
        let stop = (!stop.is_empty()).then_some(stop);
        let generation = serde_json::json!({ "bos_token_id": start, "eos_token_id": stop });
        for (name, config) in
            [(TOKENIZER_CONFIG, tokenizer.into()), (GENERATION_CONFIG, generation)]
        {
            if self.files.iter().all(|(kept, _)| *kept != name) {
                self.files.push((name, format!("{config:#}\n")));
            }
        }
    }

    pub fn named_token(&self, name: &str) -> Option<&str> {
        self.named_tokens.get(name)?.as_str()
    }

    fn keep(&mut self, folder: &Path, name: &'static str) -> Result<Option<String>> {
        let path = folder.join(name);
        if !path.is_file() {
            return Ok(None);
        }
        let text = disk::read_text(&path)?;
        self.files.push((name, text.clone()));
        Ok(Some(text))
    }

    fn keep_json(&mut self, folder: &Path, name: &'static str) -> Result<Option<Value>> {
        let Some(text) = self.keep(folder, name)? else { return Ok(None) };
        Ok(Some(disk::parse_json(&folder.join(name), &text)?))
    }

    fn take_tokens(&mut self, config: &Value) {
        let text = |token: &Value| token.as_str().or(token["content"].as_str()).map(String::from);
        for (key, value) in config.as_object().into_iter().flatten() {
            if key.ends_with("_special_tokens") {
                self.markers.extend(value.as_array().into_iter().flatten().filter_map(text));
            } else if let Some(token) = text(value).filter(|_| key.ends_with("_token")) {
                self.named_tokens.insert(key.clone(), token.as_str().into());
                self.markers.push(token);
            }
        }
    }

    fn take_ids(&mut self, config: &Value) {
        let id = |value: &Value| u32::try_from(value.as_u64()?).ok();
        self.start_id = self.start_id.or(id(&config["bos_token_id"]));
        self.stop_ids = match &config["eos_token_id"] {
            Value::Array(several) => several.iter().filter_map(id).collect(),
            one => id(one).into_iter().collect(),
        };
    }
}

/// A configuration holds one template, or a list of named ones.
fn default_template(value: &Value) -> Option<String> {
    let template = match value {
        Value::Array(named) => &named.iter().find(|entry| entry["name"] == "default")?["template"],
        one => one,
    };
    template.as_str().map(String::from)
}
