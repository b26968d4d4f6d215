//! One safetensors file, read by its header alone and written a tensor at a time.

use std::collections::BTreeMap;
use std::path::Path;

use anetrain_disk::Output;
use anetrain_ir::Weights;
use safetensors::Dtype;
use safetensors::tensor::Metadata;
use serde_json::json;

use crate::layout::Joined;
use crate::source::Source;
use crate::tensors::{StoredTensor, Tensors};
use crate::{Float, Result};

/// A header takes about 100 bytes a tensor.
const MAX_HEADER_BYTES: u64 = 16 << 20;

pub(crate) fn read(path: &Path) -> Result<Tensors> {
    let source = Source::open(path)?;
    let start = source.bytes(0, 8)?;
    if start == b"version " {
        return Err(source.problem("a Git LFS pointer, not the weights; run `git lfs pull`"));
    }
    let damaged = |cause: String| {
        source.problem(format!("not a whole safetensors file ({cause}); download or copy it again"))
    };
    let header = u64::from_le_bytes(start.as_chunks().0[0]);
    if header > MAX_HEADER_BYTES {
        let cause = format!("a header of {header} bytes, where the limit is {MAX_HEADER_BYTES}");
        return Err(damaged(cause));
    }
    // Parsing checks that the tensors are contiguous, and that each range fits its shape.
    let metadata: Metadata = serde_json::from_slice(&source.bytes(8, header as usize)?)
        .map_err(|error| damaged(error.to_string()))?;
    let expected = (8 + header).saturating_add(metadata.data_len() as u64);
    if expected != source.length {
        let cause = format!("{} bytes, where its header implies {expected}", source.length);
        return Err(damaged(cause));
    }
    let mut tensors = Tensors::new();
    // Sorted, so that an error always names the same tensor.
    for (name, info) in BTreeMap::from_iter(metadata.tensors()) {
        let float = match info.dtype {
            Dtype::F32 => Float::F32,
            Dtype::F16 => Float::F16,
            Dtype::BF16 => Float::Bf16,
            other => {
                return Err(source.problem(format!(
                    "the tensor {name:?} has type {other:?}; use a model in f32, f16 or bf16"
                )));
            }
        };
        let offset = 8 + header + info.data_offsets.0 as u64;
        tensors.insert(name, StoredTensor::new(&source, offset, float, info.shape.clone()));
    }
    Ok(tensors)
}

/// Writes `tensors` from `weights` in the type `float`, and then `copied` as they are stored.
pub(crate) fn write(
    path: &Path,
    tensors: &[Joined],
    weights: &dyn Weights,
    float: Float,
    copied: &Tensors,
) -> Result<()> {
    let (mut header, mut end) = (json!({ "__metadata__": { "format": "pt" } }), 0);
    let own = tensors.iter().map(|it| (&it.name, &it.shape, float));
    for (name, shape, float) in
        own.chain(copied.iter().map(|(name, it)| (name, &it.shape, it.float)))
    {
        let range = [end, end + shape.iter().product::<usize>() * float.bytes()];
        header[name] = json!({ "dtype": float.name(), "shape": shape, "data_offsets": range });
        end = range[1];
    }
    let mut header = header.to_string().into_bytes();
    header.resize(header.len().next_multiple_of(8), b' ');

    let mut output = Output::create(path, path)?;
    output.put(&(header.len() as u64).to_le_bytes())?;
    output.put(&header)?;
    for tensor in tensors {
        crate::float::write(float, &tensor.name, &tensor.values(weights)?, &mut output)?;
    }
    for stored in copied.values() {
        output
            .put(&stored.source.bytes(stored.offset, stored.elements() * stored.float.bytes())?)?;
    }
    Ok(output.finish()?)
}
