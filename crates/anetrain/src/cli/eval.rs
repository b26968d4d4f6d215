//! `anetrain eval`.

use std::path::PathBuf;

use anetrain::{Answer, EvalOptions, Matches, Quantization, internal};
use anetrain_train::answers;
use indicatif::ProgressBar;
use serde_json::json;

use super::data_options::{DATA_HELP, DataArgs};
use super::options::{DeviceArgs, ModelArgs, positive};
use super::{Common, Outcome, output};

/// The characters that are shown of a missed prompt or answer.
const SHOWN_CHARACTERS: usize = 200;

/// Score some data: the mean loss in nats, the perplexity, and with --generate the exact matches
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  anetrain eval --model run --data test.jsonl
  anetrain eval --model run --data test.csv --prompt-field text --completion-field category --generate")]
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
    /// Also answer each prompt greedily, and count the answers that equal the data's
    #[arg(long, conflicts_with = "quantize")]
    generate: bool,
    /// The most tokens in such an answer [default: twice the data's longest, and room to reason]
    #[arg(long, value_name = "N", value_parser = positive, requires = "generate")]
    max_tokens: Option<usize>,
    #[command(flatten)]
    reading: DataArgs,
    /// Score prompts and users' turns too, not only answers
    #[arg(long, help_heading = "Data")]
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
    (options.data, options.text_field) = (args.reading.options(), args.reading.text_field);
    (options.train_on_prompts, options.max_tokens) = (args.train_on_prompts, args.max_tokens);

    let bar = ProgressBar::no_length().with_finish(indicatif::ProgressFinish::AndClear);
    let mut advance = |done: usize, total: usize| {
        bar.set_length(total as u64);
        bar.set_position(done as u64);
    };
    let (subject, device) = (internal::subject(&model), internal::device(&device));
    // Answers come first, since they ask more of the data than a score does.
    let matches = args
        .generate
        .then(|| answers::exact_match(subject, device, &args.data, &options, &mut advance))
        .transpose()?;
    let score = anetrain_train::evaluate(subject, device, &args.data, &options, &mut advance)?;
    drop(bar);
    let further = matches.iter().flat_map(|matches| &matches.notices);
    let further = further.filter(|notice| !score.notices.contains(notice));
    score.notices.iter().chain(further).for_each(output::warn);

    let (loss, perplexity, tokens) = (score.loss, score.perplexity(), score.tokens);
    if !common.json {
        let split = score.split.map(|name| format!(" of the {name} split")).unwrap_or_default();
        output::line(format_args!(
            "loss {loss:.4}, perplexity {perplexity:.2}, on {tokens} tokens{split}"
        ));
        matches.iter().for_each(print_matches);
        return Ok(());
    }
    if let Some(name) = &score.split {
        output::notice(format_args!("This is the score of the {name} split."));
    }
    let mut result = json!({
        "loss": loss, "perplexity": perplexity, "tokens": tokens, "split": score.split,
        "device": device.name(),
    });
    if let Some(matches) = matches {
        result["exact_match"] = matches.exact_match().into();
        result["examples"] = matches.examples.into();
        result["stopped"] = matches.stopped.into();
        result["misses"] = matches.misses.iter().map(miss_as_json).collect();
    }
    output::json(&result);
    Ok(())
}

fn miss_as_json(Answer { row, prompt, expected, generation, .. }: &Answer) -> serde_json::Value {
    json!({ "row": row, "prompt": prompt, "expected": expected, "completion": generation.text })
}

fn print_matches(matches: &Matches) {
    let Matches { examples, right, stopped, misses, .. } = matches;
    let mut line = format!("exact match {:.3}: {right} of {examples}", matches.exact_match());
    if stopped < examples {
        line += &format!("; {} did not stop by themselves", examples - stopped);
    }
    output::line(line);
    for Answer { row, prompt, expected, generation, .. } in misses {
        let expected = expected.as_deref().unwrap_or_default();
        let [prompt, expected, got] = [prompt, expected, &generation.text].map(shortened);
        output::line(format_args!(
            "\nrow {row}: {prompt}\n  expected: {expected}\n  got:      {got}"
        ));
    }
}

/// The start of a text, on one line.
fn shortened(text: &str) -> String {
    let mut characters = text.trim().chars();
    let start: String = characters.by_ref().take(SHOWN_CHARACTERS).collect();
    start.replace('\n', "\\n") + if characters.next().is_some() { " …" } else { "" }
}
