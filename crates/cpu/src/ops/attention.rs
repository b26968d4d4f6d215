//! Causal attention within examples, a block of queries at a time.
//!
//! Only one block's scores exist on each thread, so memory is linear in the sequence. The backward
//! pass computes them again. Blocks ignore the rows of the batch: the mask alone keeps examples apart.

use std::ops::Range;

use anetrain_ir::Heads;

use super::rows::{dot, exponentiate, scale_rows};
use anetrain_kernels::pool::Pool;
use anetrain_kernels::product::{Product, multiply};
use anetrain_kernels::simd::{MAX_LANES, Simd, vectorized};
use anetrain_kernels::{Layout, Panels, TILE_PANELS};

/// How attention is cut into tasks, and the memory that those need.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Blocking {
    /// The queries in a block.
    queries: usize,
    /// The floats in one block's scores.
    scores: usize,
    /// The backward tasks of one head. Each sums the gradients of keys and values by itself.
    splits: usize,
    threads: usize,
}

impl Blocking {
    /// For examples of at most `span` tokens.
    pub(crate) fn new(heads: Heads, span: usize, threads: usize, layout: Layout) -> Self {
        // A block wastes the scores above its diagonal, but a large one gives deeper products.
        let queries = (span / 20).clamp(1, 96).next_multiple_of(TILE_PANELS * layout.lanes);
        let balances = |splits: &usize| {
            (heads.query * splits).is_multiple_of(threads) || heads.query * splits >= 6 * threads
        };
        let scores = layout.floats(queries, span + queries + 2 * layout.lanes);
        Self { queries, scores, splits: (1..4).find(balances).unwrap_or(4), threads }
    }

    pub(crate) fn forward_workspace(self) -> usize {
        self.threads * self.scores
    }

    pub(crate) fn backward_workspace(self, heads: Heads, tokens: usize, layout: Layout) -> usize {
        let sums = layout.floats(tokens, heads.size);
        sums.saturating_mul(2 * self.splits * heads.query)
            .saturating_add(2 * self.forward_workspace())
    }
}

/// Query `t` sees keys `starts[t] ..= offset + t`, as far as there are keys and the window reaches.
#[derive(Clone, Copy)]
pub(crate) struct Attention<'a> {
    pub(crate) q: Panels,
    pub(crate) k: Panels,
    pub(crate) v: Panels,
    pub(crate) heads: Heads,
    /// Whole numbers that never fall, one for each row of `q`, which fills its panels.
    pub(crate) starts: &'a [f32],
    pub(crate) offset: usize,
    pub(crate) blocking: Blocking,
}

/// One head's part of a block of queries.
struct Block {
    queries: Range<usize>,
    keys: Range<usize>,
    q: Panels,
    k: Panels,
    v: Panels,
}

impl Attention<'_> {
    fn blocks(&self) -> usize {
        self.q.rows.div_ceil(self.blocking.queries)
    }

    fn scale(&self) -> f32 {
        (self.heads.size as f32).sqrt().recip()
    }

    /// It never falls from one query to the next. A spare query past the last key still sees that key.
    fn first_key(&self, query: usize) -> usize {
        let last = (self.offset + query).min(self.k.rows - 1);
        (self.starts[query] as usize).max(last - self.heads.reach(last))
    }

    fn head<S: Simd>(&self, matrix: Panels, rows: &Range<usize>, head: usize) -> Panels {
        matrix.block::<S>(rows.clone(), head * self.heads.size..(head + 1) * self.heads.size)
    }

    fn block<S: Simd>(&self, head: usize, index: usize) -> Block {
        let first = index * self.blocking.queries;
        let queries = first..self.q.rows.min(first + self.blocking.queries);
        let start = self.first_key(first) / S::LANES * S::LANES;
        let keys = start..self.k.rows.min(self.offset + queries.end);
        let [k, v] = [self.k, self.v].map(|x| self.head::<S>(x, &keys, head / self.heads.group()));
        Block { q: self.head::<S>(self.q, &queries, head), k, v, queries, keys }
    }

    /// Fills `room` with the weight that each query of the block gives to each key.
    unsafe fn weights<S: Simd>(&self, block: &Block, room: *mut f32) -> Panels {
        let scores = Panels::new(room, block.queries.len(), block.keys.len(), S::LAYOUT);
        let product = Product::new(block.q, block.k, scores);
        multiply::<S>(&Product { transpose_b: true, factor: self.scale(), ..product });
        let counting: [f32; MAX_LANES] = std::array::from_fn(|lane| lane as f32);
        vectorized!(S, {
            for panel in 0..scores.panels::<S>() {
                let query = block.queries.start + panel * S::LANES;
                let starts: [f32; MAX_LANES] =
                    std::array::from_fn(|lane| self.first_key(query + lane % S::LANES) as f32);
                let first = S::load(starts.as_ptr());
                let last = S::splat((self.offset + query) as f32) + S::load(counting.as_ptr());
                // Every lane sees the keys between these two ranges.
                let early = block.keys.start..starts[S::LANES - 1] as usize;
                for key in early.chain(self.offset + query + 1..block.keys.end) {
                    let (column, key) = (key - block.keys.start, S::splat(key as f32));
                    let hidden = S::splat(f32::NEG_INFINITY);
                    let score = last.if_less(key, hidden, scores.load(panel, column));
                    scores.store(panel, column, key.if_less(first, hidden, score));
                }
                let (_, sum) = exponentiate::<S>(scores, panel);
                scale_rows(scores, panel, S::splat(1.0) / sum);
            }
        });
        scores
    }

    pub(crate) unsafe fn forward<S: Simd>(&self, pool: &Pool, workspace: Panels, y: Panels) {
        let blocks = self.blocks();
        pool.run(self.heads.query * blocks, |task, worker| {
            let (head, room) = (task / blocks, workspace.shifted(worker * self.blocking.scores));
            let block = self.block::<S>(head, blocks - 1 - task % blocks);
            let weights = self.weights::<S>(&block, room.data);
            multiply::<S>(&Product::new(weights, block.v, self.head::<S>(y, &block.queries, head)));
        });
    }

    pub(crate) unsafe fn backward<S: Simd>(
        &self,
        pool: &Pool,
        [dy, y]: [Panels; 2],
        workspace: Panels,
        [dq, dk, dv]: [Panels; 3],
    ) {
        let Blocking { scores, splits, threads, .. } = self.blocking;
        let (tokens, size) = (self.k.rows, self.heads.size);
        // A task's own sums, for keys (0) or values (1).
        let sums = |task: usize, which: usize| {
            let offset = 2 * threads * scores + (2 * task + which) * S::LAYOUT.floats(tokens, size);
            Panels::new(workspace.shifted(offset).data, tokens, size, S::LAYOUT)
        };
        pool.run(self.heads.query * splits, |task, worker| {
            let (head, totals) = (task / splits, [0, 1].map(|which| sums(task, which)));
            let rooms = [0, 1].map(|which| workspace.shifted((2 * worker + which) * scores).data);
            totals.iter().for_each(|total| total.clear::<S>());
            for index in (task % splits..self.blocks()).step_by(splits) {
                let block = self.block::<S>(head, index);
                let [dy, y, dq] = [dy, y, dq].map(|x| self.head::<S>(x, &block.queries, head));
                let [dk, dv] = totals.map(|total| total.block::<S>(block.keys.clone(), 0..size));
                self.block_backward::<S>(&block, [dy, y], rooms, [dq, dk, dv]);
            }
        });
        let sharing = self.heads.group() * splits;
        pool.split(dk.panels::<S>(), 2 * sharing * dk.columns * S::LANES, |panels| {
            for (which, out) in [dk, dv].into_iter().enumerate() {
                for head in 0..self.heads.key_value {
                    let out = self.head::<S>(out, &(0..tokens), head);
                    let tasks = head * sharing..(head + 1) * sharing;
                    add_up::<S>(tasks.map(|task| sums(task, which)), panels.clone(), out);
                }
            }
        });
    }

    /// Writes the block's `dq`, and adds to its `dk` and `dv`.
    unsafe fn block_backward<S: Simd>(
        &self,
        block: &Block,
        [dy, y]: [Panels; 2],
        rooms: [*mut f32; 2],
        [dq, dk, dv]: [Panels; 3],
    ) {
        let add_transposed = |a, b, out| {
            let product = Product::new(a, b, out);
            multiply::<S>(&Product { transpose_a: true, addend: Some(out), ..product })
        };
        let weights = self.weights::<S>(block, rooms[0]);
        add_transposed(weights, dy, dv);
        let d_scores = Panels { data: rooms[1], ..weights };
        multiply::<S>(&Product { transpose_b: true, ..Product::new(dy, block.v, d_scores) });
        vectorized!(S, {
            let scale = S::splat(self.scale());
            for panel in 0..weights.panels::<S>() {
                let mean = dot::<S>([dy, y], panel, 0..y.columns);
                for key in 0..weights.columns {
                    let centred = d_scores.load::<S>(panel, key) - mean;
                    d_scores.store(panel, key, centred * scale * weights.load(panel, key));
                }
            }
        });
        multiply::<S>(&Product::new(d_scores, block.k, dq));
        add_transposed(d_scores, block.q, dk);
    }
}

/// Writes the sum of `terms` to some panels of `out`.
unsafe fn add_up<S: Simd>(terms: impl Iterator<Item = Panels>, panels: Range<usize>, out: Panels) {
    for (index, term) in terms.enumerate() {
        let panels = panels.clone();
        vectorized!(S, {
            for panel in panels {
                for column in 0..out.columns {
                    let earlier = if index == 0 { S::zero() } else { out.load(panel, column) };
                    out.store(panel, column, earlier + term.load(panel, column));
                }
            }
        });
    }
}
