//! The frame of the command line: one module a command, and the table that reaches them.
//!
//! Results go to stdout, and everything else to stderr. Both go through `output`. The Python package
//! runs this too, and shares its options. Nothing here is a stable interface.

mod config;
mod failure;
mod interrupt;
pub mod keywords;
mod observer;
pub mod options;
mod output;

mod bench;
mod completions;
mod doctor;
mod eval;
mod export;
mod generate;
mod mil;
mod plan;
mod report;
mod serve;
mod tokenize;
mod tokenizer;
mod train;
mod watch;

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{CommandFactory, Parser, Subcommand};

pub use eval::score_as_json;
pub use failure::{Failure, Outcome};
pub use options::Common;

/// Train and fine-tune transformers on Apple's Neural Engine, or on any CPU.
#[derive(Debug, Parser)]
#[command(
    name = "anetrain",
    version,
    max_term_width = 100,
    after_help = "Example:\n  anetrain train --model tiny --data sample --steps 200 --out run\n  \
                  anetrain generate --model run --prompt \"Once upon a time\""
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    common: Common,
    /// A YAML file with more of the command's options, such as `lora_rank: 8`. Flags win
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
}

/// Each command's summary and example stand on its `Args`.
#[derive(Debug, Subcommand)]
enum Command {
    Train(Box<train::Args>),
    Eval(eval::Args),
    Generate(generate::Args),
    Serve(serve::Args),
    Tokenize(tokenize::Args),
    Tokenizer(tokenizer::Args),
    Export(export::Args),
    Plan(Box<plan::Args>),
    Bench(bench::Args),
    Doctor(doctor::Args),
    Watch(watch::Args),
    Report(report::Args),
    Mil(mil::Args),
    Completions(completions::Args),
}

impl Command {
    fn run(self, common: &Common) -> Outcome {
        // A resumed run may ask for the threads that it had, so `train` starts its own.
        if !matches!(self, Command::Train(_)) {
            common.start_threads()?;
        }
        let is_long = matches!(self, Command::Eval(_) | Command::Bench(_) | Command::Doctor(_));
        let _awake = is_long.then(anetrain_power::KeepAwake::start);
        // `watch` has a terminal to restore, so it answers signals itself.
        if !matches!(self, Command::Watch(_)) {
            interrupt::listen()?;
        }
        match self {
            Command::Train(args) => train::run(*args, common),
            Command::Eval(args) => eval::run(args, common),
            Command::Generate(args) => generate::run(args, common),
            Command::Tokenize(args) => tokenize::run(args, common),
            Command::Tokenizer(args) => tokenizer::run(args, common),
            Command::Serve(args) => serve::run(args, common),
            Command::Export(args) => export::run(args, common),
            Command::Plan(args) => plan::run(*args, common),
            Command::Bench(args) => bench::run(args, common),
            Command::Doctor(args) => doctor::run(args, common),
            Command::Watch(args) => watch::run(args, common),
            Command::Report(args) => report::run(args, common),
            Command::Mil(args) => mil::run(args, common),
            Command::Completions(args) => completions::run(args, common),
        }
    }
}

/// Runs a command line, whose first word is the program, and gives the exit status.
pub fn main(mut line: Vec<OsString>) -> u8 {
    // Under Python the first word is a script's path.
    line.splice(..line.len().min(1), ["anetrain".into()]);
    failure::remember_command(&line);
    run(line).and_then(|()| output::finish()).map_or_else(Failure::report, |()| 0)
}

fn run(line: Vec<OsString>) -> Outcome {
    match Cli::try_parse_from(config::complete(Cli::command(), line)?) {
        Ok(Cli { command, common, .. }) => command.run(&common),
        // The message repeats what was typed, which may hold escape codes.
        Err(error) if error.use_stderr() => {
            output::note(error.render().to_string().trim_end());
            Err(Failure::Misused)
        }
        Err(help) => help.exit(),
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    fn assert_has_examples(command: &clap::Command) {
        let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
        assert!(help.contains("anetrain "), "`{} --help` has no example", command.get_name());
        command.get_subcommands().for_each(assert_has_examples);
    }

    #[test]
    fn every_help_has_an_example() {
        assert_has_examples(&super::Cli::command());
    }

    #[test]
    fn no_options_clash() {
        super::Cli::command().debug_assert();
    }
}
