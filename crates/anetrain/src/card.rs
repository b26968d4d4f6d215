//! The model card of an exported folder: its base, its settings and its scores.
//!
//! A card is made to be published, so it holds no path, no row of data and no text that the user wrote.

use std::fmt::Write;
use std::path::Path;
use std::time::UNIX_EPOCH;

use anetrain_disk::is_plain_name;
use anetrain_events::{History, Reader};
use serde_json::Value;

use crate::store::layout::{self, BEST};
use crate::store::record::Record;
use crate::{Format, Model};

/// The most runs that are followed back, each to the one that it started from.
const MOST_RUNS: usize = 16;
/// The settings that bear on the weights, and are numbers or fixed names.
const SETTINGS: [&str; 25] = [
    "objective",
    "steps",
    "epochs",
    "seq",
    "batch",
    "accum",
    "optimizer",
    "lr",
    "warmup",
    "schedule",
    "weight_decay",
    "clip",
    "beta",
    "desirable_weight",
    "undesirable_weight",
    "teacher_top_k",
    "lora_rank",
    "lora_alpha",
    "lora_dropout",
    "lora_targets",
    "qat",
    "base_dtype",
    "train_on_prompts",
    "shuffle",
    "seed",
];

/// One of the runs that made the weights.
struct Stage {
    record: Record,
    history: History,
    /// Whether the weights are its best, and not its latest.
    is_best: bool,
}

impl Stage {
    /// The run whose weights were at `path` at a `time`. `None` if it has trained on since then, or if another
    /// has taken its place: its record would be about other weights.
    fn of(path: &Path, time: f64) -> Option<Self> {
        let folder = if layout::is_saved_by_a_run(path) { path.parent()? } else { path };
        let record = Record::read(folder).ok().filter(|_| path.is_absolute())?;
        let history = Reader::open(folder).ok()?.into_history();
        let ended =
            history.start.as_ref()?.time + history.end.as_ref().map_or(0.0, |end| end.seconds);
        (ended <= time).then(|| Self {
            record,
            history,
            is_best: folder != path && path.ends_with(BEST),
        })
    }

    /// The run that this one started from.
    fn earlier(&self) -> Option<Self> {
        Self::of(self.record.origin.model.as_ref(), self.history.start.as_ref()?.time)
    }

    fn step(&self) -> Option<u64> {
        match self.is_best {
            true => self.history.best().map(|best| best.step),
            false => self.history.checkpoint.as_ref().map(|checkpoint| checkpoint.step),
        }
    }

    fn describe(&self, card: &mut String) -> std::fmt::Result {
        let Record { origin, settings, .. } = &self.record;
        let data = hub_id(&origin.data).map_or("local data".into(), |id| format!("`{id}`"));
        write!(card, "It trained on {data}")?;
        if let Some(summary) = self.history.start.as_ref().and_then(|start| start.data.as_ref()) {
            write!(
                card,
                ": {} {}, with {} more held out",
                summary.train,
                plain(&summary.unit),
                summary.held_out
            )?;
        }
        card.push('.');
        origin
            .teacher
            .iter()
            .try_for_each(|teacher| write!(card, " Its teacher was {}.", name_of(teacher)))?;
        self.step()
            .iter()
            .try_for_each(|step| write!(card, " The weights are those of step {step}."))?;

        card.push_str("\n\n| Setting | Value |\n| --- | --- |\n");
        let given = settings.by_name();
        for (name, value) in SETTINGS.iter().filter_map(|name| Some((name, given.get(*name)?))) {
            let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            let items: Vec<String> =
                items.iter().map(|it| it.as_str().map_or(it.to_string(), plain)).collect();
            writeln!(card, "| `{name}` | {} |", items.join(", "))?;
        }
        self.scores(card)
    }

    fn scores(&self, card: &mut String) -> std::fmt::Result {
        let evaluations = &self.history.evaluations;
        let own = evaluations.iter().rfind(|it| Some(it.step) <= self.step());
        let Some((first, own)) = evaluations.first().zip(own) else {
            return writeln!(card, "\nThe run recorded no score on held-out data.");
        };
        let figures = [first, own].map(|it| serde_json::json!(it));
        writeln!(
            card,
            "\n| On held-out data | At step {} | At step {} |\n| --- | --- | --- |",
            first.step, own.step
        )?;
        for name in ["loss", "margin", "accuracy", "agreement"] {
            if let [Some(before), Some(after)] =
                figures.each_ref().map(|it| it.get(name).and_then(Value::as_f64))
            {
                writeln!(card, "| {name} | {before:.4} | {after:.4} |")?;
            }
        }
        Ok(())
    }
}

/// The text of `README.md`. `is_adapter` says whether the folder holds an adapter alone.
pub fn model_card(model: &Model, format: Format, is_adapter: bool) -> String {
    let opened = model.opened.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
    let last = Stage::of(model.source.0.as_ref(), opened);
    let stages: Vec<Stage> = std::iter::successors(last, Stage::earlier).take(MOST_RUNS).collect();
    let own_base = model.stored.reference.as_deref();
    // An adapter is of use only on the very weights that it was trained on.
    let base = match stages.last() {
        _ if is_adapter => own_base.unwrap_or("base"),
        Some(first) => &first.record.origin.model,
        None => own_base.unwrap_or(&model.source.0),
    };
    let mut card = String::new();
    let written = front_matter(&mut card, format, base, &stages)
        .and_then(|()| body(&mut card, format, is_adapter, base, &stages));
    written.expect("a string takes any text");
    card
}

fn front_matter(
    card: &mut String,
    format: Format,
    base: &str,
    stages: &[Stage],
) -> std::fmt::Result {
    let library = match format {
        Format::Peft => "peft",
        Format::Mlx => "mlx",
        _ => "transformers",
    };
    writeln!(card, "---\nlibrary_name: {library}\npipeline_tag: text-generation")?;
    hub_id(base).iter().try_for_each(|id| writeln!(card, "base_model: {id}"))?;
    let mut datasets: Vec<&str> =
        stages.iter().filter_map(|it| hub_id(&it.record.origin.data)).collect();
    datasets.dedup();
    if !datasets.is_empty() {
        writeln!(card, "datasets: [{}]", datasets.join(", "))?;
    }
    writeln!(card, "tags: [anetrain]\n---\n")
}

fn body(
    card: &mut String,
    format: Format,
    is_adapter: bool,
    base: &str,
    stages: &[Stage],
) -> std::fmt::Result {
    let what = if is_adapter { "A LoRA adapter" } else { "A model" };
    let made = if stages.is_empty() { "exported" } else { "trained" };
    let (name, version) = (name_of(base), env!("CARGO_PKG_VERSION"));
    writeln!(
        card,
        "# {what} from {name}\n\nIt was {made} with anetrain {version}. Any licence of its base and its data still applies."
    )?;
    let usage = match (format, is_adapter) {
        (Format::Mlx, false) => "```sh\nmlx_lm.generate --model FOLDER_OR_ID --prompt Hello\n```",
        (Format::Mlx, true) => {
            "```sh\nmlx_lm.generate --model BASE --adapter-path FOLDER --prompt Hello\n```"
        }
        (_, true) => {
            "```python\nfrom peft import AutoPeftModelForCausalLM\n\nmodel = AutoPeftModelForCausalLM.from_pretrained(\"FOLDER_OR_ID\")\n```"
        }
        (_, false) => {
            "```python\nfrom transformers import pipeline\n\ngenerate = pipeline(\"text-generation\", model=\"FOLDER_OR_ID\")\n```"
        }
    };
    writeln!(card, "\n{usage}")?;
    for (index, stage) in stages.iter().rev().enumerate() {
        let number =
            if stages.len() > 1 { format!(", stage {}", index + 1) } else { String::new() };
        writeln!(card, "\n## Training{number}\n")?;
        stage.describe(card)?;
    }
    if !stages.is_empty() {
        writeln!(card, "\nAny scores are from training, before this export rounded the weights.")?;
    }
    Ok(())
}

/// `owner/name`, without its revision. A local path is always recorded as an absolute one.
fn hub_id(name: &str) -> Option<&str> {
    let id = name.split('@').next()?;
    id.split_once('/')
        .filter(|(owner, name)| is_plain_name(owner) && is_plain_name(name))
        .map(|_| id)
}

fn name_of(model: &str) -> String {
    match anetrain_models::preset(model) {
        Some(_) => format!("random weights, in the shape of `{model}`"),
        None if hub_id(model).is_some() => format!("`{}`", plain(model)),
        None => format!(
            "the local `{}`",
            plain(&Path::new(model).file_name().unwrap_or_default().to_string_lossy())
        ),
    }
}

/// Without anything that Markdown or HTML would obey.
fn plain(text: &str) -> String {
    text.chars().filter(|&c| c.is_alphanumeric() || " ._-/@".contains(c)).collect()
}
