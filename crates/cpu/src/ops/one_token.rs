//! Kernels for decoding, where an activation is one vector.

use anetrain_ir::{Heads, Rotation};

use anetrain_kernels::Panels;
use anetrain_kernels::matrix_vector::{self, Target};
use anetrain_kernels::pool::Pool;
use anetrain_kernels::simd::{Simd, prefetch, vectorized};

/// `out` may be `x`.
pub(crate) unsafe fn rms_norm(x: Panels, gain: Panels, epsilon: f32, out: Panels) {
    x.data.copy_to(out.data, x.rows);
    let gain = &*gain.as_slice();
    for run in out.as_slice().chunks_mut(gain.len()) {
        let mean = anetrain_kernels::sum_of_squares(run) as f32 / gain.len() as f32;
        let factor = (mean + epsilon).sqrt().recip();
        run.iter_mut().zip(gain).for_each(|(x, gain)| *x = *x * factor * gain);
    }
}

/// Writes the cosines and then the sines of one position.
pub(crate) fn angles(rotation: &Rotation, position: u32, out: &mut [f32]) {
    let (cosines, sines) = out.split_at_mut(rotation.frequencies.len());
    for (pair, (cosine, sine)) in cosines.iter_mut().zip(sines).enumerate() {
        let (sin, cos) = rotation.sin_cos(position, pair);
        (*cosine, *sine) = (cos as f32, sin as f32);
    }
}

/// `out` may be `x`.
pub(crate) unsafe fn rotate(
    x: Panels,
    angles: Panels,
    (head_size, inverse): (usize, bool),
    out: Panels,
) {
    x.data.copy_to(out.data, x.rows);
    let (cosines, sines) = angles.as_slice().split_at(angles.rows / 2);
    let direction = if inverse { -1.0 } else { 1.0 };
    for head in out.as_slice().chunks_mut(head_size) {
        let (lows, highs) = head.split_at_mut(cosines.len());
        for ((a, b), (cos, sin)) in lows.iter_mut().zip(highs).zip(cosines.iter().zip(sines)) {
            let sin = sin * direction;
            (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
        }
    }
}

/// Attends to the rows of `k` and `v` within the window. Their spare rows are finite. Each thread has `room`
/// floats of the workspace: enough for a vector of scores and a panel of one head.
pub(crate) unsafe fn attention<S: Simd>(
    pool: &Pool,
    [q, k, v]: [Panels; 3],
    heads: Heads,
    (workspace, room): (Panels, usize),
    out: Panels,
) {
    let (size, q, first) = (heads.size, &*q.as_slice(), k.rows - 1 - heads.reach(k.rows - 1));
    // Whole panels are read, so a few keys before the window are masked.
    let rows = first / S::LANES * S::LANES..k.rows;
    let (keys, too_early) = (rows.len(), first - rows.start);
    pool.run(heads.query, |head, worker| {
        let shared = head / heads.group() * size;
        let [k, v] = [k, v].map(|x| x.block::<S>(rows.clone(), shared..shared + size));
        let scores = Panels::new(workspace.shifted(worker * room).data, keys, 1, S::LAYOUT);
        let target = Target { factor: (size as f32).sqrt().recip(), ..Target::new(scores) };
        matrix_vector::serial::<S>(k, &q[head * size..][..size], target);
        let panels = scores.panels::<S>();
        Panels { rows: panels * S::LANES, ..scores }.as_slice()[keys..].fill(f32::NEG_INFINITY);
        scores.as_slice()[..too_early].fill(f32::NEG_INFINITY);
        let sums = Panels::new(scores.vector::<S>(panels, 0), S::LANES, size, S::LAYOUT);
        sums.clear::<S>();
        vectorized!(S, {
            let mut largest = S::splat(f32::NEG_INFINITY);
            for panel in 0..panels {
                largest = largest.max(scores.load(panel, 0));
            }
            let largest = largest.to_array().into_iter().take(S::LANES).fold(f32::MIN, f32::max);
            let mut total = S::zero();
            for panel in 0..panels {
                let terms = (scores.load::<S>(panel, 0) - S::splat(largest)).softmax_term();
                total = total + terms;
                for channel in 0..size {
                    prefetch(v.vector::<S>(panel + 2, channel));
                    let sum = terms.mul_add(v.load(panel, channel), sums.load(0, channel));
                    sums.store(0, channel, sum);
                }
            }
            let total = total.sum();
            for channel in 0..size {
                *out.element::<S>(head * size + channel, 0) =
                    sums.load::<S>(0, channel).sum() / total;
            }
        });
    });
}
