//! Fine-tunes a model with LoRA, follows its events, and scores the result.
//!
//! `cargo run --release --example fine_tune -- MODEL DATA` takes any model and data. With no
//! arguments it first trains a small model of its own, so it needs no download.

use std::error::Error;
use std::path::{Path, PathBuf};

use anetrain::events::Event;
use anetrain::{Device, DeviceKind, EvalOptions, ExportOptions, Format, Model, TrainOptions};

fn main() -> Result<(), Box<dyn Error>> {
    let folder = tempfile::tempdir()?;
    let device = Device::new(DeviceKind::AUTO)?;
    let (base, data) = match &std::env::args_os().collect::<Vec<_>>()[1..] {
        [model, data] => (model.into(), data.into()),
        _ => small_model_and_data(&device, folder.path())?,
    };

    let mut options = TrainOptions::default();
    options.lora_rank = Some(8);
    options.steps = Some(20);
    options.batch = Some(1);
    let (model, run) = (Model::load(base)?, folder.path().join("run"));
    model.train(&device, &data, &run, &options, |event| match event {
        Event::Step(step) => println!("step {}: loss {:.3}", step.step, step.loss),
        Event::Evaluation(held_out) => println!("held-out loss {:.3}", held_out.loss),
        Event::Notice(notice) => eprintln!("{}", notice.message),
        _ => {}
    })?;

    let before = model.evaluate(&device, &data, &EvalOptions::default())?;
    let after = Model::load(&run)?.evaluate(&device, &data, &EvalOptions::default())?;
    println!("perplexity {:.2} before, {:.2} after", before.perplexity(), after.perplexity());
    assert!(after.loss < before.loss);

    let file = run.join("tuned.gguf");
    Model::load(&run)?.export(Format::Gguf, &file, &ExportOptions::default())?;
    println!("llama.cpp can now run {} bytes of GGUF", file.metadata()?.len());
    Ok(())
}

/// A model that has seen sums, and products for it to learn next.
fn small_model_and_data(
    device: &Device,
    folder: &Path,
) -> Result<(PathBuf, PathBuf), Box<dyn Error>> {
    let [sums, products, base] = ["sums.txt", "products.txt", "base"].map(|name| folder.join(name));
    let lines = |line: fn(u32) -> String| (0..200).map(line).collect::<String>();
    std::fs::write(&sums, lines(|n| format!("{n} plus 2 is {}.\n", n + 2)))?;
    std::fs::write(&products, lines(|n| format!("{n} times 2 is {}.\n", n * 2)))?;

    let mut options = TrainOptions::default();
    (options.steps, options.batch) = (Some(20), Some(1));
    Model::load("tiny")?.train(device, sums, &base, &options, |_| {})?;
    Ok((base, products))
}
