//! llama2.c's version 0, the one that `run.c` reads.

use std::path::Path;

use anetrain_disk::Output;
use anetrain_models::{Config, Features, Linear, RopeScaling};
use rustix::fs::{XattrFlags, getxattr, setxattr};

use super::destination::export_file;
use super::{pair_neighbours, refuse_custom_layers};
use crate::llama2c::{Part, ROPE_TABLES, layout};
use crate::{Error, Float, Result, StoredModel};

/// The format has no room for a mark, so the mark is an extended attribute of the file.
const MARK: &str = "user.anetrain.export";

/// Writes a llama2.c model, or names what the format cannot hold.
pub fn llama2c(model: &StoredModel, out: &Path) -> Result<()> {
    let config = model.config();
    refuse_custom_layers(model, "llama2.c's format")?;
    let misfits = misfits(config);
    if !misfits.is_empty() {
        return Err(Error::Refused(format!(
            "the llama2.c format cannot hold this model, which has {}; use `--format gguf` or `hf`",
            misfits.join(", and ")
        )));
    }
    let is_marked = |path: &Path| getxattr(path, MARK, &mut [0u8; 8]).is_ok();
    export_file(model, out, is_marked, |path| {
        write(&model.clone().merged(), Output::create(path, out)?)?;
        // Where a file system has no such attributes, a later export refuses to replace this one.
        let _ = setxattr(path, MARK, b"1", XattrFlags::empty());
        Ok(())
    })
}

/// The format stores sizes only. Everything else is fixed in `run.c`.
fn misfits(config: &Config) -> Vec<String> {
    let Features { qkv_bias, output_bias, ffn_bias, head_norms, .. } = config.features;
    let is_llama = matches!(config.family.gguf, "llama" | "qwen2" | "qwen3");
    let (heads, base, epsilon) = (config.heads, config.rope.base, config.epsilon);
    let head_size =
        format!("a `head_dim` of {} where the format implies width / heads", heads.size);
    let checks = [
        (!is_llama, format!("the layers of {}", config.family.model_type)),
        (qkv_bias || output_bias || ffn_bias, "biases".into()),
        (head_norms, "q/k norms".into()),
        (heads.query * heads.size != config.width, head_size),
        (base != 10_000.0, format!("a RoPE base (`rope_theta`) of {base} in place of 10000")),
        (config.rope.scaling != RopeScaling::None, "RoPE scaling".into()),
        (epsilon != 1e-5, format!("an `rms_norm_eps` of {epsilon:e} in place of 1e-5")),
        (config.window().is_some(), "a sliding window".into()),
    ];
    checks.into_iter().filter_map(|(fails, cause)| fails.then_some(cause)).collect()
}

fn write(model: &StoredModel, mut output: Output) -> Result<()> {
    let (config, program) = (model.config(), model.program()?);
    let (weights, heads) = (model.weights(&program), config.heads);
    let sizes = [config.width, config.hidden, config.layers, heads.query, heads.key_value];
    let vocabulary = config.vocabulary as i32 * if config.tied { 1 } else { -1 };
    output.put(bytemuck::cast_slice(&sizes.map(|size| size as i32)))?;
    output.put(bytemuck::cast_slice(&[vocabulary, config.context as i32]))?;
    for part in layout(config, 0) {
        match part {
            Part::Tensor(name, shape, linear) => {
                let mut values = weights.named(&name)?;
                if matches!(linear, Some(Linear::Query | Linear::Key)) {
                    values = pair_neighbours(&values, shape[0], heads.size);
                }
                crate::float::write(Float::F32, &name, &values, &mut output)?;
            }
            Part::RopeTables => write_rope_tables(model, &mut output)?,
        }
    }
    Ok(output.finish()?)
}

fn write_rope_tables(model: &StoredModel, output: &mut Output) -> Result<()> {
    // Libraries round sines differently, so a file gets its own tables back.
    if let Some(tables) = model.base.as_ref().and_then(|base| base.tensors.get(ROPE_TABLES)) {
        return Ok(output.put(&tables.source.bytes(tables.offset, 4 * tables.elements())?)?);
    }
    let config = model.config();
    let rotation = config.rope.rotation(config.heads.size, 0);
    for cosines in [true, false] {
        for position in 0..config.context as u32 {
            for pair in 0..rotation.frequencies.len() {
                let (sin, cos) = rotation.sin_cos(position, pair);
                output.put(&(if cosines { cos } else { sin } as f32).to_le_bytes())?;
            }
        }
    }
    Ok(())
}
