//! Which of a run's settings a resume may change.

use anetrain_models::Lora;
use serde::Serialize;

use super::{Settings, target_names, with_absolute_template};
use crate::{Error, Result, TrainOptions};

impl Settings {
    /// The saved settings of a run on this many rows, with what may change taken from `options`.
    /// Also lists the changes that bear on the weights.
    pub(crate) fn resumed(
        mut self,
        options: &TrainOptions,
        rows: usize,
        ranks: usize,
    ) -> Result<(Self, Vec<String>)> {
        self.check()?;
        let changes = self.changes(options, ranks)?;
        let mut accepting = self.clone();
        accepting.take_schedule(options, rows);
        let remedy = match accepting.changes(options, ranks)?.is_empty() {
            true if changes.is_empty() || options.accept_changes => None,
            true => Some("add --accept-changes to go on with the new values"),
            false => Some("give the run's folder as --model to train on in a new --out"),
        };
        if let Some(remedy) = remedy {
            return Err(Error(format!(
                "the settings have changed since the run started: {}. Resume without them, or \
                 {remedy}",
                changes.join("; ")
            )));
        }
        self = accepting;
        self.recompute = options.recompute.unwrap_or(self.recompute);
        self.save_every = options.save_every.or(self.save_every);
        self.eval_every = options.eval_every.unwrap_or(self.eval_every);
        self.sample_tokens = options.sample_tokens.unwrap_or(self.sample_tokens);
        self.patience = options.patience.or(self.patience);
        // A template may have moved. The hash of the tokens shows whether it is the same.
        self.data.chat_template =
            with_absolute_template(&options.data).chat_template.or(self.data.chat_template);
        self.check()?;
        Ok((self, changes))
    }

    /// Takes the options that say which rows and fields hold the examples.
    pub(crate) fn take_fields(&mut self, options: &TrainOptions) {
        self.text_field = options.text_field.clone().or(self.text_field.take());
        self.data.prompt_field = options.data.prompt_field.clone();
        self.data.completion_field = options.data.completion_field.clone();
        (self.data.split, self.data.subset) =
            (options.data.split.clone(), options.data.subset.clone());
    }

    /// Takes the settings that neither the optimizer's state nor the place in the data depends on.
    fn take_schedule(&mut self, options: &TrainOptions, rows: usize) {
        if let Some(steps) = options.steps.filter(|&steps| steps != self.steps) {
            (self.steps, self.epochs) = (steps, None);
        }
        self.epochs = options.epochs.or(self.epochs);
        self.count_steps(rows);
        self.lr = options.lr.unwrap_or(self.lr);
        self.warmup = options.warmup.unwrap_or(self.warmup);
        self.schedule = options.schedule.unwrap_or(self.schedule);
        self.weight_decay = options.weight_decay.unwrap_or(self.weight_decay);
        self.clip = options.clip.unwrap_or(self.clip);
    }

    fn changes(&self, given: &TrainOptions, ranks: usize) -> Result<Vec<String>> {
        let targets = match given.lora_targets.as_slice() {
            [] => None,
            names => Some(target_names(&Lora::new(1, None, names)?)),
        };
        let accum = given.accum.map(|accum| accum.saturating_mul(ranks));
        let (data, saved) = (given.data.clone(), &self.data);
        let arguments = data.chat_template_kwargs.map(Some);
        let changes = [
            change("--steps", given.steps, &self.steps),
            change("--epochs", given.epochs.map(Some), &self.epochs),
            change("--seq", given.seq, &self.seq),
            change("--batch", given.batch, &self.batch),
            change(if ranks > 1 { "--accum times ranks" } else { "--accum" }, accum, &self.accum),
            change("--optimizer", given.optimizer, &self.optimizer),
            change("--lr", given.lr, &self.lr),
            change("--warmup", given.warmup, &self.warmup),
            change("--schedule", given.schedule, &self.schedule),
            change("--weight-decay", given.weight_decay, &self.weight_decay),
            change("--clip", given.clip, &self.clip),
            change("--seed", given.seed, &self.seed),
            change("--no-shuffle", given.shuffle.map(|shuffle| !shuffle), &!self.shuffle),
            change("--val-fraction", given.val_fraction.map(Some), &self.val_fraction),
            change("--hold-out", given.hold_out, &self.hold_out),
            change("--prompt-field", data.prompt_field.map(Some), &saved.prompt_field),
            change("--completion-field", data.completion_field.map(Some), &saved.completion_field),
            change("--system", data.system.map(Some), &saved.system),
            change("--chat-template-kwargs", arguments, &saved.chat_template_kwargs),
            change("--split", data.split.map(Some), &saved.split),
            change("--subset", data.subset.map(Some), &saved.subset),
            change("--text-field", given.text_field.clone().map(Some), &self.text_field),
            change("--train-on-prompts", given.train_on_prompts, &self.train_on_prompts),
            change("--lora-rank", given.lora_rank.map(Some), &self.lora_rank),
            change("--lora-alpha", given.lora_alpha.map(Some), &self.lora_alpha),
            change("--lora-targets", targets, &self.lora_targets),
            change("--qat", given.qat.map(Some), &self.qat),
            change("--eval-batches", given.eval_batches, &self.eval_batches),
        ];
        Ok(changes.into_iter().flatten().collect())
    }
}

fn change<T: PartialEq + Serialize>(option: &str, given: Option<T>, saved: &T) -> Option<String> {
    let show = |value: &T| match serde_json::to_string(value) {
        Ok(text) if text != "null" => text,
        _ => "not given".into(),
    };
    let given = given.filter(|given| given != saved)?;
    Some(format!("{option} was {} and is now {}", show(saved), show(&given)))
}
