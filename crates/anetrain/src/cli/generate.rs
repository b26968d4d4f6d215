//! `anetrain generate`.

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anetrain::{
    Answer, AnswerOptions, Answering, Conversation, DataOptions, Device, DeviceKind, Finish,
    GenerateOptions, Generation, Generator,
};
use serde_json::{Value, json};

use super::options::{BaseArgs, DeviceArgs, ModelArgs, UnusedShape};
use super::{Common, Failure, Outcome, output};

/// Continue a prompt, chat, or answer each row of some data
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  anetrain generate --model run --prompt \"Once upon a time\"
  anetrain generate --model HuggingFaceTB/SmolLM2-135M-Instruct --chat
  anetrain generate --model run --data new.csv --prompt-field text --temperature 0 --json")]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    base: BaseArgs,
    /// The text to continue, or the first message of a chat
    #[arg(long, value_name = "P", allow_hyphen_values = true)]
    prompt: Option<String>,
    #[command(flatten)]
    options: GenerateOptions,
    /// Hold a conversation in the model's chat template: one message a line, until Ctrl-D
    #[arg(long)]
    chat: bool,
    /// Answer each row of this JSON, CSV, TSV or Parquet file, folder or hub data set
    #[arg(long, value_name = "P", conflicts_with_all = ["prompt", "prefill_device"], help_heading = "Data")]
    data: Option<PathBuf>,
    #[command(flatten)]
    reading: DataOptions,
    /// The column or key of each plain text
    #[arg(long, value_name = "NAME", conflicts_with = "prompt_field", help_heading = "Data")]
    text_field: Option<String>,
    /// Read the prompt on this device, such as gpu, and hand its cache to --device
    #[arg(long, value_name = "D")]
    prefill_device: Option<DeviceKind>,
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    _shape: UnusedShape,
}

pub fn run(args: Args, common: &Common) -> Outcome {
    check_reading(&args)?;
    let model = args.model.load(common, &args.base)?;
    let device = args.device.open_to_generate(&model)?;
    let prefill_device = args.prefill_device.map(|kind| args.device.open_as(kind)).transpose()?;

    let screen = Screen { json: common.json, device: &device, closed: Arc::default() };
    let mut options = args.options;
    options.seed = common.seed.unwrap_or(0);
    options.stop = Some(screen.closed.clone());
    if let Some(data) = &args.data {
        let mut answering = AnswerOptions::default();
        (answering.data, answering.text_field) = (args.reading, args.text_field);
        answering.generate = options;
        return Ok(model.answer(&device, data, &answering, |event| show_row(event, &screen))?);
    }
    let model = model.with_chat_template(&args.reading)?;
    let mut generator = model.generator(&device, &options)?;
    if let Some(prefill_device) = &prefill_device {
        generator = generator.prefill_on(prefill_device);
    }
    if args.chat {
        chat(generator.conversation(args.reading.system.as_deref())?, args.prompt, &screen)
    } else {
        complete(generator, &args.prompt.unwrap_or_default(), &screen)
    }
}

/// Refuses the options for data where they would have no effect.
fn check_reading(args: &Args) -> Outcome {
    let reading = &args.reading;
    let DataOptions { prompt_field, split, subset, system, chat_template, .. } = reading;
    let for_rows = [prompt_field, &args.text_field, split, subset];
    let for_chats =
        system.is_some() || chat_template.is_some() || reading.chat_template_kwargs.is_some();
    let unmet = match args.data {
        None if for_rows.iter().any(|option| option.is_some()) => "fields and splits need --data",
        None if for_chats && !args.chat => "chats, such as --system, need --chat or --data",
        _ => return Ok(()),
    };
    Err(Failure::Usage(format!("the options for {unmet}")))
}

/// Prints one line for each row.
fn show_row(event: Answering, screen: &Screen) {
    match event {
        Answering::Start { rows, split, notices } => {
            notices.iter().for_each(output::warn);
            let split = split.map(|name| format!(" of the {name} split")).unwrap_or_default();
            output::note(format_args!("Answering {rows} rows{split}."));
        }
        Answering::Answer(Answer { row, prompt, is_chat, expected, generation, .. }) => {
            warn_of(generation);
            if screen.json {
                let mut line = screen.as_json(if *is_chat { "" } else { prompt }, generation);
                line["row"] = (*row).into();
                line["prompt"] = prompt.as_str().into();
                line["expected"] = expected.as_deref().into();
                output::json(&line);
            } else {
                output::line(generation.text.trim().replace('\n', "\\n"));
            }
            screen.closed.store(output::is_closed(), Ordering::Relaxed);
        }
        Answering::Skipped { row } if screen.json => {
            output::json(&json!({ "row": row, "completion": null }))
        }
        Answering::Skipped { .. } => output::line(""),
    }
}

fn complete(mut generator: Generator, prompt: &str, screen: &Screen) -> Outcome {
    // The prompt waits for the first new text, so that a refused one prints nothing.
    let mut unprinted = prompt;
    let generation = generator.complete(prompt, |piece| {
        screen.stream(std::mem::take(&mut unprinted));
        screen.stream(piece);
    })?;
    screen.stream(unprinted);
    screen.finish(prompt, &generation);
    Ok(())
}

fn chat(mut conversation: Conversation, mut first: Option<String>, screen: &Screen) -> Outcome {
    while !output::is_closed() {
        let Some(message) = first.take().map_or_else(next_message, |first| Ok(Some(first)))? else {
            break;
        };
        let answer = conversation.reply(&message, |piece| screen.stream(piece))?;
        screen.finish("", &answer);
    }
    Ok(())
}

/// The next line of stdin that is not blank.
fn next_message() -> Outcome<Option<String>> {
    loop {
        if io::stdin().is_terminal() {
            // The marker is a courtesy: the chat goes on without stderr.
            let _ = io::stderr().write_all(b"> ");
        }
        let line = io::stdin().lines().next().transpose().map_err(|cause| {
            Failure::new(format!("cannot read a message from stdin: {cause}; send UTF-8 text"))
        })?;
        match line.as_deref().map(|line| line.trim_start_matches('\u{FEFF}')) {
            Some(blank) if blank.trim().is_empty() => {}
            message => return Ok(message.map(String::from)),
        }
    }
}

struct Screen<'a> {
    json: bool,
    device: &'a Device,
    /// Set once nobody reads stdout any more.
    closed: Arc<AtomicBool>,
}

impl Screen<'_> {
    fn stream(&self, piece: &str) {
        if !self.json {
            output::text(piece);
            self.closed.store(output::is_closed(), Ordering::Relaxed);
        }
    }

    fn finish(&self, prompt: &str, generation: &Generation) {
        self.stream("\n");
        warn_of(generation);
        if self.json {
            return output::json(&self.as_json(prompt, generation));
        }
        let rate = generation.tokens_per_second();
        let simulated = self.device.is_simulated();
        output::note(format_args!(
            "{} tokens on {}: {:.1} ms to first token{}{}",
            generation.token_ids.len(),
            self.device.kind(),
            generation.time_to_first_token.as_secs_f64() * 1e3,
            rate.map(|rate| format!(", then {rate:.1} tokens/s")).unwrap_or_default(),
            if simulated { " (the simulator's times, not the hardware's)" } else { "" },
        ));
    }

    fn as_json(&self, prompt: &str, generation: &Generation) -> Value {
        json!({
            "text": format!("{prompt}{}", generation.text),
            "completion": generation.text,
            "token_ids": generation.token_ids,
            "finish": generation.finish,
            "prompt_tokens": generation.prompt_tokens,
            "cached_tokens": generation.cached_tokens,
            "time_to_first_token_ms": generation.time_to_first_token.as_secs_f64() * 1e3,
            "tokens_per_s": generation.tokens_per_second(),
            "device": self.device.kind().to_string(),
            "simulated": self.device.is_simulated(),
        })
    }
}

fn warn_of(generation: &Generation) {
    generation.notices.iter().for_each(output::warn);
    if generation.finish == Finish::Context {
        let tokens = generation.prompt_tokens + generation.token_ids.len();
        output::warn(format_args!("stopped because the model's context of {tokens} is full"));
    }
}
