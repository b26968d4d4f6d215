//! Rotary position embedding.

use anetrain_ir::Rotation;

use anetrain_kernels::Panels;
use anetrain_kernels::pool::Pool;
use anetrain_kernels::simd::{Simd, vectorized};

/// Writes each token's cosines and then its sines. All layers share the result.
pub(crate) unsafe fn angles<S: Simd>(
    pool: &Pool,
    rotation: &Rotation,
    positions: &[u32],
    out: Panels,
) {
    let pairs = rotation.frequencies.len();
    // A sine and a cosine take as long as moving some 64 floats.
    pool.split(out.panels::<S>(), 64 * pairs * S::LANES, |panels| {
        let tokens = panels.start * S::LANES..panels.end * S::LANES;
        for (token, &position) in tokens.clone().zip(&positions[tokens]) {
            for pair in 0..pairs {
                let (sin, cos) = rotation.sin_cos(position, pair);
                *out.element::<S>(token, pair) = cos as f32;
                *out.element::<S>(token, pairs + pair) = sin as f32;
            }
        }
    });
}

/// `out` may be `x`.
pub(crate) unsafe fn rotate<S: Simd>(
    pool: &Pool,
    x: Panels,
    angles: Panels,
    (head_size, inverse): (usize, bool),
    out: Panels,
) {
    let pairs = angles.columns / 2;
    pool.split(x.panels::<S>(), x.columns * S::LANES, |panels| {
        vectorized!(S, {
            let direction = S::splat(if inverse { -1.0 } else { 1.0 });
            for panel in panels {
                for head in (0..x.columns).step_by(head_size) {
                    for pair in 0..pairs {
                        let cos = angles.load::<S>(panel, pair);
                        let sin = angles.load::<S>(panel, pairs + pair) * direction;
                        let (low, high) = (head + pair, head + pairs + pair);
                        let (a, b) = (x.load::<S>(panel, low), x.load::<S>(panel, high));
                        out.store(panel, low, a * cos - b * sin);
                        out.store(panel, high, b * cos + a * sin);
                    }
                    for column in head + 2 * pairs..head + head_size {
                        out.store(panel, column, x.load::<S>(panel, column));
                    }
                }
            }
        })
    });
}
