//! The classifier, the targets' log-probabilities and their gradients, on a few trained tokens at a time.
//!
//! Only one chunk's logits exist, and tokens with no target cost nothing.

use std::ops::Range;

use anetrain_ir::{Highest, Program};

use super::elementwise::sigmoid;
use super::embedding::{gather, scatter_add};
use super::rows::{dot, exponentiate, scale_rows};
use crate::model::LoadedModel;
use crate::targets::Targets;
use anetrain_kernels::pool::{Pool, share};
use anetrain_kernels::product::{Product, parallel, serial};
use anetrain_kernels::simd::{Simd, vectorized};
use anetrain_kernels::{Layout, Panels, Precision, Weight};

/// The most tokens in a chunk. Each chunk reads the whole classifier, and rewrites its gradient.
const CHUNK: usize = 192;

/// The ids in a task, whose logits are exponentiated while they are still cached.
const BLOCK: usize = if cfg!(target_os = "macos") { anetrain_kernels::memory::BLOCK } else { 192 };

/// The columns of [`Chunk::per_token`].
const LARGEST_LOGIT: usize = 0;
/// The sum of the exponentials of the logits less the largest.
const TOTAL: usize = 1;
/// The sum of the weights of its targets.
const WEIGHT: usize = 2;

/// The widths of the matrices of a [`Chunk`].
fn widths(program: &Program, is_backward: bool) -> [usize; 7] {
    let (vocabulary, blocks) = (program.vocabulary(), program.vocabulary().div_ceil(BLOCK));
    let token_rows = if is_backward { program.token_row_ids().len() } else { 0 };
    let slopes = if is_backward && program.logit_cap.is_some() { vocabulary } else { 0 };
    [program.width(), vocabulary, blocks, blocks, 3, token_rows, slopes]
}

/// The most tokens in a chunk of a micro-batch of so many, in whole panels.
fn chunk_tokens(tokens: usize, lanes: usize) -> usize {
    tokens.div_ceil(tokens.div_ceil(CHUNK)).next_multiple_of(lanes)
}

/// The floats that [`classify`] needs.
pub(crate) fn workspace(
    program: &Program,
    is_backward: bool,
    tokens: usize,
    layout: Layout,
) -> usize {
    let floats = |columns| layout.floats(chunk_tokens(tokens, layout.lanes), columns);
    widths(program, is_backward).map(floats).iter().sum()
}

/// Where the backward pass's gradients go.
pub(crate) struct Backward {
    pub(crate) d_hidden: Option<Panels>,
    /// The classifier's gradient, and whether it holds anything to add to. If the program has token
    /// rows, it has only those.
    pub(crate) d_table: Option<(Panels, bool)>,
}

/// Writes the log-probability of each target. Returns the sum of the squares of the classifier's
/// gradient, if that was written.
pub(crate) unsafe fn classify<S: Simd>(
    LoadedModel { pool, program, precision, .. }: &LoadedModel,
    (hidden, table): (Panels, Weight),
    targets: &mut Targets,
    backward: Option<Backward>,
    workspace: *mut f32,
) -> Option<f64> {
    let Targets { tokens: trained, ids, logits, weights, log_probabilities, likeliest, .. } =
        targets;
    let count = targets.count;
    if let Some(Backward { d_hidden: Some(d_hidden), .. }) = backward {
        d_hidden.clear::<S>();
    }
    let mut squares = None;
    let chunks = trained.len().div_ceil(chunk_tokens(hidden.rows, S::LANES));
    let (token_rows, widths) = (program.token_row_ids(), widths(program, backward.is_some()));
    for index in 0..chunks {
        let range = share(trained.len(), S::LANES, chunks, index);
        let own = range.start * count..range.end * count;
        let chunk = Chunk::new::<S>(workspace, (&ids[own.clone()], count), widths);
        let tokens = || trained[range.clone()].iter().map(|&token| token as usize);
        gather::<S>(pool, Weight::Floats(hidden), &trained[range.clone()], chunk.hidden);
        let logits = &mut logits[own];
        chunk.softmax::<S>(pool, table, program.logit_cap, *precision, logits);
        for (row, token) in tokens().enumerate() {
            let of = |column| f64::from(*chunk.per_token.element::<S>(row, column));
            let (largest, log_total) = (of(LARGEST_LOGIT), of(TOTAL).ln());
            for choice in 0..count {
                let logit = f64::from(logits[row * count + choice]);
                log_probabilities[token * count + choice] = logit - largest - log_total;
            }
        }
        if let Some(likeliest) = likeliest.get_mut(range.clone()) {
            chunk.offer::<S>(likeliest);
        }
        let Some(backward) = &backward else { continue };
        chunk.differentiate::<S>(pool, &trained[range.clone()], weights);
        if let Some((out, holds_sums)) = backward.d_table {
            let (addend, measure) = ((holds_sums || index > 0).then_some(out), index + 1 == chunks);
            let d_logits =
                if token_rows.is_empty() { chunk.logits } else { chunk.pick::<S>(token_rows) };
            let product = Product::new(d_logits, Weight::Floats(chunk.hidden), out);
            let product = Product { transpose_a: true, addend, measure, ..product };
            squares = Some(parallel::<S>(pool, &product, *precision));
        }
        if let Some(d_hidden) = backward.d_hidden {
            parallel::<S>(pool, &Product::new(chunk.logits, table, chunk.hidden), *precision);
            scatter_add::<S>(pool, chunk.hidden, tokens().map(Some), d_hidden);
        }
    }
    squares
}

/// Matrices with a row for each of a few tokens.
struct Chunk<'a> {
    /// So many for each token.
    targets: &'a [u32],
    count: usize,
    hidden: Panels,
    logits: Panels,
    /// For each block of ids, its largest logit, and later what turns its terms into probabilities.
    maxima: Panels,
    /// For each block of ids, the sum of its terms.
    sums: Panels,
    /// A few numbers for each token.
    per_token: Panels,
    /// The columns of `logits` that belong to token rows.
    picked: Panels,
    /// The slope of the cap at each logit. It has no columns unless a backward pass needs it.
    slopes: Panels,
}

impl<'a> Chunk<'a> {
    fn new<S: Simd>(
        mut workspace: *mut f32,
        (targets, count): (&'a [u32], usize),
        widths: [usize; 7],
    ) -> Self {
        let tokens = targets.len() / count;
        let [hidden, logits, maxima, sums, per_token, picked, slopes] = widths.map(|columns| {
            let matrix = Panels::new(workspace, tokens, columns, S::LAYOUT);
            workspace = workspace.wrapping_add(S::LAYOUT.floats(tokens, columns));
            matrix
        });
        Self { targets, count, hidden, logits, maxima, sums, per_token, picked, slopes }
    }

    /// The columns of the logits for these ids, side by side.
    unsafe fn pick<S: Simd>(&self, ids: &[u32]) -> Panels {
        for panel in 0..self.picked.panels::<S>() {
            for (column, &id) in ids.iter().enumerate() {
                let from = self.logits.vector::<S>(panel, id as usize);
                from.copy_to_nonoverlapping(self.picked.vector::<S>(panel, column), S::LANES);
            }
        }
        self.picked
    }

    fn ids(&self, block: usize) -> Range<usize> {
        block * BLOCK..self.logits.columns.min((block + 1) * BLOCK)
    }

    /// The index of each target that is in a block, and the address of its logit.
    fn targets_in<S: Simd>(&self, block: usize) -> impl Iterator<Item = (usize, *mut f32)> {
        let targets = self.targets.iter().map(|&target| target as usize).enumerate();
        targets
            .filter(move |(_, id)| id / BLOCK == block)
            .map(|(index, id)| (index, self.logits.element::<S>(index / self.count, id)))
    }

    /// Turns each logit of a block into `cap · tanh(logit / cap)`.
    unsafe fn cap<S: Simd>(&self, block: usize, cap: f32) {
        vectorized!(S, {
            let (one, two) = (S::splat(1.0), S::splat(2.0));
            for panel in 0..self.logits.panels::<S>() {
                for id in self.ids(block) {
                    let tanh =
                        two * sigmoid(self.logits.load::<S>(panel, id) * S::splat(2.0 / cap)) - one;
                    self.logits.store(panel, id, tanh * S::splat(cap));
                    if self.slopes.columns > 0 {
                        self.slopes.store(panel, id, one - tanh * tanh);
                    }
                }
            }
        });
    }

    /// Leaves in `logits` each logit's term: its exponential, less the largest in its block. The
    /// logits of the targets go to `of_targets`.
    unsafe fn softmax<S: Simd>(
        &self,
        pool: &Pool,
        table: Weight,
        cap: Option<f32>,
        precision: Precision,
        of_targets: &mut [f32],
    ) {
        let of_targets = Panels::new(of_targets.as_mut_ptr(), of_targets.len(), 1, S::LAYOUT);
        let product =
            Product { transpose_b: true, ..Product::new(self.hidden, table, self.logits) };
        let threads = pool.threads();
        let part_for =
            |block| product.block::<S>(0..self.logits.rows, self.ids(block), 0..product.depth());
        pool.run(self.maxima.columns, |block, _| {
            let likely_next = Some(block + threads).filter(|&next| next < self.maxima.columns);
            let part = part_for(block);
            serial::<S>(&part, product.precision(precision), likely_next.map(part_for).as_ref());
            if let Some(cap) = cap {
                self.cap::<S>(block, cap);
            }
            for (index, logit) in self.targets_in::<S>(block) {
                *of_targets.element::<S>(index, 0) = *logit;
            }
            vectorized!(S, {
                for panel in 0..part.out.panels::<S>() {
                    let (largest, sum) = exponentiate::<S>(part.out, panel);
                    self.maxima.store(panel, block, largest);
                    self.sums.store(panel, block, sum);
                }
            });
        });
        pool.run(self.maxima.panels::<S>(), |panel, _| {
            vectorized!(S, {
                let (largest, _) = exponentiate::<S>(self.maxima, panel);
                let total = dot::<S>([self.maxima, self.sums], panel, 0..self.sums.columns);
                scale_rows(self.maxima, panel, S::splat(1.0) / total);
                self.per_token.store(panel, LARGEST_LOGIT, largest);
                self.per_token.store(panel, TOTAL, total);
            })
        });
    }

    /// Offers each token's probabilities, from the terms that [`Chunk::softmax`] left.
    unsafe fn offer<S: Simd>(&self, likeliest: &mut [Highest]) {
        for (panel, of_lanes) in likeliest.chunks_mut(S::LANES).enumerate() {
            for id in 0..self.logits.columns {
                let (terms, factors) = (
                    self.logits.vector::<S>(panel, id),
                    self.maxima.vector::<S>(panel, id / BLOCK),
                );
                for (lane, highest) in of_lanes.iter_mut().enumerate() {
                    highest.offer(id, *terms.add(lane) * *factors.add(lane));
                }
            }
        }
    }

    /// Turns those terms into the gradient of the logits. The chunk has these `tokens` of the batch,
    /// and `weights` are those of the whole batch.
    unsafe fn differentiate<S: Simd>(&self, pool: &Pool, tokens: &[u32], weights: &[f32]) {
        let weights_of = |row: usize| &weights[tokens[row] as usize * self.count..][..self.count];
        // The spare rows of the last panel must stay finite.
        self.per_token
            .vector::<S>(self.per_token.panels::<S>() - 1, WEIGHT)
            .write_bytes(0, S::LANES);
        for row in 0..tokens.len() {
            *self.per_token.element::<S>(row, WEIGHT) = weights_of(row).iter().sum();
        }
        pool.run(self.maxima.columns, |block, _| {
            let terms = self.logits.block::<S>(0..self.logits.rows, self.ids(block));
            vectorized!(S, {
                for panel in 0..terms.panels::<S>() {
                    let weights = self.per_token.load::<S>(panel, WEIGHT);
                    scale_rows(terms, panel, self.maxima.load::<S>(panel, block) * weights);
                }
            });
            for (index, logit) in self.targets_in::<S>(block) {
                *logit -= weights_of(index / self.count)[index % self.count];
            }
            vectorized!(S, {
                for panel in 0..terms.panels::<S>() {
                    for id in self.ids(block).take(self.slopes.columns) {
                        let slope = self.slopes.load::<S>(panel, id);
                        self.logits.store(panel, id, self.logits.load::<S>(panel, id) * slope);
                    }
                }
            });
        });
    }
}
