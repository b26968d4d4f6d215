//! The seam between the trainer and the hardware.
//!
//! A device compiles a whole program and owns its state. Layout, precision and kernel boundaries
//! are private to it. Data crosses as f32, row-major, in its logical shape.

use std::time::{Duration, Instant};

use crate::{Error, ParamId, Program, Result};

/// Something that can run programs.
pub trait Device {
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

    /// Prepares to generate a sequence of at most `capacity` tokens, the prompt included.
    fn load_decoder(
        &self,
        program: &Program,
        capacity: usize,
        weights: &dyn Weights,
    ) -> Result<Box<dyn Decoder>>;
}

/// The first values of a program's parameters. A device asks for one at a time, so that no
/// second copy of a model need exist.
pub trait Weights {
    /// Fills `into`, which has the parameter's length.
    fn read(&self, param: ParamId, into: &mut [f32]) -> Result<()>;
}

impl Weights for Vec<Vec<f32>> {
    fn read(&self, param: ParamId, into: &mut [f32]) -> Result<()> {
        into.copy_from_slice(&self[param.0]);
        Ok(())
    }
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
}

/// How gradients become updates, as in PyTorch.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Optimizer {
    /// `w ← w − lr · (g + decay · w)`.
    Sgd,
    /// Adam with decoupled weight decay.
    AdamW {
        /// The decay rates of the first and second moments.
        betas: [f32; 2],
        /// Added to the root of the second moment.
        epsilon: f32,
    },
}

/// The settings of one optimizer step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Update {
    /// Counts from 1, for AdamW's bias correction.
    pub step: u64,
    /// The learning rate.
    pub learning_rate: f32,
    /// Applies to matrices only.
    pub weight_decay: f32,
    /// Multiplies every gradient first. This is how the norm is clipped.
    pub gradient_scale: f32,
}

/// One micro-batch: `batch` rows of `seq` tokens, row after row.
///
/// A row may hold several examples. Token `t` attends to tokens `t - positions[t] ..= t`, so the
/// positions give both RoPE's angles and the attention mask.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Batch {
    /// Input ids.
    pub tokens: Vec<u32>,
    /// The id to predict, or [`Batch::UNTRAINED`].
    pub targets: Vec<u32>,
    /// 0 at the start of a row, an example or a padding token. Otherwise one more than before.
    pub positions: Vec<u32>,
}

impl Batch {
    /// The target of a token that adds nothing to the loss.
    pub const UNTRAINED: u32 = u32::MAX;

    /// The number of tokens that have a target.
    pub fn trained_tokens(&self) -> usize {
        self.targets.iter().filter(|&&target| target != Self::UNTRAINED).count()
    }

    /// Checks all that kernels rely on to stay in bounds. It allocates only to report a failure.
    pub fn check(&self, workload: &Workload, vocabulary: usize) -> Result<()> {
        let (batch, seq) = (workload.batch, workload.seq);
        if [&self.tokens, &self.targets, &self.positions]
            .iter()
            .any(|part| part.len() != batch * seq)
        {
            return Err(Error::Input(format!(
                "the batch does not have {batch} rows of {seq} tokens"
            )));
        }
        Self::check_ids(&self.tokens, vocabulary)?;
        Self::check_ids(
            self.targets.iter().filter(|&&target| target != Self::UNTRAINED),
            vocabulary,
        )?;
        let counts_up = |row: &[u32]| {
            row[0] == 0 && row.windows(2).all(|pair| pair[1] == 0 || pair[1] == pair[0] + 1)
        };
        if !self.positions.chunks(seq).all(counts_up) {
            return Err(Error::Input(
                "the positions in a batch must count up from 0 in each example".into(),
            ));
        }
        Ok(())
    }

    /// Checks that every id has a row in the embedding.
    pub fn check_ids<'a>(ids: impl IntoIterator<Item = &'a u32>, vocabulary: usize) -> Result<()> {
        match ids.into_iter().find(|&&id| id as usize >= vocabulary) {
            Some(id) => Err(Error::Input(format!(
                "token id {id} is outside the vocabulary of {vocabulary}"
            ))),
            None => Ok(()),
        }
    }
}

/// A tensor of an executable's state, with the shape of its parameter. Only the first exists for
/// a frozen parameter, and the moments only under AdamW.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Slot {
    /// The parameter itself. A frozen one may have been rounded to the device's precision.
    Weight(ParamId),
    /// The sum of its gradients since the last update.
    Gradient(ParamId),
    /// AdamW's running mean of the gradient.
    FirstMoment(ParamId),
    /// AdamW's running mean of its square.
    SecondMoment(ParamId),
}

impl Slot {
    /// The parameter that the slot belongs to.
    pub fn param(self) -> ParamId {
        let (Slot::Weight(id)
        | Slot::Gradient(id)
        | Slot::FirstMoment(id)
        | Slot::SecondMoment(id)) = self;
        id
    }

    /// Checks that the slot exists under this workload and has `length` elements.
    pub fn check(self, program: &Program, workload: &Workload, length: usize) -> Result<()> {
        let exists = program.params.get(self.param().0).is_some_and(|param| {
            let kept = match self {
                Slot::Weight(_) => true,
                Slot::Gradient(_) => param.trainable && workload.optimizer.is_some(),
                Slot::FirstMoment(_) | Slot::SecondMoment(_) => {
                    param.trainable && matches!(workload.optimizer, Some(Optimizer::AdamW { .. }))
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

/// Receives gradients as the backward pass finishes them, to sum them across machines.
pub trait GradientSink {
    /// Called once for each trained parameter, when nothing more will be added to its gradient.
    /// The order depends only on the program.
    fn finished(&mut self, param: ParamId, gradient: &[f32]) -> Result<()>;
}

/// A loaded program with its weights, gradients and optimizer state.
///
/// The same calls on the same device and thread count give the same bits.
pub trait Executable {
    /// Replaces a slot, and any packed or fp16 copy of it.
    fn write(&mut self, slot: Slot, data: &[f32]) -> Result<()>;

    /// Copies a slot out.
    fn read(&self, slot: Slot, into: &mut [f32]) -> Result<()>;

    /// The sum of the losses of the trained tokens. It changes nothing that training depends on.
    fn evaluate(&mut self, batch: &Batch) -> Result<f64>;

    /// Returns the same sum, and adds its gradients times `weight` to the gradient slots.
    ///
    /// A device that meets an overflow redoes the work at another scale, so what it adds is
    /// always sound. After an error the gradients are undefined and the weights are untouched.
    fn accumulate(
        &mut self,
        batch: &Batch,
        weight: f32,
        sink: Option<&mut dyn GradientSink>,
    ) -> Result<f64>;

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

/// One compiled or host part of a micro-batch.
#[derive(Clone, Debug, PartialEq)]
pub struct Placement {
    /// Such as `attention_backward`.
    pub name: String,
    /// `ane`, `cpu` or `gpu`.
    pub unit: &'static str,
    /// How many times it runs in a micro-batch.
    pub calls: usize,
    /// Multiplies and adds over all of those calls, padding not counted.
    pub flops: u64,
}

/// The cost of a workload, known before anything is compiled.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    /// Each part on the `ane` unit is one compiled program.
    pub placement: Vec<Placement>,
    /// Bytes of memory by purpose, such as `weights`, `optimizer` or `activations`.
    pub memory: Vec<(&'static str, u64)>,
    /// Bytes of activations that the host copies between Neural Engine programs in a micro-batch.
    pub host_activation_bytes: u64,
    /// The file name and text of each program that would be compiled from source.
    pub sources: Vec<(String, String)>,
}

impl Plan {
    /// All of the memory.
    pub fn memory_bytes(&self) -> u64 {
        self.memory.iter().map(|(_, bytes)| bytes).sum()
    }
}

/// Generates one sequence, keeping the keys and values of the tokens that it has seen.
pub trait Decoder {
    /// Appends at least one token, and writes the logits that follow the last into `logits`.
    fn feed(&mut self, tokens: &[u32], logits: &mut [f32]) -> Result<()>;

    /// The number of tokens in the cache.
    fn position(&self) -> usize;

    /// Forgets every token from `position` on.
    fn truncate(&mut self, position: usize);

    /// Lets `fill` write the keys and values of the first `tokens` positions, as another device's
    /// [`Decoder::prefill_into`] does, and continues from there.
    fn adopt_cache(
        &mut self,
        _tokens: usize,
        _fill: &mut dyn FnMut(&mut [KvCache<'_>]) -> Result<()>,
    ) -> Result<()> {
        Err(Error::Unsupported("this device cannot take over another device's prompt".into()))
    }

    /// Reads a prompt from position 0 like [`Decoder::feed`], and writes its keys and values into
    /// `caches`: one for each attention op that the program runs, in order.
    fn prefill_into(
        &mut self,
        _tokens: &[u32],
        _logits: &mut [f32],
        _caches: &mut [KvCache<'_>],
    ) -> Result<()> {
        Err(Error::Unsupported("this device cannot hand a prompt over to another device".into()))
    }

    /// What the user should be told once, such as a fallback. Each notice is returned once.
    fn take_notices(&mut self) -> Vec<String> {
        Vec::new()
    }
}

/// Checks the arguments of [`Decoder::feed`], for a decoder that holds `position` of at most
/// `capacity` tokens. A decoder calls it first, so that a refusal changes nothing.
pub fn check_feed(
    tokens: &[u32],
    logits: &[f32],
    position: usize,
    capacity: usize,
    vocabulary: usize,
) -> Result<()> {
    let total = position + tokens.len();
    let fault = if tokens.is_empty() {
        "there are no tokens to read".into()
    } else if total > capacity {
        format!("{total} tokens do not fit in a context of {capacity}")
    } else if logits.len() != vocabulary {
        format!("there is room for {} logits, but the vocabulary has {vocabulary}", logits.len())
    } else {
        return Batch::check_ids(tokens, vocabulary);
    };
    Err(Error::Input(fault))
}

/// The keys (after RoPE) and values of one attention op, as unscaled fp16 bits, channel first.
///
/// Channel `c` of head `h` at position `p` is element `h * head_stride + c * channel_stride + p`.
/// A writer leaves every other element as it is. On a Mac each slice is a whole, page-aligned
/// surface, which a GPU can map.
#[derive(Debug)]
pub struct KvCache<'a> {
    /// The keys.
    pub keys: &'a mut [u16],
    /// The values.
    pub values: &'a mut [u16],
    /// Elements from one head to the next.
    pub head_stride: usize,
    /// Elements from one channel to the next; even.
    pub channel_stride: usize,
}
