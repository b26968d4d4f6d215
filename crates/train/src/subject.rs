//! A model with its tokenizer: what `--model` and `--tokenizer` name together.

use std::path::{Path, PathBuf};

use anetrain_data::{DataOptions, Dataset, FetchDataset, ReadOptions};
use anetrain_disk as disk;
use anetrain_formats::{Kind, Model, Resolver};
use anetrain_models::{Config, preset};
use anetrain_text::Tokenizer;

use crate::{Error, Record, Result, folder};

/// How the names that a run's options hold are downloaded.
#[derive(Clone, Copy, Debug)]
pub struct Hub {
    /// Gives a local path as it is, and for a model's id the folder of its tokenizer.
    pub tokenizer: fn(&Path) -> Result<PathBuf, String>,
    /// Gives the folder of a data set.
    pub dataset: FetchDataset,
}

/// A model whose weights are not yet read.
#[derive(Clone, Debug)]
pub struct Subject {
    /// As the user gave it.
    pub name: String,
    /// The model. Its side files hold the tokenizer, so a save writes both.
    pub model: Model,
    /// Token files need none.
    pub tokenizer: Option<Tokenizer>,
    /// Whether it is a run's, which joined prompts and completions with no template.
    tuned_joined: bool,
    hub: Hub,
}

impl Subject {
    /// Opens whatever `--model` takes, and leaves the tokenizer out.
    pub fn open(name: &Path, seed: u64, resolve: Resolver<'_>, hub: Hub) -> Result<Self> {
        // A run that is named after its preset must not hide the preset before it has saved.
        let is_preset = name.to_str().and_then(preset).is_some() && !folder::has_saved(name);
        let latest = if is_preset { None } else { folder::latest_weights(name)? };
        let mut model = Model::open(latest.as_deref().unwrap_or(name), seed, resolve)?;
        model.copy_base_if(folder::is_saved_by_a_run);
        // The run is this folder, or the one above for `run/best`. Weights serve without a record.
        let run =
            if folder::is_saved_by_a_run(name) { name.parent().unwrap_or(name) } else { name };
        let tuned_joined =
            !is_preset && Record::read(run).is_ok_and(|run| run.settings.data.joins());
        Ok(Self { name: name.display().to_string(), model, tokenizer: None, tuned_joined, hub })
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
        Ok(self.holding(tokenizer))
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
        if self.model.kind == Kind::Preset && ids != vocabulary {
            self.resize_preset(ids)?;
            let changes = if ids > vocabulary { "grows" } else { "shrinks" };
            self.model.notices.push(format!(
                "The vocabulary of {} {changes} from {vocabulary} to the tokenizer's {ids}.",
                self.name
            ));
        }
        self.model.files.remove_tokenizer();
        self.keep_files_of(&tokenizer);
        Ok(self.holding(tokenizer))
    }

    fn keep_files_of(&mut self, tokenizer: &Tokenizer) {
        for (name, bytes) in tokenizer.files() {
            self.model.files.insert(name, bytes);
        }
    }

    /// Replaces the tokenizer with a changed form of itself.
    fn adopt(&mut self, tokenizer: Tokenizer) {
        // `vocab.json`, `tokenizer.model` and llama2.c's `tokenizer.bin` would lack a new token.
        match self.tokenizer.as_ref().is_some_and(|own| own.len() == tokenizer.len()) {
            true => self.model.files.remove_templates(),
            false => self.model.files.remove_tokenizer(),
        }
        self.keep_files_of(&tokenizer);
        self.tokenizer = Some(tokenizer);
    }

    /// Gives the tokenizer the template that `data` names, if it names one.
    pub fn with_template(mut self, data: &DataOptions) -> Result<Self> {
        let name = data.chat_template.as_deref().filter(|_| !data.joins());
        let Some((name, own)) = name.zip(self.tokenizer.as_ref()) else { return Ok(self) };
        let (path, in_option) =
            (Path::new(name), |cause| Error(format!("--chat-template: {cause}")));
        let tokenizer = if name == "chatml" {
            own.with_chatml()?
        } else if path.is_file() && path.extension().is_none_or(|extension| extension != "json") {
            own.with_template(&disk::read_text(path)?)?
        } else {
            let folder = (self.hub.tokenizer)(path).map_err(in_option)?;
            if !folder.exists() {
                let cause =
                    format!("there is no {name}; give a Jinja file, a model, chatml or none");
                return Err(in_option(cause));
            }
            let folder = folder::latest_weights(&folder)?.unwrap_or(folder);
            let other = Tokenizer::open(&folder)?;
            if other.chat_template().is_none() {
                return Err(in_option(format!(
                    "{name} has no chat template; name an instruct model"
                )));
            }
            own.with_templates_of(&other)?
        };
        self.adopt(tokenizer);
        Ok(self)
    }

    /// The subject whose chats are in the template that `data` names, with its arguments.
    pub fn for_chat(self, data: &DataOptions) -> Result<Self> {
        let mut subject = self.with_template(data)?;
        if let Some((tokenizer, arguments)) =
            subject.tokenizer.as_ref().zip(data.chat_template_kwargs.as_ref())
        {
            subject.adopt(tokenizer.with_template_defaults(None, arguments)?);
        }
        Ok(subject)
    }

    /// The subject as it trains on `dataset`, and is saved. It writes prompts as the data's chats
    /// were written, stops where their answers do, and has a row for each of their tokens.
    pub(crate) fn fitted_to(mut self, dataset: &Dataset, data: &DataOptions) -> Result<Self> {
        if let Some(tokenizer) = &dataset.chat_tokenizer {
            let arguments = data.chat_template_kwargs.clone().unwrap_or_default();
            let tokenizer = tokenizer.with_template_defaults(data.system.as_deref(), &arguments)?;
            self.adopt(tokenizer.stopping_at_end_of_turn()?);
        }
        let vocabulary = self.model.config().vocabulary;
        let ids = self.tokenizer.as_ref().map_or(0, Tokenizer::len);
        if dataset.added_tokens.last().is_some_and(|&id| id as usize >= vocabulary) {
            self.model = self.model.with_vocabulary(ids)?;
            self.model.notices.push(format!(
                "The vocabulary grows from {vocabulary} to {ids}, for the tokens that were added \
                 to the tokenizer."
            ));
        }
        Ok(self)
    }

    /// A resumed run keeps the vocabulary that its preset had, which is in its recorded `config`.
    pub(crate) fn with_preset_vocabulary_of(mut self, config: &serde_json::Value) -> Result<Self> {
        if let Some(ids) = config["vocab_size"].as_u64().filter(|_| self.model.kind == Kind::Preset)
        {
            self.resize_preset(ids as usize)?;
        }
        Ok(self)
    }

    fn resize_preset(&mut self, ids: usize) -> Result<()> {
        let before = self.model.clone();
        self.reshape(&[("vocab_size", ids)])?;
        (self.model.kind, self.model.files) = (before.kind, before.files);
        self.model.notices = before.notices;
        Ok(())
    }

    fn holding(mut self, tokenizer: Tokenizer) -> Self {
        let (ids, vocabulary) = (tokenizer.len(), self.model.config().vocabulary);
        // Training gives a model rows for tokens that were added to its tokenizer.
        if (vocabulary..ids).any(|id| !tokenizer.is_added(id as u32)) {
            self.model.notices.push(format!(
                "The tokenizer has {ids} ids and {} has only {vocabulary}, so they may not belong \
                 together; if the results make no sense, give the model's own as --tokenizer.",
                self.name
            ));
        }
        self.tokenizer = Some(tokenizer);
        self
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

    /// How to read data for this model, whose tokenizer has the template that `data` names.
    pub fn reading<'a>(&'a self, data: &'a DataOptions) -> ReadOptions<'a> {
        ReadOptions {
            tokenizer: self.tokenizer.as_ref(),
            vocabulary: self.model.config().vocabulary,
            may_grow: false,
            tuned_joined: self.tuned_joined,
            text_field: None,
            train_on_prompts: false,
            data,
            fetch: Some(self.hub.dataset),
        }
    }

    /// What to tell whoever uses the model's weights.
    pub fn notices(&self) -> Vec<String> {
        let random =
            self.model.is_random().then(|| format!("{} starts from random weights.", self.name));
        random.into_iter().chain(self.model.notices.iter().cloned()).collect()
    }
}
