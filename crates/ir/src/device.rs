//! The seam between the trainer and the hardware.
//!
//! A device compiles a whole program and owns its state. Layout, precision and kernel boundaries
//! are private to it. Data crosses as f32, row-major, in its logical shape.

use std::time::{Duration, Instant};

use crate::{
    Batch, Decoder, Dropout, Error, GradientSum, Optimizer, ParamId, Placement, Plan, Program,
    Result, TopK, Update, Weights,
};

/// Something that can run programs.
pub trait Device: Send + Sync {
    /// The name that `--device` knows it by, such as `cpu` or `sim:m1`.
    fn name(&self) -> String;

    /// What [`Device::load`] would compile and allocate. It does neither.
    fn plan(&self, program: &Program, workload: &Workload) -> Result<Plan>;

    /// Compiles the program and plans all memory. Running compiles nothing.
    fn load(
        &self,
        program: &Program,
        workload: &Workload,
        weights: &dyn Weights,
    ) -> Result<Box<dyn Executable>>;

    /// Prepares to generate sequences of at most `capacity` tokens each, the prompt included.
    fn load_decoder(
        &self,
        program: &Program,
        capacity: usize,
        weights: &dyn Weights,
    ) -> Result<Box<dyn Decoder>>;
}

/// The work that an [`Executable`] is compiled for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Workload {
    /// Rows in a micro-batch.
    pub batch: usize,
    /// Tokens in a row.
    pub seq: usize,
    /// `None` if the executable will only evaluate.
    pub optimizer: Option<Optimizer>,
    /// Keeps only each layer's input, and repeats the layer in the backward pass.
    pub recompute: bool,
}

impl Workload {
    /// Tokens in a micro-batch.
    pub fn tokens(&self) -> usize {
        self.batch * self.seq
    }

    /// The optimizer, or the error of a call that needs one.
    pub fn trains(&self) -> Result<Optimizer> {
        self.optimizer.ok_or_else(|| Error::Input("the model was loaded only to evaluate".into()))
    }
}

/// A tensor of an executable's state, with the shape of its parameter. Only the first exists for
/// a frozen parameter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Slot {
    /// The parameter itself. A frozen one may have been rounded to the device's precision.
    Weight(ParamId),
    /// The sum of its gradients since the last update.
    Gradient(ParamId),
    /// One of [`Optimizer::state_names`].
    State(ParamId, &'static str),
}

impl Slot {
    /// The parameter that the slot belongs to.
    pub fn param(self) -> ParamId {
        let (Slot::Weight(id) | Slot::Gradient(id) | Slot::State(id, _)) = self;
        id
    }

    /// Checks that the slot exists under this workload and has `length` elements.
    pub fn check(self, program: &Program, workload: &Workload, length: usize) -> Result<()> {
        let exists = program.params.get(self.param().0).is_some_and(|param| {
            let kept = match self {
                Slot::Weight(_) => true,
                Slot::Gradient(_) => param.trainable && workload.optimizer.is_some(),
                Slot::State(_, name) => {
                    let own = workload.optimizer.map(|it| program.optimizer_of(self.param(), it));
                    param.trainable && own.is_some_and(|it| it.state_names().contains(&name))
                }
            };
            kept && param.elements() == length
        });
        if exists {
            Ok(())
        } else {
            Err(Error::Input(format!("there is no slot {self:?} of {length} elements")))
        }
    }
}

/// A loaded program with its weights, gradients and optimizer state.
///
/// The same calls on the same device and thread count give the same bits.
pub trait Executable: Send {
    /// Replaces a slot, and any packed or fp16 copy of it.
    fn write(&mut self, slot: Slot, data: &[f32]) -> Result<()>;

    /// Copies a slot out.
    fn read(&self, slot: Slot, into: &mut [f32]) -> Result<()>;

    /// For each token, the log-probability of its target, or 0 if it has none. It changes nothing
    /// that training depends on.
    fn score(&mut self, batch: &Batch) -> Result<&[f64]>;

    /// The same, keeping what [`Executable::backward`] needs until the next score, write or update.
    fn forward(&mut self, batch: &Batch) -> Result<&[f64]>;

    /// Like [`Executable::score`] for several ids at each token that has a target, in place of that
    /// target. `choices` has as many for every token, and those of one token differ.
    fn score_choices(&mut self, _batch: &Batch, _choices: &[u32]) -> Result<&[f64]> {
        Err(no_distillation())
    }

    /// Like [`Executable::forward`] for such choices.
    fn forward_choices(&mut self, _batch: &Batch, _choices: &[u32]) -> Result<&[f64]> {
        Err(no_distillation())
    }

    /// For each token that has a target, its likeliest ids in order, each with its probability.
    fn likeliest(&mut self, _batch: &Batch, _wanted: TopK) -> Result<Vec<(u32, f32)>> {
        Err(no_distillation())
    }

    /// Sets the masks of the forward passes to come, if the program has any. A score drops nothing.
    fn set_dropout(&mut self, _dropout: Dropout) {}

    /// Adds the gradient of `-Σ weight · log-probability` to the gradient slots, with a weight for
    /// each number that the last forward pass gave. With a `sum`, the slots then hold the totals of all
    /// machines.
    ///
    /// A device that meets an overflow redoes the work at another scale, so what it adds is
    /// always sound. After an error the gradients are undefined and the weights are untouched.
    fn backward(&mut self, weights: &[f32], sum: Option<&mut dyn GradientSum>) -> Result<()>;

    /// The cross-entropy of the batch, summed over its tokens.
    fn evaluate(&mut self, batch: &Batch) -> Result<f64> {
        self.score(batch).map(cross_entropy)
    }

    /// Returns the same loss, and adds its gradient times `weight`. The weights are known before
    /// the forward pass here, which can save a device some work.
    fn accumulate(
        &mut self,
        batch: &Batch,
        weight: f32,
        sum: Option<&mut dyn GradientSum>,
    ) -> Result<f64> {
        let loss = cross_entropy(self.forward(batch)?);
        self.backward(&vec![weight; batch.tokens.len()], sum).map(|()| loss)
    }

    /// The Euclidean norm of all gradients together.
    fn gradient_norm(&mut self) -> Result<f64>;

    /// Takes an optimizer step, after which the gradients read as zero.
    fn update(&mut self, update: &Update) -> Result<()>;

    /// A decoder for at most `capacity` tokens that reads the current weights where they lie.
    /// `None` if the device has no such thing. It changes nothing that training depends on.
    fn decoder(&mut self, _capacity: usize) -> Result<Option<Box<dyn Decoder + '_>>> {
        Ok(None)
    }

    /// What else a bit-exact resume on this kind of device needs, such as fp16 scales.
    fn save_state(&self) -> Vec<u8> {
        Vec::new()
    }

    /// Takes back what [`Executable::save_state`] gave. Empty state, or that of another kind of
    /// device or another plan, is no error: the device starts afresh.
    fn restore_state(&mut self, _state: &[u8]) -> Result<()> {
        Ok(())
    }

    /// The factor on the gradient that leaves the classifier, if the device needs one.
    fn loss_scale(&self) -> Option<f64> {
        None
    }

    /// The worst relative error in a device's check of its first batch against the CPU. It is
    /// returned once.
    fn take_checked_error(&mut self) -> Option<f64> {
        None
    }

    /// Where each part of the work runs at present.
    fn placement(&self) -> Vec<Placement>;

    /// Replaces the contents of `into` with the work done since the last call. A device keeps a
    /// bounded number of spans, so a caller that never asks costs it nothing.
    fn take_activity(&mut self, into: &mut Vec<Activity>) {
        into.clear();
    }

    /// What the user should be told once, such as a fallback. Each notice is returned once.
    fn take_notices(&mut self) -> Vec<String> {
        Vec::new()
    }
}

fn no_distillation() -> Error {
    Error::Unsupported("this device scores only one id for each token; use --device cpu".into())
}

/// The loss of next-token training, from the log-probabilities of the targets.
pub fn cross_entropy(log_probabilities: &[f64]) -> f64 {
    log_probabilities.iter().fold(0.0, |loss, log_probability| loss - log_probability)
}

/// Checks the weights of [`Executable::backward`] against the `scores` of the forward pass, and takes
/// out what that pass `kept`.
pub fn take_forward<T>(kept: &mut Option<T>, weights: &[f32], scores: &[f64]) -> Result<T> {
    let tokens = scores.len();
    if weights.len() != tokens || !weights.iter().all(|weight| weight.is_finite()) {
        return Err(Error::Input(format!("give a finite weight for each of the {tokens} tokens")));
    }
    kept.take()
        .ok_or_else(|| Error::Input("a backward pass must directly follow a forward pass".into()))
}

/// A span of time that a device spent on one thing.
#[derive(Clone, Copy, Debug)]
pub struct Activity {
    /// Such as `forward`, `classifier`, `backward` or `optimizer`.
    pub phase: &'static str,
    /// Lane 0 is the calling thread, whose spans do not overlap. Other lanes run beside it.
    pub lane: u8,
    /// When it began.
    pub start: Instant,
    /// How long it took.
    pub duration: Duration,
}
