//! The generations of Apple silicon, whose Neural Engines differ in limits and in rounding.
//!
//! Internal to anetrain: nothing here is a stable interface.

use std::fmt;
use std::str::FromStr;

/// A chip family. A chip that we do not know counts as [`Chip::NEWEST`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[expect(missing_docs, reason = "the names are Apple's")]
pub enum Chip {
    M1,
    M2,
    M3,
    M4,
    M5,
    M6,
}

impl Chip {
    /// Every family, oldest first.
    pub const ALL: [Chip; 6] = [Chip::M1, Chip::M2, Chip::M3, Chip::M4, Chip::M5, Chip::M6];
    /// The newest family with a public record.
    pub const NEWEST: Chip = Chip::M6;
}

impl fmt::Display for Chip {
    /// The name on the command line, such as `m1`.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "m{}", *self as u8 + 1)
    }
}

impl FromStr for Chip {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let known = Chip::ALL.into_iter().find(|chip| chip.to_string().eq_ignore_ascii_case(name));
        known.ok_or_else(|| format!("unknown chip {name:?}; use m1, m2, m3, m4, m5 or m6"))
    }
}
