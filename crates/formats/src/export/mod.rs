//! Writes a model for other programs. Adapters are merged, except into a format for adapters.

mod destination;
mod gguf;
mod llama2c;
mod mlx;
mod quantize;

use std::path::Path;

use anetrain_ir::{ParamId, Program, Weights};
pub use destination::{CARD, export_folder};
pub use gguf::{GgufType, gguf};
pub use llama2c::llama2c;
pub use mlx::{MlxType, mlx, mlx_adapter};

use crate::float::CHUNK;
use crate::{Error, Float, Result, StoredModel, rounding};

/// Writes a Hugging Face folder.
pub fn hugging_face(model: &StoredModel, out: &Path, float: Float) -> Result<()> {
    write_folder(&model.clone().merged(), out, float)
}

/// Writes the model's adapter alone.
pub fn peft(model: &StoredModel, out: &Path, float: Float) -> Result<()> {
    if model.lora().is_none() {
        let problem = "the model has no LoRA adapter for the `peft` format to hold; use `--format \
                       hf`, or train one with `--lora-rank`";
        return Err(Error::Refused(problem.into()));
    }
    write_folder(model, out, float)
}

fn write_folder(model: &StoredModel, out: &Path, float: Float) -> Result<()> {
    let model = model.clone().with_int8(model.scales.clone());
    let program = model.program()?;
    folder(&model, out, &program, &model.weights(&program), float)
}

/// Writes the model at other `weights`: its adapter if it has one, and else a Hugging Face folder.
pub fn folder(
    model: &StoredModel,
    out: &Path,
    program: &Program,
    weights: &dyn Weights,
    float: Float,
) -> Result<()> {
    let key_file =
        if model.lora().is_some() { crate::peft::CONFIG } else { crate::hugging_face::CONFIG };
    export_folder(model, out, key_file, |new| model.write(new, out, program, weights, float))
}

/// Weights at f16's precision, rounded as in every other export.
pub struct HalfPrecision<'a>(pub &'a dyn Weights);

impl Weights for HalfPrecision<'_> {
    fn read(&self, param: ParamId, into: &mut [f32]) -> anetrain_ir::Result<()> {
        self.0.read(param, into)?;
        into.chunks_mut(CHUNK).for_each(rounding::to_f16_precision);
        Ok(())
    }
}

/// A format that holds one standard model has no room for a researcher's layers.
fn refuse_custom_layers(model: &StoredModel, format: &str) -> Result<()> {
    if model.architecture.custom.is_empty() {
        return Ok(());
    }
    Err(Error::Refused(format!("{format} cannot hold a custom layer; export to `hf` or `coreml`")))
}

/// Reorders the `rows` rows of a query or key tensor for a program whose RoPE pairs neighbours.
fn pair_neighbours(values: &[f32], rows: usize, head_size: usize) -> Vec<f32> {
    let (width, mut paired) = (values.len() / rows, vec![0.0; values.len()]);
    for (row, place) in values.chunks(width).zip(crate::llama2c::neighbour_rows(rows, head_size)) {
        paired[place * width..][..width].copy_from_slice(row);
    }
    paired
}
