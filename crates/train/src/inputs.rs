//! A run's data and settings, checked against its model and against what an earlier run recorded.

use std::collections::BTreeSet;

use anetrain_data::{Corpus, Dataset, Split};
use anetrain_ir::Program;

use crate::record::{Identity, Record};
use crate::resume::check_unchanged;
use crate::{Error, Job, Result, Settings, Subject};

/// A model learns little in fewer steps than this.
const FEW_STEPS: u64 = 10;

/// All that is known of a run before a device is touched.
pub(crate) struct Inputs {
    pub settings: Settings,
    pub model: anetrain_formats::Model,
    pub program: Program,
    pub split: Split,
    pub prompt: Vec<u32>,
    pub identity: Identity,
    pub notices: Vec<String>,
}

impl Inputs {
    pub fn read(job: &Job, earlier: Option<&Record>, ranks: usize) -> Result<Self> {
        let (subject, options) = (job.subject, job.options);
        // A bad setting should not wait for the data to be read.
        let mut settings = match earlier {
            Some(record) => record.settings.clone(),
            None => Settings::new(options, &subject.model, None, ranks)?,
        };
        let (dataset, mut identity) = read_data(job, &settings)?;
        match earlier {
            Some(record) => check_unchanged(job, &record.identity, &identity)?,
            None => settings = Settings::new(options, &subject.model, Some(&dataset), ranks)?,
        }
        if earlier.is_none() && settings.lora_rank.is_some() {
            settings.lora_tokens = untrained_tokens(subject, dataset.corpora()[0])?;
        }

        let model = settings.trainee(&subject.model)?;
        let program = model.program()?;
        let split = dataset.split(&settings.layout())?;
        identity.training_rows = split.train.len();
        match earlier {
            None => settings.fit_to_rows(options, split.train.len(), &program),
            Some(record) if record.identity.training_rows == identity.training_rows => {}
            Some(_) => {
                return Err(Error::new(
                    "this release splits the data differently from the one that started the run; \
                     resume with that one, or give the run's folder as --model in a new --out",
                ));
            }
        }
        let prompt = subject.tokenizer.as_ref().map(|tokenizer| dataset.sample_prompt(tokenizer));
        let mut notices = [dataset.warnings(), &split.warnings].concat();
        if earlier.is_none() {
            notices.extend(advice(job, &settings, split.train.len()));
        }
        Ok(Self {
            settings,
            model,
            program,
            split,
            prompt: prompt.unwrap_or_default(),
            identity,
            notices,
        })
    }
}

/// The special tokens in `corpus` that the model has never been trained on.
fn untrained_tokens(subject: &Subject, corpus: &Corpus) -> Result<Vec<u32>> {
    let Some(tokenizer) = &subject.tokenizer else { return Ok(Vec::new()) };
    let mut special = BTreeSet::new();
    for block in Corpus::blocks(0..corpus.tokens()) {
        special.extend(corpus.ids(block)?.into_iter().filter(|&id| tokenizer.is_special(id)));
    }
    Ok(subject.model.untrained_tokens(&Vec::from_iter(special))?)
}

/// Settings that work, and are probably not what the user meant.
fn advice(job: &Job, settings: &Settings, rows: usize) -> impl Iterator<Item = String> {
    let Settings { steps, seq, batch, .. } = *settings;
    let context = job.subject.model.config().context;
    let is_default = job.options.steps.is_none() && job.options.epochs.is_none();
    let advice = [
        (is_default && steps < FEW_STEPS)
            .then(|| format!("One epoch ends at step {steps}; --epochs or --steps trains longer.")),
        (batch > 2 * rows).then(|| {
            format!("The data fills only {rows} of --batch {batch} rows; the rest is padding.")
        }),
        (seq > context).then(|| format!("--seq {seq} is past the model's context of {context}.")),
    ];
    advice.into_iter().flatten()
}

/// The data, and as much of the run's identity as is known before the weights load.
pub(crate) fn read_data(job: &Job, settings: &Settings) -> Result<(Dataset, Identity)> {
    let (field, prompts) = (settings.text_field.as_deref(), settings.train_on_prompts);
    let dataset = job.subject.read(job.data, field, prompts)?;
    let identity = Identity {
        config: job.subject.model.config().to_json("float32"),
        weights: String::new(),
        data: format!("{:016x}", dataset.fingerprint()),
        training_rows: 0,
    };
    Ok((dataset, identity))
}
