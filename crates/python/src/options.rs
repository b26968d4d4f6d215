//! The keywords of each call, which are the flags of its command.

use std::path::PathBuf;

use anetrain::cli::keywords;
use anetrain::cli::options::{BaseArgs, DeviceArgs, TrainingArgs, thread_count};
use anetrain::{DataOptions, EvalOptions, ExportOptions, Format, GenerateOptions};
use pyo3::PyResult;

use crate::exception;

/// `keywords` is a JSON object, and `name` is that of the Python function.
pub fn parse<T: clap::Args>(name: &'static str, keywords: &str) -> PyResult<T> {
    let keywords = serde_json::from_str(keywords).map_err(|cause| cause.to_string());
    keywords.and_then(|it| keywords::parse(name, &it)).map_err(|cause| exception("Options", &cause))
}

#[derive(clap::Args)]
pub struct Common {
    #[arg(long, value_parser = thread_count)]
    pub threads: Option<usize>,
    #[arg(long)]
    pub seed: Option<u64>,
}

#[derive(clap::Args)]
pub struct Load {
    #[arg(long)]
    pub tokenizer: Option<PathBuf>,
    #[arg(long)]
    pub seed: Option<u64>,
}

#[derive(clap::Args)]
pub struct Train {
    #[arg(long)]
    pub resume: bool,
    #[arg(long, requires = "resume")]
    pub accept_changes: bool,
    #[command(flatten)]
    pub training: TrainingArgs,
    #[command(flatten)]
    pub common: Common,
}

#[derive(clap::Args)]
#[command(mut_arg("max_tokens", |arg| arg.requires("generate")))]
pub struct Evaluate {
    #[arg(long, conflicts_with = "quantize")]
    pub generate: bool,
    #[command(flatten)]
    pub options: EvalOptions,
    #[command(flatten)]
    pub base: BaseArgs,
    #[command(flatten)]
    pub device: DeviceArgs,
    #[command(flatten)]
    pub common: Common,
}

#[derive(clap::Args)]
pub struct Generate {
    #[command(flatten)]
    pub sampling: Sample,
    #[command(flatten)]
    pub reading: DataOptions,
    #[arg(long, conflicts_with = "prompt_field")]
    pub text_field: Option<String>,
    #[command(flatten)]
    pub base: BaseArgs,
    #[command(flatten)]
    pub device: DeviceArgs,
    #[arg(long, value_parser = thread_count)]
    pub threads: Option<usize>,
}

#[derive(clap::Args)]
pub struct Sample {
    #[command(flatten)]
    options: GenerateOptions,
    #[arg(long)]
    pub seed: Option<u64>,
}

impl Sample {
    pub fn options(&self, caller: &crate::worker::Caller<'_>) -> GenerateOptions {
        let mut options = self.options.clone();
        (options.seed, options.stop) = (self.seed.unwrap_or(0), Some(caller.stop.clone()));
        options
    }
}

#[derive(clap::Args)]
pub struct Export {
    #[arg(long)]
    pub format: Format,
    #[command(flatten)]
    pub options: ExportOptions,
    #[command(flatten)]
    pub base: BaseArgs,
    #[command(flatten)]
    pub common: Common,
}
