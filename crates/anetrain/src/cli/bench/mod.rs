//! `anetrain bench`: one module a benchmark.

pub mod engine;
mod generate;
mod train;

use std::path::Path;

use anetrain::Model;
use anetrain_probes::bench::Suite;

use super::{Common, Outcome};

const SIMULATED: &str = "These are the simulator's times, not the hardware's.";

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
    /// Time a deep chain of layers as conv and matmul, with constant and run-time weights
    #[command(after_help = "Example:\n  anetrain bench peak")]
    Peak(engine::Args),
    /// Time a call that has next to no work, with one and with two requests in flight
    #[command(after_help = "Example:\n  anetrain bench dispatch --device ane")]
    Dispatch(engine::Args),
    /// Time ever larger convolutions, to show where on-chip memory runs out
    #[command(after_help = "Example:\n  anetrain bench sram --json")]
    Sram(engine::Args),
    /// Time a chain of convolutions in fp16 and with int8 weights and activations
    #[command(after_help = "Example:\n  anetrain bench int8")]
    Int8(engine::Args),
}

pub fn run(args: Args, common: &Common) -> Outcome {
    match args.benchmark {
        Benchmark::Train(args) => train::run(*args, common),
        Benchmark::Generate(args) => generate::run(args, common),
        Benchmark::Peak(args) => engine::run(Suite::Peak, args, common),
        Benchmark::Dispatch(args) => engine::run(Suite::Dispatch, args, common),
        Benchmark::Sram(args) => engine::run(Suite::Sram, args, common),
        Benchmark::Int8(args) => engine::run(Suite::Int8, args, common),
    }
}

/// No text is involved, and a tokenizer would count towards the peak memory.
fn load_model(name: &Path, common: &Common) -> Outcome<Model> {
    let mut options = common.load_options(None);
    options.skip_tokenizer = true;
    Ok(Model::load_with(name, &options)?)
}

/// Of at least one value.
fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}
