//! The arithmetic of each chip. Where a chip has no report, it follows its nearest neighbour.

use anetrain_ane_sys::Chip;
use anetrain_mil_eval::{Numerics, Products, Ties};

use crate::tables;

pub(crate) fn numerics(chip: Chip) -> Numerics {
    Numerics {
        ties: Some(match chip {
            Chip::M1 => Ties::Even,
            Chip::M2 | Chip::M3 | Chip::M4 => Ties::Away,
            Chip::M5 | Chip::M6 => Ties::Up,
        }),
        products: if chip == Chip::M1 { Products::FlushedFixedPoint } else { Products::FixedPoint },
        without_nan: chip == Chip::M1,
        lossy_slices: chip <= Chip::M2,
        ignores_constant_masks: true,
        table: if chip <= Chip::M4 { tables::table } else { Numerics::EXACT.table },
    }
}
