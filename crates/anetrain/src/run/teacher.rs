//! The model that a run distils, which is loaded only to score the data.

use std::path::Path;

use anetrain_formats::StoredModel;
use anetrain_ir::{Executable, TopK, Workload};

use super::inputs::Inputs;
use super::job::Job;
use crate::options::Settings;
use crate::store::record::HashedWeights;
use crate::{Device, Error, LoadOptions, Model, Result, memory};

pub(crate) struct Teacher {
    model: StoredModel,
    workload: Workload,
    /// The ids that are kept of it. It may have rows of padding that the student lacks.
    pub wanted: TopK,
    pub notices: Vec<String>,
}

impl Teacher {
    /// Checks that it reads the student's tokens and fits in memory. No weight is read.
    pub fn open(name: &Path, inputs: &Inputs, job: &Job) -> Result<Self> {
        let options = LoadOptions { seed: inputs.settings.seed, ..Default::default() };
        Self::checked(
            name,
            &options,
            (&inputs.model, &inputs.settings),
            job.device,
            job.options.memory_limit,
        )
    }

    /// The same for a student with its settings, under any memory `limit`.
    pub fn checked(
        name: &Path,
        options: &LoadOptions,
        (student, settings): (&Model, &Settings),
        device: &Device,
        limit: Option<u64>,
    ) -> Result<Self> {
        let open = || {
            let teacher = Model::load_with(name, options)?;
            check_vocabulary(&teacher, student)?;
            let model = teacher.for_inference(device)?.for_length(settings.seq);
            let workload = Workload { optimizer: None, recompute: false, ..settings.workload() };
            memory::check_teacher(&*device.inner, &model, &workload, limit)?;
            let among = model.config().vocabulary.min(student.stored.config().vocabulary);
            let count = settings.teacher_top_k.expect("a run's settings have their defaults");
            if count > among {
                return Err(Error::options(format!("it has {among} ids; lower --teacher-top-k")));
            }
            let notices =
                teacher.notices().into_iter().map(|it| format!("The teacher: {it}")).collect();
            Ok(Self { model, workload, wanted: TopK { count, among }, notices })
        };
        open().map_err(|error| error.at("--teacher"))
    }

    /// Also returns the hash of its weights.
    pub fn load(&self, device: &Device) -> Result<(Box<dyn Executable>, String)> {
        let program = self.model.program()?;
        let weights = self.model.weights(&program);
        let hashed = HashedWeights::new(&weights, &program);
        let executable = device.inner.load(&program, &self.workload, &hashed);
        Ok((
            executable.map_err(|error| Error::from(error).at("--teacher"))?,
            hashed.finish(&program, false),
        ))
    }
}

/// Each id must mean the same to both. Without two tokenizers, only the sizes can show that it does not.
fn check_vocabulary(teacher: &Model, student: &Model) -> Result<()> {
    let [theirs, ours] = [teacher, student].map(|model| model.stored.config().vocabulary);
    let cause = match teacher.tokenizer.as_ref().zip(student.tokenizer.as_ref()) {
        None if theirs == ours => return Ok(()),
        None => format!("it has {theirs} ids, and the student has {ours}"),
        Some((theirs, ours)) if theirs.fingerprint() == ours.fingerprint() => return Ok(()),
        Some((theirs, ours)) if theirs.len() != ours.len() => {
            format!("its tokenizer has {} ids, and the student's has {}", theirs.len(), ours.len())
        }
        Some(_) => "its tokenizer gives the same ids to other tokens".into(),
    };
    Err(Error::model(format!(
        "{} has another vocabulary than {}: {cause}. Choose a teacher with the same tokenizer, such as a \
         larger model of the family, or train with sft on its answers from `anetrain generate --data`",
        teacher.name, student.name
    )))
}
