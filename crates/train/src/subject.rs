//! A model with its tokenizer: what `--model` and `--tokenizer` name together.

use std::path::Path;

use anetrain_data::{Dataset, ReadOptions};
use anetrain_formats::{Kind, Model, Resolver};
use anetrain_models::{Config, preset};
use anetrain_text::Tokenizer;

use crate::{Error, Result, folder};

/// A model whose weights are not yet read.
#[derive(Clone, Debug)]
pub struct Subject {
    /// As the user gave it.
    pub name: String,
    /// The model. Its side files hold the tokenizer, so a save writes both.
    pub model: Model,
    /// Token files need none.
    pub tokenizer: Option<Tokenizer>,
}

impl Subject {
    /// Opens whatever `--model` takes, and leaves the tokenizer out.
    pub fn open(name: &Path, seed: u64, resolve: Resolver<'_>) -> Result<Self> {
        // A run that is named after its preset must not hide the preset before it has saved.
        let is_preset = name.to_str().and_then(preset).is_some() && !folder::has_saved(name);
        let latest = if is_preset { None } else { folder::latest_weights(name)? };
        let mut model = Model::open(latest.as_deref().unwrap_or(name), seed, resolve)?;
        model.copy_base_if(folder::is_saved_by_a_run);
        Ok(Self { name: name.display().to_string(), model, tokenizer: None })
    }

    /// Adds the tokenizer that came with the model, if any did.
    pub fn with_own_tokenizer(self) -> Result<Self> {
        let model = &self.model;
        if model.wants_byte_tokenizer() {
            return self.with_tokenizer(Tokenizer::bytes());
        }
        let file = match model.kind {
            Kind::Llama2c | Kind::Maderix if model.folder.is_none() => {
                Tokenizer::find_beside(self.name.as_ref(), model.config().vocabulary)
            }
            _ => model.folder.as_ref().map(|folder| folder.join("tokenizer.json")),
        };
        let Some(file) = file.filter(|file| file.is_file()) else { return Ok(self) };
        let tokenizer = Tokenizer::open(&file)?;
        if tokenizer.llama2c_file().is_some() {
            return self.with_tokenizer(tokenizer);
        }
        self.holding(tokenizer)
    }

    /// Adds whatever `--tokenizer` takes.
    pub fn with_named_tokenizer(self, name: &Path) -> Result<Self> {
        if name == Path::new("bytes") {
            return self.with_tokenizer(Tokenizer::bytes());
        }
        if !name.exists() {
            return Err(Error(format!(
                "there is no tokenizer at {}; give --tokenizer a tokenizer.json or its folder, a \
                 llama2.c tokenizer, or `bytes`",
                name.display()
            )));
        }
        let latest = folder::latest_weights(name)?;
        self.with_tokenizer(Tokenizer::open(latest.as_deref().unwrap_or(name))?)
    }

    fn with_tokenizer(mut self, tokenizer: Tokenizer) -> Result<Self> {
        let (ids, vocabulary) = (tokenizer.len(), self.model.config().vocabulary);
        if self.model.kind == Kind::Preset && ids > vocabulary {
            self.reshape(&[("vocab_size", ids)])?;
            self.model.notices.push(format!(
                "The vocabulary of {} grows from {vocabulary} to the tokenizer's {ids}.",
                self.name
            ));
        }
        self.model.files.remove_tokenizer();
        for (name, bytes) in tokenizer.files() {
            self.model.files.insert(name, bytes);
        }
        self.holding(tokenizer)
    }

    fn holding(mut self, tokenizer: Tokenizer) -> Result<Self> {
        let (ids, vocabulary) = (tokenizer.len(), self.model.config().vocabulary);
        if (vocabulary..ids).all(|id| tokenizer.is_special(id as u32)) {
            self.model = self.model.with_vocabulary(ids)?;
        } else {
            self.model.notices.push(format!(
                "The tokenizer has {ids} ids and {} has only {vocabulary}, so they may not belong \
                 together; if the results make no sense, give the model's own as --tokenizer.",
                self.name
            ));
        }
        self.tokenizer = Some(tokenizer);
        Ok(self)
    }

    /// Changes sizes in the config, by key. The weights become random.
    pub fn reshape(&mut self, sizes: &[(&str, usize)]) -> Result<()> {
        let mut config = self.model.config().to_json("float32");
        for &(key, size) in sizes {
            config[key] = size.into();
        }
        let config = Config::from_json(config).map_err(Error::new)?;
        self.model = Model::random(config, self.model.seed());
        Ok(())
    }

    /// Reads and checks data for this model.
    pub fn read(
        &self,
        data: &Path,
        text_field: Option<&str>,
        train_on_prompts: bool,
    ) -> Result<Dataset> {
        let (tokenizer, vocabulary) = (self.tokenizer.as_ref(), self.model.config().vocabulary);
        Ok(Dataset::open(
            data,
            &ReadOptions { tokenizer, vocabulary, text_field, train_on_prompts },
        )?)
    }

    /// What to tell whoever uses the model's weights.
    pub fn notices(&self) -> Vec<String> {
        let random =
            self.model.is_random().then(|| format!("{} starts from random weights.", self.name));
        random.into_iter().chain(self.model.notices.iter().cloned()).collect()
    }
}
