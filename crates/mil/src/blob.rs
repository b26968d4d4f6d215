//! The weight file, in the layout of Apple's `coremltools`.
//!
//! A 64-byte header is followed, for each tensor, by a 64-byte record and then the data. Records
//! start on multiples of 64, and everything is little-endian.

use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::{DType, Type};

/// The one weight file that a driver takes.
pub const PATH: &str = "@model_path/weights/weight.bin";

const BLOCK: usize = 64;
const VERSION: u32 = 2;
const SENTINEL: u32 = 0xDEAD_BEEF;

/// A record's code for an element type, if the format has one.
fn code(dtype: DType) -> Option<u32> {
    Some(match dtype {
        DType::Fp16 => 1,
        DType::Fp32 => 2,
        DType::Uint8 => 3,
        DType::Int8 => 4,
        DType::Int16 => 6,
        DType::Uint16 => 7,
        DType::Int4 => 8,
        DType::Uint1 => 9,
        DType::Uint2 => 10,
        DType::Uint4 => 11,
        DType::Uint3 => 12,
        DType::Uint6 => 13,
        DType::Int32 => 14,
        DType::Uint32 => 15,
        DType::Bool | DType::String | DType::Uint64 => return None,
    })
}

/// Whether a weight file can hold elements of this type.
pub fn holds(dtype: DType) -> bool {
    code(dtype).is_some()
}

/// Collects tensors into a weight file.
#[derive(Debug, Default)]
pub struct Writer {
    file: Vec<u8>,
    tensors: u32,
}

impl Writer {
    /// Appends a tensor's packed elements and returns the `offset` that `BLOBFILE` takes.
    ///
    /// # Panics
    /// If the format cannot hold the type, or `data` is not of the type's size.
    pub fn push(&mut self, ty: &Type, data: &[u8]) -> u64 {
        let code = code(ty.dtype).expect("a type that a weight file can hold");
        assert_eq!(data.len(), ty.bytes(), "the bytes of {ty}");
        let padding_bits = data.len() * 8 - ty.elements() * ty.dtype.bits();
        let record = self.file.len().next_multiple_of(BLOCK).max(BLOCK);
        self.file.resize(record, 0);
        self.file.extend(SENTINEL.to_le_bytes());
        self.file.extend(code.to_le_bytes());
        for field in [data.len(), record + BLOCK, padding_bits] {
            self.file.extend((field as u64).to_le_bytes());
        }
        self.file.resize(record + BLOCK, 0);
        self.file.extend_from_slice(data);
        self.tensors += 1;
        record as u64
    }

    /// The file, unless it holds no tensor.
    pub fn finish(mut self) -> Option<Vec<u8>> {
        let header = self.file.get_mut(..8)?;
        header[..4].copy_from_slice(&self.tensors.to_le_bytes());
        header[4..].copy_from_slice(&VERSION.to_le_bytes());
        Some(self.file)
    }
}

/// Why a tensor cannot be read. The hardware may use such a file and compute wrong numbers.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the weight file's tensor at offset {offset} {fault} (R2)")]
pub struct Error {
    offset: u64,
    fault: String,
}

/// The packed elements of the tensor whose record is at `offset`, which must be of type `ty`.
pub fn read<'a>(file: &'a [u8], offset: u64, ty: &Type) -> Result<&'a [u8], Error> {
    let fail = |fault: String| Error { offset, fault };
    let slice = |start: u64, length: u64| {
        let end = usize::try_from(start.checked_add(length)?).ok()?;
        file.get(start as usize..end)
    };
    let cut_short = || fail(format!("runs past the end of the file's {} bytes", file.len()));
    let record = slice(offset, BLOCK as u64).ok_or_else(cut_short)?;
    let field = |at: usize, bytes: usize| {
        record[at..at + bytes].iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte))
    };
    let (found_code, length, position) = (field(4, 4), field(8, 8), field(16, 8));
    if field(0, 4) != u64::from(SENTINEL) {
        return Err(fail("has no record; point BLOBFILE at the record, not at the data".into()));
    }
    if code(ty.dtype).map(u64::from) != Some(found_code) {
        return Err(fail(format!("has element type {found_code}, which is not {}", ty.dtype)));
    }
    if length != ty.bytes() as u64 {
        return Err(fail(format!("has {length} bytes, but {ty} takes {}", ty.bytes())));
    }
    if position < offset + BLOCK as u64 {
        let remedy = "count it from the start of the file";
        return Err(fail(format!("gives its data's position as {position}; {remedy}")));
    }
    slice(position, length).ok_or_else(cut_short)
}

/// The elements of the tensor whose record is at `offset`, as numbers.
pub fn read_numbers(file: &[u8], offset: u64, ty: &Type) -> Result<Vec<f32>, Error> {
    let data = read(file, offset, ty)?;
    Ok(match ty.dtype {
        DType::Fp16 => {
            let halves = data.as_chunks().0.iter().map(|&bytes| f16::from_le_bytes(bytes));
            halves.collect::<Vec<_>>().to_f32_vec()
        }
        DType::Fp32 => data.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect(),
        DType::Int8 => data.iter().map(|&byte| f32::from(byte as i8)).collect(),
        dtype => (0..ty.elements()).map(|index| integer(data, index, dtype) as f32).collect(),
    })
}

/// One element of a stream of integers, packed from each byte's lowest bit.
fn integer(data: &[u8], index: usize, dtype: DType) -> i64 {
    let bits = dtype.bits();
    let bit = |at: usize| i64::from(data[at / 8] >> (at % 8) & 1);
    let value = (0..bits).fold(0, |value, place| value | bit(index * bits + place) << place);
    let wraps = dtype.range().is_some_and(|range| value > *range.end());
    if wraps { value - (1 << bits) } else { value }
}
