//! Opening a model, and training or scoring it.

use std::path::{Path, PathBuf};

use anetrain_events::{End, Event};
use anetrain_train::{Alone, EvalOptions, Hub, Job, Origin, Ranks, Score, Subject, TrainOptions};

use crate::{DataOptions, Device, DeviceKind, Error, Result};

/// How to open a model. Start from `LoadOptions::default()`.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct LoadOptions {
    /// A `tokenizer.json` or its folder, a hub id, a llama2.c tokenizer, or `bytes`, in place of
    /// the model's own.
    pub tokenizer: Option<PathBuf>,
    /// Seeds the weights that no file holds.
    pub seed: u64,
}

/// A model and its tokenizer. The weights stay in their files until a device reads them, so a
/// `Model` is cheap to clone, and training leaves it as it is.
#[derive(Clone, Debug)]
pub struct Model {
    pub(crate) subject: Subject,
    /// The names by which a resumed run opens the model and its tokenizer again.
    source: (String, Option<String>),
}

impl Model {
    /// Opens a Hugging Face folder or hub id, a run folder, an adapter, a llama2.c `.bin`, a
    /// maderix/ANE checkpoint, a `config.json`, or a preset such as `tiny`. Only the last two have
    /// random weights. A hub model is downloaded unless it is in the cache.
    pub fn load(name: impl AsRef<Path>) -> Result<Self> {
        Self::load_with(name, &LoadOptions::default())
    }

    /// Like [`Model::load`], with another tokenizer or seed.
    pub fn load_with(name: impl AsRef<Path>, options: &LoadOptions) -> Result<Self> {
        let name = name.as_ref();
        let subject = open(name, options.seed, true)?;
        let is_preset = subject.model.kind == anetrain_formats::Kind::Preset;
        let model = if is_preset { subject.name.clone() } else { lasting_name(name) };
        let tokenizer = options.tokenizer.as_deref();
        let subject = with_tokenizer(subject, tokenizer)?;
        Ok(Self { subject, source: (model, tokenizer.map(lasting_name)) })
    }

    /// The model whose conversations are in the template that `options` names, with its arguments.
    pub fn with_chat_template(self, options: &DataOptions) -> Result<Self> {
        Ok(Self { subject: self.subject.for_chat(options).map_err(Error::new)?, ..self })
    }

    /// The number of channels in the hidden state.
    pub fn width(&self) -> usize {
        self.subject.model.config().width
    }

    /// The number of transformer layers.
    pub fn layers(&self) -> usize {
        self.subject.model.config().layers
    }

    /// What a user should be told about the model, such as that its weights are random.
    pub fn notices(&self) -> Vec<String> {
        self.subject.notices()
    }

    /// Trains on the file or folder `data`, and keeps the run in the folder `out`, which
    /// [`Model::load`] then opens. `on_event` hears each event as it is recorded there.
    ///
    /// A run that [`TrainOptions::stop`] interrupts is no error: see [`End::outcome`].
    pub fn train(
        &self,
        device: &Device,
        data: impl AsRef<Path>,
        out: impl AsRef<Path>,
        options: &TrainOptions,
        mut on_event: impl FnMut(&Event),
    ) -> Result<End> {
        train(self, device, [data.as_ref(), out.as_ref()], options, &mut Alone, &mut on_event)
    }

    /// Scores the file `data`, or one split of a folder or data set.
    pub fn evaluate(
        &self,
        device: &Device,
        data: impl AsRef<Path>,
        options: &EvalOptions,
    ) -> Result<Score> {
        anetrain_train::evaluate(
            &self.subject,
            &*device.inner,
            data.as_ref(),
            options,
            &mut |_, _| (),
        )
        .map_err(Error::new)
    }
}

/// [`Model::train`] on any number of ranks.
pub fn train(
    model: &Model,
    device: &Device,
    [data, out]: [&Path; 2],
    options: &TrainOptions,
    ranks: &mut dyn Ranks,
    observer: &mut dyn FnMut(&Event),
) -> Result<End> {
    let threads = rayon::current_num_threads();
    let takes_all = std::thread::available_parallelism().is_ok_and(|cores| cores.get() == threads);
    let (asked, device_options) = &device.request;
    let origin = Origin {
        model: model.source.0.clone(),
        tokenizer: model.source.1.clone(),
        data: lasting_name(data),
        valid: options.valid.as_deref().map(lasting_name),
        device: asked.to_string(),
        ane_form: device_options.ane_form.to_string(),
        strict: device_options.strict,
        weight_grads: device_options.weight_grads.to_string(),
        threads: (!takes_all).then_some(threads),
    };
    let host = Device::new(DeviceKind::CPU)?;
    let (subject, simulated) = (&model.subject, device.is_simulated());
    let (device, host) = (&*device.inner, &*host.inner);
    let job = Job { subject, device, simulated, host, threads, data, out, options, origin };
    anetrain_train::train(&job, ranks, observer).map_err(Error::new)
}

/// Opens a model without its tokenizer. Unless `weights` is set, a hub model is only its config.
pub fn open(name: &Path, seed: u64, weights: bool) -> Result<Subject> {
    let resolve = |id: &str| {
        // An adapter's base is opened whole in any case.
        let weights = weights || Path::new(id) != name;
        let folder = fetch(id, weights).map_err(|error| error.to_string())?;
        Ok(if weights { folder } else { folder.join("config.json") })
    };
    let hub = Hub {
        tokenizer: |name| tokenizer_folder(name).map_err(|error| error.to_string()),
        dataset: |id, pick| fetch_dataset(id, pick).map_err(|error| error.to_string()),
    };
    Subject::open(name, seed, &resolve, hub).map_err(Error::new)
}

/// Adds the tokenizer that is named, or else the model's own.
pub fn with_tokenizer(subject: Subject, name: Option<&Path>) -> Result<Subject> {
    let named = name.map(tokenizer_folder).transpose()?;
    let folder = named.as_deref().or(subject.model.folder.as_deref());
    let notice = folder.and_then(cache_notice);
    let subject = match named {
        Some(named) => subject.with_named_tokenizer(&named),
        None => subject.with_own_tokenizer(),
    };
    let mut subject = subject.map_err(Error::new)?;
    subject.model.notices.extend(notice);
    Ok(subject)
}

/// The folder with a hub model's tokenizer and chat templates, and no weights. Any name that is
/// not a hub id comes back as it is.
pub fn tokenizer_folder(name: &Path) -> Result<PathBuf> {
    match name.to_str().filter(|id| !name.exists() && anetrain_formats::is_hub_id(id)) {
        Some(id) => fetch_tokenizer(id),
        None => Ok(name.into()),
    }
}

#[cfg(feature = "hub")]
use crate::hub::{cache_notice, fetch, fetch_dataset, fetch_tokenizer};

#[cfg(not(feature = "hub"))]
fn cache_notice(_folder: &Path) -> Option<String> {
    None
}

#[cfg(not(feature = "hub"))]
fn fetch_tokenizer(id: &str) -> Result<PathBuf> {
    fetch(id, false)
}

#[cfg(not(feature = "hub"))]
fn fetch_dataset(id: &str, _pick: anetrain_data::Pick) -> Result<PathBuf> {
    fetch(id, false)
}

#[cfg(not(feature = "hub"))]
fn fetch(id: &str, _weights: bool) -> Result<PathBuf> {
    Err(Error::new(format!(
        "there is no path {id}, and this build cannot download from the hub; give a local folder, \
         or build with the feature `hub`"
    )))
}

/// A name that means the same from any working directory.
fn lasting_name(name: &Path) -> String {
    name.canonicalize().as_deref().unwrap_or(name).display().to_string()
}
