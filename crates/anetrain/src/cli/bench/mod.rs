//! `anetrain bench`: one module a benchmark.

mod generate;
mod train;

use super::{Common, Outcome};

/// Measure this machine
#[derive(Debug, clap::Args)]
#[command(after_help = "Example:\n  anetrain bench train --model stories110m --batch 1 --seq 256")]
pub struct Args {
    #[command(subcommand)]
    benchmark: Benchmark,
}

#[derive(Debug, clap::Subcommand)]
enum Benchmark {
    Train(Box<train::Args>),
    Generate(generate::Args),
}

pub fn run(args: Args, common: &Common) -> Outcome {
    match args.benchmark {
        Benchmark::Train(args) => train::run(*args, common),
        Benchmark::Generate(args) => generate::run(args, common),
    }
}
