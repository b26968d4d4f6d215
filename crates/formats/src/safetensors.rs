//! One safetensors file, read by its header alone and written a tensor at a time.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use anetrain_ir::{Param, ParamId, Weights};
use safetensors::Dtype;
use safetensors::tensor::Metadata;
use serde_json::json;

use crate::tensors::{CHUNK, Source, Stored, Tensors, shape};
use crate::{Error, Float, Result};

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
        return Err(damaged(format!(
            "a header of {header} bytes, where the limit is {MAX_HEADER_BYTES}"
        )));
    }
    // Parsing checks that the tensors are contiguous, and that each range fits its shape.
    let metadata: Metadata = serde_json::from_slice(&source.bytes(8, header as usize)?)
        .map_err(|error| damaged(error.to_string()))?;
    let expected = (8 + header).saturating_add(metadata.data_len() as u64);
    if expected != source.length {
        return Err(damaged(format!(
            "{} bytes, where its header implies {expected}",
            source.length
        )));
    }
    let mut tensors = Tensors::new();
    for (name, info) in metadata.tensors().into_iter().collect::<std::collections::BTreeMap<_, _>>()
    {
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
        tensors.insert(name, Stored::new(&source, offset, float, info.shape.clone()));
    }
    Ok(tensors)
}

pub(crate) fn write(
    path: &Path,
    params: &[(ParamId, &Param)],
    weights: &dyn Weights,
    float: Float,
) -> Result<()> {
    let mut header = json!({ "__metadata__": { "format": "pt" } });
    let mut end = 0;
    for (_, param) in params {
        let range = [end, end + param.elements() * float.bytes()];
        let dtype = format!("{float:?}").to_uppercase();
        header[&param.name] =
            json!({ "dtype": dtype, "shape": shape(param.ty), "data_offsets": range });
        end = range[1];
    }
    let mut header = header.to_string().into_bytes();
    header.resize(header.len().next_multiple_of(8), b' ');

    let mut file = File::create(path).map_err(Error::writing(path))?;
    let mut put = |bytes: &[u8]| file.write_all(bytes).map_err(Error::writing(path));
    put(&(header.len() as u64).to_le_bytes())?;
    put(&header)?;
    let mut bytes = Vec::new();
    for &(id, param) in params {
        let mut values = vec![0.0; param.elements()];
        weights.read(id, &mut values)?;
        for chunk in values.chunks(CHUNK) {
            bytes.clear();
            float.encode(&param.name, chunk, &mut bytes)?;
            put(&bytes)?;
        }
    }
    Ok(())
}
