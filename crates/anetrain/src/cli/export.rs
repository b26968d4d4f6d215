//! `anetrain export`.

use std::path::PathBuf;

use anetrain::{ExportOptions, Format};
use serde_json::json;

use super::options::{BaseArgs, ModelArgs, UnusedBatch, UnusedDevice};
use super::{Common, Failure, Outcome, output};

/// Write a model for transformers, PEFT, llama.cpp, mlx-lm, llama2.c or Core ML
#[derive(Debug, clap::Args)]
#[command(
    after_help = "Example:\n  anetrain export --model run --format gguf --dtype int8 --out model.gguf"
)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    base: BaseArgs,
    /// hf, peft, gguf, mlx, llama2c or coreml. An adapter is merged, except into peft or with --adapter
    #[arg(long, value_name = "F")]
    format: Format,
    /// The folder or file to write. It replaces only an earlier export
    #[arg(long, value_name = "P")]
    out: PathBuf,
    #[command(flatten)]
    options: ExportOptions,
    #[command(flatten)]
    _batch: UnusedBatch,
    #[command(flatten)]
    _device: UnusedDevice,
}

pub fn run(args: Args, common: &Common) -> Outcome {
    let model = args.model.load(common, &args.base)?;
    let mut options = args.options;
    if args.format != Format::CoreMl && options.seq.take().is_some() {
        output::notice("--seq has no effect, because only `coreml` has a fixed length.");
    }
    let says_how_to_read = options.text_field.is_some() || options.reading != Default::default();
    if says_how_to_read && options.data.is_none() {
        return Err(Failure::Usage("the options for data need --data; leave them out".into()));
    }
    model.export(args.format, &args.out, &options)?.iter().for_each(output::notice);
    let path = args.out.display().to_string();
    common.show(&json!({ "path": path }), || output::line(format_args!("wrote {path}")));
    Ok(())
}
