//! The files that travel with a model's weights.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use anetrain_disk as disk;

use crate::Result;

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

/// A model's tokenizer, chat template and generation settings, by file name.
#[derive(Clone, Debug, Default)]
pub struct SideFiles(BTreeMap<String, Arc<[u8]>>);

impl SideFiles {
    /// Reads those that a Hugging Face folder has. Only a byte-order mark is dropped: with one,
    /// `transformers` refuses JSON, and puts the mark from a template into every prompt.
    pub(crate) fn read(folder: &Path) -> Result<Self> {
        let mut files = Self::default();
        for name in NAMES.into_iter().filter(|name| folder.join(name).exists()) {
            let bytes = disk::read(&folder.join(name))?;
            let mark = disk::BYTE_ORDER_MARK.as_bytes();
            files.insert(name, bytes.strip_prefix(mark).unwrap_or(&bytes));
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

    /// Drops every file of the tokenizer and its template, ahead of another tokenizer's.
    pub fn remove_tokenizer(&mut self) {
        self.0.retain(|name, _| name == "generation_config.json");
    }

    /// Lays an adapter's files over its base's. A tokenizer is taken whole from one of the two.
    pub(crate) fn overlay(&mut self, other: Self) {
        if other.has_tokenizer() {
            self.remove_tokenizer();
        }
        self.0.extend(other.0);
    }

    pub(crate) fn write(&self, folder: &Path) -> Result<()> {
        Ok(self.0.iter().try_for_each(|(name, bytes)| disk::write(&folder.join(name), bytes))?)
    }
}
