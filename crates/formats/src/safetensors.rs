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
use crate::tensors::{Element, StoredTensor, Tensors, unreadable_type};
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
    let format = metadata.metadata().as_ref().and_then(|notes| notes.get("format"));
    let mut tensors = Tensors::new();
    // Sorted, so that an error always names the same tensor.
    for (name, info) in BTreeMap::from_iter(metadata.tensors()) {
        let float = match info.dtype {
            Dtype::F32 => Float::F32,
            Dtype::F16 => Float::F16,
            Dtype::BF16 => Float::Bf16,
            Dtype::U32 => Float::F32,
            other => return Err(source.problem(unreadable_type(&name, &format!("{other:?}")))),
        };
        let offset = 8 + header + info.data_offsets.0 as u64;
        let mut stored = StoredTensor::new(&source, offset, float, info.shape.clone());
        if info.dtype == Dtype::U32 {
            stored.element = Element::Codes;
        }
        stored.is_from_mlx = format.is_some_and(|format| format == "mlx");
        tensors.insert(name, stored);
    }
    Ok(tensors)
}

/// A tensor in a file's header.
pub(crate) struct Entry {
    name: String,
    dtype: &'static str,
    shape: Vec<usize>,
    bytes: usize,
}

impl Entry {
    pub fn floats(name: String, float: Float, shape: Vec<usize>) -> Self {
        Self {
            name,
            dtype: float.name(),
            bytes: shape.iter().product::<usize>() * float.bytes(),
            shape,
        }
    }

    pub fn words(name: String, shape: Vec<usize>) -> Self {
        Self { dtype: "U32", ..Self::floats(name, Float::F32, shape) }
    }
}

/// Starts a file for the program that `format` names. The tensors' data must follow in their order.
pub(crate) fn create(path: &Path, format: &str, entries: &[Entry]) -> Result<Output> {
    let (mut header, mut end) = (json!({ "__metadata__": { "format": format } }), 0);
    for Entry { name, dtype, shape, bytes } in entries {
        header[name] =
            json!({ "dtype": dtype, "shape": shape, "data_offsets": [end, end + bytes] });
        end += bytes;
    }
    let mut header = header.to_string().into_bytes();
    header.resize(header.len().next_multiple_of(8), b' ');

    let mut output = Output::create(path, path)?;
    output.put(&(header.len() as u64).to_le_bytes())?;
    output.put(&header)?;
    Ok(output)
}

/// Writes `tensors` from `weights` in the type `float`, and then `copied` as they are stored.
pub(crate) fn write(
    path: &Path,
    tensors: &[Joined],
    weights: &dyn Weights,
    float: Float,
    copied: &Tensors,
) -> Result<()> {
    let own = tensors.iter().map(|it| Entry::floats(it.name.clone(), float, it.shape.clone()));
    let as_stored = |(name, it): (&String, &StoredTensor)| match it.element {
        Element::Float(float) => Entry::floats(name.clone(), float, it.shape.clone()),
        Element::Codes | Element::Affine(..) => Entry::words(name.clone(), it.shape.clone()),
    };
    let entries: Vec<Entry> = own.chain(copied.iter().map(as_stored)).collect();
    let mut output = create(path, "pt", &entries)?;
    for tensor in tensors {
        let mut write =
            |values: &[f32]| crate::float::write(float, &tensor.name, values, &mut output);
        // The noise of rounding depends on where a tensor is cut, and is to be the same in every format.
        if float == Float::F32 {
            tensor.each_block(weights, &mut write)?
        } else {
            write(&tensor.values(weights)?)?
        }
    }
    for (stored, entry) in copied.values().zip(&entries[tensors.len()..]) {
        output.put(&stored.source.bytes(stored.offset, entry.bytes)?)?;
    }
    Ok(output.finish()?)
}
