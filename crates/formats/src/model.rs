//! A model whose weights are still in their files, or not yet drawn.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anetrain_ir::{self as ir, Executable, ParamId, Program, Slot, Weights};
use anetrain_models::{Architecture, CUSTOM_PREFIX, Config, CustomLayer, Init, Lora, Scales};

use crate::peft::Adapter;
use crate::tensors::{Stored, Tensors};
use crate::{Error, Result, SideFiles};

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
pub struct Model {
    /// Where the base came from.
    pub kind: Kind,
    /// The folder that its tokenizer is in, if it came from one.
    pub folder: Option<PathBuf>,
    /// What is saved beside the weights.
    pub files: SideFiles,
    /// The int8 scales that it was trained with. Only [`Model::with_int8`] puts them to use.
    pub scales: Option<Scales>,
    /// What the user should be told about it once.
    pub notices: Vec<String>,
    pub(crate) architecture: Architecture,
    /// `None` if the base is random.
    pub(crate) base: Option<Arc<Tensors>>,
    /// The name by which an adapter finds the base. With none, the adapter holds a copy.
    pub(crate) reference: Option<String>,
    /// The file or folder that was opened, with links resolved.
    pub(crate) source: Option<PathBuf>,
    /// An adapter from a file. While the architecture has no LoRA, it is merged as weights are read.
    pub(crate) adapter: Option<Arc<Adapter>>,
    pub(crate) byte_tokens: bool,
    pub(crate) seed: u64,
}

impl Model {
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
            source: None,
            adapter: None,
            byte_tokens: false,
            seed,
        }
    }

    /// The base's config.
    pub fn config(&self) -> &Config {
        &self.architecture.config
    }

    /// What [`Model::program`] builds.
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

    /// Freezes the base and adds an adapter, or continues the model's own if it is the same kind.
    pub fn with_lora(mut self, lora: Lora) -> Result<Self> {
        if let Some(adapter) = self.adapter.as_ref().filter(|adapter| adapter.lora != lora) {
            return Err(Error::Refused(format!(
                "the model already has an adapter. Continue it with `{}`, or merge it with \
                 `anetrain export --format hf` and train a new one on the result",
                adapter.lora
            )));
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

    /// Adds a researcher's layer. Its parameters come from the model's files if they are there.
    pub fn with_layer(mut self, layer: CustomLayer) -> Self {
        self.architecture.custom.push(layer);
        self
    }

    /// The program for devices to run.
    pub fn program(&self) -> Result<Program> {
        let (program, _) = self.architecture.build()?;
        let stored =
            self.base.as_deref().into_iter().chain(self.adapter.iter().map(|a| &a.tensors));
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

    /// The values of the parameters of `program`, which [`Model::program`] gave.
    pub fn weights<'a>(&'a self, program: &'a Program) -> ModelWeights<'a> {
        let named = |(built, inits): (Program, Vec<Init>)| {
            built.params.into_iter().map(|param| param.name).zip(inits).collect()
        };
        // If the architecture does not build, each read says that its parameter is unknown.
        let inits = self.architecture.build().map(named).unwrap_or_default();
        ModelWeights { model: self, program, inits }
    }

    fn stored(&self, name: &str) -> Option<&Stored> {
        let adapted = self.adapter.as_ref().and_then(|adapter| adapter.tensors.get(name));
        adapted.or_else(|| self.base.as_ref()?.get(name))
    }
}

/// A [`Model`]'s weights, each read from its file or drawn when it is asked for.
pub struct ModelWeights<'a> {
    model: &'a Model,
    program: &'a Program,
    inits: HashMap<String, Init>,
}

impl ModelWeights<'_> {
    /// The values of the parameter with this name.
    pub fn named(&self, name: &str) -> Result<Vec<f32>> {
        let param = self.program.params.iter().find(|param| param.name == name);
        let mut values = vec![0.0; param.ok_or_else(|| unknown(name))?.elements()];
        self.fill(name, &mut values)?;
        Ok(values)
    }

    fn fill(&self, name: &str, into: &mut [f32]) -> Result<()> {
        let model = self.model;
        match model.stored(name) {
            Some(stored) => stored.read(name, into)?,
            None => self.inits.get(name).ok_or_else(|| unknown(name))?.fill(name, model.seed, into),
        }
        match &model.adapter {
            Some(adapter) if model.lora().is_none() => adapter.merge_into(name, into),
            _ => Ok(()),
        }
    }
}

fn unknown(name: &str) -> Error {
    Error::Refused(format!("the model has no parameter named {name}"))
}

impl Weights for ModelWeights<'_> {
    fn read(&self, param: ParamId, into: &mut [f32]) -> ir::Result<()> {
        let name = &self.program.param(param).name;
        self.fill(name, into).map_err(|error| ir::Error::Device(error.to_string()))
    }
}

/// The weights that a device holds at present.
pub struct Trained<'a>(pub &'a dyn Executable);

impl Weights for Trained<'_> {
    fn read(&self, param: ParamId, into: &mut [f32]) -> ir::Result<()> {
        self.0.read(Slot::Weight(param), into)
    }
}
