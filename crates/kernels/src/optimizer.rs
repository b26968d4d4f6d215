//! The optimizers, the state that they keep, and the sum of squares behind the gradient norm.

use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use anetrain_ir::{Optimizer, Result, Update};

use crate::memory::Memory;
use crate::simd::{Isa, vectorized, with_isa};

/// The name of the gradient among the buffers of an [`OptimizerState`].
pub const GRADIENT: &str = "gradient";

/// Shifts the buffers against each other, so that equal offsets fall in different cache sets.
const STAGGER: usize = 272;

/// What is known about a gradient. An update only marks it stale: the next write replaces it,
/// which saves a pass to zero it and a pass to read those zeros.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum GradientStatus {
    /// It stands for zero, whatever its memory holds.
    Stale,
    Unmeasured,
    /// The sum of its squares, from the kernel that last wrote it.
    Measured(f64),
}

/// The gradient of a run of weights, and a buffer for each of [`Optimizer::state_names`]. All start
/// at zero, and are laid out as the weights are.
pub struct OptimizerState {
    optimizer: Optimizer,
    length: usize,
    memory: Memory,
}

impl OptimizerState {
    /// The floats of the gradient of so many weights, and those of the optimizer's state.
    pub fn floats(optimizer: Optimizer, length: usize) -> [usize; 2] {
        [1, optimizer.state_names().len()].map(|buffers| buffers * (length + STAGGER))
    }

    pub fn new(optimizer: Optimizer, length: usize) -> Result<Self> {
        let floats = Self::floats(optimizer, length).iter().sum();
        let memory = Memory::new(floats, "the gradients and the optimizer")?;
        Ok(Self { optimizer, length, memory })
    }

    pub fn optimizer(&self) -> Optimizer {
        self.optimizer
    }

    /// Where the buffer with this name starts.
    pub fn address(&self, name: &str) -> *mut f32 {
        let mut names = [GRADIENT].iter().chain(self.optimizer.state_names());
        let index = names.position(|&known| known == name).expect("the optimizer keeps this state");
        self.memory.at(index * (self.length + STAGGER) + STAGGER)
    }

    pub fn buffer(&self, name: &str) -> &[f32] {
        // SAFETY: each buffer has this length.
        unsafe { from_raw_parts(self.address(name), self.length) }
    }

    pub fn buffer_mut(&mut self, name: &str) -> &mut [f32] {
        // SAFETY: as above.
        unsafe { from_raw_parts_mut(self.address(name), self.length) }
    }

    /// Muon's first part: updates the mean gradient in `span`, and replaces the gradient with
    /// Nesterov's blend of the two. Other optimizers have no such part.
    ///
    /// # Safety
    /// Nothing else uses that part of the buffers meanwhile.
    pub unsafe fn add_momentum(&self, update: &Update, span: Range<usize>) {
        let Optimizer::Muon { momentum, .. } = self.optimizer else { return };
        assert!(span.end <= self.length);
        let part = |name| from_raw_parts_mut(self.address(name).add(span.start), span.len());
        for (gradient, mean) in part(GRADIENT).iter_mut().zip(part("momentum")) {
            let fresh = (1.0 - momentum) * update.gradient_scale * *gradient;
            *mean = momentum * *mean + fresh;
            *gradient = momentum * *mean + fresh;
        }
    }

    /// Steps `weights`, which start at offset `start`, on the calling thread. The gradient stays as
    /// it is. `decays` says whether weight decay applies. With Muon, [`Self::add_momentum`] and
    /// [`crate::orthogonalize`] have made the gradient its update.
    ///
    /// # Safety
    /// Nothing else uses that part of the buffers meanwhile.
    pub unsafe fn step(&self, update: &Update, decays: bool, start: usize, weights: &mut [f32]) {
        let length = weights.len();
        assert!(start + length <= self.length);
        let part = |name| from_raw_parts_mut(self.address(name).add(start), length);
        let (gradients, scale) = (part(GRADIENT), update.gradient_scale);
        let rate = f64::from(update.learning_rate);
        // Subtracted, because 1 minus so small a number would keep few of its bits.
        let shrink = if decays { (rate * f64::from(update.weight_decay)) as f32 } else { 0.0 };
        match self.optimizer {
            Optimizer::Sgd | Optimizer::Muon { .. } => {
                let step = update.learning_rate
                    * if self.optimizer == Optimizer::Sgd { scale } else { 1.0 };
                with_isa!(Isa::best(), S => vectorized!(S, sgd(weights, gradients, step, shrink)))
            }
            Optimizer::AdamW { betas, epsilon } => {
                let [first, second] =
                    betas.map(|beta| 1.0 - f64::from(beta).powf(update.step as f64));
                let step = (rate * second.sqrt() / first) as f32;
                let epsilon = (f64::from(epsilon) * second.sqrt()) as f32;
                let adam = Adam { betas, scale, shrink, step, epsilon };
                let (means, squares) = (part("first_moment"), part("second_moment"));
                with_isa!(Isa::best(), S => vectorized!(S, adam.apply(weights, gradients, means, squares)))
            }
        }
    }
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
