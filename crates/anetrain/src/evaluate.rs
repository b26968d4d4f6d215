//! Scoring data: a run's held-out rows, or all of a data set.

use std::path::{Path, PathBuf};

use anetrain_data::{DataOptions, Dataset, Feedback, ReadOptions};
use anetrain_events::Metrics;
use anetrain_ir::Workload;
use anetrain_models::Scales;

use crate::int8::{Calibration, quantized};
use crate::objective::{Measured, Work, preferences};
use crate::options::{check_shape, default_batch, default_seq, positive};
use crate::session::check_finite;
use crate::{Device, Error, Model, Objective, Quantization, Ranks, Result, memory};

/// How to score data. Start from `EvalOptions::default()`.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(about = None, long_about = None)]
#[non_exhaustive]
pub struct EvalOptions {
    /// Tokens in a row [default: 256, or enough for the longest example up to 2048].
    #[arg(long, value_name = "S", value_parser = positive::<usize>)]
    pub seq: Option<usize>,
    /// Rows in a micro-batch [default: 4, or fewer so that it has at most 1024 tokens].
    #[arg(long, value_name = "B", value_parser = positive::<usize>)]
    pub batch: Option<usize>,
    /// For exact match (--generate), the most tokens in an answer [default: twice the data's
    /// longest, and room to reason].
    #[arg(long, value_name = "N", value_parser = positive::<usize>)]
    pub max_tokens: Option<usize>,
    /// Which rows are read, and how each becomes an example.
    #[command(flatten)]
    pub data: DataOptions,
    /// The column or key of each plain text.
    #[arg(long, value_name = "NAME", conflicts_with = "prompt_field", help_heading = "Data")]
    pub text_field: Option<String>,
    /// Score prompts and users' turns too, not only answers.
    #[arg(long, help_heading = "Data")]
    pub train_on_prompts: bool,
    /// dpo or orpo reads pairs, and kto labelled answers. The loss is then that of the good answers, and
    /// the answers are ranked by their tokens' mean log-probability [default: sft].
    #[arg(long, value_name = "NAME", help_heading = "Data")]
    pub objective: Option<Objective>,
    /// int8: round the linears' weights and activations, as the int8 Core ML export does.
    #[arg(long, value_name = "TYPE")]
    pub quantize: Option<Quantization>,
    /// The data to calibrate int8 scales on [default: none if the model was trained with scales,
    /// else the data that is scored].
    #[arg(long, value_name = "P", requires = "quantize")]
    pub calibration: Option<PathBuf>,
}

/// How well a model predicts some data.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Score {
    /// The mean loss of the scored tokens, in nats.
    pub loss: f64,
    /// How many tokens were scored.
    pub tokens: u64,
    /// For preference data, how the model ranks the answers. Each one's reward is the mean
    /// log-probability of its tokens.
    pub metrics: Metrics,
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

impl Model {
    /// Scores the file `data`, or one split of a folder or data set.
    pub fn evaluate(
        &self,
        device: &Device,
        data: impl AsRef<Path>,
        options: &EvalOptions,
    ) -> Result<Score> {
        self.evaluate_with_progress(device, data.as_ref(), options, &mut |_, _| ())
    }

    /// The same. `progress` hears the micro-batches done and their total.
    pub fn evaluate_with_progress(
        &self,
        device: &Device,
        data: &Path,
        options: &EvalOptions,
        progress: &mut dyn FnMut(usize, usize),
    ) -> Result<Score> {
        let mut model = match options.quantize {
            Some(_) => self.stored.clone().merged(),
            None => self.for_inference(device)?,
        };
        let device = &*device.inner;
        let reader = self.clone().with_template(&options.data)?;
        let mut reading = reader.reading(&options.data, options.text_field.as_deref());
        reading.train_on_prompts = options.train_on_prompts;
        reading.feedback = options.objective.unwrap_or_default().feedback();
        let dataset = Dataset::open_split(data, &reading)?;
        let seq = options.seq.unwrap_or_else(|| default_seq(&model, Some(&dataset)));
        model = model.for_length(seq);
        let (rows, warnings) = dataset.all_rows(seq)?;
        let seq = rows.row_tokens();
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
            let read = |path| {
                Dataset::open(
                    path,
                    None,
                    &ReadOptions { data: &unsplit, feedback: Feedback::None, ..reading },
                )
            };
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
        let work = Work::held_out(&rows, batch, 0, &Ranks::alone());
        let Measured { loss, tokens, metrics } = match rows.feedback() {
            Feedback::None => work.mean_loss(&mut *executable, &mut Ranks::alone(), progress)?,
            Feedback::Pairs | Feedback::Labels => {
                preferences::rank(&work, &mut *executable, progress)?
            }
        };
        if tokens == 0 {
            return Err(Error::data("the data has no good answer to score"));
        }
        check_finite("loss", loss, 0)?;
        let notices =
            [dataset.warnings(), &warnings, report.as_slice(), &executable.take_notices()].concat();
        Ok(Score { loss, tokens, metrics, split: dataset.split_name, notices })
    }
}
