//! Dropout's masks.

use anetrain_ir::Dropout;
use anetrain_kernels::Panels;
use anetrain_kernels::pool::Pool;
use anetrain_kernels::simd::{MAX_LANES, Simd, vectorized};

/// Writes the mask with this number, whose rows are tokens.
pub(crate) unsafe fn mask<S: Simd>(pool: &Pool, dropout: Dropout, number: usize, out: Panels) {
    pool.split(out.panels::<S>(), out.columns * S::LANES, |panels| {
        vectorized!(S, {
            for panel in panels {
                let keys: [u32; MAX_LANES] =
                    std::array::from_fn(|lane| dropout.token_key(number, panel * S::LANES + lane));
                for channel in 0..out.columns {
                    let factors = keys.map(|key| dropout.factor(key, channel));
                    out.store(panel, channel, S::load(factors.as_ptr()));
                }
            }
        })
    });
}
