//! The type that a base's frozen matrices are kept in, and an adapter's record of it.
//!
//! Quantising changes the base, and an adapter is right only on the base that it was trained on. So
//! the type is saved with the adapter, and applies whenever that is opened, merged or exported.

use std::path::Path;
use std::str::FromStr;

use anetrain_disk as disk;
use anetrain_ir::{Affine, Float, Param, Storage};
use anetrain_models::CLASSIFIER;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{Error, Result};

/// A file of its own, because PEFT warns of keys in its config that it does not know.
const FILE: &str = "base_dtype.json";
/// It also stands for the way of quantising: the groups, and [`Storage::pack`].
const VERSION: u32 = 1;

/// A narrower model loses most by quantising and needs least memory, so it takes the smaller groups.
const WIDE: usize = 2048;

/// How a model's frozen matrices are kept in memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum BaseDtype {
    /// In their file's type, which loses nothing, or in the one that their adapter was trained on.
    #[default]
    Auto,
    /// In IEEE single precision.
    F32,
    /// Rounded to the nearest bf16 number.
    Bf16,
    /// Quantised to 8 bits, in groups of 64.
    Int8,
    /// Quantised to 4 bits, in groups of 32, or of 64 in a model that is 2,048 wide or more. The embedding and the classifier take 8 bits.
    Int4,
}

impl FromStr for BaseDtype {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let all = [Self::Auto, Self::F32, Self::Bf16, Self::Int8, Self::Int4];
        let found = all.into_iter().find(|dtype| dtype.to_string() == name);
        found.ok_or_else(|| format!("unknown type {name:?}; use auto, f32, bf16, int8 or int4"))
    }
}

#[derive(Deserialize)]
struct Record {
    version: u32,
    dtype: BaseDtype,
}

impl BaseDtype {
    /// Whether it may change a weight's value.
    pub fn rounds(self) -> bool {
        !matches!(self, Self::Auto | Self::F32)
    }

    /// The type for a parameter that its file has in `stored`. One that is quantised already is
    /// never quantised again to as many bits or more, and one whose shape does not fit stays as it is.
    pub(crate) fn storage(self, param: &Param, stored: Storage, model_width: usize) -> Storage {
        let is_table = param.name == CLASSIFIER || param.name.contains("embed_tokens");
        let affine = |bits, group| Storage::Affine(Affine { bits, group, float: Float::Bf16 });
        let wanted: &[Storage] = match self {
            Self::Auto => &[],
            Self::F32 => &[Storage::F32],
            Self::Bf16 => &[Storage::Float(Float::Bf16)],
            Self::Int4 if !is_table && model_width < WIDE => &[affine(4, 32)],
            Self::Int4 if !is_table => &[affine(4, 64), affine(4, 32)],
            Self::Int8 | Self::Int4 => &[affine(8, 64), affine(8, 32)],
        };
        let gains = |storage: &Storage| {
            stored.affine().zip(storage.affine()).is_none_or(|(old, new)| new.bits < old.bits)
        };
        let mut choices = wanted.iter().copied().filter(gains).chain([stored]);
        choices.find(|&storage| param.fits(storage)).unwrap_or(Storage::F32)
    }

    /// What the adapter in `folder` was trained on.
    pub(crate) fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(FILE);
        if !path.exists() {
            return Ok(Self::Auto);
        }
        let Record { version, dtype } = disk::read_json(&path)?;
        if version > VERSION {
            return Err(Error::file(&path, format!("it has version {version}; update anetrain")));
        }
        Ok(dtype)
    }

    pub(crate) fn write(self, folder: &Path) -> Result<()> {
        if self.rounds() {
            disk::write_json(&folder.join(FILE), &json!({ "version": VERSION, "dtype": self }))?;
        }
        Ok(())
    }
}
