//! The optimizer's one pass over memory, and the sum of squares behind the gradient norm.

use anetrain_ir::{Optimizer, Update};

use crate::simd::{Isa, vectorized, with_isa};

/// Steps `weights` on the calling thread, as `anetrain_ir::Reference` does, but leaves `gradients`
/// as they are. `decays` says whether weight decay applies. SGD ignores `moments`, the first and
/// the second, so they may be empty.
///
/// # Panics
/// If the slices in use differ in length.
pub fn optimizer_step(
    optimizer: Optimizer,
    update: &Update,
    decays: bool,
    weights: &mut [f32],
    gradients: &[f32],
    moments: [&mut [f32]; 2],
) {
    assert_eq!(weights.len(), gradients.len());
    let rate = f64::from(update.learning_rate);
    // Subtracted, because 1 minus so small a number would keep few of its bits.
    let shrink = if decays { (rate * f64::from(update.weight_decay)) as f32 } else { 0.0 };
    let scale = update.gradient_scale;
    let Optimizer::AdamW { betas, epsilon } = optimizer else {
        let step = update.learning_rate * scale;
        return with_isa!(Isa::best(), S => vectorized!(S, sgd(weights, gradients, step, shrink)));
    };
    let [means, squares] = moments;
    assert!(means.len() == weights.len() && squares.len() == weights.len());
    let [first, second] = betas.map(|beta| 1.0 - f64::from(beta).powf(update.step as f64));
    let (step, epsilon) = (rate * second.sqrt() / first, f64::from(epsilon) * second.sqrt());
    let adam = Adam { betas, scale, shrink, step: step as f32, epsilon: epsilon as f32 };
    with_isa!(Isa::best(), S => vectorized!(S, adam.apply(weights, gradients, means, squares)));
}

#[inline(always)]
fn sgd(weights: &mut [f32], gradients: &[f32], step: f32, shrink: f32) {
    for (weight, gradient) in weights.iter_mut().zip(gradients) {
        *weight -= step * gradient + shrink * *weight;
    }
}

/// AdamW with both bias corrections folded into `step` and `epsilon`.
#[derive(Clone, Copy)]
struct Adam {
    betas: [f32; 2],
    scale: f32,
    shrink: f32,
    step: f32,
    epsilon: f32,
}

impl Adam {
    #[inline(always)]
    fn apply(self, weights: &mut [f32], gradients: &[f32], means: &mut [f32], squares: &mut [f32]) {
        let [first, second] = self.betas;
        let moments = means.iter_mut().zip(squares);
        for ((weight, gradient), (mean, square)) in weights.iter_mut().zip(gradients).zip(moments) {
            let gradient = gradient * self.scale;
            *mean = first * *mean + (1.0 - first) * gradient;
            *square = second * *square + (1.0 - second) * gradient * gradient;
            *weight -= self.step * *mean / (square.sqrt() + self.epsilon) + self.shrink * *weight;
        }
    }
}

/// The sum of the squares of `values`, in f64 and on the calling thread. It has the same bits on
/// every instruction set.
pub fn sum_of_squares(values: &[f32]) -> f64 {
    with_isa!(Isa::best(), S => vectorized!(S, {
        let (runs, rest) = values.as_chunks::<32>();
        let mut sums = [0.0; 32];
        for run in runs {
            for (sum, &value) in sums.iter_mut().zip(run) {
                *sum += f64::from(value) * f64::from(value);
            }
        }
        sums.into_iter().chain(rest.iter().map(|&value| f64::from(value).powi(2))).sum()
    }))
}
