//! The types that weights are kept in, and their form in memory as 32-bit words.

mod affine;
mod grid;

pub use affine::Affine;
pub use grid::Grid;
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use half::{bf16, f16};

/// A floating-point type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "UPPERCASE")]
pub enum Float {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// The upper half of an f32.
    Bf16,
}

impl Float {
    /// The size of one value.
    pub fn bytes(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }

    /// As safetensors spells it.
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// Fills `into` from the bits of as many values of this type. An f32 takes two of the `bits`.
    #[inline]
    pub fn widen(self, bits: &[u16], into: &mut [f32]) {
        match self {
            Self::F32 => bytemuck::cast_slice_mut(into).copy_from_slice(bits),
            Self::F16 => bits.reinterpret_cast::<f16>().convert_to_f32_slice(into),
            Self::Bf16 => {
                let widen = |bits: u16| f32::from_bits(u32::from(bits) << 16);
                into.iter_mut().zip(bits).for_each(|(value, &bits)| *value = widen(bits));
            }
        }
    }

    /// The reverse, to the nearest number of this type.
    #[inline]
    pub fn narrow(self, values: &[f32], bits: &mut [u16]) {
        match self {
            Self::F32 => bits.copy_from_slice(bytemuck::cast_slice(values)),
            Self::F16 => bits.reinterpret_cast_mut::<f16>().convert_from_f32_slice(values),
            Self::Bf16 => bits.reinterpret_cast_mut::<bf16>().convert_from_f32_slice(values),
        }
    }
}

/// How a parameter's values are kept. Anything but f32 is *packed*.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Storage {
    /// One after another, so that a word holds two numbers of 16 bits.
    Float(Float),
    /// Quantised in groups.
    Affine(Affine),
}

impl Storage {
    /// That of every vector, and of whatever trains.
    pub const F32: Self = Self::Float(Float::F32);

    /// The fewest values that fill whole words. A packed matrix's rows are a multiple of this long.
    #[inline]
    pub fn unit(self) -> usize {
        match self {
            Self::Float(float) => 4 / float.bytes(),
            Self::Affine(affine) => affine.group,
        }
    }

    /// The words that hold so many values, a multiple of [`Storage::unit`].
    #[inline]
    pub fn words(self, values: usize) -> usize {
        match self {
            Self::Float(Float::F32) => values,
            Self::Float(_) => values / 2,
            Self::Affine(affine) => values / affine.group * affine.group_words(),
        }
    }

    /// How it is quantised, if it is.
    pub fn affine(self) -> Option<Affine> {
        if let Self::Affine(affine) = self { Some(affine) } else { None }
    }

    /// Fills `into` with the values that `words` hold.
    #[inline(always)]
    pub fn widen(self, words: &[u32], into: &mut [f32]) {
        match self {
            Self::Float(float) => float.widen(bytemuck::cast_slice(words), into),
            Self::Affine(affine) => affine.widen(words, into),
        }
    }

    /// The reverse, as nearly as this type allows. It gives the same words on every processor and in
    /// every release, since an adapter belongs to the very base that it was trained on.
    #[inline(always)]
    pub fn pack(self, values: &[f32], words: &mut [u32]) {
        match self {
            Self::Float(float) => float.narrow(values, bytemuck::cast_slice_mut(words)),
            Self::Affine(affine) => affine.pack(values, words),
        }
    }
}

impl std::fmt::Display for Storage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Float(float) => f.write_str(&float.name().to_lowercase()),
            Self::Affine(affine) => write!(f, "int{}", affine.bits),
        }
    }
}
