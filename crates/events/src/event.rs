//! The events and their JSON form.
//!
//! Each struct can gain fields, so other crates make one with `default()` and assign to it.

use std::collections::BTreeMap;
use std::time::{SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Deserializer, Serialize};

/// The version of the format. It rises only for a change that an older reader would misread.
pub const FORMAT_VERSION: u32 = 1;

/// Something that happened in a run. In JSON, the field `event` names the variant.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Event {
    /// The first event of a new run.
    Start(Start),
    /// The first event of a resumed run. It cancels what was recorded after [`Start::step`].
    Resume(Start),
    /// Progress in scoring the data with a reference or a teacher. It comes before the start, and is
    /// not recorded.
    Scoring(Scoring),
    /// One optimizer update.
    Step(Step),
    /// The loss on held-out data.
    #[serde(rename = "eval")]
    Evaluation(Evaluation),
    /// Text that the model generated.
    Sample(Sample),
    /// The run was saved.
    Checkpoint(Checkpoint),
    /// Something that the user should know.
    Notice(Notice),
    /// The last event, with the result.
    End(End),
    /// An event from a later release. This release never writes it.
    #[serde(other)]
    Unknown,
}

impl Event {
    /// One line of JSON, with no line break. A number that is not finite becomes `null`.
    pub fn to_json(&self) -> String {
        crate::printable_json(self)
    }
}

/// What a run is, as it starts or resumes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Start {
    /// The version of the event format.
    pub version: u32,
    /// The release of anetrain that wrote it.
    pub anetrain: String,
    /// Seconds since 1970, UTC.
    pub time: f64,
    /// The steps already done: 0, or the checkpoint's step on a resume.
    pub step: u64,
    /// The step at which the run will finish.
    pub total_steps: u64,
    /// The model, as the user named it.
    pub model: String,
    /// The number of values in all of its parameters.
    pub parameters: u64,
    /// How many of those train.
    pub trained_parameters: u64,
    /// The device, such as `cpu`, `ane` or `sim:m1`.
    pub device: String,
    /// Whether the device is a simulator, whose times are not the hardware's.
    pub simulated: bool,
    /// The number of processes that share the work.
    pub ranks: usize,
    /// The run's settings by name, with defaults filled in.
    pub settings: serde_json::Map<String, serde_json::Value>,
    /// Where each part of the work runs.
    pub placement: Vec<Placement>,
    /// How the data was understood.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub data: Option<DataSummary>,
}

impl Default for Start {
    /// Fills in both versions and the time.
    fn default() -> Self {
        Self {
            version: FORMAT_VERSION,
            anetrain: env!("CARGO_PKG_VERSION").into(),
            time: SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64(),
            step: 0,
            total_steps: 0,
            model: String::new(),
            parameters: 0,
            trained_parameters: 0,
            device: String::new(),
            simulated: false,
            ranks: 1,
            settings: serde_json::Map::new(),
            placement: Vec::new(),
            data: None,
        }
    }
}

/// How a run understood its data.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct DataSummary {
    /// In words, such as `Alpaca` or `plain text`.
    pub layout: String,
    /// Which chat template the examples are in, if they are in one.
    pub template: Option<String>,
    /// What the next two count: `examples`, or `windows` of a stream.
    pub unit: String,
    /// How many train.
    pub train: u64,
    /// How many are held out.
    pub held_out: u64,
    /// One of them, shortened, with what trains in `⟦brackets⟧`. It may hold any character.
    pub example: Option<String>,
}

/// One part of a micro-batch, and where it runs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Placement {
    /// Such as `attention_backward`.
    pub name: String,
    /// `ane`, `cpu` or `gpu`.
    pub unit: String,
    /// How many times it runs in a micro-batch.
    pub calls: usize,
    /// Multiplies and adds over all of those calls.
    pub flops: u64,
}

/// How far a run has come in scoring its data with a model that does not train.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Scoring {
    /// `reference` or `teacher`.
    pub model: String,
    /// The rows that have their scores.
    pub done: u64,
    /// The rows that the run needs.
    pub total: u64,
    /// In the first, what the user should know before the wait. Each comes again as a notice after the start.
    pub notices: Vec<String>,
}

/// What shows whether an objective other than next-token loss works. Each has only its own.
///
/// An answer's reward is beta times its log-probability less the reference's. In ORPO it is beta times
/// the mean log-probability of its tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Metrics {
    /// The number of pairs, or of labelled answers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub examples: Option<u64>,
    /// The mean reward of the better or good answers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub chosen_reward: Option<f64>,
    /// That of the worse or bad ones.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rejected_reward: Option<f64>,
    /// The first of those less the second.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub margin: Option<f64>,
    /// The share of pairs whose better answer has the higher reward. In KTO, the share of answers whose
    /// reward is on their label's side of beta times `kl`. A tie counts as wrong.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub accuracy: Option<f64>,
    /// KTO's estimate of how far the model is from the reference, in nats an answer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kl: Option<f64>,
    /// In distillation, the share of tokens at which the student's first choice among the teacher's
    /// likeliest is the teacher's own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agreement: Option<f64>,
}

/// One optimizer update.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Step {
    /// Counts from 1.
    pub step: u64,
    /// The objective's loss before the update. By default it is the mean of the trained tokens, in nats.
    #[serde(deserialize_with = "number_or_null")]
    pub loss: f64,
    /// The objective's other figures. In JSON they stand beside the rest.
    #[serde(flatten)]
    pub metrics: Metrics,
    /// The norm of all gradients together, before clipping.
    #[serde(deserialize_with = "number_or_null")]
    pub grad_norm: f64,
    /// The learning rate.
    pub lr: f64,
    /// The tokens that this step trained on, over all ranks.
    pub tokens: u64,
    /// The tokens that it read, which are those and the prompts, without padding.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub input_tokens: Option<u64>,
    /// How long the step took, in milliseconds.
    pub ms: f64,
    /// The factor on fp16 gradients, on a device that needs one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub loss_scale: Option<f64>,
    /// In a process's first step on a Neural Engine, the worst relative error of the calls that were
    /// repeated on the CPU.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub self_check_error: Option<f64>,
    /// Milliseconds by phase, such as `forward` or `optimizer`. They do not overlap.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub phase_ms: BTreeMap<String, f64>,
    /// The most memory that the process has had resident, in bytes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory_bytes: Option<u64>,
    /// On a Mac, the most bytes that the Neural Engine has held for the process.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub neural_memory_bytes: Option<u64>,
    /// The machine's power, where it has counters.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub power: Option<Power>,
    /// The new placement, if a program moved to another unit in this step.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub placement: Option<Vec<Placement>>,
}

/// Power over a recent interval. A counter that is missing or stuck at zero is `None`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Power {
    /// The Neural Engine's watts.
    pub ane_watts: Option<f64>,
    /// The CPU's watts.
    pub cpu_watts: Option<f64>,
    /// The GPU's watts.
    pub gpu_watts: Option<f64>,
    /// The energy of those three for each trained token.
    pub joules_per_token: Option<f64>,
}

/// The loss on held-out data.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Evaluation {
    /// The steps done; 0 before any training.
    pub step: u64,
    /// The objective's loss, as in [`Step::loss`].
    #[serde(deserialize_with = "number_or_null")]
    pub loss: f64,
    /// Its other figures.
    #[serde(flatten)]
    pub metrics: Metrics,
    /// How many tokens were scored.
    pub tokens: u64,
    /// Whether this is the run's lowest so far.
    #[serde(default)]
    pub best: bool,
}

/// Text that the model generated.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Sample {
    /// The steps done.
    pub step: u64,
    /// What the model was given.
    pub prompt: String,
    /// What it added. It may hold any character.
    pub text: String,
}

/// A save that is whole on disk.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Checkpoint {
    /// The steps done.
    pub step: u64,
    /// The folder that holds the weights.
    pub path: String,
}

/// Something that the user should know, such as a fallback or skipped data.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Notice {
    /// A sentence or two.
    pub message: String,
}

impl Notice {
    /// A notice that says `message`.
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into() }
    }
}

/// The result of a run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct End {
    /// Why it stopped.
    pub outcome: Outcome,
    /// The steps done.
    pub step: u64,
    /// The last step's training loss.
    pub loss: Option<f64>,
    /// The latest held-out loss.
    pub val_loss: Option<f64>,
    /// The lowest held-out loss.
    pub best_val_loss: Option<f64>,
    /// The step that had it.
    pub best_step: Option<u64>,
    /// Whether the run finished before its last step, as the held-out loss no longer fell.
    pub stopped_early: bool,
    /// Seconds since the latest start or resume.
    pub seconds: f64,
    /// The folder that holds the latest weights, if any were saved.
    pub path: Option<String>,
    /// The folder that holds the weights with the lowest held-out loss.
    pub best_path: Option<String>,
    /// What went wrong, if the run failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

/// Why a run stopped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Outcome {
    /// It took all of its steps, or stopped early for want of a new best.
    #[default]
    Finished,
    /// It was asked to stop, and saved.
    Interrupted,
    /// It met an error.
    Failed,
    /// An outcome from a later release. This release never writes it.
    #[serde(other)]
    Unknown,
}

/// JSON has no NaN or infinity, so a loss that diverged was written as `null`.
fn number_or_null<'de, D: Deserializer<'de>>(deserializer: D) -> Result<f64, D::Error> {
    Ok(Option::deserialize(deserializer)?.unwrap_or(f64::NAN))
}
