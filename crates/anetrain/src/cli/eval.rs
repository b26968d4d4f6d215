//! `anetrain eval`.

use std::path::PathBuf;

use anetrain::{EvalOptions, Quantization, internal};
use indicatif::ProgressBar;
use serde_json::json;

use super::options::{DATA_HELP, DeviceArgs, ModelArgs, positive};
use super::{Common, Outcome, output};

/// Score all of some data: the mean loss in nats, and the perplexity
#[derive(Debug, clap::Args)]
#[command(after_help = "Example:\n  anetrain eval --model run --data test.jsonl")]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    #[arg(long, value_name = "P", help = DATA_HELP)]
    data: PathBuf,
    /// Tokens in a row [default: 256, or enough for the longest example up to 2048]
    #[arg(long, value_name = "S", value_parser = positive)]
    seq: Option<usize>,
    /// Rows in a micro-batch [default: 4, or fewer so that it has at most 1024 tokens]
    #[arg(long, value_name = "B", value_parser = positive)]
    batch: Option<usize>,
    /// The JSON field that holds each example's text
    #[arg(long, value_name = "NAME")]
    text_field: Option<String>,
    /// Score prompts and users' turns too, not only answers
    #[arg(long)]
    train_on_prompts: bool,
    /// int8: round the linears' weights and activations, as the int8 Core ML export does
    #[arg(long, value_name = "TYPE")]
    quantize: Option<Quantization>,
    /// The data to calibrate int8 scales on [default: none if the model was trained with scales,
    /// else --data]
    #[arg(long, value_name = "P", requires = "quantize")]
    calibration: Option<PathBuf>,
    #[command(flatten)]
    device: DeviceArgs,
}

pub fn run(args: Args, common: &Common) -> Outcome {
    let model = args.model.load(common)?;
    let device = args.device.open()?;
    let mut options = EvalOptions::default();
    (options.seq, options.batch) = (args.seq, args.batch);
    (options.quantize, options.calibration) = (args.quantize, args.calibration);
    (options.text_field, options.train_on_prompts) = (args.text_field, args.train_on_prompts);

    let bar = ProgressBar::no_length();
    let mut advance = |done: usize, total: usize| {
        bar.set_length(total as u64);
        bar.set_position(done as u64);
    };
    let (subject, device) = (internal::subject(&model), internal::device(&device));
    let score = anetrain_train::evaluate(subject, device, &args.data, &options, &mut advance);
    bar.finish_and_clear();
    let score = score?;
    score.notices.iter().for_each(output::warn);

    let (loss, perplexity, tokens) = (score.loss, score.perplexity(), score.tokens);
    if common.json {
        let device = device.name();
        output::json(
            &json!({ "loss": loss, "perplexity": perplexity, "tokens": tokens, "device": device }),
        );
    } else {
        output::line(format_args!(
            "loss {loss:.4}, perplexity {perplexity:.2}, on {tokens} tokens"
        ));
    }
    Ok(())
}
