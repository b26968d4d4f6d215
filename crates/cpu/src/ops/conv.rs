//! The causal convolution of each channel, and its weight's gradient.

use anetrain_kernels::Panels;
use anetrain_kernels::pool::Pool;
use anetrain_kernels::simd::{MAX_LANES, Simd, vectorized};

/// The token that lies `back` before each one of a panel, as far as that is in the same example.
struct Shift {
    /// The panel in which the first of them lies, and its lane there.
    panel: isize,
    lane: usize,
    /// One for each lane that has such a token, and else zero.
    mask: [f32; MAX_LANES],
}

impl Shift {
    /// If `reversed`, the token that lies as far ahead.
    fn new<S: Simd>(positions: &[u32], panel: usize, back: usize, reversed: bool) -> Self {
        let first =
            (panel * S::LANES) as isize + if reversed { back as isize } else { -(back as isize) };
        let later =
            |lane: usize| positions.get(panel * S::LANES + lane + if reversed { back } else { 0 });
        let mask = std::array::from_fn(|lane| {
            f32::from(u8::from(later(lane).is_some_and(|&it| it as usize >= back)))
        });
        let lanes = S::LANES as isize;
        Self { panel: first.div_euclid(lanes), lane: first.rem_euclid(lanes) as usize, mask }
    }

    /// A panel beyond either end is masked, so any other stands in for it.
    #[inline(always)]
    unsafe fn load<S: Simd>(&self, x: Panels, column: usize) -> S {
        let (mut pair, last) = ([0.0; 2 * MAX_LANES], x.panels::<S>() as isize - 1);
        for half in 0..2 {
            let panel = (self.panel + half as isize).clamp(0, last) as usize;
            x.load::<S>(panel, column).store(pair.as_mut_ptr().add(half * S::LANES));
        }
        S::load(pair.as_ptr().add(self.lane)) * S::load(self.mask.as_ptr())
    }
}

/// `positions` has one for each row of `x`, which fills its panels.
pub(crate) unsafe fn convolve<S: Simd>(
    pool: &Pool,
    [x, weight]: [Panels; 2],
    reversed: bool,
    positions: &[u32],
    out: Panels,
) {
    let taps = weight.columns;
    pool.split(x.panels::<S>(), taps * x.columns * S::LANES, |panels| {
        vectorized!(S, {
            for panel in panels {
                for back in 0..taps {
                    let shift = Shift::new::<S>(positions, panel, back, reversed);
                    for column in 0..x.columns {
                        let tap = S::splat(*weight.element::<S>(column, taps - 1 - back));
                        let term = match back {
                            0 => x.load::<S>(panel, column) * tap,
                            _ => shift.load::<S>(x, column).mul_add(tap, out.load(panel, column)),
                        };
                        out.store(panel, column, term);
                    }
                }
            }
        })
    });
}

pub(crate) unsafe fn weight_grad<S: Simd>(
    pool: &Pool,
    [dy, x]: [Panels; 2],
    positions: &[u32],
    out: Panels,
) {
    let taps = out.columns;
    out.clear::<S>();
    pool.split(x.columns, taps * x.rows, |columns| {
        vectorized!(S, {
            for panel in 0..x.panels::<S>() {
                for back in 0..taps {
                    let shift = Shift::new::<S>(positions, panel, back, false);
                    for column in columns.clone() {
                        let terms = shift.load::<S>(x, column) * dy.load(panel, column);
                        *out.element::<S>(column, taps - 1 - back) += terms.sum();
                    }
                }
            }
        })
    });
}
