//! The files beside a `tokenizer.json`, which name its special tokens and its chat template.

use std::collections::BTreeMap;
use std::path::Path;

use anetrain_disk as disk;
use serde_json::{Map, Value, json};

use crate::Result;

const SPECIAL_TOKENS: &str = "special_tokens_map.json";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
const GENERATION_CONFIG: &str = "generation_config.json";
const TEMPLATE: &str = "chat_template.jinja";
/// The folder of the other templates, each in a file that has its name.
const NAMED_TEMPLATES: &str = "additional_chat_templates";
/// The name of the template in [`TEMPLATE`].
pub const DEFAULT: &str = "default";

/// The source of each chat template, by name.
pub type Templates = BTreeMap<String, String>;

#[derive(Clone, Default)]
pub struct Settings {
    /// Each file's text by its path in the folder, kept to be saved.
    pub files: BTreeMap<String, String>,
    /// The text of `bos_token`, `eos_token` and the like, which templates may use.
    pub named_tokens: Map<String, Value>,
    /// Every special token that the files name.
    pub markers: Vec<String>,
    pub start_id: Option<u32>,
    pub stop_ids: Vec<u32>,
    pub templates: Templates,
}

impl Settings {
    pub fn read(folder: &Path) -> Result<Self> {
        let mut settings = Self::default();
        // Where the two disagree the second holds, as in `transformers`.
        for name in [SPECIAL_TOKENS, TOKENIZER_CONFIG] {
            if let Some(config) = settings.keep_json(folder, name)? {
                settings.take_tokens(&config);
                settings.templates = templates_in(&config["chat_template"]);
            }
        }
        settings.keep_template_files(folder)?;
        if let Some(config) = settings.keep_json(folder, GENERATION_CONFIG)? {
            settings.take_ids(&config);
        }
        if settings.stop_ids.is_empty()
            && let Some(config) = Self::default().keep_json(folder, "config.json")?
        {
            // A vision-language model may have them only for its text model.
            let text = config.get("text_config").filter(|_| config["eos_token_id"].is_null());
            settings.take_ids(text.unwrap_or(&config));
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
        let generation = json!({ "bos_token_id": start, "eos_token_id": stop });
        let configs = [(TOKENIZER_CONFIG, tokenizer.into()), (GENERATION_CONFIG, generation)];
        for (name, config) in configs {
            self.files.entry(name.into()).or_insert(format!("{config:#}\n"));
        }
    }

    /// Replaces every chat template, in the files too.
    pub fn set_templates(&mut self, templates: Templates) {
        self.edit(TOKENIZER_CONFIG, |config| drop(config.shift_remove("chat_template")));
        self.files.retain(|name, _| !name.ends_with(".jinja"));
        for (name, source) in &templates {
            self.files.insert(template_file(name), source.clone());
        }
        self.templates = templates;
    }

    /// Replaces the tokens that end generation, in the files too.
    pub fn set_stop_ids(&mut self, ids: Vec<u32>) {
        self.edit(GENERATION_CONFIG, |config| {
            config.insert("eos_token_id".into(), ids.as_slice().into());
            // With this key set, `transformers` may take the stop tokens from `config.json`.
            config.shift_remove("_from_model_config");
        });
        self.stop_ids = ids;
    }

    /// Names another token as the one that ends a text, in the files too.
    pub fn set_end_token(&mut self, marker: String) {
        for name in [SPECIAL_TOKENS, TOKENIZER_CONFIG] {
            if self.files.contains_key(name) {
                self.edit(name, |config| drop(config.insert("eos_token".into(), json!(marker))));
            }
        }
        self.named_tokens.insert("eos_token".into(), marker.into());
    }

    fn edit(&mut self, name: &str, change: impl FnOnce(&mut Map<String, Value>)) {
        let kept = self.files.get(name).and_then(|text| serde_json::from_str(text).ok());
        let mut config = kept.unwrap_or_default();
        change(&mut config);
        self.files.insert(name.into(), format!("{:#}\n", Value::Object(config)));
    }

    /// Templates in files of their own take the place of all that the configuration holds.
    fn keep_template_files(&mut self, folder: &Path) -> Result<()> {
        let entries = folder.join(NAMED_TEMPLATES).read_dir().into_iter().flatten().flatten();
        let files = entries.filter_map(|entry| entry.file_name().into_string().ok());
        let names = files.filter_map(|file| Some(file.strip_suffix(".jinja")?.to_owned()));
        let mut templates = Templates::new();
        for name in names.filter(|name| is_template_name(name)).chain([DEFAULT.into()]) {
            if let Some(source) = self.keep(folder, &template_file(&name))? {
                templates.insert(name, source);
            }
        }
        if !templates.is_empty() {
            self.templates = templates;
        }
        Ok(())
    }

    pub fn named_token(&self, name: &str) -> Option<&str> {
        self.named_tokens.get(name)?.as_str()
    }

    fn keep(&mut self, folder: &Path, name: &str) -> Result<Option<String>> {
        let path = folder.join(name);
        if !path.is_file() {
            return Ok(None);
        }
        let text = disk::read_text(&path)?;
        self.files.insert(name.into(), text.clone());
        Ok(Some(text))
    }

    fn keep_json(&mut self, folder: &Path, name: &str) -> Result<Option<Value>> {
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
fn templates_in(value: &Value) -> Templates {
    let named = |entry: &Value| {
        let name = entry["name"].as_str().filter(|name| is_template_name(name))?;
        Some((name.into(), entry["template"].as_str()?.into()))
    };
    match value {
        Value::Array(entries) => entries.iter().filter_map(named).collect(),
        one => one.as_str().map(|source| (DEFAULT.into(), source.into())).into_iter().collect(),
    }
}

/// A template's name becomes that of a file.
fn is_template_name(name: &str) -> bool {
    !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || "-_".contains(c))
}

fn template_file(name: &str) -> String {
    if name == DEFAULT { TEMPLATE.into() } else { format!("{NAMED_TEMPLATES}/{name}.jinja") }
}
