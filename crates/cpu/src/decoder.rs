//! Generation with a cache of keys and values: prompts in chunks, then a token at a time.

use std::rc::Rc;

use anetrain_ir::{
    Decoder, Error, Heads, KvCache, Result, check_caches, check_capacity, check_feed,
};
use half::f16;

use crate::device::check_token_count;
use crate::kernels::attention::Attention;
use crate::kernels::elementwise::{Map, map};
use crate::kernels::{Panels, one_token};
use crate::memory::Memory;
use crate::model::Model;
use crate::pass::{Pass, Tokens};
use crate::schedule::{Action, Id, Kernel, Schedule, Sizes, Step};
use crate::simd::{Simd, with_isa};

/// The most tokens of a prompt in one pass, which bounds the activations.
const CHUNK: usize = 528;

pub(crate) struct CachedDecoder {
    model: Rc<Model>,
    schedule: Schedule,
    sizes: Sizes,
    arena: Memory,
    /// For each attention step, its heads, and its keys and values with a row for each position.
    caches: Vec<(Heads, [Panels; 2])>,
    /// Holds the last hidden state and the logits, and then the caches.
    memory: Memory,
    tokens: Tokens,
    position: usize,
}

impl CachedDecoder {
    pub(crate) fn new(model: Rc<Model>, capacity: usize) -> Result<Self> {
        check_token_count(Some(capacity))?;
        let (program, lanes) = (&model.program, model.isa.lanes());
        let tokens = capacity.min(CHUNK).next_multiple_of(lanes);
        let sizes = Sizes { tokens, span: capacity, threads: model.pool.threads(), lanes };
        let schedule = Schedule::decoding(program, sizes);

        let heads = schedule.steps.iter().filter_map(|step| match step.action {
            Action::Compute(Kernel::Attention(heads)) => Some(heads),
            _ => None,
        });
        let floats = |heads: Heads| Panels::floats(capacity, heads.key_value * heads.size, lanes);
        let mut end: usize = [program.width(), program.vocabulary()]
            .map(|length| length.next_multiple_of(lanes))
            .iter()
            .sum();
        let memory =
            Memory::new(end + 2 * heads.clone().map(floats).sum::<usize>(), "the keys and values")?;
        let mut cache = |heads: Heads| {
            end += floats(heads);
            Panels::new(
                memory.at(end - floats(heads)),
                capacity,
                heads.key_value * heads.size,
                lanes,
            )
        };
        let caches = heads.map(|heads| (heads, [cache(heads), cache(heads)])).collect();

        let arena = Memory::new(schedule.floats, "the activations")?;
        let tokens = Tokens::with_capacity(tokens);
        let decoder = Self { model, schedule, sizes, arena, caches, memory, tokens, position: 0 };
        for step in &decoder.schedule.steps[..decoder.schedule.constant_steps] {
            let Action::Compute(kernel) = &step.action else { continue };
            // SAFETY: the schedule was placed for this model and arena, and the step reads no token.
            with_isa!(decoder.model.isa, S => unsafe { decoder.pass().compute::<S>(kernel, step) });
        }
        Ok(decoder)
    }

    fn pass(&self) -> Pass<'_> {
        let Self { model, schedule, arena, tokens, .. } = self;
        Pass { model, schedule, arena, sizes: self.sizes, tokens }
    }

    /// Runs the layers on `self.tokens`, and classifies the last one if there is room for `logits`.
    unsafe fn advance<S: Simd>(&self, mut logits: Option<&mut [f32]>) {
        let (pass, mut caches) = (self.pass(), self.caches.iter());
        for step in &self.schedule.steps[self.schedule.constant_steps..] {
            match (&step.action, &mut logits) {
                (Action::Compute(Kernel::Attention(_)), _) => {
                    self.attend::<S>(
                        step,
                        *caches.next().expect("a cache for each attention step"),
                    );
                }
                (Action::Compute(kernel), _) if self.is_one_token() => {
                    self.compute_one::<S>(kernel, step)
                }
                (Action::Compute(kernel), _) => pass.compute::<S>(kernel, step),
                (Action::Classify, Some(logits)) => self.classify::<S>(step, logits),
                _ => {}
            }
        }
    }

    /// Whether activations are plain vectors in this pass.
    fn is_one_token(&self) -> bool {
        self.tokens.ids.len() == 1
    }

    /// A tensor in a pass over one token.
    fn one(&self, id: Id) -> Panels {
        let tensor = self.pass().tensor(id);
        match self.schedule.tensors[id].ty.is_activation() {
            true => Panels::new(tensor.data, tensor.columns, 1, self.sizes.lanes),
            false => tensor,
        }
    }

    /// Copies one token's row of an activation to `to`, `stride` floats apart.
    unsafe fn copy_token<S: Simd>(&self, id: Id, token: usize, to: *mut f32, stride: usize) {
        let from = self.pass().tensor(id);
        let (first, apart) = if self.is_one_token() {
            (from.data, 1)
        } else {
            (from.element::<S>(token, 0), S::LANES)
        };
        (0..from.columns).for_each(|column| *to.add(column * stride) = *first.add(column * apart));
    }

    unsafe fn attend<S: Simd>(&self, step: &Step, (heads, cache): (Heads, [Panels; 2])) {
        let (pass, pool, count) = (self.pass(), &self.model.pool, self.tokens.ids.len());
        for (&id, cache) in step.operands[1..].iter().zip(cache) {
            for token in 0..count {
                self.copy_token::<S>(
                    id,
                    token,
                    cache.element::<S>(self.position + token, 0),
                    S::LANES,
                );
            }
        }
        let [k, v] = cache.map(|cache| Panels { rows: self.position + count, ..cache });
        let (q, out, workspace) = (step.operands[0], step.results[0], pass.workspace(step));
        if self.is_one_token() {
            let workspace = (workspace, self.sizes.one_token_room(heads));
            one_token::attention::<S>(pool, [self.one(q), k, v], heads, workspace, self.one(out));
        } else {
            let blocking = Sizes { span: k.rows, ..self.sizes }.blocking(heads);
            let attention = Attention {
                offset: self.position,
                blocking,
                ..pass.attention(heads, [pass.tensor(q), k, v])
            };
            attention.forward::<S>(pool, workspace, pass.tensor(out));
        }
    }

    unsafe fn compute_one<S: Simd>(&self, kernel: &Kernel, step: &Step) {
        let (pool, out) = (&self.model.pool, self.one(step.results[0]));
        let operand = |index: usize| self.one(step.operands[index]);
        match *kernel {
            Kernel::Embed => {
                let (table, token) = (operand(0), self.tokens.ids[0] as usize);
                (0..out.rows)
                    .for_each(|column| *out.data.add(column) = *table.element::<S>(token, column));
            }
            Kernel::Angles(ref rotation) => {
                one_token::angles(rotation, self.position as u32, out.as_slice())
            }
            Kernel::Map(op) => {
                let op = if op == Map::AddBias { Map::Add } else { op };
                map::<S>(pool, op, operand(0), operand(step.operands.len() - 1), out);
            }
            Kernel::Product(product) => {
                let addend = step.operands.get(2).map(|&id| self.one(id));
                one_token::linear::<S>(pool, [operand(0), operand(1)], product.factor, addend, out);
            }
            Kernel::Norm { epsilon } => one_token::rms_norm(operand(0), operand(1), epsilon, out),
            Kernel::Rope { inverse } => one_token::rotate(operand(0), operand(1), inverse, out),
            Kernel::Attention(_)
            | Kernel::AttentionGrad(_)
            | Kernel::NormInputGrad { .. }
            | Kernel::NormGainGrad { .. }
            | Kernel::SumTokens
            | Kernel::SwiGluGrad => {
                unreachable!("{kernel:?} is run elsewhere, or only in training")
            }
        }
    }

    unsafe fn classify<S: Simd>(&self, step: &Step, logits: &mut [f32]) {
        let table = self.pass().tensor(step.operands[1]);
        let hidden = Panels::new(self.memory.at(0), table.columns, 1, S::LANES);
        let out = Panels::new(
            self.memory.at(table.columns.next_multiple_of(S::LANES)),
            table.rows,
            1,
            S::LANES,
        );
        self.copy_token::<S>(step.operands[0], self.tokens.ids.len() - 1, hidden.data, 1);
        one_token::linear::<S>(&self.model.pool, [hidden, table], 1.0, None, out);
        logits.copy_from_slice(out.as_slice());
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
        for (&(heads, [keys, values]), theirs) in self.caches.iter().zip(theirs) {
            for (channel, elements) in theirs.channels(heads, tokens).enumerate() {
                for (token, element) in elements.enumerate() {
                    visit(&mut *keys.element::<S>(token, channel), &mut theirs.keys[element]);
                    visit(&mut *values.element::<S>(token, channel), &mut theirs.values[element]);
                }
            }
        }
    }
}

impl Decoder for CachedDecoder {
    fn feed(&mut self, tokens: &[u32], logits: &mut [f32]) -> Result<()> {
        self.check(tokens, logits, self.position)?;
        let end = self.position + tokens.len();
        for chunk in tokens.chunks(CHUNK) {
            let (Tokens { ids, positions, starts }, lanes) = (&mut self.tokens, self.sizes.lanes);
            ids.clear();
            ids.extend(chunk);
            positions.clear();
            positions.extend((self.position as u32..).take(chunk.len().next_multiple_of(lanes)));
            starts.resize(positions.len(), 0.0);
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
        check_caches(caches, self.caches.iter().map(|&(heads, _)| heads), tokens.len())?;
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
        let room = |(_, cache): &(Heads, [Panels; 2])| {
            cache.map(|ours| vec![0; ours.columns * channel_stride])
        };
        let mut halves: Vec<[Vec<u16>; 2]> = self.caches.iter().map(room).collect();
        let mut theirs = Vec::new();
        for ([keys, values], (heads, _)) in halves.iter_mut().zip(&self.caches) {
            let head_stride = heads.size * channel_stride;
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
