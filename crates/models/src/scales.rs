//! Which tensors of a model are rounded to int8, and with what scale.

use std::collections::BTreeMap;

use anetrain_ir::int8;

use crate::{Config, Error, Result, Site};

/// One scale for each quantised tensor, by the name of the frozen parameter that holds it.
///
/// A [`Site`] has scales for its input and for all of its linears' weights, or it has none and
/// stays in floating point.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Scales(pub BTreeMap<String, f32>);

impl Scales {
    /// Covers every site with a stand-in scale, for a program that is yet to be calibrated or
    /// that is only planned or timed.
    pub fn nominal(config: &Config) -> Self {
        let names =
            (0..config.layers).flat_map(|layer| Site::ALL.map(|site| Self::names(site, layer)));
        Self(names.flatten().map(|name| (name, 1.0 / 64.0)).collect())
    }

    /// Whether a site is rounded to int8.
    pub fn covers(&self, site: Site, layer: usize) -> bool {
        self.0.contains_key(&site.input_scale(layer))
    }

    /// The names of a site's scales: the input's, then each weight's.
    pub fn names(site: Site, layer: usize) -> Vec<String> {
        let weights = site.linears().iter().map(|linear| linear.weight_scale(layer));
        std::iter::once(site.input_scale(layer)).chain(weights).collect()
    }

    /// Checks that these are the scales of whole sites of this model, and that fp16 holds each.
    pub fn check(&self, config: &Config) -> Result<()> {
        if !config.has_llama_linears() {
            return Err(Error::Unsupported(format!(
                "int8 needs layers with Llama's seven linears, and a {} model has others; use f16",
                config.family.model_type
            )));
        }
        let mut unclaimed = self.0.clone();
        let sites = (0..config.layers).flat_map(|layer| Site::ALL.map(|site| (site, layer)));
        let covered = sites.filter(|&(site, layer)| self.covers(site, layer));
        for name in covered.flat_map(|(site, layer)| Self::names(site, layer)) {
            let Some(scale) = unclaimed.remove(&name) else {
                return Err(Error::Invalid(format!("the int8 scale {name} is missing")));
            };
            let range = int8::scale_for(0.0)..=int8::scale_for(f32::MAX);
            if !range.contains(&scale) || int8::round_half_away(scale) != scale {
                return Err(Error::Invalid(format!(
                    "the int8 scale {name} is {scale}; it must be an fp16 number from {} to {}",
                    range.start(),
                    range.end()
                )));
            }
        }
        match unclaimed.keys().next() {
            Some(name) => Err(Error::Invalid(format!("the int8 scale {name:?} fits no tensor"))),
            None => Ok(()),
        }
    }
}
