//! A model whose weights are still in their files, or not yet drawn.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anetrain_ir::{Param, Program};
use anetrain_models::{Architecture, CUSTOM_PREFIX, Config, CustomLayer, Lora, Scales};

use crate::base::Base;
use crate::peft::Adapter;
use crate::{BaseDtype, Error, Result, SideFiles};

/// Where a model's base came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A preset, with random weights.
    Preset,
    /// A bare config, with random weights.
    Config,
    /// A Hugging Face folder.
    HuggingFace,
    /// A llama2.c file.
    Llama2c,
    /// A maderix/ANE checkpoint.
    Maderix,
}

/// An architecture, and the way to each of its weights. Cloning copies no weights.
#[derive(Clone, Debug)]
pub struct StoredModel {
    /// Where the base came from.
    pub kind: Kind,
    /// The folder that its tokenizer is in, if it came from one.
    pub folder: Option<PathBuf>,
    /// What is saved beside the weights.
    pub files: SideFiles,
    /// The int8 scales that it was trained with. Only [`StoredModel::with_int8`] puts them to use.
    pub scales: Option<Scales>,
    /// What the user should be told about it once.
    pub notices: Vec<String>,
    pub(crate) architecture: Architecture,
    /// `None` if the base is random.
    pub(crate) base: Option<Arc<Base>>,
    /// The name by which an adapter finds the base. With none, the adapter holds a copy.
    pub reference: Option<String>,
    /// Which version of a base on the hub that is.
    pub(crate) revision: Option<String>,
    /// The file or folder that was opened, with links resolved.
    pub(crate) source: Option<PathBuf>,
    /// An adapter from a file. While the architecture has no LoRA, it is merged as weights are read.
    pub(crate) adapter: Option<Arc<Adapter>>,
    pub(crate) base_dtype: BaseDtype,
    /// See [`StoredModel::assuming_its_files`].
    pub(crate) assumes_files: bool,
    /// Whether nothing trains, even with no adapter.
    pub(crate) is_frozen: bool,
    pub(crate) byte_tokens: bool,
    pub(crate) seed: u64,
}

impl StoredModel {
    /// A model with random weights.
    pub fn random(config: Config, seed: u64) -> Self {
        Self {
            kind: Kind::Config,
            folder: None,
            files: SideFiles::default(),
            scales: None,
            notices: Vec::new(),
            architecture: Architecture::new(config),
            base: None,
            reference: None,
            revision: None,
            source: None,
            adapter: None,
            base_dtype: BaseDtype::Auto,
            assumes_files: false,
            is_frozen: false,
            byte_tokens: false,
            seed,
        }
    }

    /// The config of the model as it runs. An adapter may have resized or untied its base's tables.
    pub fn config(&self) -> &Config {
        &self.architecture.config
    }

    /// The config of the base's files.
    pub(crate) fn base_config(&self) -> &Config {
        self.base.as_ref().map_or(self.config(), |base| &base.config)
    }

    /// What [`StoredModel::program`] builds.
    pub fn architecture(&self) -> &Architecture {
        &self.architecture
    }

    /// The adapter's settings, unless there is none or it is merged.
    pub fn lora(&self) -> Option<&Lora> {
        self.architecture.lora.as_ref()
    }

    /// Whether the base's weights are random.
    pub fn is_random(&self) -> bool {
        self.base.is_none()
    }

    /// Whether it is the preset whose token ids are bytes.
    pub fn wants_byte_tokenizer(&self) -> bool {
        self.byte_tokens
    }

    /// The seed of the parameters that no file holds.
    pub fn seed(&self) -> u64 {
        self.seed
    }

    /// The same function with any adapter folded into the base, all of which then trains.
    pub fn merged(mut self) -> Self {
        self.architecture.lora = None;
        self
    }

    /// The model for scoring and generating, whose weights can then stay in their files' types.
    pub fn frozen(self) -> Self {
        Self { is_frozen: true, ..self }
    }

    /// The base alone, in the adapted model's shape.
    pub(crate) fn without_adapter(self) -> Self {
        Self { adapter: None, ..self.merged() }
    }

    /// Freezes the base and adds an adapter, or continues the model's own if it is the same kind.
    /// That one's token rows go on training, beside those of `lora`.
    pub fn with_lora(mut self, mut lora: Lora) -> Result<Self> {
        if let Some(own) = self.adapter.as_ref().map(|adapter| &adapter.lora) {
            if (own.rank, own.alpha, &own.targets) != (lora.rank, lora.alpha, &lora.targets) {
                return Err(Error::Refused(format!(
                    "the model already has an adapter. Continue it with `{own}`, or merge it with \
                     `anetrain export --format hf` and train a new one on the result"
                )));
            }
            lora = lora.with_tokens(&own.tokens);
        }
        if !lora.tokens.is_empty() {
            self.architecture.token_rate_factor = self.token_rate_factor()?;
        }
        self.architecture.lora = Some(lora);
        Ok(self)
    }

    /// Makes an adapter hold a copy of the base, if `may_change` says so of the base's path.
    pub fn copy_base_if(&mut self, may_change: impl FnOnce(&Path) -> bool) {
        self.reference.take_if(|reference| may_change(Path::new(reference)));
    }

    /// Rounds the sites that `scales` covers to int8, or with `None` rounds nothing.
    pub fn with_int8(mut self, scales: Option<Scales>) -> Self {
        self.architecture.int8 = scales;
        self
    }

    /// Gives the adapter's inputs dropout masks, unless the rate is 0.
    pub fn with_dropout(mut self, rate: f64) -> Self {
        self.architecture.lora_dropout = rate;
        self
    }

    /// The model for sequences of up to so many tokens. Only LongRoPE depends on that.
    pub fn for_length(mut self, tokens: usize) -> Self {
        self.architecture.config.longest = tokens;
        self
    }

    /// Adds a researcher's layer. Its parameters come from the model's files if they are there.
    pub fn with_layer(mut self, layer: CustomLayer) -> Self {
        self.architecture.custom.push(layer);
        self
    }

    /// The program for devices to run.
    pub fn program(&self) -> Result<Program> {
        let (mut program, _) = self.architecture.build()?;
        for index in 0..program.params.len() {
            let param = &program.params[index];
            if !param.trainable || self.is_frozen && self.lora().is_none() {
                let storage = self.storage(&program, param);
                program.params[index] = Param { trainable: false, storage, ..param.clone() };
            }
        }
        let of_base = self.base.iter().map(|base| &base.tensors);
        let stored = of_base.chain(self.adapter.iter().map(|adapter| &adapter.tensors));
        for (name, stored) in stored.flatten().filter(|(name, _)| name.starts_with(CUSTOM_PREFIX)) {
            let param = program.params.iter().find(|param| param.name == *name);
            stored.check_shape(param.ok_or_else(|| {
                stored.source.problem(format!(
                    "{name:?} belongs to a custom layer, whose formula no file holds; load the \
                     model through the library, and add that layer again"
                ))
            })?)?;
        }
        Ok(program)
    }
}
