//! The defaults that follow from the model and the data. `docs/training.md` has the measurements.

use anetrain_data::{Dataset, Rows};
use anetrain_formats::StoredModel;
use anetrain_ir::Program;

use super::table::{Settings, TrainOptions};
use super::values::Optimizer;
use crate::Objective;

/// TRL's, for all three objectives that have one.
pub(super) const BETA: f64 = 0.1;
/// Each costs 8 bytes on disk for every token that trains.
pub(super) const TEACHER_TOP_K: usize = 32;
const DEFAULT_SEQ: usize = 256;
/// Long examples raise the default row length up to this.
const LONGEST_DEFAULT_SEQ: usize = 2048;
/// The default micro-batch has at most this many rows and, beyond one row, this many tokens.
const DEFAULT_ROWS: usize = 4;
const DEFAULT_TOKENS: usize = 1024;
/// A model needs about this many updates to learn a task, however few examples show it. Small data
/// gets them from smaller batches first, which cost nothing, and then from more epochs.
const ENOUGH_UPDATES: u64 = 90;
/// Few short examples would fill only a few rows, so the default row is halved until there are this
/// many, or until it is this short.
const ENOUGH_ROWS: usize = 30;
const SHORTEST_DEFAULT_SEQ: usize = 32;
/// Further passes over the same examples would only have the model learn them by heart. A trained
/// model does so much sooner with free text: prose, or answers that are this long on average.
const MOST_EPOCHS: u64 = 10;
const MOST_EPOCHS_OF_FREE_TEXT: u64 = 2;
const FREE_TEXT_TOKENS: u64 = 64;
/// An evaluation may always cost this much: a few seconds on a laptop's CPU.
const EVALUATION_FLOPS: f64 = 1e12;
/// Beyond that, it may cost this share of the training between two evaluations.
const EVALUATION_SHARE: f64 = 0.05;

impl Settings {
    /// Halves the default row if the data fills too few, and says whether it did.
    pub(crate) fn shorten_rows(
        &mut self,
        options: &TrainOptions,
        rows: usize,
        data: &Dataset,
    ) -> bool {
        let is_free =
            options.seq.is_none() && options.steps.is_none() && !data.corpora()[0].is_stream();
        let fits = || self.seq / 2 >= longest_example(Some(data)).max(SHORTEST_DEFAULT_SEQ);
        let shortens = is_free && rows < ENOUGH_ROWS && fits();
        if shortens {
            self.seq /= 2;
        }
        shortens
    }

    pub(super) fn count_steps(&mut self, rows: usize) {
        if let Some(epochs) = self.epochs {
            self.steps = epochs.saturating_mul(rows.div_ceil(self.batch * self.accum) as u64);
        }
    }

    pub(crate) fn fit_warmup(&mut self, options: &TrainOptions) {
        self.warmup = options.warmup.unwrap_or((self.steps / 10).min(200));
    }

    /// Fills in the defaults that follow from the training rows.
    pub(crate) fn fit_to_rows(
        &mut self,
        options: &TrainOptions,
        train: &Rows,
        model: &StoredModel,
        program: &Program,
    ) {
        let rows = train.len();
        self.count_steps(rows);
        if options.steps.is_none() {
            while options.batch.is_none() && self.batch > 1 && self.steps < ENOUGH_UPDATES {
                self.batch /= 2;
                self.count_steps(rows);
            }
            if options.epochs.is_none() {
                let is_long =
                    |examples| train.trained_tokens() > FREE_TEXT_TOKENS * examples as u64;
                let memorises = !model.is_random() && train.examples().is_none_or(is_long);
                let most = if memorises { MOST_EPOCHS_OF_FREE_TEXT } else { MOST_EPOCHS };
                self.epochs = Some(ENOUGH_UPDATES.div_ceil(self.steps).min(most));
                self.count_steps(rows);
            }
        }
        self.fit_warmup(options);
        let tenth = (self.steps / 10).clamp(50, 500).next_multiple_of(50);
        self.eval_every = options.eval_every.unwrap_or(if self.steps < 200 { 20 } else { tenth });

        // A forward pass is about a third of a micro-batch's work.
        let forward = program.training_flops(self.batch, self.row_tokens()) as f64 / 3.0;
        let interval = if self.eval_every == 0 { self.steps } else { self.eval_every };
        let between = 3.0 * self.accum as f64 * interval.min(self.steps) as f64;
        let affordable = (EVALUATION_FLOPS / forward).max(EVALUATION_SHARE * between).max(4.0);
        self.eval_batches = options.eval_batches.unwrap_or(affordable as usize);
    }
}

/// Long enough for every example, within reason.
pub(crate) fn default_seq(model: &StoredModel, data: Option<&Dataset>) -> usize {
    let enough = longest_example(data).next_multiple_of(64);
    enough.clamp(DEFAULT_SEQ, LONGEST_DEFAULT_SEQ).min(model.config().context)
}

/// The most inputs that an example has, or one side of a pair.
fn longest_example(data: Option<&Dataset>) -> usize {
    let corpora = data.into_iter().flat_map(Dataset::corpora).filter(|corpus| !corpus.is_stream());
    let lengths =
        corpora.flat_map(|corpus| corpus.sequences()).map(|(range, _)| range.end - range.start);
    lengths.max().unwrap_or(0).saturating_sub(1) as usize
}

pub(crate) fn default_batch(seq: usize) -> usize {
    (DEFAULT_TOKENS / seq.max(1)).clamp(1, DEFAULT_ROWS)
}

pub(super) fn default_lr(
    model: &StoredModel,
    lora: bool,
    optimizer: Optimizer,
    objective: Objective,
) -> f64 {
    // Nothing but the reference holds DPO and KTO to fluent text, so a trained model takes smaller steps.
    let divisor = if objective.has_reference() && !model.is_random() { 5.0 } else { 1.0 };
    // Rounded, so that it reads well.
    (imitation_lr(model, lora, optimizer) / divisor * 1e9).round() / 1e9
}

fn imitation_lr(model: &StoredModel, lora: bool, optimizer: Optimizer) -> f64 {
    match (optimizer, lora, model.is_random()) {
        // Muon's updates are smaller than the first ones of AdamW, and it bears larger steps.
        (Optimizer::Muon, false, true) => 4.0 * imitation_lr(model, lora, Optimizer::AdamW),
        (Optimizer::Muon, ..) => 2.0 * imitation_lr(model, lora, Optimizer::AdamW),
        // Adam's best rate falls as a model widens: 3e-3 at 128 channels, and 5e-4 at 768.
        (Optimizer::AdamW, false, true) => {
            (384e3 / model.config().width.max(128) as f64).round() / 1e6
        }
        // An adapter's rate falls likewise: 1e-3 up to 600 channels, and the usual 2e-4 from 3,000.
        (Optimizer::AdamW, true, _) => {
            (600e3 / model.config().width as f64).round().clamp(200.0, 1000.0) / 1e6
        }
        (Optimizer::AdamW, false, false) => 5e-5,
        (Optimizer::Sgd, true, _) => 0.05,
        (Optimizer::Sgd, false, true) => 0.1,
        (Optimizer::Sgd, false, false) => 0.005,
    }
}
