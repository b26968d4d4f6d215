//! What a run was started with, so that a resume needs only its folder.

use std::path::{Path, PathBuf};

use crate::store::record::Record;
use crate::{DeviceKind, DeviceOptions, LoadOptions, Model, Ranks, Result};

/// The inputs of the run in a folder. Give them to [`Model::train`] with
/// [`crate::TrainOptions::resume`] to continue it.
#[derive(Clone, Debug)]
pub struct SavedRun {
    folder: PathBuf,
    record: Record,
}

impl SavedRun {
    /// Reads the run's record. Only rank 0 needs to have the folder.
    pub fn open(folder: impl AsRef<Path>, ranks: &mut Ranks) -> Result<Self> {
        let folder = folder.as_ref();
        Ok(Self { folder: folder.into(), record: Record::read_shared(folder, ranks)? })
    }

    /// Opens the model that the run started from. `name` and `tokenizer` say where they are now, if
    /// they have moved.
    pub fn model(&self, name: Option<&Path>, tokenizer: Option<&Path>) -> Result<Model> {
        let Record { origin, settings, .. } = &self.record;
        let (tokenizer, seed) = (tokenizer.map(Into::into), settings.seed);
        let mut options = LoadOptions { tokenizer, seed, ..Default::default() };
        // A checkpoint of full training needs only a config and a tokenizer, which the run has too.
        let own = self.folder.join("model");
        let is_gone = |name: &str| Path::new(name).is_absolute() && !Path::new(name).exists();
        let has_own = settings.lora_rank.is_none() && own.is_dir() && name.is_none();
        if has_own && (is_gone(&origin.model) || origin.tokenizer.as_deref().is_some_and(is_gone)) {
            return Model::load_with(own, &options);
        }
        options.tokenizer = options.tokenizer.or(origin.tokenizer.as_ref().map(Into::into));
        Model::load_with(name.unwrap_or(origin.model.as_ref()), &options)
    }

    /// The training data.
    pub fn data(&self) -> &Path {
        self.record.origin.data.as_ref()
    }

    /// The device that was asked for, and its options.
    pub fn device(&self) -> Result<(DeviceKind, DeviceOptions)> {
        let origin = &self.record.origin;
        let options = DeviceOptions {
            precision: origin.precision.as_deref().map(str::parse).transpose()?.unwrap_or_default(),
            cost_model: None,
            ane_form: origin.ane_form.parse()?,
            strict: origin.strict,
            weight_grads: origin.weight_grads.parse()?,
            report_dir: None,
        };
        Ok((origin.device.parse()?, options))
    }

    /// The number of threads, unless the run took all cores.
    pub fn threads(&self) -> Option<usize> {
        self.record.origin.threads
    }

    /// Whether the data had chats.
    pub fn has_chats(&self) -> bool {
        self.record.identity.chats
    }
}
