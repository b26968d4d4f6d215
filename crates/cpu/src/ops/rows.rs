//! Sums and scalings along the rows of one panel, which norms, attention and the loss share.

use std::ops::Range;

use anetrain_kernels::Panels;
use anetrain_kernels::simd::Simd;

/// For each lane, the sum of `a · b` over some columns of one panel.
#[inline(always)]
pub(crate) unsafe fn dot<S: Simd>([a, b]: [Panels; 2], panel: usize, columns: Range<usize>) -> S {
    let (mut sums, runs) = ([S::zero(); 4], columns.len() / 4);
    for first in (0..runs).map(|run| columns.start + 4 * run) {
        for (index, sum) in sums.iter_mut().enumerate() {
            *sum = a.load::<S>(panel, first + index).mul_add(b.load(panel, first + index), *sum);
        }
    }
    for column in columns.start + 4 * runs..columns.end {
        sums[0] = a.load::<S>(panel, column).mul_add(b.load(panel, column), sums[0]);
    }
    (sums[0] + sums[1]) + (sums[2] + sums[3])
}

/// Replaces each score in a panel with the exponential of its distance from its lane's largest.
/// Returns those largest scores, and the sums of the results.
#[inline(always)]
pub(crate) unsafe fn exponentiate<S: Simd>(scores: Panels, panel: usize) -> (S, S) {
    let mut largest = [scores.load::<S>(panel, scores.columns - 1); 2];
    for pair in 0..scores.columns / 2 {
        largest[0] = largest[0].max(scores.load(panel, 2 * pair));
        largest[1] = largest[1].max(scores.load(panel, 2 * pair + 1));
    }
    let (largest, mut sum) = (largest[0].max(largest[1]), S::zero());
    for column in 0..scores.columns {
        let term = (scores.load::<S>(panel, column) - largest).softmax_term();
        scores.store(panel, column, term);
        sum = sum + term;
    }
    (largest, sum)
}

/// Multiplies each row of one panel by its lane of `factors`.
#[inline(always)]
pub(crate) unsafe fn scale_rows<S: Simd>(matrix: Panels, panel: usize, factors: S) {
    for column in 0..matrix.columns {
        matrix.store(panel, column, matrix.load::<S>(panel, column) * factors);
    }
}
