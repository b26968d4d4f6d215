//! The classifier, the targets' log-probabilities and their gradients, on a few trained tokens at a time.
//!
//! Only one chunk's logits exist, and tokens with no target cost nothing.

use std::ops::Range;

use anetrain_ir::Program;

use super::elementwise::sigmoid;
use super::embedding::{gather, scatter_add};
use super::rows::{dot, exponentiate, scale_rows};
use crate::model::LoadedModel;
use anetrain_kernels::pool::{Pool, share};
use anetrain_kernels::product::{Product, parallel, serial};
use anetrain_kernels::simd::{Simd, vectorized};
use anetrain_kernels::{Layout, Panels, Precision, Weight};

/// The most tokens in a chunk. Each chunk reads the whole classifier, and rewrites its gradient.
const CHUNK: usize = 192;

/// The ids in a task, whose logits are exponentiated while they are still cached.
const BLOCK: usize = if cfg!(target_os = "macos") { anetrain_kernels::memory::BLOCK } else { 192 };

/// The columns of [`Chunk::per_token`].
const TARGET_LOGIT: usize = 0;
const LARGEST_LOGIT: usize = 1;
/// The sum of the exponentials of the logits less the largest.
const TOTAL: usize = 2;
const WEIGHT: usize = 3;

/// The widths of the matrices of a [`Chunk`].
fn widths(program: &Program, is_backward: bool) -> [usize; 7] {
    let (vocabulary, blocks) = (program.vocabulary(), program.vocabulary().div_ceil(BLOCK));
    let token_rows = if is_backward { program.token_row_ids().len() } else { 0 };
    let slopes = if is_backward && program.logit_cap.is_some() { vocabulary } else { 0 };
    [program.width(), vocabulary, blocks, blocks, 4, token_rows, slopes]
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

/// What the backward pass needs, and where its gradients go.
pub(crate) struct Backward<'a> {
    /// By token: what its loss is multiplied by.
    pub(crate) weights: &'a [f32],
    pub(crate) d_hidden: Option<Panels>,
    /// The classifier's gradient, and whether it holds anything to add to. If the program has token
    /// rows, it has only those.
    pub(crate) d_table: Option<(Panels, bool)>,
}

/// Writes the log-probability of the target of each token in `trained`, whose targets are `targets`.
/// Returns the sum of the squares of the classifier's gradient, if that was written.
pub(crate) unsafe fn classify<S: Simd>(
    LoadedModel { pool, program, precision, .. }: &LoadedModel,
    (hidden, table): (Panels, Weight),
    (trained, targets): (&[u32], &[u32]),
    backward: Option<Backward<'_>>,
    workspace: *mut f32,
    log_probabilities: &mut [f64],
) -> Option<f64> {
    if let Some(Backward { d_hidden: Some(d_hidden), .. }) = backward {
        d_hidden.clear::<S>();
    }
    let mut squares = None;
    let chunks = trained.len().div_ceil(chunk_tokens(hidden.rows, S::LANES));
    let (token_rows, widths) = (program.token_row_ids(), widths(program, backward.is_some()));
    for index in 0..chunks {
        let range = share(trained.len(), S::LANES, chunks, index);
        let chunk = Chunk::new::<S>(workspace, &targets[range.clone()], widths);
        let tokens = || trained[range.clone()].iter().map(|&token| token as usize);
        gather::<S>(pool, Weight::Floats(hidden), &trained[range.clone()], chunk.hidden);
        chunk.softmax::<S>(pool, table, program.logit_cap, *precision);
        for (row, token) in tokens().enumerate() {
            let of = |column| f64::from(*chunk.per_token.element::<S>(row, column));
            log_probabilities[token] = of(TARGET_LOGIT) - of(LARGEST_LOGIT) - of(TOTAL).ln();
        }
        let Some(backward) = &backward else { continue };
        chunk.differentiate::<S>(pool, tokens().map(|token| backward.weights[token]));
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
    targets: &'a [u32],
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
    fn new<S: Simd>(mut workspace: *mut f32, targets: &'a [u32], widths: [usize; 7]) -> Self {
        let [hidden, logits, maxima, sums, per_token, picked, slopes] = widths.map(|columns| {
            let matrix = Panels::new(workspace, targets.len(), columns, S::LAYOUT);
            workspace = workspace.wrapping_add(S::LAYOUT.floats(targets.len(), columns));
            matrix
        });
        Self { targets, hidden, logits, maxima, sums, per_token, picked, slopes }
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

    /// The tokens whose target is in a block, and the address of that logit.
    fn targets_in<S: Simd>(&self, block: usize) -> impl Iterator<Item = (usize, *mut f32)> {
        let targets = self.targets.iter().map(|&target| target as usize).enumerate();
        targets
            .filter(move |(_, id)| id / BLOCK == block)
            .map(|(token, id)| (token, self.logits.element::<S>(token, id)))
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

    /// Leaves in `logits` each logit's term: its exponential, less the largest in its block.
    unsafe fn softmax<S: Simd>(
        &self,
        pool: &Pool,
        table: Weight,
        cap: Option<f32>,
        precision: Precision,
    ) {
        let product =
            Product { transpose_b: true, ..Product::new(self.hidden, table, self.logits) };
        let threads = pool.threads();
        let part_for =
            |block| product.block::<S>(0..self.targets.len(), self.ids(block), 0..product.depth());
        pool.run(self.maxima.columns, |block, _| {
            let likely_next = Some(block + threads).filter(|&next| next < self.maxima.columns);
            let part = part_for(block);
            serial::<S>(&part, product.precision(precision), likely_next.map(part_for).as_ref());
            if let Some(cap) = cap {
                self.cap::<S>(block, cap);
            }
            for (token, logit) in self.targets_in::<S>(block) {
                *self.per_token.element::<S>(token, TARGET_LOGIT) = *logit;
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

    /// Turns the terms that [`Chunk::softmax`] left into the gradient of the logits.
    unsafe fn differentiate<S: Simd>(&self, pool: &Pool, weights: impl Iterator<Item = f32>) {
        let weight = |token| self.per_token.element::<S>(token, WEIGHT);
        // The spare rows of the last panel must stay finite.
        self.per_token
            .vector::<S>(self.per_token.panels::<S>() - 1, WEIGHT)
            .write_bytes(0, S::LANES);
        weights.enumerate().for_each(|(token, value)| *weight(token) = value);
        pool.run(self.maxima.columns, |block, _| {
            let terms = self.logits.block::<S>(0..self.targets.len(), self.ids(block));
            vectorized!(S, {
                for panel in 0..terms.panels::<S>() {
                    let weights = self.per_token.load::<S>(panel, WEIGHT);
                    scale_rows(terms, panel, self.maxima.load::<S>(panel, block) * weights);
                }
            });
            self.targets_in::<S>(block).for_each(|(token, logit)| *logit -= *weight(token));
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
