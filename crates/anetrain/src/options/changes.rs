//! Which of a run's settings a resume may change.

use anetrain_models::{Config, Lora};
use serde_json::Value;

use super::settings::flag;
use super::table::{OnResume, Settings, TrainOptions};
use crate::{Error, Result};

impl Settings {
    /// The saved settings of a run on this many rows, with what may change taken from `options`.
    /// Also lists the changes that bear on the weights.
    pub fn resumed(
        &self,
        options: &TrainOptions,
        config: &Config,
        rows: usize,
        ranks: usize,
    ) -> Result<(Self, Vec<String>)> {
        let mut resumed = self.clone();
        resumed.take(options, ranks);
        if !options.lora_targets.is_empty() {
            let named =
                Lora::new(1, None, &options.lora_targets, config).map_err(Error::options)?;
            resumed.lora_targets = named.targets;
        }
        let (saved, mut changes, mut is_fixed) = (self.by_name(), Vec::new(), false);
        for (name, now) in &resumed.by_name() {
            if saved.get(name) != Some(now) && on_resume(name) != OnResume::Free {
                changes.push(describe(name, saved.get(name), now, ranks));
                is_fixed |= on_resume(name) == OnResume::Fixed;
            }
        }
        if is_fixed || !changes.is_empty() && !options.accept_changes {
            let remedy = match is_fixed {
                true => "give the run's folder as --model to train on in a new --out",
                false => "add --accept-changes to go on with the new values",
            };
            return Err(Error::run(format!(
                "the settings have changed since the run started: {}. Resume without them, or \
                 {remedy}",
                changes.join("; ")
            )));
        }
        // A new number of steps replaces the epochs that the old one came from.
        resumed.epochs.take_if(|_| resumed.steps != self.steps && options.epochs.is_none());
        resumed.count_steps(rows);
        resumed.check_teacher(options)?;
        resumed.check()?;
        Ok((resumed, changes))
    }

    /// Takes the options that say which rows and fields hold the examples.
    pub fn take_fields(&mut self, options: &TrainOptions) {
        self.text_field = options.text_field.clone().or(self.text_field.take());
        self.data.prompt_field = options.data.prompt_field.clone();
        self.data.completion_field = options.data.completion_field.clone();
        self.data.split = options.data.split.clone();
        self.data.subset = options.data.subset.clone();
    }
}

fn on_resume(name: &str) -> OnResume {
    // A template may have moved. The hash of the tokens shows whether it is the same.
    let unlisted = if name == "chat_template" { OnResume::Free } else { OnResume::Fixed };
    Settings::ON_RESUME.iter().find(|(listed, _)| *listed == name).map_or(unlisted, |entry| entry.1)
}

fn describe(name: &str, saved: Option<&Value>, now: &Value, ranks: usize) -> String {
    let saved = saved.map_or("not given".into(), Value::to_string);
    match name {
        // The flag says the opposite, so its two values are the setting's in the other order.
        "shuffle" => format!("--no-shuffle was {now} and is now {saved}"),
        "accum" if ranks > 1 => format!("--accum times ranks was {saved} and is now {now}"),
        _ => format!("{} was {saved} and is now {now}", flag(name)),
    }
}
