//! What a program needs of the adapter, worked out before anything is allocated.

use anetrain_ir::{Buffers, Error, Heads, Plan, Program, Result, Schedule};

use crate::kernels::{Limits, MAX_HEAD_SIZE};
use crate::steps::{Step, Steps, tuned};

/// More tokens in a pass gain no speed, and a long submission can trip the system's watchdog.
pub(crate) const MAX_PASS_TOKENS: usize = 2048;

/// Evaluation classifies as many tokens at once as this many bytes of logits allow.
const MAX_LOGIT_BYTES: usize = 128 << 20;

/// The sizes of the buffers and passes that a program runs in.
pub(crate) struct Sizes {
    pub schedule: Schedule,
    /// For the values that pass between the schedule's steps.
    pub buffers: Buffers,
    /// The steps of each of its functions.
    pub functions: Vec<Steps>,
    /// Tokens in the caches.
    pub capacity: usize,
    /// Tokens that go through the layers at once.
    pub pass_tokens: usize,
    /// Tokens that go through the classifier at once.
    pub picks: usize,
}

impl Sizes {
    /// For sequences of up to `capacity` tokens, of which up to `picks` need logits.
    pub fn new(program: &Program, limits: &Limits, capacity: usize, picks: usize) -> Result<Self> {
        program.verify()?;
        let schedule = Schedule::forward(program).map_functions(tuned);
        let functions: Vec<_> = schedule.functions.iter().map(Steps::new).collect();
        let widths = functions.iter().flat_map(|function| &function.steps).map(|(_, width)| *width);
        let widest = widths.fold(program.width(), usize::max);
        let rows_within = |bytes: usize, width: usize| (bytes / row_bytes(width)).max(1);
        let pass_tokens =
            capacity.clamp(1, MAX_PASS_TOKENS).min(rows_within(limits.buffer_bytes, widest));
        let logit_rows =
            rows_within(limits.buffer_bytes.min(MAX_LOGIT_BYTES), program.vocabulary());
        let (buffers, picks) = (schedule.place(|_| false), picks.min(pass_tokens).min(logit_rows));
        let sizes = Self { schedule, buffers, functions, capacity, pass_tokens, picks };
        sizes.attentions().try_for_each(|heads| sizes.check_attention(heads, limits))?;
        Ok(sizes)
    }

    /// Each attention op that the program runs, in order.
    fn attentions(&self) -> impl Iterator<Item = Heads> {
        let callees = self.schedule.steps.iter().filter_map(|step| step.callee());
        let steps = callees.flat_map(|callee| &self.functions[callee.function].steps);
        steps.filter_map(|(step, _)| match step {
            Step::Attention(attention) => Some(attention.heads),
            _ => None,
        })
    }

    fn check_attention(&self, heads: Heads, limits: &Limits) -> Result<()> {
        if heads.size > MAX_HEAD_SIZE {
            return Err(Error::Unsupported(format!(
                "the GPU takes heads of up to {MAX_HEAD_SIZE} channels, and this model's have {}; \
                 use --device cpu",
                heads.size
            )));
        }
        // A position takes a row in each cache, and a row of angles for RoPE.
        let most = limits.buffer_bytes / cache_row_bytes(heads, limits).max(4 * heads.size);
        if self.capacity > most {
            return Err(Error::Unsupported(format!(
                "this GPU's buffers hold the keys of {most} tokens of this model, not {}; use a \
                 shorter sequence, or --device cpu",
                self.capacity
            )));
        }
        Ok(())
    }

    /// The cost of evaluating `batch` rows of `seq` tokens. Padding is not counted.
    pub fn plan(&self, program: &Program, limits: &Limits, batch: usize, seq: usize) -> Plan {
        let placement = self.schedule.placement(program, "gpu", batch, seq);
        let elements: usize = program.params.iter().map(|param| param.elements()).sum();
        let inner = self.functions.iter().flat_map(Steps::inner_widths).flatten();
        let row: usize =
            inner.chain(self.buffers.types.iter().map(|ty| ty.width())).map(row_bytes).sum();
        let picked = row_bytes(program.width()) + row_bytes(program.vocabulary());
        let cached: usize = self.attentions().map(|heads| cache_row_bytes(heads, limits)).sum();
        let memory = vec![
            ("weights", (elements * limits.stored_bytes()) as u64),
            ("activations", (self.pass_tokens * row + self.picks * picked) as u64),
            ("keys and values", (2 * self.capacity * cached) as u64),
        ];
        Plan { placement, memory, ..Plan::default() }
    }
}

/// The size of one token's row in a buffer of activations.
pub(crate) fn row_bytes(width: usize) -> usize {
    4 * width.next_multiple_of(4)
}

/// The size of one token's keys, or of its values.
pub(crate) fn cache_row_bytes(heads: Heads, limits: &Limits) -> usize {
    heads.key_value * heads.size.next_multiple_of(4) * limits.stored_bytes()
}
