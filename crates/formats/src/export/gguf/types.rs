//! The types of a GGUF file's tensors, and which tensor takes which.

use anetrain_disk::Output;
use half::f16;

use super::blocks::{self, LARGE, SMALL};
use super::container::ALIGNMENT;
use crate::export::quantize::{Run, check_range, each_run};
use crate::{Float, Result};

/// What a file's matrices are mostly stored as.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(non_camel_case_types, reason = "these are llama.cpp's names")]
pub enum GgufType {
    /// As floating-point numbers.
    Float(Float),
    /// In blocks of 32 int8 codes with one f16 scale.
    Q8_0,
    /// In 4 bits, and in 6 for the matrices that suffer most.
    Q4_K_M,
}

/// How one tensor is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(non_camel_case_types, reason = "these are llama.cpp's names")]
pub(super) enum TensorType {
    Float(Float),
    Q8_0,
    Q6_K,
    Q5_0,
    Q4_K,
}

impl GgufType {
    /// Its `general.file_type`.
    pub(super) fn code(self) -> u32 {
        match self {
            Self::Float(Float::F32) => 0,
            Self::Float(Float::F16) => 1,
            Self::Float(Float::Bf16) => 32,
            Self::Q8_0 => 7,
            Self::Q4_K_M => 15,
        }
    }

    /// The type of a tensor of this shape. `takes_more_bits` says whether Q4_K_M
    /// gives it six. A row that is no whole number of blocks takes the type that llama.cpp would.
    pub(super) fn of_tensor(self, shape: &[usize], takes_more_bits: bool) -> TensorType {
        // llama.cpp takes vectors and convolutions in f32 only.
        let &[_, columns] = shape else { return TensorType::Float(Float::F32) };
        match (self, columns.is_multiple_of(LARGE), takes_more_bits) {
            (Self::Float(float), ..) => TensorType::Float(float),
            _ if !columns.is_multiple_of(SMALL) => TensorType::Float(Float::F16),
            (Self::Q8_0, ..) | (Self::Q4_K_M, false, true) => TensorType::Q8_0,
            (Self::Q4_K_M, true, true) => TensorType::Q6_K,
            (Self::Q4_K_M, false, false) => TensorType::Q5_0,
            (Self::Q4_K_M, true, false) => TensorType::Q4_K,
        }
    }
}

/// For each of these tensors, whether Q4_K_M gives it more bits. The classifier has them. So have the
/// values' and the down projections in the first and the last eighth of the layers, and in every third between.
pub(super) fn take_more_bits(names: &[String]) -> Vec<bool> {
    let kind = |name: &str| {
        match name.split('.').nth(2) {
            Some("attn_v" | "attn_qkv") => Some("values"),
            Some("ffn_down") => Some("down"),
            _ => None,
        }
        .filter(|_| name.ends_with(".weight"))
    };
    let classifier = if names.iter().any(|name| name == "output.weight") {
        "output.weight"
    } else {
        "token_embd.weight"
    };
    let takes_more = |(place, name): (usize, &String)| {
        let Some(own) = kind(name) else { return name == classifier };
        let count_alike =
            |names: &[String]| names.iter().filter(|name| kind(name) == Some(own)).count();
        let (index, count) = (count_alike(&names[..place]), count_alike(names));
        index < count / 8 || index >= 7 * count / 8 || (index - count / 8) % 3 == 2
    };
    names.iter().enumerate().map(takes_more).collect()
}

/// A quantised type's block: its values, its bytes, its highest code, and what writes it.
type Block = (usize, usize, f32, fn(Run<'_>, &mut [u8]));

impl TensorType {
    pub(super) fn code(self) -> u32 {
        match self {
            Self::Float(Float::F32) => 0,
            Self::Float(Float::F16) => 1,
            Self::Float(Float::Bf16) => 30,
            Self::Q8_0 => 8,
            Self::Q6_K => 14,
            Self::Q5_0 => 6,
            Self::Q4_K => 12,
        }
    }

    fn block(self) -> Result<Block, Float> {
        match self {
            Self::Float(float) => Err(float),
            Self::Q8_0 => Ok((SMALL, 34, 254.0, blocks::q8_0)),
            Self::Q6_K => Ok((LARGE, 210, 63.0, blocks::q6_k)),
            Self::Q5_0 => Ok((SMALL, 22, 31.0, blocks::q5_0)),
            Self::Q4_K => Ok((LARGE, 144, 15.0, blocks::q4_k)),
        }
    }

    pub(super) fn bytes(self, elements: usize) -> usize {
        self.block().map_or_else(
            |float| elements * float.bytes(),
            |(values, bytes, ..)| elements / values * bytes,
        )
    }

    /// Writes a tensor's `values` and its padding. `base` has those before the tuning, if they were quantised.
    pub(super) fn write(
        self,
        name: &str,
        values: &[f32],
        base: Option<&[f32]>,
        output: &mut Output,
    ) -> Result<()> {
        let length = self.bytes(values.len());
        match self.block() {
            Err(float) => crate::float::write(float, name, values, output)?,
            Ok((size, _, top, write)) => {
                // Every type's scale is in f16, and is at most the largest value over this.
                check_range(name, values, f16::MAX.to_f32() * top / 2.0)?;
                let mut bytes = vec![0; length];
                each_run((values, base), (size, top), &mut bytes, |run, _, block| {
                    write(run, block)
                });
                output.put(&bytes)?;
            }
        }
        Ok(output.put(&[0; ALIGNMENT][..length.next_multiple_of(ALIGNMENT) - length])?)
    }
}
