//! `anetrain tokenize`.

use std::fmt::{Display, Write};
use std::io::{self, IsTerminal};
use std::path::PathBuf;

use anetrain::{Example, Model, TokenizeOptions, Tokenized};

use super::options::{DATA_HELP, ModelArgs, UnusedDevice, UnusedShape};
use super::{Common, Outcome, output};

/// How many tokens a terminal is shown. A pipe gets them all.
const TERMINAL_TOKENS: u64 = 4096;
/// Neighbouring tokens take turns at two shades: green if they train, grey if they do not.
const TRAINED: [&str; 2] = ["\x1b[30;42m", "\x1b[30;102m"];
const UNTRAINED: [&str; 2] = ["\x1b[2m", "\x1b[2;4m"];
const PLAIN: &str = "\x1b[0m";

/// Show the tokens of some data and which of them train, or write them to a token file
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  anetrain tokenize --model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl
  anetrain tokenize --model HuggingFaceTB/SmolLM2-135M --data books --out books.tokens")]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    #[arg(long, value_name = "P", help = DATA_HELP)]
    data: PathBuf,
    #[command(flatten)]
    options: TokenizeOptions,
    #[command(flatten)]
    _shape: UnusedShape,
    #[command(flatten)]
    _device: UnusedDevice,
}

pub fn run(args: Args, common: &Common) -> Outcome {
    let mut load = common.load_options(args.model.tokenizer);
    load.skip_weights = true;
    let data = Model::load_with(&args.model.model, &load)?.tokenize(&args.data, &args.options)?;
    data.notices().iter().for_each(output::warn);
    if let Some(out) = &args.options.out {
        output::note(format_args!("Wrote {} tokens to {}.", data.tokens(), out.display()));
        let options = &args.options.data;
        let shapes_chats = options.chat_template.is_some()
            || options.system.is_some()
            || options.chat_template_kwargs.is_some();
        if shapes_chats && data.has_chats() {
            output::notice(
                "A token file holds no template. Give `train` the same options for chats, so that \
                 the model is saved with it.",
            );
        }
    }
    if common.json {
        while_open(data.examples()).try_for_each(|example| print_json(&example))
    } else if args.options.out.is_none() {
        show(&data)
    } else {
        Ok(())
    }
}

/// The items, until nobody reads stdout any more.
fn while_open<T>(items: impl Iterator<Item = T>) -> impl Iterator<Item = T> {
    items.take_while(|_| !output::is_closed())
}

fn print_json(example: &Example) -> Outcome {
    output::raw("{\"token_ids\":[");
    print_items(example.ids())?;
    output::raw("],\"trained\":[");
    print_items(example.trained())?;
    let label = example.is_good.map(|is_good| format!(",\"label\":{is_good}")).unwrap_or_default();
    output::raw(&format!(
        "],\"split\":{}{label}}}\n",
        anetrain_events::printable_json(&example.split)
    ));
    Ok(())
}

fn print_items<T: Display>(blocks: impl Iterator<Item = anetrain::Result<Vec<T>>>) -> Outcome {
    for (index, block) in while_open(blocks).enumerate() {
        let mut text = String::new();
        block?.iter().try_for_each(|item| write!(text, ",{item}"))?;
        output::raw(&text[usize::from(index == 0)..]);
    }
    Ok(())
}

/// Prints an example while there are tokens `left` to show.
fn show_example(example: &Example, colour: bool, left: &mut u64) -> Outcome {
    let Example { split, number, .. } = example;
    let (tokens, trained) = (example.tokens(), example.trained_tokens()?);
    let label = example.is_good.map_or("", |is_good| if is_good { ", good" } else { ", bad" });
    output::line(format_args!("# {split} {number}{label}: {tokens} tokens, {trained} trained"));
    let mut in_trained = false;
    for (pieces, trained) in while_open(example.texts().zip(example.trained())) {
        let mut text = String::new();
        for (index, (piece, trains)) in (0..*left).zip(pieces?.into_iter().zip(trained?)) {
            let piece = output::sanitize(&piece);
            *left -= 1;
            if colour {
                let shade = if trains { TRAINED } else { UNTRAINED }[index as usize % 2];
                // A newline gets a mark of its own, and must not colour the rest of the row.
                let piece = piece.replace('\n', &format!("↵{PLAIN}\n{shade}"));
                write!(text, "{shade}{piece}{PLAIN}")?;
            } else {
                if std::mem::replace(&mut in_trained, trains) != trains {
                    text.push(if trains { '⟦' } else { '⟧' });
                }
                text.push_str(&piece);
            }
        }
        output::raw(&text);
        if *left == 0 {
            break;
        }
    }
    output::raw(if in_trained { "⟧\n\n" } else { "\n\n" });
    Ok(())
}

fn show(data: &Tokenized) -> Outcome {
    let is_set = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty());
    let terminal = io::stdout().is_terminal();
    let colour = !is_set("NO_COLOR") && (terminal || is_set("CLICOLOR_FORCE"));
    let mut left = if terminal { TERMINAL_TOKENS } else { u64::MAX };
    for example in while_open(data.examples()) {
        show_example(&example, colour, &mut left)?;
        if left == 0 {
            output::note(format_args!("These are the first {TERMINAL_TOKENS}; a pipe gets all."));
            break;
        }
    }
    let legend = if colour { "green" } else { "in ⟦brackets⟧" };
    output::note(format_args!("{} tokens. Those that train are {legend}.", data.tokens()));
    Ok(())
}
