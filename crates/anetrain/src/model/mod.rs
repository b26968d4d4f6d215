//! Opening a model and its tokenizer.

mod fetch;
mod tokenizer;

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anetrain_formats::{Kind, StoredModel};
use anetrain_ir::Storage;
use anetrain_models::preset;
use anetrain_text::Tokenizer;

use crate::store::layout;
use crate::store::record::Record;
use crate::{BaseDtype, Device, DeviceKind, Error, Result};

pub(crate) use tokenizer::reading_for;

/// How to open a model. Start from `LoadOptions::default()`.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct LoadOptions {
    /// A `tokenizer.json` or its folder, a hub id, a llama2.c tokenizer, or `bytes`, in place of
    /// the model's own.
    pub tokenizer: Option<PathBuf>,
    /// Seeds the weights that no file holds.
    pub seed: u64,
    /// Downloads no weights from the hub. A hub model then has random ones, which is enough to
    /// plan and to tokenize.
    pub skip_weights: bool,
    /// Opens no tokenizer, which is enough to plan with no data and to train on token files.
    pub skip_tokenizer: bool,
}

/// A model and its tokenizer. The weights stay in their files until a device reads them, so a
/// `Model` is cheap to clone, and training leaves it as it is.
#[derive(Clone, Debug)]
pub struct Model {
    /// As the user gave it.
    pub(crate) name: String,
    /// Its side files hold the tokenizer, so a save writes both.
    pub(crate) stored: StoredModel,
    /// Token files need none.
    pub(crate) tokenizer: Option<Tokenizer>,
    /// The names by which a resumed run opens the model and its tokenizer again.
    pub(crate) source: (String, Option<String>),
    /// It keeps the weights that its files had then.
    pub(crate) opened: SystemTime,
    /// Whether it comes from a run that joined prompts and completions with no template.
    tuned_joined: bool,
}

impl Model {
    /// Opens a Hugging Face or MLX folder or hub id, a run folder, an adapter, a llama2.c `.bin`, a
    /// maderix/ANE checkpoint, a `config.json`, or a preset such as `tiny`. Only the last two have
    /// random weights. A hub model is downloaded unless it is in the cache.
    pub fn load(name: impl AsRef<Path>) -> Result<Self> {
        Self::load_with(name, &LoadOptions::default())
    }

    /// Like [`Model::load`], with another tokenizer or seed.
    pub fn load_with(name: impl AsRef<Path>, options: &LoadOptions) -> Result<Self> {
        let name = name.as_ref();
        // A run that is named after its preset must not hide the preset before it has saved.
        let is_preset = name.to_str().and_then(preset).is_some() && !layout::has_saved(name);
        let latest = if is_preset { None } else { layout::latest_weights(name)? };
        let resolve = |id: &str| {
            // An adapter's base is opened whole in any case.
            let weights = !options.skip_weights || Path::new(id) != name;
            let folder = fetch::fetch(id, weights).map_err(|error| error.to_string())?;
            Ok(if weights { folder } else { folder.join("config.json") })
        };
        let mut stored =
            StoredModel::open(latest.as_deref().unwrap_or(name), options.seed, &resolve)?;
        if options.skip_weights && stored.kind == Kind::Config && !name.exists() {
            stored = stored.assuming_its_files();
        }
        stored.copy_base_if(layout::is_saved_by_a_run);
        // The run is this folder, or the one above for `run/best`. Weights serve without a record.
        let run =
            if layout::is_saved_by_a_run(name) { name.parent().unwrap_or(name) } else { name };
        let tuned_joined =
            !is_preset && Record::read(run).is_ok_and(|run| run.settings.data.joins());

        let (given, tokenizer) = (name.display().to_string(), options.tokenizer.as_deref());
        let lasting = if stored.kind == Kind::Preset { given.clone() } else { lasting_name(name) };
        let source = (lasting, tokenizer.map(lasting_name));
        let model = Self {
            name: given,
            stored,
            tokenizer: None,
            source,
            opened: SystemTime::now(),
            tuned_joined,
        };
        if options.skip_tokenizer { Ok(model) } else { model.with_some_tokenizer(tokenizer) }
    }

    /// Keeps the frozen weights in `dtype` wherever the model is then scored, run, exported or given
    /// an adapter. [`BaseDtype::Auto`] changes nothing.
    pub fn with_base_dtype(mut self, dtype: BaseDtype) -> Result<Self> {
        self.stored = self.stored.with_base_dtype(dtype)?;
        Ok(self)
    }

    /// Whether its frozen weights are quantised, in their files or by [`Model::with_base_dtype`].
    pub fn is_quantized(&self) -> Result<bool> {
        Ok(self.stored.clone().frozen().program()?.is_quantized())
    }

    /// The model as `device` scores and generates with it. An adapter stays apart wherever merging it
    /// would widen the base: on the CPU, and on a quantised base on the Neural Engine.
    pub(crate) fn for_inference(&self, device: &Device) -> Result<StoredModel> {
        let apart = self.stored.clone().frozen();
        let program = apart.program()?;
        let stays_apart = match device.kind() {
            DeviceKind::CPU => program.params.iter().any(|param| param.storage != Storage::F32),
            DeviceKind::GPU => false,
            _ => program.is_quantized(),
        };
        Ok(if stays_apart { apart } else { apart.merged() })
    }

    /// The number of channels in the hidden state.
    pub fn width(&self) -> usize {
        self.stored.config().width
    }

    /// The number of transformer layers.
    pub fn layers(&self) -> usize {
        self.stored.config().layers
    }

    /// What a user should be told about the model, such as that its weights are random.
    pub fn notices(&self) -> Vec<String> {
        let random = self.is_random().then(|| format!("{} starts from random weights.", self.name));
        random.into_iter().chain(self.stored.notices.iter().cloned()).collect()
    }

    /// Whether the weights are random, as those of a preset or a bare config are.
    pub fn is_random(&self) -> bool {
        self.stored.is_random()
    }

    /// Whether the model can take and give text.
    pub fn has_tokenizer(&self) -> bool {
        self.tokenizer.is_some()
    }

    /// The token ids of a text, with any start token that the tokenizer puts before one.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let missing = || Error::model("the model has no tokenizer; give one");
        Ok(self.tokenizer.as_ref().ok_or_else(missing)?.encode(text)?)
    }
}

/// A name that means the same from any working directory.
pub(crate) fn lasting_name(name: &Path) -> String {
    name.canonicalize().as_deref().unwrap_or(name).display().to_string()
}
