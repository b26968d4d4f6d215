//! Options that several commands share, and the parsers of their values.

use std::path::PathBuf;

use anetrain::{
    AneForm, BaseDtype, Device, DeviceKind, DeviceOptions, LoadOptions, Model, Precision,
    TrainOptions, WeightGrads,
};

use super::{Failure, Outcome, output};

/// More than any machine has, and few enough to start.
const MAX_THREADS: usize = 1024;

/// Options that every command takes.
#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Common options")]
pub struct Common {
    /// Print only JSON on stdout, one object a line
    #[arg(long, global = true)]
    pub json: bool,
    /// CPU threads [default: all cores, but for a Mac's efficiency cores]
    #[arg(long, global = true, value_name = "N", value_parser = thread_count)]
    pub threads: Option<usize>,
    /// Seeds random weights, the order of the data, and sampling [default: 0]
    #[arg(long, global = true, value_name = "N")]
    pub seed: Option<u64>,
}

impl Common {
    /// Sizes rayon's global pool, which every device follows.
    pub fn start_threads(&self) -> Outcome {
        if self.threads.is_none() && std::env::var_os("RAYON_NUM_THREADS").is_some() {
            return Ok(());
        }
        let threads = self.threads.unwrap_or_else(anetrain::default_threads);
        rayon::ThreadPoolBuilder::new().num_threads(threads).build_global().map_err(|error| {
            Failure::new(format!("cannot start {threads} threads: {error}; lower --threads"))
        })
    }

    /// Prints a command's result: `json` under `--json`, and else what `print` does.
    pub fn show(&self, json: &impl serde::Serialize, print: impl FnOnce()) {
        if self.json { output::json(json) } else { print() }
    }

    /// How to open a model with `--seed`, and with any `--tokenizer`.
    pub fn load_options(&self, tokenizer: Option<PathBuf>) -> LoadOptions {
        let mut options = LoadOptions::default();
        (options.tokenizer, options.seed) = (tokenizer, self.seed.unwrap_or(0));
        options
    }
}

/// `--seq` and `--batch` where they have no effect, so that a script can give them to any command.
#[derive(Debug, clap::Args)]
pub struct UnusedShape {
    #[arg(long = "seq", hide = true, value_name = "S", value_parser = positive)]
    _seq: Option<usize>,
    #[command(flatten)]
    _batch: UnusedBatch,
}

/// `--batch` where it has no effect.
#[derive(Debug, clap::Args)]
pub struct UnusedBatch {
    #[arg(long = "batch", hide = true, value_name = "B", value_parser = positive)]
    _batch: Option<usize>,
}

/// `--device` where it has no effect.
#[derive(Debug, clap::Args)]
pub struct UnusedDevice {
    #[arg(long = "device", hide = true, value_name = "D")]
    _device: Option<DeviceKind>,
}

/// `--model` and `--tokenizer`.
#[derive(Debug, clap::Args)]
pub struct ModelArgs {
    #[arg(long, value_name = "M", help = MODEL_HELP)]
    pub model: PathBuf,
    #[arg(long, value_name = "T", help = TOKENIZER_HELP)]
    pub tokenizer: Option<PathBuf>,
}

impl ModelArgs {
    /// Opens the model, and tells the user what there is to know about it.
    pub fn load(&self, common: &Common, base: &BaseArgs) -> Outcome<Model> {
        let model = Model::load_with(&self.model, &common.load_options(self.tokenizer.clone()))?;
        let model = model.with_base_dtype(base.base_dtype)?;
        model.notices().iter().for_each(output::notice);
        Ok(model)
    }
}

/// `--base-dtype` where nothing trains.
#[derive(Debug, Default, clap::Args)]
pub struct BaseArgs {
    /// auto, f32, bf16, int8 or int4: how the weights are kept. auto is their file's own type, or the
    /// one that a run trained on
    #[arg(long, value_name = "TYPE", default_value_t)]
    pub base_dtype: BaseDtype,
}

pub const MODEL_HELP: &str = "A Hugging Face or MLX folder or hub id, a run folder, a llama2.c .bin, a \
    maderix/ANE checkpoint, a config.json, or a preset: tiny, stories15m, stories42m, \
    stories110m, smollm2-135m, qwen3-0.6b";

pub const DATA_HELP: &str = "Text, JSON, JSON Lines, CSV, TSV (each also as .gz), Parquet, a .bin \
    of u16 token ids, a file from `tokenize`, a folder of these, a hub data set as owner/name, or \
    `sample` for some built-in stories";

pub const TOKENIZER_HELP: &str =
    "A tokenizer.json, a hub id, a llama2.c tokenizer, or `bytes` [default: the model's own]";

/// `--device`, and how the Neural Engine is used.
#[derive(Debug, clap::Args)]
pub struct DeviceArgs {
    /// auto, ane, cpu, gpu, sim, or sim:m1 to sim:m6 [default: auto, the Neural Engine where it
    /// works and else the CPU]
    #[arg(long, value_name = "D")]
    pub device: Option<DeviceKind>,
    /// f32 or bf16: the operands of the CPU's products, in training, scoring and prefill [default: f32]
    #[arg(long, value_name = "TYPE")]
    pub precision: Option<Precision>,
    /// auto, plain or packed: where the Neural Engine's self-check starts [default: auto]
    #[arg(long, value_name = "FORM")]
    pub ane_form: Option<AneForm>,
    /// Fail rather than move a Neural Engine program to the CPU
    #[arg(long)]
    pub strict: bool,
}

impl DeviceArgs {
    /// Opens the device that was asked for.
    pub fn open(&self) -> Outcome<Device> {
        self.open_as(self.device.unwrap_or_default())
    }

    /// Likewise to generate with.
    pub fn open_to_generate(&self, model: &Model) -> Outcome<Device> {
        let (kind, notice) = self.kind_to_generate(model)?;
        notice.into_iter().for_each(output::notice);
        self.open_as(kind)
    }

    /// The device to generate on, and what to tell the user of it. The Neural Engine would hold a quantised
    /// model in fp16, and so read up to four times the bytes for each token, so `auto` takes the CPU for one.
    pub fn kind_to_generate(
        &self,
        model: &Model,
    ) -> anetrain::Result<(DeviceKind, Option<&'static str>)> {
        Ok(match self.device.unwrap_or_default() {
            DeviceKind::AUTO if model.is_quantized()? => (
                DeviceKind::CPU,
                Some("Using the CPU, which decodes a quantised model without widening it."),
            ),
            kind => (kind, None),
        })
    }

    /// Opens another one, with the same options.
    pub fn open_as(&self, kind: DeviceKind) -> Outcome<Device> {
        open_device(kind, &self.options())
    }

    pub fn options(&self) -> DeviceOptions {
        let mut options = DeviceOptions::default();
        (options.ane_form, options.strict) = (self.ane_form.unwrap_or_default(), self.strict);
        options.precision = self.precision.unwrap_or_default();
        options
    }
}

/// The options of a training run, which `train`, `plan` and `bench train` all take.
#[derive(Debug, clap::Args)]
#[command(about = None, long_about = None)]
pub struct TrainingArgs {
    #[command(flatten)]
    device: DeviceArgs,
    /// auto, ane or cpu: where weight gradients run beside a Neural Engine [default: auto]
    #[arg(long, value_name = "WHERE")]
    weight_grads: Option<WeightGrads>,
    #[command(flatten)]
    options: TrainOptions,
}

impl TrainingArgs {
    pub fn options(&self, seed: Option<u64>) -> TrainOptions {
        TrainOptions { seed, ..self.options.clone() }
    }

    /// The device that was asked for. What the flags leave open is as in `earlier`.
    pub fn device(
        &self,
        earlier: Option<(DeviceKind, DeviceOptions)>,
    ) -> (DeviceKind, DeviceOptions) {
        let (kind, mut options) = earlier.unwrap_or_default();
        options.ane_form = self.device.ane_form.unwrap_or(options.ane_form);
        options.weight_grads = self.weight_grads.unwrap_or(options.weight_grads);
        options.precision = self.device.precision.unwrap_or(options.precision);
        options.strict |= self.device.strict;
        (self.device.device.unwrap_or(kind), options)
    }
}

/// Opens a device, and says so if `auto` had to take the CPU.
pub fn open_device(kind: DeviceKind, options: &DeviceOptions) -> Outcome<Device> {
    let device = Device::with_options(kind, options)?;
    device.notice().into_iter().for_each(output::notice);
    Ok(device)
}

/// Parses a whole number of at least 1.
pub fn positive(text: &str) -> Result<usize, String> {
    text.parse().ok().filter(|&n| n > 0).ok_or_else(|| "give a whole number of at least 1".into())
}

pub fn thread_count(text: &str) -> Result<usize, String> {
    let threads = positive(text).ok().filter(|&n| n <= MAX_THREADS);
    threads.ok_or_else(|| format!("give a whole number from 1 to {MAX_THREADS}"))
}
