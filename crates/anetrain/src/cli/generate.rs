//! `anetrain generate`.

use std::io::{self, IsTerminal, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anetrain::{Conversation, DeviceKind, Finish, GenerateOptions, Generation, Generator};
use serde_json::json;

use super::options::{DeviceArgs, ModelArgs, UnusedShape, non_negative, open_device};
use super::{Common, Failure, Outcome, output};

/// Continue a prompt, or chat
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  anetrain generate --model run --prompt \"Once upon a time\"
  anetrain generate --model HuggingFaceTB/SmolLM2-135M-Instruct --chat")]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// The text to continue, or the first message of a chat
    #[arg(long, value_name = "P", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// The most new tokens, for each answer in a chat
    #[arg(long, value_name = "N", default_value_t = GenerateOptions::default().max_tokens)]
    max_tokens: usize,
    /// Higher is more random, and 0 always takes the likeliest token
    #[arg(long, value_name = "T", value_parser = non_negative, allow_negative_numbers = true,
          default_value_t = GenerateOptions::default().temperature)]
    temperature: f64,
    /// Draw from the likeliest tokens that together have this probability
    #[arg(long, value_name = "P", value_parser = probability, allow_negative_numbers = true,
          default_value_t = GenerateOptions::default().top_p)]
    top_p: f64,
    /// Draw from at most this many tokens [default: all]
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Hold a conversation in the model's chat template: one message a line, until Ctrl-D
    #[arg(long)]
    chat: bool,
    /// The chat's system message [default: the template's own]
    #[arg(long, value_name = "TEXT", requires = "chat")]
    system: Option<String>,
    /// Read the prompt on this device, such as gpu, and hand its cache to --device
    #[arg(long, value_name = "D")]
    prefill_device: Option<DeviceKind>,
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    _shape: UnusedShape,
}

pub fn run(args: Args, common: &Common) -> Outcome {
    let model = args.model.load(common)?;
    let device = args.device.open()?;
    let open = |kind| open_device(kind, &args.device.options());
    let prefill_device = args.prefill_device.map(open).transpose()?;

    let screen = Screen {
        json: common.json,
        device: device.kind(),
        simulated: device.is_simulated(),
        closed: Arc::default(),
    };
    let mut options = GenerateOptions::default();
    (options.max_tokens, options.seed) = (args.max_tokens, common.seed.unwrap_or(0));
    (options.temperature, options.top_p) = (args.temperature, args.top_p);
    (options.top_k, options.stop) = (args.top_k.unwrap_or(0), Some(screen.closed.clone()));
    let mut generator = model.generator(&device, &options)?;
    if let Some(prefill_device) = &prefill_device {
        generator = generator.prefill_on(prefill_device);
    }
    if args.chat {
        chat(generator.conversation(args.system.as_deref())?, args.prompt, &screen)
    } else {
        complete(generator, &args.prompt.unwrap_or_default(), &screen)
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

struct Screen {
    json: bool,
    device: DeviceKind,
    simulated: bool,
    /// Set once nobody reads stdout any more.
    closed: Arc<AtomicBool>,
}

impl Screen {
    fn stream(&self, piece: &str) {
        if !self.json {
            output::text(piece);
            self.closed.store(output::is_closed(), Ordering::Relaxed);
        }
    }

    fn finish(&self, prompt: &str, generation: &Generation) {
        self.stream("\n");
        generation.notices.iter().for_each(output::warn);
        if generation.finish == Finish::Context {
            let tokens = generation.prompt_tokens + generation.token_ids.len();
            output::warn(format_args!("stopped because the model's context of {tokens} is full"));
        }
        let Generation { text, token_ids, prompt_tokens, cached_tokens, .. } = generation;
        let (first_ms, rate) =
            (generation.time_to_first_token.as_secs_f64() * 1e3, generation.tokens_per_second());
        if self.json {
            return output::json(&json!({
                "text": format!("{prompt}{text}"),
                "completion": text,
                "token_ids": token_ids,
                "finish": generation.finish,
                "prompt_tokens": prompt_tokens,
                "cached_tokens": cached_tokens,
                "time_to_first_token_ms": first_ms,
                "tokens_per_s": rate,
                "device": self.device.to_string(),
                "simulated": self.simulated,
            }));
        }
        output::note(format_args!(
            "{} tokens on {}: {first_ms:.1} ms to first token{}{}",
            token_ids.len(),
            self.device,
            rate.map(|rate| format!(", then {rate:.1} tokens/s")).unwrap_or_default(),
            if self.simulated { " (the simulator's times, not the hardware's)" } else { "" },
        ));
    }
}

fn probability(text: &str) -> Result<f64, String> {
    let in_range = |p: &f64| (0.0..=1.0).contains(p);
    text.parse().ok().filter(in_range).ok_or_else(|| "give a number from 0 to 1".into())
}
