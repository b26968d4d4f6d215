//! The classifier, the loss and their gradients, on a few trained tokens at a time.
//!
//! Only one chunk's logits exist, and tokens with no target cost nothing.

use std::ops::Range;

use super::Panels;
use super::embedding::{gather, scatter_add};
use super::product::{parallel, serial};
use super::rows::{dot, exponentiate, scale_rows};
use super::tile::Product;
use crate::pool::{Pool, share};
use crate::simd::{Simd, vectorized};

/// The most tokens in a chunk. Each chunk reads the whole classifier, and rewrites its gradient.
const CHUNK: usize = 192;

/// The ids in a task, whose logits are exponentiated while they are still cached.
const BLOCK: usize = if cfg!(target_os = "macos") { crate::gemm::BLOCK } else { 192 };

/// The widths of the matrices of a [`Chunk`].
fn widths((vocabulary, width): (usize, usize), token_rows: usize) -> [usize; 6] {
    [width, vocabulary, vocabulary.div_ceil(BLOCK), vocabulary.div_ceil(BLOCK), 1, token_rows]
}

/// The floats that [`classify`] needs for a table of this shape, with so many token rows.
pub(crate) fn workspace(
    tokens: usize,
    table: (usize, usize),
    token_rows: usize,
    lanes: usize,
) -> usize {
    widths(table, token_rows)
        .iter()
        .map(|&columns| Panels::floats(tokens.min(CHUNK), columns, lanes))
        .sum()
}

/// Where the gradients of the loss go.
pub(crate) struct Backward<'a> {
    /// Multiplies the loss.
    pub(crate) weight: f32,
    pub(crate) d_hidden: Option<Panels>,
    /// The classifier's gradient, and whether it holds anything to add to.
    pub(crate) d_table: Option<(Panels, bool)>,
    /// If there are any, `d_table` has only the rows of these ids.
    pub(crate) token_rows: &'a [u32],
}

/// Returns the sum of the losses of the tokens in `trained`, whose targets are `targets`, and the
/// sum of the squares of the classifier's gradient if that was written.
pub(crate) unsafe fn classify<S: Simd>(
    pool: &Pool,
    [hidden, table]: [Panels; 2],
    (trained, targets): (&[u32], &[u32]),
    backward: Option<Backward<'_>>,
    workspace: *mut f32,
) -> (f64, Option<f64>) {
    if let Some(Backward { d_hidden: Some(d_hidden), .. }) = backward {
        d_hidden.clear::<S>();
    }
    let (mut loss, mut squares) = (0.0, None);
    let chunks = trained.len().div_ceil(CHUNK);
    let token_rows = backward.as_ref().map_or(&[][..], |backward| backward.token_rows);
    for index in 0..chunks {
        let range = share(trained.len(), S::LANES, chunks, index);
        let chunk = Chunk::new::<S>(workspace, &targets[range.clone()], table, token_rows.len());
        gather::<S>(pool, hidden, &trained[range.clone()], chunk.hidden);
        loss += chunk.loss::<S>(pool, table);
        let Some(backward) = &backward else { continue };
        chunk.differentiate::<S>(pool, backward.weight);
        if let Some((out, holds_sums)) = backward.d_table {
            let (addend, measure) = ((holds_sums || index > 0).then_some(out), index + 1 == chunks);
            let d_logits =
                if token_rows.is_empty() { chunk.logits } else { chunk.pick::<S>(token_rows) };
            let product = Product::new(d_logits, chunk.hidden, out);
            squares = Some(parallel::<S>(
                pool,
                &Product { transpose_a: true, addend, measure, ..product },
            ));
        }
        if let Some(d_hidden) = backward.d_hidden {
            parallel::<S>(pool, &Product::new(chunk.logits, table, chunk.hidden));
            let tokens = trained[range].iter().map(|&token| Some(token as usize));
            scatter_add::<S>(pool, chunk.hidden, tokens, d_hidden);
        }
    }
    (loss, squares)
}

/// Matrices with a row for each of a few tokens.
struct Chunk<'a> {
    targets: &'a [u32],
    hidden: Panels,
    logits: Panels,
    /// For each block of ids, its largest logit, and later what turns its terms into probabilities.
    peaks: Panels,
    /// For each block of ids, the sum of its terms.
    sums: Panels,
    /// The target's logit.
    chosen: Panels,
    /// The columns of `logits` that belong to token rows.
    picked: Panels,
}

impl<'a> Chunk<'a> {
    fn new<S: Simd>(
        mut workspace: *mut f32,
        targets: &'a [u32],
        table: Panels,
        token_rows: usize,
    ) -> Self {
        let [hidden, logits, peaks, sums, chosen, picked] =
            widths((table.rows, table.columns), token_rows).map(|columns| {
                let matrix = Panels::new(workspace, targets.len(), columns, S::LANES);
                workspace =
                    workspace.wrapping_add(Panels::floats(targets.len(), columns, S::LANES));
                matrix
            });
        Self { targets, hidden, logits, peaks, sums, chosen, picked }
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

    unsafe fn loss<S: Simd>(&self, pool: &Pool, table: Panels) -> f64 {
        let product =
            Product { transpose_b: true, ..Product::new(self.hidden, table, self.logits) };
        pool.run(self.peaks.columns, |block, _| {
            let part = product.block::<S>(0..self.targets.len(), self.ids(block), 0..table.columns);
            serial::<S>(&part);
            for (token, logit) in self.targets_in::<S>(block) {
                *self.chosen.element::<S>(token, 0) = *logit;
            }
            vectorized!(S, {
                for panel in 0..part.out.panels::<S>() {
                    let (peak, sum) = exponentiate::<S>(part.out, panel);
                    self.peaks.store(panel, block, peak);
                    self.sums.store(panel, block, sum);
                }
            });
        });
        pool.sum(self.peaks.panels::<S>(), |panel| {
            let [peaks, totals] = vectorized!(S, {
                let (peak, _) = exponentiate::<S>(self.peaks, panel);
                let (factors, sums) =
                    (self.peaks.vector::<S>(panel, 0), self.sums.vector::<S>(panel, 0));
                let total = dot::<S>(factors, sums, self.sums.columns);
                scale_rows(self.peaks, panel, S::splat(1.0) / total);
                [peak.to_array(), total.to_array()]
            });
            let tokens = panel * S::LANES..self.targets.len().min((panel + 1) * S::LANES);
            let chosen = self.chosen.block::<S>(tokens, 0..1).as_slice().iter();
            let loss = |(lane, &chosen): (usize, &f32)| {
                f64::from(totals[lane]).ln() + f64::from(peaks[lane]) - f64::from(chosen)
            };
            chosen.enumerate().map(loss).sum()
        })
    }

    /// Turns the terms that [`Chunk::loss`] left into the gradient of the logits.
    unsafe fn differentiate<S: Simd>(&self, pool: &Pool, weight: f32) {
        pool.run(self.peaks.columns, |block, _| {
            let terms = self.logits.block::<S>(0..self.targets.len(), self.ids(block));
            vectorized!(S, {
                for panel in 0..terms.panels::<S>() {
                    scale_rows(terms, panel, self.peaks.load::<S>(panel, block) * S::splat(weight));
                }
            });
            self.targets_in::<S>(block).for_each(|(_, logit)| *logit -= weight);
        });
    }
}
