//! Kernels for decoding, where an activation is one vector.

use anetrain_ir::Rotation;
use anetrain_kernels::Panels;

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
