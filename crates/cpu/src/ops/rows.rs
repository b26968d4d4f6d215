//! Sums and scalings along the rows of one panel, which norms, attention and the loss share.

use anetrain_kernels::Panels;
use anetrain_kernels::simd::Simd;

/// For each lane, the sum of `a · b` over the columns of one panel of each.
#[inline(always)]
pub(crate) unsafe fn dot<S: Simd>(a: *const f32, b: *const f32, columns: usize) -> S {
    let mut sums = [S::zero(); 4];
    for first in (0..columns / 4).map(|run| 4 * run) {
        for (index, sum) in sums.iter_mut().enumerate() {
            let at = (first + index) * S::LANES;
            *sum = S::load(a.add(at)).mul_add(S::load(b.add(at)), *sum);
        }
    }
    for at in (columns / 4 * 4..columns).map(|column| column * S::LANES) {
        sums[0] = S::load(a.add(at)).mul_add(S::load(b.add(at)), sums[0]);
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
