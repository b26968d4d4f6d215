//! The files that travel with a model's weights.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use anetrain_disk as disk;

use crate::Result;

/// The settings of a vision-language model's other inputs. No tokenizer replaces these.
pub const PROCESSOR_FILES: [&str; 3] =
    ["preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"];

const NAMES: [&str; 10] = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
];

/// The folder of a model's further chat templates, such as the one for tools.
const NAMED_TEMPLATES: &str = "additional_chat_templates";

/// A model's tokenizer, chat template and generation settings, by file name.
#[derive(Clone, Debug, Default)]
pub struct SideFiles(BTreeMap<String, Arc<[u8]>>);

impl SideFiles {
    /// Reads those that a Hugging Face folder has. Only a byte-order mark is dropped: with one,
    /// `transformers` refuses JSON, and puts the mark from a template into every prompt.
    pub(crate) fn read(folder: &Path) -> Result<Self> {
        let mut files = Self::default();
        let entries = folder.join(NAMED_TEMPLATES).read_dir().into_iter().flatten().flatten();
        let templates = entries.filter_map(|entry| entry.file_name().into_string().ok());
        let templates = templates.filter(|name| name.ends_with(".jinja") && !name.starts_with('.'));
        let templates = templates.map(|name| format!("{NAMED_TEMPLATES}/{name}"));
        let names = NAMES.into_iter().chain(PROCESSOR_FILES).map(String::from).chain(templates);
        for name in names.filter(|name| folder.join(name).exists()) {
            let bytes = disk::read(&folder.join(&name))?;
            let mark = disk::BYTE_ORDER_MARK.as_bytes();
            files.insert(&name, bytes.strip_prefix(mark).unwrap_or(&bytes));
        }
        Ok(files)
    }

    pub(crate) fn has_tokenizer(&self) -> bool {
        self.0.contains_key("tokenizer.json")
    }

    /// Adds or replaces a file.
    pub fn insert(&mut self, name: &str, bytes: impl Into<Vec<u8>>) {
        self.0.insert(name.into(), bytes.into().into());
    }

    pub(crate) fn remove(&mut self, name: &str) {
        self.0.remove(name);
    }

    /// Drops every file of the tokenizer and its template, ahead of another tokenizer's.
    pub fn remove_tokenizer(&mut self) {
        self.0.retain(|name, _| {
            name == "generation_config.json" || PROCESSOR_FILES.contains(&&**name)
        });
    }

    /// Drops every file of a chat template.
    pub fn remove_templates(&mut self) {
        self.0.retain(|name, _| !name.contains("chat_template"));
    }

    /// Lays an adapter's files over its base's. A tokenizer is taken whole from one of the two.
    pub(crate) fn overlay(&mut self, other: Self) {
        if other.has_tokenizer() {
            self.remove_tokenizer();
        }
        self.0.extend(other.0);
    }

    pub(crate) fn write(&self, folder: &Path) -> Result<()> {
        if self.0.keys().any(|name| name.starts_with(NAMED_TEMPLATES)) {
            let templates = folder.join(NAMED_TEMPLATES);
            std::fs::create_dir(&templates).map_err(disk::Error::writing(&templates))?;
        }
        Ok(self.0.iter().try_for_each(|(name, bytes)| disk::write(&folder.join(name), bytes))?)
    }
}
