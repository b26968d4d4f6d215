//! One token's attention to the cached keys and values.
//!
//! The time goes into reading the cache, so the heads that share keys and values go through them together.

use std::ops::Range;

use anetrain_ir::Heads;
use anetrain_kernels::pool::{Pool, share};
use anetrain_kernels::simd::{LINE, Simd, prefetch_far, vectorized};
use anetrain_kernels::{Layout, Panels};

/// The most heads that go together.
const HEADS: usize = 4;

/// The keys whose values are summed at once. Those stay cached while a few channels are taken at a time.
const BLOCK: usize = 256;

/// The floats that one thread needs, for a cache of `span` tokens.
pub(crate) fn workspace(heads: Heads, span: usize, layout: Layout) -> usize {
    HEADS * (span.next_multiple_of(layout.lanes) + heads.size * layout.lanes)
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
            let next_keys =
                (head + count < end).then(|| Panels { data: k.vector::<S>(0, size), ..k });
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
    next_keys: Option<Panels>,
    /// So many keys at the start lie before the window.
    hidden: usize,
    /// Each head's scores, and then a vector of sums for each of its channels.
    room: *mut f32,
    out: *mut f32,
}

impl Together {
    unsafe fn attend<S: Simd, const N: usize>(self) {
        vectorized!(S, {
            self.score::<S, N>();
            let mut totals = [0.0; N];
            for (head, total) in totals.iter_mut().enumerate() {
                *total = self.exponentiate::<S>(head);
            }
            self.mix::<S, N>();
            for (head, total) in totals.into_iter().enumerate() {
                for channel in 0..self.v.columns {
                    *self.out.add(head * self.v.columns + channel) =
                        S::load(self.sums::<S>(head, channel)).sum() / total;
                }
            }
        });
    }

    #[inline(always)]
    fn scores<S: Simd>(self, head: usize, panel: usize) -> *mut f32 {
        self.room.wrapping_add((head * self.k.panels::<S>() + panel) * S::LANES)
    }

    #[inline(always)]
    fn sums<S: Simd>(self, head: usize, channel: usize) -> *mut f32 {
        self.scores::<S>(HEADS, head * self.v.columns + channel)
    }

    /// Two channels are taken at a time, for twice the sums in flight.
    #[inline(always)]
    unsafe fn score<S: Simd, const N: usize>(self) {
        let (k, size) = (self.k, self.k.columns);
        let scale = S::splat((size as f32).sqrt().recip());
        for panel in 0..k.panels::<S>() {
            let mut sums = [[S::zero(); 2]; N];
            for first in (0..size).step_by(2) {
                for (side, channel) in
                    (0..2).map(|side| (side, first + side)).filter(|&(_, channel)| channel < size)
                {
                    prefetch_far(k.vector::<S>(panel + 2 * LINE / S::LANES, channel));
                    if panel * S::LANES < BLOCK {
                        prefetch_far(self.v.vector::<S>(panel, channel));
                    }
                    for (head, sums) in sums.iter_mut().enumerate() {
                        let query = S::splat(*self.q.add(head * size + channel));
                        sums[side] = k.load::<S>(panel, channel).mul_add(query, sums[side]);
                    }
                }
            }
            for (head, [even, odd]) in sums.into_iter().enumerate() {
                ((even + odd) * scale).store(self.scores::<S>(head, panel));
            }
        }
    }

    /// Replaces a head's scores with the terms of their softmax, and returns the sum of those.
    #[inline(always)]
    unsafe fn exponentiate<S: Simd>(self, head: usize) -> f32 {
        let panels = self.k.panels::<S>();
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
        total.sum()
    }

    /// Sums the values times those terms, with a partial sum in each lane.
    #[inline(always)]
    unsafe fn mix<S: Simd, const N: usize>(self) {
        let (v, panels, block) = (self.v, self.v.panels::<S>(), BLOCK / S::LANES);
        let size = v.columns;
        self.sums::<S>(0, 0).write_bytes(0, N * size * S::LANES);
        for start in (0..panels).step_by(block) {
            for first in (0..size).step_by(2) {
                let mut sums = [[S::zero(); 2]; N];
                for panel in start..panels.min(start + block) {
                    for (side, channel) in (0..2)
                        .map(|side| (side, first + side))
                        .filter(|&(_, channel)| channel < size)
                    {
                        if panel + block < panels {
                            prefetch_far(v.vector::<S>(panel + block, channel));
                        } else if let Some(next) = self.next_keys {
                            prefetch_far(
                                next.vector::<S>(panel + block - panels.max(block), channel),
                            );
                        }
                        for (head, sums) in sums.iter_mut().enumerate() {
                            sums[side] = v
                                .load::<S>(panel, channel)
                                .mul_add(S::load(self.scores::<S>(head, panel)), sums[side]);
                        }
                    }
                }
                for (head, sums) in sums.into_iter().enumerate() {
                    for (channel, sum) in (first..size).zip(sums) {
                        (sum + S::load(self.sums::<S>(head, channel)))
                            .store(self.sums::<S>(head, channel));
                    }
                }
            }
        }
    }
}
