//! The values that options take, and their parsers.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// Implements `FromStr` for an enum, from the name of each variant. Any other name gets a message
/// that lists them. That is the error, unless a type and a function to make it from one follow.
macro_rules! from_names {
    ($ty:ty, $noun:literal, $names:tt) => {
        from_names!($ty, $noun, $names, String, String::from);
    };
    ($ty:ty, $noun:literal, { $($name:literal => $variant:ident),* $(,)? }, $error:ty, $make:path) => {
        impl std::str::FromStr for $ty {
            type Err = $error;

            fn from_str(name: &str) -> Result<Self, $error> {
                match name {
                    $($name => Ok(Self::$variant),)*
                    _ => Err($make(crate::options::unknown($noun, name, &[$($name),*]))),
                }
            }
        }
    };
}
pub(crate) use from_names;

pub fn unknown(noun: &str, name: &str, known: &[&str]) -> String {
    let (others, last) = known.split_at(known.len() - 1);
    let or = if others.is_empty() { "" } else { " or " };
    format!("unknown {noun} {name:?}; use {}{or}{}", others.join(", "), last[0])
}

/// How gradients become updates, as in PyTorch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Optimizer {
    /// With betas 0.9 and 0.95, and epsilon 1e-8.
    #[default]
    AdamW,
    /// With no momentum.
    Sgd,
    /// Muon for the layers' matrices, with momentum 0.95 and updates of AdamW's size, and AdamW for the rest.
    Muon,
}

from_names!(Optimizer, "optimizer", { "adamw" => AdamW, "sgd" => Sgd, "muon" => Muon });

/// A way to round a model's linears.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Quantization {
    /// Weights and activations in int8, with one scale a tensor. Linears whose inputs have huge
    /// outliers stay in floating point.
    Int8,
}

from_names!(Quantization, "type", { "int8" => Int8 });

pub fn positive<T: FromStr + PartialOrd + From<u8>>(text: &str) -> Result<T, String> {
    let number = text.parse().ok().filter(|number| *number >= T::from(1));
    number.ok_or_else(|| "give a whole number of at least 1".into())
}

pub fn non_negative(text: &str) -> Result<f64, String> {
    let in_range = |x: &f64| (0.0..=f64::from(f32::MAX)).contains(x);
    text.parse().ok().filter(in_range).ok_or_else(|| "give a finite number of at least 0".into())
}

pub fn probability(text: &str) -> Result<f64, String> {
    let in_range = |p: &f64| (0.0..=1.0).contains(p);
    text.parse().ok().filter(in_range).ok_or_else(|| "give a number from 0 to 1".into())
}

pub fn fraction(text: &str) -> Result<f64, String> {
    let share = text.parse().ok().filter(|share| (0.0..1.0).contains(share));
    share.ok_or_else(|| "give a number of at least 0 and less than 1".into())
}

pub fn gib_as_bytes(text: &str) -> Result<u64, String> {
    non_negative(text).map(|gib| (gib * f64::from(1 << 30)) as u64)
}
