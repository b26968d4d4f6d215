//! The rewrites that pay at some sizes and not at others. None changes what a program computes.

use std::fmt;

use serde::{Deserialize, Serialize};

/// How one kernel is lowered. The default uses only forms that have a hardware record.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rewrites {
    /// Attention takes at most this many queries at a time, and only the keys up to them.
    pub query_block: Option<usize>,
    /// It takes at most this many key/value heads at a time, so that their scores stay on the chip.
    pub head_block: Option<usize>,
    /// The query heads of one key/value head share one copy of the mask.
    pub shared_mask: bool,
    /// Products that are added up become one, where that moves less memory.
    pub joined_products: bool,
    /// RoPE is one multiply and one sum, in place of a product, two multiplies and an add.
    pub rope_as_sum: bool,
    /// Attention's weights enter their products as they are, which is for chips that keep subnormal
    /// operands (R36). It follows from the chip, so a run does not save it.
    #[serde(skip)]
    pub unraised_weights: bool,
}

impl Rewrites {
    /// Those that the plain and packed forms keep. Blocks of queries bound the memory of a long row.
    pub fn on_record(self) -> Self {
        let Self { query_block, unraised_weights, .. } = self;
        let query_block = query_block.map(|block| block.max(1024));
        Self { query_block, unraised_weights, ..Self::default() }
    }
}

/// The names of those that are on.
impl fmt::Display for Rewrites {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (name, size) in [("query_block", self.query_block), ("head_block", self.head_block)] {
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
