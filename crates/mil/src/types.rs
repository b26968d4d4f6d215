//! The types of MIL values.

use std::fmt;
use std::ops::RangeInclusive;

use strum::{Display, EnumString, IntoStaticStr, VariantArray};

/// The highest rank that we read. The hardware stops at 5.
pub(crate) const MAX_RANK: usize = 16;
/// The most elements in one tensor, so that no size computed from a type can overflow.
pub(crate) const MAX_ELEMENTS: usize = 1 << 40;

/// The type of one element.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, Display, EnumString, IntoStaticStr, VariantArray,
)]
#[strum(serialize_all = "lowercase")]
#[expect(missing_docs, reason = "the names are MIL's")]
pub enum DType {
    Bool,
    String,
    Fp16,
    Fp32,
    Int4,
    Int8,
    Int16,
    Int32,
    Uint1,
    Uint2,
    Uint3,
    Uint4,
    Uint6,
    Uint8,
    Uint16,
    Uint32,
    Uint64,
}

impl DType {
    /// Whether this is `fp16` or `fp32`.
    pub(crate) fn is_float(self) -> bool {
        matches!(self, Self::Fp16 | Self::Fp32)
    }

    /// The bits that an element takes in a weight file.
    pub fn bits(self) -> usize {
        match self {
            Self::String => 0,
            Self::Uint1 => 1,
            Self::Uint2 => 2,
            Self::Uint3 => 3,
            Self::Int4 | Self::Uint4 => 4,
            Self::Uint6 => 6,
            Self::Bool | Self::Int8 | Self::Uint8 => 8,
            Self::Fp16 | Self::Int16 | Self::Uint16 => 16,
            Self::Fp32 | Self::Int32 | Self::Uint32 => 32,
            Self::Uint64 => 64,
        }
    }

    /// The values of an integer type, as far as they fit an `i64`.
    pub fn range(self) -> Option<RangeInclusive<i64>> {
        let bits = self.bits().min(63);
        match self {
            Self::Bool | Self::String | Self::Fp16 | Self::Fp32 => None,
            Self::Int4 | Self::Int8 | Self::Int16 | Self::Int32 => {
                Some(-(1 << (bits - 1))..=(1 << (bits - 1)) - 1)
            }
            _ => Some(0..=i64::MAX >> (63 - bits)),
        }
    }
}

/// A tensor type with static sizes. A scalar has rank 0.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Type {
    /// The type of each element.
    pub dtype: DType,
    /// The size of each axis, slowest first.
    pub shape: Vec<usize>,
}

impl Type {
    /// A tensor type.
    pub fn new(dtype: DType, shape: impl Into<Vec<usize>>) -> Self {
        Self { dtype, shape: shape.into() }
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The number of elements, or `usize::MAX` if that overflows.
    pub fn elements(&self) -> usize {
        self.shape.iter().fold(1, |count, &size| count.saturating_mul(size))
    }

    /// The bytes that the packed elements take in a weight file.
    pub(crate) fn bytes(&self) -> usize {
        self.elements().saturating_mul(self.dtype.bits()).div_ceil(8)
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.rank() {
            0 => write!(f, "{}", self.dtype),
            _ => write!(f, "tensor<{}, {:?}>", self.dtype, self.shape),
        }
    }
}
