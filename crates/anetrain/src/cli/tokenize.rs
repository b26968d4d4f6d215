//! `anetrain tokenize`.

use std::fmt::{Display, Write};
use std::io::{self, IsTerminal};
use std::ops::Range;
use std::path::PathBuf;

use anetrain::internal;
use anetrain_data::{Corpus, Dataset, ReadOptions};
use anetrain_text::{Detokenizer, Tokenizer};

use super::data_options::{DATA_HELP, DataArgs};
use super::options::{ModelArgs, UnusedDevice, UnusedShape};
use super::{Common, Failure, Outcome, output};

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
    /// Write a token file, which --data then takes in place of the text
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    #[command(flatten)]
    reading: DataArgs,
    /// Held-out data, in place of a split of --data
    #[arg(long, value_name = "P", conflicts_with = "split", help_heading = "Data")]
    valid: Option<PathBuf>,
    /// Train on prompts and users' turns too, not only on answers
    #[arg(long, help_heading = "Data")]
    train_on_prompts: bool,
    #[command(flatten)]
    _shape: UnusedShape,
    #[command(flatten)]
    _device: UnusedDevice,
}

pub fn run(args: Args, common: &Common) -> Outcome {
    if let Some(out) = &args.out {
        anetrain_data::check_replaceable(out)?;
        anetrain_data::check_outside(&args.data, out)?;
    }
    let subject = internal::open(&args.model.model, 0, false)?;
    let subject = internal::with_tokenizer(subject, args.model.tokenizer.as_deref())?;
    let options = args.reading.options();
    let subject = subject.with_template(&options)?;
    let reading = ReadOptions {
        may_grow: true,
        tuned_joined: false,
        text_field: args.reading.text_field.as_deref(),
        train_on_prompts: args.train_on_prompts,
        ..subject.reading(&options)
    };
    let data = match options.split {
        Some(_) => Dataset::open_split(&args.data, &reading)?,
        None => Dataset::open(&args.data, args.valid.as_deref(), &reading)?,
    };
    data.warnings().iter().for_each(output::warn);
    let corpora = data.corpora();
    let tokens: u64 = corpora.iter().map(|corpus| corpus.tokens()).sum();
    if tokens == 0 {
        let path = args.data.display();
        return Err(Failure::new(format!("{path} has 0 tokens; give data that is not empty")));
    }

    let splits = [data.split_name.as_deref().unwrap_or("train"), "valid"];
    let examples = splits.into_iter().zip(corpora).flat_map(|(split, corpus)| {
        (1..).zip(corpus.examples()).map(move |(number, at)| Example { split, number, corpus, at })
    });
    if let Some(out) = &args.out {
        data.write(out)?;
        output::note(format_args!("Wrote {tokens} tokens to {}.", out.display()));
        let shapes_chats = options.chat_template.is_some()
            || options.system.is_some()
            || options.chat_template_kwargs.is_some();
        if shapes_chats && data.chat_tokenizer.is_some() {
            output::notice(
                "A token file holds no template. Give `train` the same options for chats, so that \
                 the model is saved with it.",
            );
        }
    }
    let mut examples = examples.take_while(|_| !output::is_closed());
    if common.json {
        examples.try_for_each(|example| example.print_json())
    } else if args.out.is_none() {
        show(examples, data.chat_tokenizer.as_ref().or(subject.tokenizer.as_ref()), tokens)
    } else {
        Ok(())
    }
}

/// An example, or one file of a stream. It may be too long to hold in memory.
struct Example<'a> {
    split: &'a str,
    number: usize,
    corpus: &'a Corpus,
    at: Range<u64>,
}

impl Example<'_> {
    fn blocks(&self) -> impl Iterator<Item = Range<u64>> {
        Corpus::blocks(self.at.clone()).take_while(|_| !output::is_closed())
    }

    fn print_json(&self) -> Outcome {
        output::raw("{\"token_ids\":[");
        self.print_items(Corpus::ids)?;
        output::raw("],\"trained\":[");
        self.print_items(Corpus::trained)?;
        output::raw(&format!("],\"split\":{}}}\n", anetrain_events::printable_json(&self.split)));
        Ok(())
    }

    fn print_items<T: Display>(
        &self,
        read: fn(&Corpus, Range<u64>) -> anetrain_data::Result<Vec<T>>,
    ) -> Outcome {
        for block in self.blocks() {
            let mut text = String::new();
            for item in read(self.corpus, block.clone())? {
                write!(text, ",{item}")?;
            }
            output::raw(&text[usize::from(block.start == self.at.start)..]);
        }
        Ok(())
    }

    /// Prints at most `limit` tokens. Without a tokenizer each is its id.
    fn show(&self, tokenizer: Option<&Tokenizer>, colour: bool, limit: u64) -> Outcome {
        let Self { split, number, corpus, at } = self;
        let (tokens, trained) = (at.end - at.start, corpus.count_trained(at.clone())?);
        output::line(format_args!("# {split} {number}: {tokens} tokens, {trained} trained"));
        let (mut detokenizer, mut in_trained) = (tokenizer.map(Detokenizer::new), false);
        let shown = Example { at: at.start..at.start + tokens.min(limit), ..*self };
        for block in shown.blocks() {
            let marked = corpus.ids(block.clone())?.into_iter().zip(corpus.trained(block)?);
            let mut text = String::new();
            for (index, (id, trains)) in marked.enumerate() {
                let piece = detokenizer.as_mut().map_or_else(|| format!("{id} "), |d| d.push(id));
                let piece = output::sanitize(&piece);
                if colour {
                    let shade = if trains { TRAINED } else { UNTRAINED }[index % 2];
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
        }
        output::raw(if in_trained { "⟧\n\n" } else { "\n\n" });
        Ok(())
    }
}

fn show<'a>(
    examples: impl Iterator<Item = Example<'a>>,
    tokenizer: Option<&Tokenizer>,
    tokens: u64,
) -> Outcome {
    let is_set = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty());
    let terminal = io::stdout().is_terminal();
    let colour = !is_set("NO_COLOR") && (terminal || is_set("CLICOLOR_FORCE"));
    let mut left = if terminal { TERMINAL_TOKENS } else { u64::MAX };
    for example in examples {
        example.show(tokenizer, colour, left)?;
        left = left.saturating_sub(example.at.end - example.at.start);
        if left == 0 {
            output::note(format_args!("These are the first {TERMINAL_TOKENS}; a pipe gets all."));
            break;
        }
    }
    let legend = if colour { "green" } else { "in ⟦brackets⟧" };
    output::note(format_args!("{tokens} tokens. Those that train are {legend}."));
    Ok(())
}
