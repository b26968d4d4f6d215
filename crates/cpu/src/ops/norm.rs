//! RMS norm, its gradients, and the other sum over tokens.

use super::rows::dot;
use anetrain_kernels::pool::{Pool, share};
use anetrain_kernels::simd::{Simd, vectorized};
use anetrain_kernels::{Layout, Panels};

/// The most partial sums over tokens. One thread adds them up, so more would not be faster.
const PARTS: usize = 8;

/// The floats that [`sum_tokens`] needs for a result of `size`.
pub(crate) fn workspace(size: usize, layout: Layout) -> usize {
    layout.floats(PARTS * layout.lanes, size)
}

#[inline(always)]
unsafe fn inverse_rms<S: Simd>(
    x: Panels,
    panel: usize,
    first: usize,
    size: usize,
    epsilon: f32,
) -> S {
    let mean = dot::<S>([x, x], panel, first..first + size) / S::splat(size as f32);
    S::splat(1.0) / (mean + S::splat(epsilon)).sqrt()
}

/// `out` may be `x`.
pub(crate) unsafe fn rms_norm<S: Simd>(
    pool: &Pool,
    x: Panels,
    gain: Panels,
    epsilon: f32,
    out: Panels,
) {
    let gain = &*gain.as_slice();
    pool.split(x.panels::<S>(), x.columns * S::LANES, |panels| {
        vectorized!(S, {
            for panel in panels {
                for first in (0..x.columns).step_by(gain.len()) {
                    let factor = inverse_rms::<S>(x, panel, first, gain.len(), epsilon);
                    for (column, &gain) in (first..).zip(gain) {
                        let normed = x.load::<S>(panel, column) * factor;
                        out.store(panel, column, normed * S::splat(gain));
                    }
                }
            }
        })
    });
}

/// The gradient for `x`, plus `addend`. `out` may be any of the other activations.
pub(crate) unsafe fn input_grad<S: Simd>(
    pool: &Pool,
    [dy, x, gain]: [Panels; 3],
    addend: Option<Panels>,
    epsilon: f32,
    out: Panels,
) {
    let gain = &*gain.as_slice();
    pool.split(x.panels::<S>(), 2 * x.columns * S::LANES, |panels| {
        vectorized!(S, {
            for panel in panels {
                for first in (0..x.columns).step_by(gain.len()) {
                    let factor = inverse_rms::<S>(x, panel, first, gain.len(), epsilon);
                    let mut along = S::zero();
                    for (column, &gain) in (first..).zip(gain) {
                        let scaled = dy.load::<S>(panel, column) * S::splat(gain);
                        along = scaled.mul_add(x.load(panel, column), along);
                    }
                    let pull = along * factor * factor / S::splat(-(gain.len() as f32));
                    for (column, &gain) in (first..).zip(gain) {
                        let scaled = dy.load::<S>(panel, column) * S::splat(gain);
                        let mut dx = pull.mul_add(x.load(panel, column), scaled) * factor;
                        if let Some(addend) = addend {
                            dx = dx + addend.load(panel, column);
                        }
                        out.store(panel, column, dx);
                    }
                }
            }
        })
    });
}

/// Sums `dy` over its tokens and over each run of columns as long as `out`. With `normed`, an `x`
/// and an epsilon, each term is first multiplied by the normalised `x`: the gradient of a gain.
pub(crate) unsafe fn sum_tokens<S: Simd>(
    pool: &Pool,
    dy: Panels,
    normed: Option<(Panels, f32)>,
    workspace: *mut f32,
    out: Panels,
) {
    let (size, panels) = (out.rows, dy.panels::<S>());
    let parts = pool.tasks_for(panels, dy.columns * S::LANES).min(PARTS);
    let sums = Panels::new(workspace, parts * S::LANES, size, S::LAYOUT);
    pool.run(parts, |part, _| {
        let sums = sums.block::<S>(part * S::LANES..(part + 1) * S::LANES, 0..size);
        sums.clear::<S>();
        vectorized!(S, {
            for panel in share(panels, 1, parts, part) {
                for first in (0..dy.columns).step_by(size) {
                    let factor = match normed {
                        Some((x, epsilon)) => inverse_rms(x, panel, first, size, epsilon),
                        None => S::zero(),
                    };
                    for column in 0..size {
                        let mut term = dy.load::<S>(panel, first + column);
                        if let Some((x, _)) = normed {
                            term = term * (x.load::<S>(panel, first + column) * factor);
                        }
                        sums.store(0, column, term + sums.load(0, column));
                    }
                }
            }
        })
    });
    out.clear::<S>();
    vectorized!(S, {
        for (column, out) in out.as_slice().iter_mut().enumerate() {
            let mut sum = S::zero();
            for part in 0..parts {
                sum = sum + sums.load(part, column);
            }
            *out = sum.sum();
        }
    });
}
