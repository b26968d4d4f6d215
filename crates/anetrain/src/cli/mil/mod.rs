//! `mil check` and `mil run`, for people who write MIL themselves.

mod check;
mod findings;
mod run;
mod tensors;

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anetrain::mil::MAX_TEXT_BYTES;

use super::{Common, Failure, Outcome};

/// Check or run a program in MIL, the language of the Neural Engine's compiler
#[derive(Debug, clap::Args)]
#[command(after_help = "Example:\n  anetrain mil check kernel.mil --chip m1")]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    Check(check::Args),
    Run(run::Args),
}

pub fn run(args: Args, common: &Common) -> Outcome {
    match args.command {
        Command::Check(args) => check::run(&args, common),
        Command::Run(args) => run::run(&args, common),
    }
}

fn read_text(path: &Path) -> Outcome<String> {
    let (name, mut bytes) = (path.display(), Vec::new());
    let unreadable =
        |error| Failure::new(format!("cannot read {name}: {error}; give a MIL text file"));
    let file = File::open(path).map_err(unreadable)?;
    file.take(MAX_TEXT_BYTES as u64 + 1).read_to_end(&mut bytes).map_err(unreadable)?;
    if bytes.len() > MAX_TEXT_BYTES {
        let limit = MAX_TEXT_BYTES >> 20;
        let remedy = "keep large constants in a weight file";
        return Err(Failure::new(format!("{name} is over the limit of {limit} MiB; {remedy}")));
    }
    String::from_utf8(bytes)
        .map_err(|error| Failure::new(format!("{name} is not text: {error}; save it as UTF-8")))
}
