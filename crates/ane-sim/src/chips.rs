//! The arithmetic of each chip. Where a chip has no report, it follows its nearest neighbour.

use anetrain_ane_sys::Chip;
use anetrain_mil_eval::{Numerics, Products, Ties};

use crate::tables;

/// A product of up to this many terms is followed term by term, such as 64 × 1024 × 64.
const SMALL_PRODUCT: usize = 1 << 22;

pub(crate) fn numerics(chip: Chip) -> Numerics {
    Numerics {
        ties: Some(match chip {
            Chip::M1 => Ties::Even,
            Chip::M2 | Chip::M3 | Chip::M4 => Ties::Away,
            Chip::M5 => Ties::Up,
        }),
        products: Products {
            overflow: 32768.0,
            flush: chip == Chip::M1,
            smallest_term: if chip == Chip::M2 { 2f32.powi(-16) } else { 0.0 },
            small: SMALL_PRODUCT,
        },
        without_nan: chip == Chip::M1,
        lossy_slices: chip <= Chip::M2,
        ignores_constant_masks: true,
        table: if chip <= Chip::M4 { tables::table } else { Numerics::EXACT.table },
    }
}
