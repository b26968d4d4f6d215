//! Adds a layer of our own to a model and trains it, with no backward code.
//!
//! `cargo run --release --example custom_layer -- DEVICE...` takes the names that `--device` does.
//! With none it uses the CPU and the simulator, for which the layer is compiled to MIL.

use std::error::Error;

use anetrain::{Device, EvalOptions, Init, Model, TrainOptions};

/// A gated bottleneck after the second layer. Its last weight starts at zero, so at first it
/// changes nothing.
fn with_bottleneck(model: Model) -> anetrain::Result<Model> {
    let (width, narrow) = (model.width(), 32);
    model.with_layer("bottleneck", 2, |layer, x| {
        let normed = x.rms_norm(layer.vector("gain", width, Init::Constant(1.0)), 1e-5);
        let gate = normed.linear(layer.matrix("gate", narrow, width, Init::Random(0.05)));
        let value = normed.linear(layer.matrix("value", narrow, width, Init::Random(0.05)));
        x + (gate * value).linear(layer.matrix("out", width, narrow, Init::Constant(0.0)))
    })
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut devices: Vec<String> = std::env::args().skip(1).collect();
    if devices.is_empty() {
        devices = vec!["cpu".into(), "sim".into()];
    }
    for name in devices {
        let (device, folder) = (Device::new(name.parse()?)?, tempfile::tempdir()?);
        let [data, run] = ["squares.txt", "run"].map(|name| folder.path().join(name));
        let squares: String = (0..100).map(|n| format!("{n} squared is {}.\n", n * n)).collect();
        std::fs::write(&data, squares)?;

        let mut options = TrainOptions::default();
        (options.steps, options.batch) = (Some(10), Some(1));
        let model = with_bottleneck(Model::load("tiny")?)?;
        let before = model.evaluate(&device, &data, &EvalOptions::default())?;
        model.train(&device, &data, &run, &options, |_| {})?;

        // The run holds the layer's weights, and we supply its formula again.
        let trained = with_bottleneck(Model::load(&run)?)?;
        let after = trained.evaluate(&device, &data, &EvalOptions::default())?;
        println!("{name}: loss {:.3} before, {:.3} after", before.loss, after.loss);
        assert!(after.loss < before.loss);
    }
    Ok(())
}
