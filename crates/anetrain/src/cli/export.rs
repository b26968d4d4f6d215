//! `anetrain export`.

use std::path::PathBuf;

use anetrain::{Dtype, ExportOptions, Format};
use serde_json::json;

use super::data_options::DataArgs;
use super::options::{ModelArgs, UnusedBatch, UnusedDevice, positive};
use super::{Common, Failure, Outcome, output};

/// Write a model for transformers, PEFT, llama.cpp, llama2.c or Core ML
#[derive(Debug, clap::Args)]
#[command(
    after_help = "Example:\n  anetrain export --model run --format gguf --dtype int8 --out model.gguf"
)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// hf, peft, gguf, llama2c or coreml. An adapter is merged, except into peft
    #[arg(long, value_name = "F")]
    format: Format,
    /// The folder or file to write. It replaces only an earlier export
    #[arg(long, value_name = "P")]
    out: PathBuf,
    /// f32, f16, bf16 or int8 [default: f16 for gguf and coreml, else f32]
    #[arg(long, value_name = "TYPE")]
    dtype: Option<Dtype>,
    /// The fixed number of tokens [default: 128]
    #[arg(long, value_name = "S", value_parser = positive, help_heading = "Core ML")]
    seq: Option<usize>,
    /// Data like your app's, to calibrate scales on [default: the built-in sample]
    #[arg(long, value_name = "P", help_heading = "Core ML")]
    data: Option<PathBuf>,
    #[command(flatten)]
    reading: DataArgs,
    #[command(flatten)]
    _batch: UnusedBatch,
    #[command(flatten)]
    _device: UnusedDevice,
}

pub fn run(args: Args, common: &Common) -> Outcome {
    let model = args.model.load(common)?;
    let mut options = ExportOptions::default();
    (options.dtype, options.seq) = (args.dtype, args.seq);
    if args.format != Format::CoreMl && options.seq.take().is_some() {
        output::notice("--seq has no effect, because only `coreml` has a fixed length.");
    }
    (options.data, options.reading) = (args.data, args.reading.options());
    options.text_field = args.reading.text_field;
    let says_how_to_read = options.text_field.is_some() || options.reading != Default::default();
    if says_how_to_read && options.data.is_none() {
        return Err(Failure::Usage("the options for data need --data; leave them out".into()));
    }
    model.export(args.format, &args.out, &options)?.iter().for_each(output::notice);
    let path = args.out.display().to_string();
    if common.json {
        output::json(&json!({ "path": path }));
    } else {
        output::line(format_args!("wrote {path}"));
    }
    Ok(())
}
