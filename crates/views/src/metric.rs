//! The quantities that are plotted against the step, and their curves.

use anetrain_events::{Evaluation, Metrics, Step};

use crate::figures::input_tokens;

/// A number that each step may carry.
#[derive(Clone, Copy, Debug)]
pub struct Metric {
    pub title: &'static str,
    /// Its name in TensorBoard.
    pub tag: &'static str,
    /// Whether it measures the machine, so that a simulator's value is not the hardware's.
    pub timed: bool,
    pub of: fn(&Step) -> Option<f64>,
}

pub const LOSS: Metric = Metric::new("Loss", "train/loss", |step| Some(step.loss));
pub const LEARNING_RATE: Metric = Metric::new("Learning rate", "train/lr", |step| Some(step.lr));
pub const GRADIENT_NORM: Metric =
    Metric::new("Gradient norm", "train/grad_norm", |step| Some(step.grad_norm));
pub const SPEED: Metric = Metric::timed("Tokens/s", "speed/tokens_per_s", |step| {
    (step.ms > 0.0).then(|| input_tokens(step) * 1e3 / step.ms)
});
/// Only where prompts make it differ from [`SPEED`].
const TRAINED_SPEED: Metric =
    Metric::timed("Trained tokens/s", "speed/trained_tokens_per_s", |step| {
        let trained = step.tokens as f64;
        (step.ms > 0.0 && trained < input_tokens(step)).then(|| trained * 1e3 / step.ms)
    });

/// Every metric but the loss, which each view draws apart with the held-out loss.
pub const OTHERS: [Metric; 10] = [
    LEARNING_RATE,
    GRADIENT_NORM,
    SPEED,
    TRAINED_SPEED,
    Metric::new("Loss scale", "train/loss_scale", |step| step.loss_scale),
    Metric::new("Peak memory, MiB", "memory/peak_mib", |step| {
        Some(step.memory_bytes? as f64 / f64::from(1 << 20))
    }),
    Metric::timed("Neural Engine, watts", "power/ane_watts", |step| step.power?.ane_watts),
    Metric::timed("CPU, watts", "power/cpu_watts", |step| step.power?.cpu_watts),
    Metric::timed("GPU, watts", "power/gpu_watts", |step| step.power?.gpu_watts),
    Metric::timed("Joules a token", "power/joules_per_token", |step| step.power?.joules_per_token),
];

/// A figure of an objective, which both steps and evaluations may carry.
#[derive(Clone, Copy, Debug)]
pub struct Figure {
    pub title: &'static str,
    /// Its name in events, in TensorBoard and in a line of text.
    pub name: &'static str,
    /// Whether it lies from 0 to 1.
    pub is_share: bool,
    pub of: fn(&Metrics) -> Option<f64>,
}

/// The first three are those that say most. No objective has more than two of them.
pub const FIGURES: [Figure; 6] = [
    Figure { title: "Margin", name: "margin", is_share: false, of: |it| it.margin },
    Figure { title: "Ranked rightly", name: "accuracy", is_share: true, of: |it| it.accuracy },
    Figure {
        title: "Agreement with the teacher",
        name: "agreement",
        is_share: true,
        of: |it| it.agreement,
    },
    Figure {
        title: "Reward of better answers",
        name: "chosen_reward",
        is_share: false,
        of: |it| it.chosen_reward,
    },
    Figure {
        title: "Reward of worse answers",
        name: "rejected_reward",
        is_share: false,
        of: |it| it.rejected_reward,
    },
    Figure { title: "KL from the reference", name: "kl", is_share: false, of: |it| it.kl },
];
pub const MAIN_FIGURES: &[Figure] = FIGURES.split_at(3).0;

impl Figure {
    /// As [`Metric::curve`].
    pub fn curve(&self, steps: &[Step], limit: usize) -> Vec<Point> {
        thin(steps, limit, |step| Some((step.step as f64, (self.of)(&step.metrics)?)))
    }

    pub fn held_out_curve(&self, evaluations: &[Evaluation], limit: usize) -> Vec<Point> {
        thin(evaluations, limit, |it| Some((it.step as f64, (self.of)(&it.metrics)?)))
    }

    /// Its value in words, if there is one.
    pub fn text(&self, metrics: &Metrics) -> Option<String> {
        let value = (self.of)(metrics)?;
        Some(if self.is_share { format!("{:.0}%", 100.0 * value) } else { format!("{value:.3}") })
    }
}

/// A step and a value.
pub type Point = (f64, f64);

impl Metric {
    const fn new(title: &'static str, tag: &'static str, of: fn(&Step) -> Option<f64>) -> Self {
        Self { title, tag, timed: false, of }
    }

    const fn timed(title: &'static str, tag: &'static str, of: fn(&Step) -> Option<f64>) -> Self {
        Self { title, tag, timed: true, of }
    }

    /// At most `limit` points. In a longer run each is the mean of neighbouring steps.
    pub fn curve(&self, steps: &[Step], limit: usize) -> Vec<Point> {
        thin(steps, limit, |step| Some((step.step as f64, (self.of)(step)?)))
    }
}

/// The held-out loss, in at most `limit` points.
pub fn held_out_curve(evaluations: &[Evaluation], limit: usize) -> Vec<Point> {
    thin(evaluations, limit, |evaluation| Some((evaluation.step as f64, evaluation.loss)))
}

fn thin<T>(items: &[T], limit: usize, point: impl Fn(&T) -> Option<Point>) -> Vec<Point> {
    // Beyond f32's range a value has diverged, and no axis could hold it.
    let drawable = |&(_, y): &Point| y.abs() <= f64::from(f32::MAX);
    let mean = |neighbours: &[T]| {
        let points = neighbours.iter().filter_map(&point).filter(drawable);
        let (n, x, y) = points.fold((0.0, 0.0, 0.0), |(n, x, y), p| (n + 1.0, x + p.0, y + p.1));
        (n > 0.0).then(|| (x / n, y / n))
    };
    items.chunks(items.len().div_ceil(limit.max(1)).max(1)).filter_map(mean).collect()
}

/// The lowest and highest of some values, moved apart if they are as good as equal.
pub fn bounds(values: impl Iterator<Item = f64>) -> [f64; 2] {
    let widen = |[low, high]: [f64; 2], value: f64| [low.min(value), high.max(value)];
    let [low, high] = values.fold([f64::INFINITY, f64::NEG_INFINITY], widen);
    let size = low.abs().max(high.abs());
    if low > high || size < 1e-30 {
        [0.0, 1.0]
    } else if high - low < size * 1e-2 {
        [low - size * 0.05, high + size * 0.05]
    } else {
        [low, high]
    }
}
