//! What a run is given, and the errors for a resume that is given something else.

use std::path::Path;

use anetrain_models::Config;

use crate::model::lasting_name;
use crate::store::record::{Identity, Origin};
use crate::{Device, Error, Model, Precision, Result, TrainOptions};

pub(crate) struct Job<'a> {
    pub model: &'a Model,
    pub device: &'a Device,
    pub data: &'a Path,
    /// The run folder.
    pub out: &'a Path,
    pub options: &'a TrainOptions,
    pub threads: usize,
}

impl Job<'_> {
    /// How a resume finds the inputs again.
    pub fn origin(&self) -> Origin {
        let (asked, device_options) = &self.device.request;
        Origin {
            model: self.model.source.0.clone(),
            tokenizer: self.model.source.1.clone(),
            data: lasting_name(self.data),
            valid: self.options.valid.as_deref().map(lasting_name),
            teacher: self.options.teacher.as_deref().map(lasting_name),
            device: asked.to_string(),
            ane_form: device_options.ane_form.to_string(),
            strict: device_options.strict,
            weight_grads: device_options.weight_grads.to_string(),
            precision: (device_options.precision != Precision::F32)
                .then(|| device_options.precision.to_string()),
            threads: (self.threads != crate::default_threads()).then_some(self.threads),
        }
    }
}

/// Compares the model's config. Its weights wait until a device has read them.
pub(crate) fn check_config(job: &Job, then: &Identity, now: &Identity) -> Result<()> {
    // Both go through this release's reader, which may spell a config differently.
    let spelt = |config: &serde_json::Value| {
        Config::from_json(config.clone()).map(|config| config.to_json("float32"))
    };
    if spelt(&then.config)? != spelt(&now.config)? {
        return Err(model_changed(job, "config"));
    }
    Ok(())
}

pub(crate) fn data_changed(job: &Job) -> Error {
    Error::run(format!(
        "the data has changed since the run started: {} now gives other tokens. Resume with the \
         same --data, --valid, --tokenizer and --chat-template, or give the run's folder as \
         --model to train on the new data in a new --out",
        job.data.display()
    ))
}

pub(crate) fn model_changed(job: &Job, part: &str) -> Error {
    Error::run(format!(
        "the model has changed since the run started: {} differs in its {part}; resume with the \
         --model that the run started from",
        job.model.name
    ))
}
