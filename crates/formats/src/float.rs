//! Writes weights in the types that they are stored in.

use anetrain_disk::Output;
use anetrain_ir::Float;

use crate::{Error, Result, rounding};

const _: () = assert!(cfg!(target_endian = "little"), "tensors are copied as the files hold them");

/// Elements that are converted at a time, few enough to stay in the cache.
pub(crate) const CHUNK: usize = 1 << 16;

/// Writes `values`, with [`rounding`] if need be, or refuses the tensor `name` if one overflows.
pub(crate) fn write(float: Float, name: &str, values: &[f32], output: &mut Output) -> Result<()> {
    for chunk in values.chunks(CHUNK) {
        check_range(float, name, chunk)?;
        match float {
            Float::F32 => output.put(bytemuck::cast_slice(chunk))?,
            Float::F16 => output.put(bytemuck::cast_slice(&rounding::to_f16(chunk)))?,
            Float::Bf16 => output.put(bytemuck::cast_slice(&rounding::to_bf16(chunk)))?,
        }
    }
    Ok(())
}

fn check_range(float: Float, name: &str, values: &[f32]) -> Result<()> {
    // The least magnitudes that round to infinity.
    let limit = match float {
        Float::F32 => f32::INFINITY,
        Float::F16 => 65_520.0,
        Float::Bf16 => f32::from_bits(0x7f7f_8000),
    };
    let Some(value) = first_beyond(values, limit) else { return Ok(()) };
    Err(Error::Refused(if value.is_finite() {
        let float = float.name().to_lowercase();
        format!("{name} holds {value}, which overflows {float}; use `--dtype f32`")
    } else {
        format!("{name} holds {value}, so the model was not written; train with a lower `--lr`")
    }))
}

/// The first value that is not a number, or whose magnitude is at least `limit`.
pub(crate) fn first_beyond(values: &[f32], limit: f32) -> Option<f32> {
    let within = |value: &f32| value.abs() < limit;
    // With no early exit, the usual case runs as vector code.
    if values.iter().fold(true, |all, value| all & within(value)) {
        return None;
    }
    values.iter().copied().find(|value| !within(value))
}
