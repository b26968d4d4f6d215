//! A model's tokenizer and chat template, and fitting the model to them and to its data.

use std::path::Path;

use anetrain_data::{DataOptions, Dataset, ReadOptions};
use anetrain_disk as disk;
use anetrain_formats::{Kind, StoredModel};
use anetrain_models::Config;
use anetrain_text::Tokenizer;

use super::{Model, fetch};
use crate::store::layout;
use crate::{Error, Result};

impl Model {
    /// Adds the tokenizer that is named, or else the model's own.
    pub(super) fn with_some_tokenizer(self, name: Option<&Path>) -> Result<Self> {
        let named = name.map(fetch::tokenizer_folder).transpose()?;
        let notice =
            named.as_deref().or(self.stored.folder.as_deref()).and_then(fetch::cache_notice);
        let mut model = match named {
            Some(named) => self.with_named_tokenizer(&named)?,
            None => self.with_own_tokenizer()?,
        };
        model.stored.notices.extend(notice);
        Ok(model)
    }

    /// Adds the tokenizer that came with the model, if any did.
    fn with_own_tokenizer(self) -> Result<Self> {
        let model = &self.stored;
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
        Ok(self.holding(tokenizer))
    }

    /// Adds whatever `--tokenizer` takes.
    fn with_named_tokenizer(self, name: &Path) -> Result<Self> {
        if name == Path::new("bytes") {
            return self.with_tokenizer(Tokenizer::bytes());
        }
        if !name.exists() {
            return Err(Error::model(format!(
                "there is no tokenizer at {}; give --tokenizer a tokenizer.json or its folder, a \
                 llama2.c tokenizer, or `bytes`",
                name.display()
            )));
        }
        let latest = layout::latest_weights(name)?;
        self.with_tokenizer(Tokenizer::open(latest.as_deref().unwrap_or(name))?)
    }

    fn with_tokenizer(mut self, tokenizer: Tokenizer) -> Result<Self> {
        let (ids, vocabulary) = (tokenizer.len(), self.stored.config().vocabulary);
        if self.stored.kind == Kind::Preset && ids != vocabulary {
            self.resize_preset(ids)?;
            let changes = if ids > vocabulary { "grows" } else { "shrinks" };
            self.stored.notices.push(format!(
                "The vocabulary of {} {changes} from {vocabulary} to the tokenizer's {ids}.",
                self.name
            ));
        }
        self.stored.files.remove_tokenizer();
        self.keep_files_of(&tokenizer);
        Ok(self.holding(tokenizer))
    }

    fn keep_files_of(&mut self, tokenizer: &Tokenizer) {
        for (name, bytes) in tokenizer.files() {
            self.stored.files.insert(name, bytes);
        }
    }

    /// Replaces the tokenizer with a changed form of itself.
    fn adopt(&mut self, tokenizer: Tokenizer) {
        // `vocab.json`, `tokenizer.model` and llama2.c's `tokenizer.bin` would lack a new token.
        match self.tokenizer.as_ref().is_some_and(|own| own.len() == tokenizer.len()) {
            true => self.stored.files.remove_templates(),
            false => self.stored.files.remove_tokenizer(),
        }
        self.keep_files_of(&tokenizer);
        self.tokenizer = Some(tokenizer);
    }

    /// Gives the tokenizer the template that `data` names, if it names one.
    pub(crate) fn with_template(mut self, data: &DataOptions) -> Result<Self> {
        let name = data.chat_template.as_deref().filter(|_| !data.joins());
        let Some((name, own)) = name.zip(self.tokenizer.as_ref()) else { return Ok(self) };
        let path = Path::new(name);
        let refuse = |cause: String| Err(Error::options(cause).at("--chat-template"));
        let tokenizer = if name == "chatml" {
            own.with_chatml()?
        } else if path.is_file() && path.extension().is_none_or(|extension| extension != "json") {
            own.with_template(&disk::read_text(path)?)?
        } else {
            let folder =
                fetch::tokenizer_folder(path).map_err(|error| error.at("--chat-template"))?;
            if !folder.exists() {
                let choices = "a Jinja file, a model, chatml or none";
                return refuse(format!("there is no {name}; give {choices}"));
            }
            let folder = layout::latest_weights(&folder)?.unwrap_or(folder);
            let other = Tokenizer::open(&folder)?;
            if other.chat_template().is_none() {
                return refuse(format!("{name} has no chat template; name an instruct model"));
            }
            own.with_templates_of(&other)?
        };
        self.adopt(tokenizer);
        Ok(self)
    }

    /// The model whose chats are in the template that `data` names, with its arguments.
    pub fn with_chat_template(self, data: &DataOptions) -> Result<Self> {
        let mut model = self.with_template(data)?;
        if let (Some(tokenizer), Some(arguments)) = (&model.tokenizer, &data.chat_template_kwargs) {
            model.adopt(tokenizer.with_template_defaults(None, arguments)?);
        }
        Ok(model)
    }

    /// The model as it trains on `dataset`, and is saved. It writes prompts as the data's chats
    /// were written, stops where their answers do, and has a row for each of their tokens.
    pub(crate) fn fitted_to(mut self, dataset: &Dataset, data: &DataOptions) -> Result<Self> {
        if let Some(tokenizer) = &dataset.chat_tokenizer {
            let arguments = data.chat_template_kwargs.clone().unwrap_or_default();
            let tokenizer = tokenizer.with_template_defaults(data.system.as_deref(), &arguments)?;
            self.adopt(tokenizer.stopping_at_end_of_turn()?);
        }
        let vocabulary = self.stored.config().vocabulary;
        let ids = self.tokenizer.as_ref().map_or(0, Tokenizer::len);
        if dataset.added_tokens.last().is_some_and(|&id| id as usize >= vocabulary) {
            self.stored = self.stored.with_vocabulary(ids)?;
            self.stored.notices.push(format!(
                "The vocabulary grows from {vocabulary} to {ids}, for the tokens that were added \
                 to the tokenizer."
            ));
        }
        Ok(self)
    }

    /// A resumed run keeps the vocabulary that its preset had, which is in its recorded `config`.
    pub(crate) fn with_preset_vocabulary_of(mut self, config: &serde_json::Value) -> Result<Self> {
        if let (Kind::Preset, Some(ids)) = (self.stored.kind, config["vocab_size"].as_u64()) {
            self.resize_preset(ids as usize)?;
        }
        Ok(self)
    }

    fn resize_preset(&mut self, ids: usize) -> Result<()> {
        let before = self.stored.clone();
        self.reshape(&[("vocab_size", ids)])?;
        (self.stored.kind, self.stored.files) = (before.kind, before.files);
        self.stored.notices = before.notices;
        Ok(())
    }

    fn holding(mut self, tokenizer: Tokenizer) -> Self {
        let (ids, vocabulary) = (tokenizer.len(), self.stored.config().vocabulary);
        // Training gives a model rows for tokens that were added to its tokenizer.
        if (vocabulary..ids).any(|id| !tokenizer.is_added(id as u32)) {
            self.stored.notices.push(format!(
                "The tokenizer has {ids} ids and {} has only {vocabulary}, so they may not belong \
                 together; if the results make no sense, give the model's own as --tokenizer.",
                self.name
            ));
        }
        self.tokenizer = Some(tokenizer);
        self
    }

    /// Changes sizes in the config, by key. The weights become random.
    pub(crate) fn reshape(&mut self, sizes: &[(&str, usize)]) -> Result<()> {
        let mut config = self.stored.config().to_json("float32");
        for &(key, size) in sizes {
            config[key] = size.into();
        }
        let config = Config::from_json(config).map_err(Error::model)?;
        self.stored = StoredModel::random(config, self.stored.seed())
            .with_base_dtype(self.stored.base_dtype())?;
        Ok(())
    }

    /// How to read data for this model, whose tokenizer has the template that `data` names.
    pub(crate) fn reading<'a>(
        &'a self,
        data: &'a DataOptions,
        text_field: Option<&'a str>,
    ) -> ReadOptions<'a> {
        let reading =
            reading_for(self.tokenizer.as_ref(), self.stored.config().vocabulary, data, text_field);
        ReadOptions { tuned_joined: self.tuned_joined, ..reading }
    }
}

/// How to read data for a tokenizer, and for a model of so many ids.
pub(crate) fn reading_for<'a>(
    tokenizer: Option<&'a Tokenizer>,
    vocabulary: usize,
    data: &'a DataOptions,
    text_field: Option<&'a str>,
) -> ReadOptions<'a> {
    ReadOptions {
        tokenizer,
        vocabulary,
        may_grow: false,
        tuned_joined: false,
        text_field,
        train_on_prompts: false,
        feedback: Default::default(),
        data,
        fetch: Some(|id, pick| fetch::fetch_dataset(id, pick).map_err(|error| error.to_string())),
    }
}
