//! A weight of floats times one vector or several. Each element is summed in the same order either way.

use anetrain_ir::Float;

use super::{STREAMS, Target, Vectors, fetch_ahead};
use crate::packed::load_pair;
use crate::simd::{Simd, vectorized};
use crate::{Packed, Panels, TILE_PANELS};

/// A weight that is read a word of each row at a time.
pub(super) trait Words: Copy {
    /// The columns in a word.
    const COLUMNS: usize;

    fn address<S: Simd>(self, panel: usize, word: usize) -> *const f32;

    /// One of the columns in the words at `address`.
    unsafe fn column<S: Simd>(address: *const f32, index: usize) -> S;
}

impl Words for Panels {
    const COLUMNS: usize = 1;

    #[inline(always)]
    fn address<S: Simd>(self, panel: usize, word: usize) -> *const f32 {
        self.vector::<S>(panel, word)
    }

    #[inline(always)]
    unsafe fn column<S: Simd>(address: *const f32, _: usize) -> S {
        S::load(address)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Halves<const IS_BF16: bool>(pub Packed);

impl<const IS_BF16: bool> Words for Halves<IS_BF16> {
    const COLUMNS: usize = 2;

    #[inline(always)]
    fn address<S: Simd>(self, panel: usize, word: usize) -> *const f32 {
        self.0.vector::<S>(panel, word)
    }

    #[inline(always)]
    unsafe fn column<S: Simd>(address: *const f32, index: usize) -> S {
        load_pair::<S>(if IS_BF16 { Float::Bf16 } else { Float::F16 }, address)[index]
    }
}

pub(super) unsafe fn multiply<S: Simd>(w: impl Words, x: Vectors, target: Target) {
    if x.count == 1 { of_one::<S>(w, x.get(0), target) } else { of_several::<S>(w, x, target) }
}

/// Narrow vectors need more sums in flight to hide their latency. Wide ones are faster from memory with fewer.
unsafe fn of_one<S: Simd>(w: impl Words, x: &[f32], target: Target) {
    if S::LANES == 16 {
        in_streams::<S, _, 2>(w, x, target)
    } else {
        in_streams::<S, _, STREAMS>(w, x, target)
    }
}

/// Each stream runs through neighbouring panels, which follow one another in memory.
unsafe fn in_streams<S: Simd, W: Words, const STREAMS: usize>(w: W, x: &[f32], target: Target) {
    vectorized!(S, {
        let count = target.out.panels::<S>();
        let apart = count.div_ceil(STREAMS);
        for first in 0..apart {
            let panels: [usize; STREAMS] =
                std::array::from_fn(|stream| (count - 1).min(first + stream * apart));
            let mut sums = [S::zero(); STREAMS];
            for (word, x) in x.chunks_exact(W::COLUMNS).enumerate() {
                for (sum, panel) in sums.iter_mut().zip(panels) {
                    let address = w.address::<S>(panel, word);
                    fetch_ahead::<S, STREAMS>(address, word);
                    for (index, &x) in x.iter().enumerate() {
                        *sum = W::column::<S>(address, index).mul_add(S::splat(x), *sum);
                    }
                }
            }
            for (panel, sum) in (first..count).step_by(apart).zip(sums) {
                target.write(panel, sum);
            }
        }
    })
}

/// A few panels meet all vectors while they are cached.
unsafe fn of_several<S: Simd>(w: impl Words, x: Vectors, target: Target) {
    let count = target.out.panels::<S>();
    let apart = count.div_ceil(TILE_PANELS);
    for first_panel in 0..apart {
        let panels = std::array::from_fn(|stream| first_panel + stream * apart);
        for first in (0..x.count).step_by(S::TILE_COLUMNS) {
            let (x, target) = (x.skip(first), target.of_vector(first));
            match x.count.min(S::TILE_COLUMNS) {
                ..=2 => tile::<S, _, 2>(w, panels, x, target),
                3..=4 => tile::<S, _, 4>(w, panels, x, target),
                _ => tile::<S, _, 8>(w, panels, x, target),
            }
        }
    }
}

/// The last panel and the last vector stand in for any past them, whose sums are dropped.
#[inline(never)]
#[expect(clippy::needless_range_loop, reason = "each loop unrolls into registers")]
unsafe fn tile<S: Simd, W: Words, const WIDTH: usize>(
    w: W,
    panels: [usize; TILE_PANELS],
    x: Vectors,
    target: Target,
) {
    let count = target.out.panels::<S>();
    let read = panels.map(|panel| panel.min(count - 1));
    let inputs: [_; WIDTH] = std::array::from_fn(|index| x.get(index.min(x.count - 1)).as_ptr());
    vectorized!(S, {
        let mut sums = [[S::zero(); TILE_PANELS]; WIDTH];
        for word in 0..x.length / W::COLUMNS {
            for panel in read {
                fetch_ahead::<S, TILE_PANELS>(w.address::<S>(panel, word), word);
            }
            for index in 0..W::COLUMNS {
                let mut weights = [S::zero(); TILE_PANELS];
                for stream in 0..TILE_PANELS {
                    weights[stream] = W::column::<S>(w.address::<S>(read[stream], word), index);
                }
                for vector in 0..WIDTH {
                    let x = S::splat(*inputs[vector].add(word * W::COLUMNS + index));
                    for stream in 0..TILE_PANELS {
                        sums[vector][stream] =
                            weights[stream].mul_add(x, sums[vector][stream]).pinned();
                    }
                }
            }
        }
        for vector in 0..WIDTH {
            for stream in 0..TILE_PANELS {
                if vector < x.count && panels[stream] < count {
                    target.of_vector(vector).write(panels[stream], sums[vector][stream]);
                }
            }
        }
    })
}
