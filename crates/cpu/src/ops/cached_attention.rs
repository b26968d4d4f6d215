//! One token's attention to the cached keys and values.
//!
//! The time goes into reading the cache, so the heads that share keys and values go through them together.

use std::ops::Range;

use anetrain_ir::Heads;
use anetrain_kernels::pool::{Pool, share};
use anetrain_kernels::simd::{MAX_LANES, Simd, prefetch, vectorized};
use anetrain_kernels::{Layout, Panels, TILE_PANELS};

use super::rows::scale_rows;

/// The most heads that go together. With a tile's panels, they fill the registers.
const HEADS: usize = 4;

/// How far ahead to fetch, in tokens.
const AHEAD: usize = 48;

/// The floats that one thread needs, for a cache of `span` tokens.
pub(crate) fn workspace(heads: Heads, span: usize, layout: Layout) -> usize {
    let lanes = layout.lanes;
    HEADS * span.next_multiple_of(TILE_PANELS * lanes)
        + (HEADS * heads.size).next_multiple_of(lanes) * lanes
}

/// Attends to the rows of `k` and `v` within the window. Their spare rows are finite. Each thread has
/// `room` floats of the workspace.
pub(crate) unsafe fn attend<S: Simd>(
    pool: &Pool,
    [q, k, v]: [Panels; 3],
    heads: Heads,
    (workspace, room): (Panels, usize),
    out: Panels,
) {
    let (size, first) = (heads.size, k.rows - 1 - heads.reach(k.rows - 1));
    // Whole panels are read, so a few keys before the window are masked.
    let rows = first / S::LANES * S::LANES..k.rows;
    let tasks = pool.threads().min(heads.query);
    pool.run(tasks, |task, worker| {
        let Range { start: mut head, end } = share(heads.query, 1, tasks, task);
        while head < end {
            let shared = head / heads.group();
            let [k, v] =
                [k, v].map(|x| x.block::<S>(rows.clone(), shared * size..(shared + 1) * size));
            let (q, out) = (q.element::<S>(head * size, 0), out.element::<S>(head * size, 0));
            let count = (end.min((shared + 1) * heads.group()) - head).min(HEADS);
            let ends_group = (head + count).is_multiple_of(heads.group()) && head + count < end;
            let next_keys = Panels { data: k.vector::<S>(0, usize::from(ends_group) * size), ..k };
            let together = Together {
                next_keys,
                q,
                k,
                v,
                hidden: first - rows.start,
                room: workspace.shifted(worker * room).data,
                out,
            };
            match count {
                1 => together.attend::<S, 1>(),
                2 => together.attend::<S, 2>(),
                3 => together.attend::<S, 3>(),
                _ => together.attend::<S, HEADS>(),
            }
            head += count;
        }
    });
}

/// Neighbouring heads that share their keys and values. `q` and `out` have one head after another.
#[derive(Clone, Copy)]
struct Together {
    q: *const f32,
    k: Panels,
    v: Panels,
    /// Those that this thread reads next, which are only fetched.
    next_keys: Panels,
    /// So many keys at the start lie before the window.
    hidden: usize,
    /// Each head's scores, and then a vector of sums for each of its channels.
    room: *mut f32,
    out: *mut f32,
}

#[expect(clippy::needless_range_loop, reason = "each loop over a tile unrolls into registers")]
impl Together {
    unsafe fn attend<S: Simd, const N: usize>(self) {
        vectorized!(S, {
            for tile in 0..self.tiles::<S>() {
                self.score::<S, N>(tile);
            }
            for head in 0..N {
                self.softmax::<S>(head);
            }
            let outputs = N * self.v.columns;
            self.sums::<S>(0).write_bytes(0, outputs.next_multiple_of(S::LANES) * S::LANES);
            for tile in 0..self.tiles::<S>() {
                self.mix::<S, N>(tile);
            }
            self.add_up_lanes::<S>(outputs);
        });
    }

    #[inline(always)]
    fn tiles<S: Simd>(self) -> usize {
        self.k.panels::<S>().div_ceil(TILE_PANELS)
    }

    /// The panels of a tile, counting through the keys, the values and then the next keys. The last
    /// panel stands in for any past it.
    #[inline(always)]
    fn tile<S: Simd>(self, index: usize) -> [Panels; TILE_PANELS] {
        let (tiles, last) = (self.tiles::<S>(), self.k.panels::<S>() - 1);
        let matrix = [self.k, self.v, self.next_keys][(index / tiles).min(2)];
        std::array::from_fn(|offset| {
            let panel = last.min(index % tiles * TILE_PANELS + offset);
            Panels { data: matrix.vector::<S>(panel, 0), ..matrix }
        })
    }

    /// Gives `each` every channel of a tile, and meanwhile fetches a later tile.
    #[inline(always)]
    unsafe fn read<S: Simd>(self, index: usize, mut each: impl FnMut(usize, [S; TILE_PANELS])) {
        let tile = self.tile::<S>(index);
        let later = self.tile::<S>(index + AHEAD / (TILE_PANELS * S::LANES));
        for channel in 0..self.k.columns {
            let mut vectors = [S::zero(); TILE_PANELS];
            for panel in 0..TILE_PANELS {
                prefetch(later[panel].vector::<S>(0, channel));
                vectors[panel] = tile[panel].load(0, channel);
            }
            each(channel, vectors);
        }
    }

    #[inline(always)]
    fn scores<S: Simd>(self, head: usize, panel: usize) -> *mut f32 {
        self.room.wrapping_add((head * self.tiles::<S>() * TILE_PANELS + panel) * S::LANES)
    }

    #[inline(always)]
    fn sums<S: Simd>(self, output: usize) -> *mut f32 {
        self.scores::<S>(HEADS, output)
    }

    #[inline(always)]
    unsafe fn score<S: Simd, const N: usize>(self, tile: usize) {
        let (size, mut sums) = (self.k.columns, [[S::zero(); TILE_PANELS]; N]);
        self.read::<S>(
            tile,
            #[inline(always)]
            |channel, keys| {
                for head in 0..N {
                    let query = S::splat(*self.q.add(head * size + channel));
                    for panel in 0..TILE_PANELS {
                        sums[head][panel] = keys[panel].mul_add(query, sums[head][panel]);
                    }
                }
            },
        );
        let scale = S::splat((size as f32).sqrt().recip());
        for head in 0..N {
            for panel in 0..TILE_PANELS {
                (sums[head][panel] * scale)
                    .store(self.scores::<S>(head, tile * TILE_PANELS + panel));
            }
        }
    }

    /// Replaces a head's scores with their softmax.
    #[inline(always)]
    unsafe fn softmax<S: Simd>(self, head: usize) {
        let panels = self.tiles::<S>() * TILE_PANELS;
        let scores = std::slice::from_raw_parts_mut(self.scores::<S>(head, 0), panels * S::LANES);
        scores[self.k.rows..].fill(f32::NEG_INFINITY);
        scores[..self.hidden].fill(f32::NEG_INFINITY);
        let (mut largest, mut total) = (S::splat(f32::NEG_INFINITY), S::zero());
        for panel in 0..panels {
            largest = largest.max(S::load(self.scores::<S>(head, panel)));
        }
        let largest =
            S::splat(largest.to_array().into_iter().take(S::LANES).fold(f32::MIN, f32::max));
        for panel in 0..panels {
            let terms = (S::load(self.scores::<S>(head, panel)) - largest).softmax_term();
            terms.store(self.scores::<S>(head, panel));
            total = total + terms;
        }
        let terms = Panels::new(self.scores::<S>(head, 0), S::LANES, panels, S::LAYOUT);
        scale_rows(terms, 0, S::splat(total.sum().recip()));
    }

    /// Adds a tile's values, times their softmax, to a partial sum in each lane.
    #[inline(always)]
    unsafe fn mix<S: Simd, const N: usize>(self, tile: usize) {
        let (size, mut weights) = (self.v.columns, [[S::zero(); TILE_PANELS]; N]);
        for head in 0..N {
            for panel in 0..TILE_PANELS {
                weights[head][panel] = S::load(self.scores::<S>(head, tile * TILE_PANELS + panel));
            }
        }
        self.read::<S>(
            self.tiles::<S>() + tile,
            #[inline(always)]
            |channel, values| {
                for head in 0..N {
                    let address = self.sums::<S>(head * size + channel);
                    let mut sum = S::load(address);
                    for panel in 0..TILE_PANELS {
                        sum = values[panel].mul_add(weights[head][panel], sum);
                    }
                    sum.store(address);
                }
            },
        );
    }

    /// Writes the total of each output's partial sums, a vector of outputs at a time.
    #[inline(always)]
    unsafe fn add_up_lanes<S: Simd>(self, outputs: usize) {
        let mut square = [0.0; MAX_LANES * MAX_LANES];
        for first in (0..outputs).step_by(S::LANES) {
            S::transpose(self.sums::<S>(first), S::LANES, square.as_mut_ptr(), S::LANES);
            let mut totals = S::zero();
            for lane in 0..S::LANES {
                totals = totals + S::load(square.as_ptr().add(lane * S::LANES));
            }
            self.out
                .add(first)
                .copy_from(totals.to_array().as_ptr(), S::LANES.min(outputs - first));
        }
    }
}
