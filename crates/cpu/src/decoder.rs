//! Generation with a cache of keys and values: prompts in chunks, then a token at a time.

use std::cell::RefCell;
use std::ops::Deref;

use anetrain_ir::{
    Decoder, Error, Heads, KvCache, Result, check_caches, check_capacity, check_feed,
};
use half::f16;

use crate::model::LoadedModel;
use crate::ops::attention::Attention;
use crate::ops::cached_attention;
use crate::pass::{Pass, Tokens};
use crate::recurrence::Recurrence;
use crate::schedule::{Action, Kernel, Sizes, Step, Unrolled, ValueId};
use anetrain_kernels::Panels;
use anetrain_kernels::matrix_vector::{self, Target};
use anetrain_kernels::memory::Memory;
use anetrain_kernels::simd::{Simd, with_isa};

/// The most tokens of a prompt in one pass, which bounds the activations.
const CHUNK: usize = 528;

/// The keys and values of one attention step, with a row for each position.
struct Cache {
    heads: Heads,
    keys: Panels,
    values: Panels,
}

/// `M` owns the model, or borrows it from a trainer.
pub(crate) struct CachedDecoder<M> {
    model: M,
    schedule: Unrolled,
    sizes: Sizes,
    arena: Memory,
    caches: Vec<Cache>,
    /// For each convolution and delta rule, in order.
    recurrences: RefCell<Vec<Recurrence>>,
    /// The last token's hidden state, and its logits.
    hidden: Panels,
    logits: Panels,
    /// Holds the three fields above.
    _memory: Memory,
    tokens: Tokens,
    position: usize,
}

impl<M: Deref<Target = LoadedModel>> CachedDecoder<M> {
    pub(crate) fn new(model: M, capacity: usize) -> Result<Self> {
        let (program, layout) = (&model.program, model.isa.layout());
        let tokens = capacity.min(CHUNK).next_multiple_of(layout.lanes);
        let sizes = Sizes { tokens, ..Sizes::new(1, capacity, model.pool.threads(), layout)? };
        let schedule = Unrolled::decoding(program, sizes);

        let attentions = schedule.steps.iter().filter_map(|step| match step.action {
            Action::Compute(Kernel::Attention(heads)) => Some(heads),
            _ => None,
        });
        let channels = |heads: Heads| heads.key_value * heads.size;
        let vectors = [program.width(), program.vocabulary()];
        let floats = (vectors.iter().map(|&length| layout.floats(length, 1)))
            .chain(attentions.clone().map(|it| 2 * layout.floats(capacity, channels(it))));
        let memory = Memory::new(floats.sum(), "the keys and values")?;
        let mut used = 0;
        let mut take = |rows: usize, columns: usize| {
            let matrix = Panels::new(memory.at(used), rows, columns, layout);
            used += layout.floats(rows, columns);
            matrix
        };
        let [hidden, logits] = vectors.map(|length| take(length, 1));
        let cache = |heads: Heads| {
            let [keys, values] = [(); 2].map(|()| take(capacity, channels(heads)));
            Cache { heads, keys, values }
        };

        let decoder = Self {
            caches: attentions.map(cache).collect(),
            recurrences: RefCell::default(),
            arena: Memory::new(schedule.floats, "the activations")?,
            tokens: Tokens::with_capacity(tokens),
            _memory: memory,
            position: 0,
            model,
            schedule,
            sizes,
            hidden,
            logits,
        };
        for step in &decoder.schedule.steps[..decoder.schedule.constant_steps] {
            let Action::Compute(kernel) = &step.action else { continue };
            // SAFETY: the schedule was placed for this model and arena, and the step reads no token.
            with_isa!(decoder.model.isa, S => unsafe { decoder.pass().compute::<S>(kernel, step) });
        }
        let states = decoder.schedule.steps.iter().filter_map(|step| {
            // SAFETY: the values that follow from weights alone were just made.
            with_isa!(decoder.model.isa, S => unsafe { Recurrence::of::<S>(&decoder.pass(), step) })
        });
        decoder.recurrences.replace(states.collect::<Result<_>>()?);
        Ok(decoder)
    }

    fn pass(&self) -> Pass<'_> {
        let Self { model, schedule, arena, tokens, .. } = self;
        Pass { model, schedule, arena, sizes: self.sizes, tokens }
    }

    /// Runs the layers on `self.tokens`, and classifies the last one if there is room for `logits`.
    ///
    /// # Safety
    /// `S` is the model's instruction set. The ids are checked, and fit the arena and the caches.
    unsafe fn advance<S: Simd>(&self, mut logits: Option<&mut [f32]>) {
        let (pass, mut caches) = (self.pass(), self.caches.iter());
        let mut recurrences = self.recurrences.borrow_mut();
        let mut recurrences = recurrences.iter_mut();
        let together = |a: &Step, b: &Step| self.is_one_token() && a.can_multiply_with(b);
        for steps in self.schedule.steps[self.schedule.constant_steps..].chunk_by(together) {
            let step = &steps[0];
            match (&step.action, &mut logits) {
                _ if steps.len() > 1 => pass.multiply_one_token::<S>(steps),
                (Action::Compute(Kernel::Attention(_)), _) => {
                    let cache = caches.next().expect("a cache for each attention step");
                    self.attend::<S>(step, cache);
                }
                (Action::Compute(Kernel::Conv { .. } | Kernel::DeltaRule(_)), _) => recurrences
                    .next()
                    .expect("a state for each such step")
                    .advance::<S>(&pass, step),
                (Action::Compute(kernel), _) if self.is_one_token() => {
                    pass.compute_one_token::<S>(kernel, step)
                }
                (Action::Compute(kernel), _) => pass.compute::<S>(kernel, step),
                (Action::Score, Some(logits)) => self.classify::<S>(step, logits),
                _ => {}
            }
        }
    }

    /// Whether activations are plain vectors in this pass.
    fn is_one_token(&self) -> bool {
        self.tokens.ids.len() == 1
    }

    /// Copies one token's row of an activation to `to`, `stride` floats apart.
    unsafe fn copy_token<S: Simd>(&self, id: ValueId, token: usize, to: *mut f32, stride: usize) {
        let from = self.pass().tensor(id);
        let (first, apart) = match self.is_one_token() {
            true => (from.data, 1),
            false => (from.element::<S>(token, 0), from.column_step::<S>()),
        };
        (0..from.columns).for_each(|column| *to.add(column * stride) = *first.add(column * apart));
    }

    /// Appends the step's keys and values to its cache, and attends to all that is there.
    unsafe fn attend<S: Simd>(&self, step: &Step, &Cache { heads, keys, values }: &Cache) {
        let (pass, pool, count) = (self.pass(), &self.model.pool, self.tokens.ids.len());
        for (&id, cached) in step.operands[1..].iter().zip([keys, values]) {
            for token in 0..count {
                let row = cached.element::<S>(self.position + token, 0);
                self.copy_token::<S>(id, token, row, cached.column_step::<S>());
            }
        }
        let [k, v] = [keys, values].map(|cached| Panels { rows: self.position + count, ..cached });
        let (q, out, workspace) = (step.operands[0], step.results[0], pass.workspace(step));
        if self.is_one_token() {
            let [q, out] = [q, out].map(|id| pass.one_token_tensor(id));
            let workspace = (workspace, self.sizes.one_token_room(heads));
            cached_attention::attend::<S>(pool, [q, k, v], heads, workspace, out);
        } else {
            let attention = Attention {
                offset: self.position,
                blocking: Sizes { span: k.rows, ..self.sizes }.blocking(heads),
                ..pass.attention(heads, [pass.tensor(q), k, v])
            };
            attention.forward::<S>(pool, workspace, pass.tensor(out));
        }
    }

    unsafe fn classify<S: Simd>(&self, step: &Step, logits: &mut [f32]) {
        let table = self.pass().weight(step.operands[1]);
        self.copy_token::<S>(step.operands[0], self.tokens.ids.len() - 1, self.hidden.data, 1);
        let product = [(table, Target::new(self.logits))];
        matrix_vector::parallel::<S>(&self.model.pool, &product, self.hidden.as_slice());
        logits.copy_from_slice(self.logits.as_slice());
    }

    fn check(&self, tokens: &[u32], logits: &[f32], position: usize) -> Result<()> {
        check_feed(tokens, logits, position, self.sizes.span, self.model.program.vocabulary())
    }

    /// Calls `visit` with each of our cached elements of the first `tokens`, and with theirs.
    ///
    /// # Safety
    /// `tokens` is within the capacity.
    unsafe fn pair_up<S: Simd>(
        &mut self,
        tokens: usize,
        theirs: &mut [KvCache<'_>],
        visit: impl Fn(&mut f32, &mut u16),
    ) {
        for (&Cache { heads, keys, values }, theirs) in self.caches.iter().zip(theirs) {
            for (channel, elements) in theirs.channels(heads, tokens).enumerate() {
                for (token, element) in elements.enumerate() {
                    visit(&mut *keys.element::<S>(token, channel), &mut theirs.keys[element]);
                    visit(&mut *values.element::<S>(token, channel), &mut theirs.values[element]);
                }
            }
        }
    }
}

impl<M: Deref<Target = LoadedModel>> Decoder for CachedDecoder<M> {
    fn feed(&mut self, tokens: &[u32], logits: &mut [f32]) -> Result<()> {
        self.check(tokens, logits, self.position)?;
        let end = self.position + tokens.len();
        for chunk in tokens.chunks(CHUNK) {
            self.tokens.continue_example(chunk, self.position, self.sizes.layout.lanes);
            let logits = (self.position + chunk.len() == end).then_some(&mut *logits);
            // SAFETY: the ids were checked, and the tokens fit the arena and the caches.
            with_isa!(self.model.isa, S => unsafe { self.advance::<S>(logits) });
            self.position += chunk.len();
        }
        Ok(())
    }

    fn position(&self) -> usize {
        self.position
    }

    fn truncate(&mut self, position: usize) {
        self.position = self.position.min(position);
    }

    fn prefill_into(
        &mut self,
        tokens: &[u32],
        logits: &mut [f32],
        caches: &mut [KvCache<'_>],
    ) -> Result<()> {
        self.check(tokens, logits, 0)?;
        check_caches(caches, self.caches.iter().map(|cache| cache.heads), tokens.len())?;
        self.position = 0;
        self.feed(tokens, logits)?;
        let give = |ours: &mut f32, theirs: &mut u16| *theirs = f16::from_f32(*ours).to_bits();
        // SAFETY: the tokens were checked against the capacity.
        with_isa!(self.model.isa, S => unsafe { self.pair_up::<S>(tokens.len(), caches, give) });
        Ok(())
    }

    fn adopt_cache(
        &mut self,
        tokens: usize,
        fill: &mut dyn FnMut(&mut [KvCache<'_>]) -> Result<()>,
    ) -> Result<()> {
        check_capacity(tokens, self.sizes.span)?;
        let channel_stride = tokens.next_multiple_of(2);
        let room = |cache: &Cache| [(); 2].map(|()| vec![0; cache.keys.columns * channel_stride]);
        let mut halves: Vec<[Vec<u16>; 2]> = self.caches.iter().map(room).collect();
        let mut theirs = Vec::new();
        for ([keys, values], cache) in halves.iter_mut().zip(&self.caches) {
            let head_stride = cache.heads.size * channel_stride;
            theirs.push(KvCache { keys, values, head_stride, channel_stride });
        }
        fill(&mut theirs)?;

        let mut elements = theirs.iter().flat_map(|cache| cache.keys.iter().chain(&*cache.values));
        if !elements.all(|&bits| f16::from_bits(bits).is_finite()) {
            return Err(Error::Numeric("the prompt's keys or values overflow fp16".into()));
        }
        let take = |ours: &mut f32, theirs: &mut u16| *ours = f16::from_bits(*theirs).to_f32();
        // SAFETY: the tokens were checked against the capacity.
        with_isa!(self.model.isa, S => unsafe { self.pair_up::<S>(tokens, &mut theirs, take) });
        self.position = tokens;
        Ok(())
    }
}
