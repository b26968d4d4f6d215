//! Where a device gets a program's weights from, and the types that they are stored in.

use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use half::{bf16, f16};

use crate::{Param, ParamId, Result};

/// A floating-point type that weights are stored in.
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

    /// Fills `into` from the bits of as many values of this type. An f32 takes two words.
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
}

/// The first values of a program's parameters. A device asks for one at a time, so that no
/// second copy of a model need exist.
pub trait Weights {
    /// Fills `into`, which has the parameter's length.
    fn read(&self, id: ParamId, into: &mut [f32]) -> Result<()>;

    /// The bits of the values of `param`, whose id this is, in its storage type.
    fn read_raw(&self, id: ParamId, param: &Param) -> Result<Vec<u16>> {
        let values = self.values(id, param)?;
        Ok(match param.storage {
            Float::F32 => bytemuck::cast_slice(&values).to_vec(),
            Float::F16 => values.iter().map(|&value| f16::from_f32(value).to_bits()).collect(),
            Float::Bf16 => values.iter().map(|&value| bf16::from_f32(value).to_bits()).collect(),
        })
    }

    /// [`Weights::read`] into a new vector.
    fn values(&self, id: ParamId, param: &Param) -> Result<Vec<f32>> {
        let mut values = vec![0.0; param.elements()];
        self.read(id, &mut values).map(|()| values)
    }
}

impl Weights for Vec<Vec<f32>> {
    fn read(&self, id: ParamId, into: &mut [f32]) -> Result<()> {
        into.copy_from_slice(&self[id.0]);
        Ok(())
    }
}
