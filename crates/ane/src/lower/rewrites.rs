//! The rewrites that pay at some sizes and not at others. None changes what a program computes.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::tiles::Tiling;

/// How one kernel is lowered. The default uses only forms that have a hardware record.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Rewrites {
    /// Attention goes a tile at a time.
    #[serde(flatten)]
    pub tiling: Tiling,
    /// The query heads of one key/value head share one copy of the mask.
    pub shared_mask: bool,
    /// Products that are added up become one, where that moves less memory.
    pub joined_products: bool,
    /// Matrices of up to this many rows that read the same activations, such as q, k and v, become one.
    pub stacked_weights: Option<usize>,
    /// RoPE is one multiply and one sum, in place of a product, two multiplies and an add.
    pub rope_as_sum: bool,
    /// Attention's weights enter their products as they are, which is for chips that keep subnormal
    /// operands (R36). It follows from the chip, so a run does not save it.
    #[serde(skip)]
    pub unraised_weights: bool,
}

impl Rewrites {
    /// Those that the plain and packed forms keep. A long row still goes in blocks of queries.
    pub fn on_record(self) -> Self {
        Self { unraised_weights: self.unraised_weights, ..Self::default() }
    }
}

/// The names of those that are on.
impl fmt::Display for Rewrites {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Tiling { query_block, head_block } = self.tiling;
        for (name, size) in [
            ("query_block", query_block),
            ("head_block", head_block),
            ("stacked_weights", self.stacked_weights),
        ] {
            size.iter().try_for_each(|size| write!(f, " {name}={size}"))?;
        }
        let switches = [
            ("shared_mask", self.shared_mask),
            ("joined_products", self.joined_products),
            ("rope_as_sum", self.rope_as_sum),
            ("unraised_weights", self.unraised_weights),
        ];
        switches.iter().filter(|(_, is_on)| *is_on).try_for_each(|(name, _)| write!(f, " {name}"))
    }
}
