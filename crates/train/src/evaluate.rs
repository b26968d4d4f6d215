//! Scoring data: a run's held-out rows, or all of a data set.

use std::path::{Path, PathBuf};

use anetrain_data::{DataOptions, Dataset, ReadOptions, Rows};
use anetrain_ir::{Device, Executable, Workload};
use anetrain_models::Scales;

use crate::settings::{check_shape, default_batch, default_seq};
use crate::{Alone, Calibration, Quantization, Ranks, Result, Subject, memory, quantized, step};

/// How to score data. Start from `EvalOptions::default()`.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct EvalOptions {
    /// Tokens in a row. The default is 256, or enough for the longest example up to 2,048.
    pub seq: Option<usize>,
    /// Rows in a micro-batch. It changes only speed and memory.
    pub batch: Option<usize>,
    /// Which rows are read, and how each becomes an example.
    pub data: DataOptions,
    /// The field that holds each example's text.
    pub text_field: Option<String>,
    /// Scores prompts and users' turns too.
    pub train_on_prompts: bool,
    /// Scores the model with its linears rounded. [`Score::notices`] says which are left out.
    pub quantize: Option<Quantization>,
    /// The data that `quantize` calibrates on, in place of any scales that the model was trained
    /// with. A model that has none is by default calibrated on the data that is scored.
    pub calibration: Option<PathBuf>,
    /// For exact match, the most tokens in an answer. The default follows from the data's longest.
    pub max_tokens: Option<usize>,
}

/// How well a model predicts some data.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Score {
    /// The mean loss of the scored tokens, in nats.
    pub loss: f64,
    /// How many tokens were scored.
    pub tokens: u64,
    /// Which split they are, unless they are all of one file.
    pub split: Option<String>,
    /// What the user should know, such as skipped examples or a device's fallback.
    pub notices: Vec<String>,
}

impl Score {
    /// `e` to the power of the loss.
    pub fn perplexity(&self) -> f64 {
        self.loss.exp()
    }
}

/// Scores one split of `data`. `progress` hears the micro-batches done and their total.
pub fn evaluate(
    subject: &Subject,
    device: &dyn Device,
    data: &Path,
    options: &EvalOptions,
    progress: &mut dyn FnMut(usize, usize),
) -> Result<Score> {
    let mut model = subject.model.clone().merged();
    let subject = subject.clone().with_template(&options.data)?;
    let reading = ReadOptions {
        text_field: options.text_field.as_deref(),
        train_on_prompts: options.train_on_prompts,
        ..subject.reading(&options.data)
    };
    let dataset = Dataset::open_split(data, &reading)?;
    let seq = options.seq.unwrap_or_else(|| default_seq(&model, Some(&dataset)));
    model.config().check_length(seq)?;
    let (rows, warnings) = dataset.all_rows(seq)?;
    let batch = options.batch.unwrap_or(default_batch(seq)).min(rows.len());
    check_shape(batch, seq)?;

    let workload = Workload { batch, seq, optimizer: None, recompute: false };
    // Calibration reads the weights, so the check comes first, with stand-ins for its scales.
    let planned =
        model.clone().with_int8(options.quantize.map(|_| Scales::nominal(model.config())));
    memory::check_scoring(device, &planned, &workload)?;

    let mut report = None;
    if options.quantize.is_some() {
        let mut unsplit = options.data.clone();
        unsplit.split = None;
        let read = |path| Dataset::open(path, None, &ReadOptions { data: &unsplit, ..reading });
        let other = options.calibration.as_deref().map(read).transpose()?;
        model.scales.take_if(|_| other.is_some());
        let (rounded, text) = quantized(model, || match &other {
            Some(dataset) => Calibration::from_rows(&dataset.all_rows(seq)?.0, seq),
            None => Calibration::from_rows(&rows, seq),
        })?;
        (model, report) = (rounded, Some(text));
    }
    let program = model.program()?;
    let mut executable = device.load(&program, &workload, &model.weights(&program))?;
    let (loss, tokens) = score(&rows, batch, 0, &mut *executable, &mut Alone, progress)?;
    if !loss.is_finite() {
        return Err(step::not_finite("loss", loss, false));
    }
    let notices =
        [dataset.warnings(), &warnings, report.as_slice(), &executable.take_notices()].concat();
    Ok(Score { loss, tokens, split: dataset.split_name, notices })
}

/// The mean loss and the tokens of at most `limit` evenly spaced micro-batches; 0 is no limit.
pub(crate) fn score(
    rows: &Rows,
    batch: usize,
    limit: usize,
    executable: &mut dyn Executable,
    ranks: &mut dyn Ranks,
    progress: &mut dyn FnMut(usize, usize),
) -> Result<(f64, u64)> {
    let all = rows.steps_per_epoch(batch);
    let count = if limit == 0 { all } else { all.min(limit as u64) };
    let (mut loss, mut tokens) = (0.0, 0);
    for index in ranks.share(count as usize) {
        let spaced = u128::from(all) * index as u128 / u128::from(count);
        let micro_batch = rows.micro_batch(spaced as u64, 1, 0, batch)?;
        loss += executable.evaluate(&micro_batch)?;
        tokens += micro_batch.trained_tokens();
        progress(index + 1, count as usize);
    }
    let mut sums = [loss, tokens as f64];
    ranks.sum(&mut sums)?;
    Ok((sums[0] / sums[1], sums[1] as u64))
}
