//! `anetrain eval`.

use std::path::PathBuf;

use anetrain::events::Metrics;
use anetrain::{Answer, Device, EvalOptions, Matches, Score};
use indicatif::ProgressBar;
use serde_json::json;

use super::options::{BaseArgs, DATA_HELP, DeviceArgs, ModelArgs};
use super::{Common, Outcome, output};

/// The characters that are shown of a missed prompt or answer.
const SHOWN_CHARACTERS: usize = 200;

/// Score some data: the mean loss in nats, the perplexity, and with --generate the exact matches
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  anetrain eval --model run --data test.jsonl
  anetrain eval --model run --data test.csv --prompt-field text --completion-field category --generate")]
#[command(mut_arg("max_tokens", |arg| arg.requires("generate")))]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    base: BaseArgs,
    #[arg(long, value_name = "P", help = DATA_HELP)]
    data: PathBuf,
    /// Also answer each prompt greedily, and count the answers that equal the data's
    #[arg(long, conflicts_with = "quantize")]
    generate: bool,
    #[command(flatten)]
    options: EvalOptions,
    #[command(flatten)]
    device: DeviceArgs,
}

pub fn run(args: Args, common: &Common) -> Outcome {
    let model = args.model.load(common, &args.base)?;
    let device =
        if args.generate { args.device.open_to_generate(&model)? } else { args.device.open()? };
    let bar = ProgressBar::no_length().with_finish(indicatif::ProgressFinish::AndClear);
    let mut advance = |done: usize, total: usize| {
        bar.set_length(total as u64);
        bar.set_position(done as u64);
    };
    // Answers come first, since they ask more of the data than a score does.
    let (data, options) = (&args.data, &args.options);
    let answer = || model.exact_match_with_progress(&device, data, options, &mut advance);
    let matches = args.generate.then(answer).transpose()?;
    let score = model.evaluate_with_progress(&device, data, options, &mut advance)?;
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
        print_ranking(&score.metrics);
        matches.iter().for_each(print_matches);
        return Ok(());
    }
    if let Some(name) = &score.split {
        output::notice(format_args!("This is the score of the {name} split."));
    }
    output::json(&score_as_json(&score, matches.as_ref(), &device));
    Ok(())
}

pub fn score_as_json(
    score: &Score,
    matches: Option<&Matches>,
    device: &Device,
) -> serde_json::Value {
    let mut result = json!({
        "loss": score.loss, "perplexity": score.perplexity(), "tokens": score.tokens, "split": score.split,
        "device": device.kind().to_string(),
    });
    for (name, value) in json!(score.metrics).as_object().into_iter().flatten() {
        result[name] = value.clone();
    }
    if let Some(matches) = matches {
        result["exact_match"] = matches.exact_match().into();
        result["examples"] = matches.examples.into();
        result["stopped"] = matches.stopped.into();
        result["misses"] = matches.misses.iter().map(miss_as_json).collect();
    }
    result
}

fn miss_as_json(Answer { row, prompt, expected, generation, .. }: &Answer) -> serde_json::Value {
    json!({ "row": row, "prompt": prompt, "expected": expected, "completion": generation.text })
}

fn print_ranking(Metrics { examples, margin, accuracy, .. }: &Metrics) {
    if let Some((share, pairs)) = accuracy.zip(*examples) {
        output::line(format_args!(
            "the better answer is the likelier in {:.1}% of {pairs} pairs",
            100.0 * share
        ));
    }
    if let Some(margin) = margin {
        output::line(format_args!(
            "margin {margin:.4}, in nats a token, of good answers over bad ones"
        ));
    }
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
        output::line(format!("\nrow {row}: {prompt}\n  expected: {expected}\n  got:      {got}"));
    }
}

/// The start of a text, on one line.
fn shortened(text: &str) -> String {
    let mut characters = text.trim().chars();
    let start: String = characters.by_ref().take(SHOWN_CHARACTERS).collect();
    start.replace('\n', "\\n") + if characters.next().is_some() { " …" } else { "" }
}
