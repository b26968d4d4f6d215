//! A run's data and settings, checked against its model and against what an earlier run recorded.

use std::path::Path;

use anetrain_data::{Dataset, Feedback, Rows, Split};
use anetrain_events::DataSummary;
use anetrain_text::Tokenizer;

use super::job::{Job, check_config, data_changed};
use crate::options::Settings;
use crate::store::record::{Identity, Record};
use crate::{Error, Model, Result, TrainOptions};

/// A model learns little in so few steps.
const FEW_STEPS: u64 = 20;

/// All that is known of a run before a device is touched.
pub(crate) struct Inputs {
    pub settings: Settings,
    /// Fitted to the data, and not yet given an adapter.
    pub model: Model,
    pub split: Split,
    pub summary: DataSummary,
    pub prompt: Vec<u32>,
    pub identity: Identity,
    pub notices: Vec<String>,
}

/// A run's data, with the model fitted to it.
pub(crate) struct Prepared {
    /// With the template, stop tokens and vocabulary that the data needs.
    pub model: Model,
    /// Every default is filled in.
    pub settings: Settings,
    dataset: Dataset,
    split: Split,
}

impl Prepared {
    /// Reads the data of a new run, and chooses its settings.
    pub fn new(model: &Model, data: &Path, options: &TrainOptions, ranks: usize) -> Result<Self> {
        // A bad setting should not wait for the data to be read.
        let given = Settings::new(options, &model.stored, None, ranks)?;
        let (model, dataset) = read_data(model, data, options.valid.as_deref(), &given)?;
        let mut settings = Settings::new(options, &model.stored, Some(&dataset), ranks)?;
        if settings.lora_rank.is_some() {
            settings.lora_tokens = model.stored.untrained_tokens(&dataset.added_tokens)?;
        }
        let program = settings.trainee(&model.stored)?.program()?;
        let mut split = dataset.split(&settings.split_options())?;
        while settings.shorten_rows(options, split.train.len(), &dataset) {
            split = dataset.split(&settings.split_options())?;
        }
        settings.fit_to_rows(options, &split.train, &model.stored, &program);
        Ok(Self { model, settings, dataset, split })
    }

    /// Reads the data of a run again, under its recorded settings.
    pub(crate) fn again(job: &Job, record: &Record) -> Result<Self> {
        let settings = record.settings.clone();
        let model = job.model.clone().with_preset_vocabulary_of(&record.identity.config)?;
        let valid = job.options.valid.as_deref().or(record.origin.valid.as_deref().map(Path::new));
        let (model, dataset) = read_data(&model, job.data, valid, &settings)?;
        let split = dataset.split(&settings.split_options())?;
        Ok(Self { model, settings, dataset, split })
    }

    /// As much of the run's identity as is known before the weights load.
    pub(crate) fn identity(&self) -> Identity {
        Identity {
            config: self.model.stored.config().to_json("float32"),
            weights: String::new(),
            scorer: None,
            data: format!("{:016x}", self.dataset.fingerprint()),
            training_rows: self.split.train.len(),
            chats: self.dataset.chat_tokenizer.is_some(),
        }
    }

    /// Names the tokens whose rows train beside an adapter.
    fn token_notice(&self) -> Option<String> {
        let (tokenizer, ids) = (self.model.tokenizer.as_ref()?, &self.settings.lora_tokens);
        let names: Vec<_> = ids.iter().take(8).map(|&id| tokenizer.decode(&[id])).collect();
        let (count, names) = (ids.len(), names.join(" "));
        (count > 0).then(|| {
            format!("The model never learnt {count} of the data's tokens, so their rows train too: {names}")
        })
    }

    /// `had_template` says whether the model came with a chat template.
    fn summary(&self, had_template: bool) -> Result<DataSummary> {
        let Self { model, settings, dataset, split } = self;
        let mut summary = DataSummary::default();
        summary.layout = dataset.layout.clone();
        summary.template = dataset.chat_tokenizer.as_ref().map(|_| {
            let named = settings.data.chat_template.clone().filter(|_| !settings.data.joins());
            named.unwrap_or(if had_template { "the model's own" } else { "chatml" }.into())
        });
        let size = |rows: &Rows| rows.examples().unwrap_or(rows.len()) as u64;
        summary.unit = match (split.train.feedback(), split.train.examples()) {
            (Feedback::Pairs, _) => "pairs",
            (_, Some(_)) => "examples",
            (_, None) => "windows",
        }
        .into();
        summary.train = size(&split.train);
        summary.held_out = split.valid.as_ref().map_or(0, size);
        let shown = model.tokenizer.as_ref().map(|tokenizer| split.train.show_example(tokenizer));
        summary.example = shown.transpose()?;
        Ok(summary)
    }
}

impl Inputs {
    pub fn read(job: &Job, earlier: Option<&Record>, ranks: usize) -> Result<Self> {
        let mut prepared = match earlier {
            // The first release took some data that this one refuses, which its user should be told.
            Some(record) if record.is_from_first_release() => {
                let history = "anetrain 0.1 started this run, and checked its data less";
                Prepared::again(job, record).map_err(|error| error.at(history))
            }
            Some(record) => Prepared::again(job, record),
            None => Prepared::new(job.model, job.data, job.options, ranks),
        }?;
        let identity = prepared.identity();
        let own_notices = &prepared.model.stored.notices[job.model.stored.notices.len()..];
        let mut notices =
            [own_notices, prepared.dataset.warnings(), &prepared.split.warnings].concat();
        if let Some(record) = earlier {
            notices.extend(compare(job, record, &identity, &mut prepared.settings)?);
        } else {
            notices.extend(prepared.token_notice());
            notices.extend(balance_advice(job.options, &prepared.split.train));
            notices.extend(advice(job, &prepared.settings, identity.training_rows));
        }
        let had_template = job.model.tokenizer.as_ref().and_then(Tokenizer::chat_template);
        let summary = prepared.summary(had_template.is_some())?;
        let Prepared { model, settings, split, .. } = prepared;
        if settings.patience.is_some() && split.valid.is_none() {
            return Err(Error::options(
                "--patience needs a held-out loss, and there is none; give --valid or more data",
            ));
        }
        let prompt = model.tokenizer.as_ref().map(|tokenizer| split.sample_prompt(tokenizer));
        let prompt = prompt.transpose()?.unwrap_or_default();
        Ok(Self { settings, model, split, summary, prompt, identity, notices })
    }
}

/// Fails unless a resumed run has the config and tokens that it had. One from the first release
/// may go on with other tokens, since that release read some data wrongly.
fn compare(
    job: &Job,
    record: &Record,
    now: &Identity,
    settings: &mut Settings,
) -> Result<Option<String>> {
    let then = &record.identity;
    check_config(job, then, now)?;
    if (&then.data, then.training_rows) == (&now.data, now.training_rows) {
        return Ok(None);
    }
    if !record.is_from_first_release() {
        return Err(data_changed(job));
    }
    let change = format!(
        "{} gives other tokens than when anetrain 0.1 started the run: either the data has \
         changed, or this release reads it differently to correct a fault",
        job.data.display()
    );
    if !job.options.accept_changes {
        return Err(Error::run(format!(
            "{change}. `anetrain tokenize` shows the tokens; add --accept-changes to go on with them"
        )));
    }
    // The run keeps its length, which is no longer a whole number of epochs.
    settings.epochs = None;
    Ok(Some(format!("{change}. The run goes on with the new tokens.")))
}

/// Settings that work, and are probably not what the user meant.
fn advice(job: &Job, settings: &Settings, rows: usize) -> impl Iterator<Item = String> {
    let Settings { steps, seq, batch, .. } = *settings;
    let context = job.model.stored.config().context;
    let is_default = job.options.steps.is_none() && job.options.epochs.is_none();
    let advice = [
        (is_default && steps <= FEW_STEPS)
            .then(|| format!("So little data ends at step {steps}; --epochs trains longer.")),
        (batch > 2 * rows).then(|| {
            format!("The data fills only {rows} of --batch {batch} rows; the rest is padding.")
        }),
        (seq > context).then(|| format!("--seq {seq} is past the model's context of {context}.")),
    ];
    advice.into_iter().flatten()
}

/// KTO learns little from the rarer label unless its weight makes up for that.
fn balance_advice(options: &TrainOptions, rows: &Rows) -> Option<String> {
    let [good, bad] = rows.label_counts();
    let has_weights = options.desirable_weight.or(options.undesirable_weight).is_some();
    let remedy = match (good.min(bad), good.max(bad)) {
        (few, many) if many <= 2 * few || has_weights => return None,
        (0, _) => "KTO works best with both kinds".into(),
        (few, many) => {
            let flag = if few == good { "--desirable-weight" } else { "--undesirable-weight" };
            format!("{flag} {:.1} would balance them", many as f64 / few as f64)
        }
    };
    Some(format!("The data has {good} good answers and {bad} bad ones; {remedy}."))
}

/// The data, and the model as it trains on that.
fn read_data(
    model: &Model,
    data: &Path,
    valid: Option<&Path>,
    settings: &Settings,
) -> Result<(Model, Dataset)> {
    let model = model.clone().with_template(&settings.data)?;
    let mut reading = model.reading(&settings.data, settings.text_field.as_deref());
    (reading.may_grow, reading.tuned_joined) = (true, false);
    (reading.train_on_prompts, reading.feedback) =
        (settings.train_on_prompts, settings.objective.feedback());
    let dataset = Dataset::open(data, valid, &reading)?;
    let model = model.fitted_to(&dataset, &settings.data)?.with_base_dtype(settings.base_dtype)?;
    Ok((model, dataset))
}
