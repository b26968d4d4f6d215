//! The values that options take, and their parsers.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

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
}

impl FromStr for Optimizer {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name {
            "adamw" => Ok(Self::AdamW),
            "sgd" => Ok(Self::Sgd),
            _ => Err(format!("unknown optimizer {name:?}; use adamw or sgd")),
        }
    }
}

/// A way to round a model's linears.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Quantization {
    /// Weights and activations in int8, with one scale a tensor. Linears whose inputs have huge
    /// outliers stay in floating point.
    Int8,
}

impl FromStr for Quantization {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        (name == "int8").then_some(Self::Int8).ok_or(format!("unknown type {name:?}; use int8"))
    }
}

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
