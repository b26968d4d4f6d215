//! Generation with caches of keys and values.
//!
//! A prompt goes through the layers in chunks, as matrices. Single tokens go as plain vectors, those of
//! several sequences together, so that each weight is read once for all of them.

use std::ops::Deref;

use anetrain_ir::{
    Decoder, Error, Feed, Heads, KvCache, MOST_SEQUENCES, Result, check_caches, check_capacity,
    check_feeds,
};
use half::f16;

use crate::model::LoadedModel;
use crate::ops::attention::Attention;
use crate::ops::cached_attention;
use crate::pass::{Pass, Tokens};
use crate::recurrence::Recurrence;
use crate::schedule::{Action, Kernel, Sizes, Step, Unrolled};
use crate::sequence::{Cache, Caches, Sequence};
use anetrain_kernels::Panels;
use anetrain_kernels::matrix_vector::{self, MOST_VECTORS, Target, Vectors, vector_stride};
use anetrain_kernels::memory::Memory;
use anetrain_kernels::simd::{Simd, with_isa};

/// The most tokens of a prompt in one pass, which bounds the activations.
const CHUNK: usize = 528;

/// `M` owns the model, or borrows it from a trainer.
pub(crate) struct CachedDecoder<M> {
    layers: Layers<M>,
    /// Each is made when it is first used.
    sequences: Vec<Sequence>,
}

/// What all sequences share.
struct Layers<M> {
    model: M,
    schedule: Unrolled,
    sizes: Sizes,
    arena: Memory,
    /// The hidden state of a prompt's last token, and the logits of a pass.
    hidden: Memory,
    logits: Memory,
    tokens: Tokens,
}

impl<M: Deref<Target = LoadedModel>> Layers<M> {
    fn new(model: M, capacity: usize) -> Result<Self> {
        let (program, layout) = (&model.program, model.isa.layout());
        // Even an activation of one channel then has room for a vector of each sequence.
        let tokens =
            capacity.clamp(MOST_VECTORS * vector_stride(1), CHUNK).next_multiple_of(layout.lanes);
        let sizes = Sizes { tokens, ..Sizes::new(1, capacity, model.pool.threads(), layout)? };
        let schedule = Unrolled::decoding(program, sizes);
        let layers = Self {
            arena: Memory::new(schedule.floats, "the activations")?,
            hidden: Memory::new(vector_stride(program.width()), "the hidden state")?,
            logits: Memory::new(MOST_VECTORS * vector_stride(program.vocabulary()), "the logits")?,
            tokens: Tokens::with_capacity(tokens),
            model,
            schedule,
            sizes,
        };
        for step in &layers.schedule.steps[..layers.schedule.constant_steps] {
            let Action::Compute(kernel) = &step.action else { continue };
            // SAFETY: the schedule was placed for this model and arena, and the step reads no token.
            with_isa!(layers.model.isa, S => unsafe { layers.pass().compute::<S>(kernel, step) });
        }
        Ok(layers)
    }

    fn pass(&self) -> Pass<'_> {
        let Self { model, schedule, arena, tokens, .. } = self;
        Pass { model, schedule, arena, sizes: self.sizes, tokens }
    }

    fn heads(&self) -> impl Iterator<Item = Heads> + Clone {
        self.schedule.steps.iter().filter_map(|step| match step.action {
            Action::Compute(Kernel::Attention(heads)) => Some(heads),
            _ => None,
        })
    }

    fn new_sequence(&self) -> Result<Sequence> {
        let states = self.schedule.steps.iter().filter_map(|step| {
            // SAFETY: the values that follow from weights alone were made as the layers loaded.
            with_isa!(self.model.isa, S => unsafe { Recurrence::of::<S>(&self.pass(), step) })
        });
        Ok(Sequence {
            caches: Caches::new(self.heads(), 0, self.sizes.span, self.sizes.layout)?,
            recurrences: states.collect::<Result<_>>()?,
            position: 0,
        })
    }

    /// Appends a chunk to a sequence, and leaves the last token's state in `hidden`.
    ///
    /// # Safety
    /// `S` is the model's instruction set. The ids are checked, and fit the arena and the caches.
    unsafe fn read_chunk<S: Simd>(&mut self, sequence: &mut Sequence, chunk: &[u32]) {
        self.tokens.continue_example(chunk, sequence.position, S::LANES);
        let (pass, mut caches) = (self.pass(), sequence.caches.layers.iter());
        let mut recurrences = sequence.recurrences.iter_mut();
        for step in &self.schedule.steps[self.schedule.constant_steps..] {
            match &step.action {
                Action::Compute(Kernel::Attention(_)) => {
                    let cache = caches.next().expect("a cache for each attention step");
                    self.attend_chunk::<S>(step, cache, sequence.position);
                }
                Action::Compute(Kernel::Conv { .. } | Kernel::DeltaRule(_)) => {
                    let state = recurrences.next().expect("a state for each such step");
                    state.advance::<S>(&pass, step, None);
                }
                Action::Compute(kernel) => pass.compute::<S>(kernel, step),
                Action::Score => {
                    let last = pass.tensor(step.operands[0]);
                    for column in 0..last.columns {
                        *self.hidden.at(column) = *last.element::<S>(chunk.len() - 1, column);
                    }
                }
                _ => {}
            }
        }
        sequence.position += chunk.len();
    }

    /// Appends the step's keys and values to its cache, and attends to all that is there.
    unsafe fn attend_chunk<S: Simd>(&self, step: &Step, cache: &Cache, position: usize) {
        let (pass, count) = (self.pass(), self.tokens.ids.len());
        let &Cache { heads, keys, values } = cache;
        let [q, new_keys, new_values] = pass.tensors(&step.operands);
        for (new, cached) in [(new_keys, keys), (new_values, values)] {
            for token in 0..count {
                for column in 0..new.columns {
                    *cached.element::<S>(position + token, column) =
                        *new.element::<S>(token, column);
                }
            }
        }
        let [k, v] = [keys, values].map(|cached| Panels { rows: position + count, ..cached });
        let attention = Attention {
            offset: position,
            blocking: Sizes { span: k.rows, ..self.sizes }.blocking(heads),
            ..pass.attention(heads, [q, k, v])
        };
        attention.forward::<S>(
            &self.model.pool,
            pass.workspace(step),
            pass.tensor(step.results[0]),
        );
    }

    /// Appends one token to each of a few sequences, and classifies them all.
    ///
    /// # Safety
    /// As for [`Layers::read_chunk`], and there are at most [`MOST_VECTORS`] feeds.
    unsafe fn decode<S: Simd>(&mut self, sequences: &mut [Sequence], feeds: &[Feed<'_>]) {
        let placed = feeds.iter().map(|feed| (feed.tokens[0], sequences[feed.sequence].position));
        self.tokens.take_singles(placed, S::LANES);
        let (pass, mut attention, mut recurrence) = (self.pass(), 0, 0);
        let steps = &self.schedule.steps[self.schedule.constant_steps..];
        for steps in steps.chunk_by(Step::can_multiply_with) {
            let step = &steps[0];
            match &step.action {
                Action::Compute(Kernel::Product(_)) => pass.multiply_vectors::<S>(steps),
                Action::Compute(Kernel::Attention(_)) => {
                    for (token, feed) in feeds.iter().enumerate() {
                        self.attend_token::<S>(
                            step,
                            &sequences[feed.sequence].caches.layers[attention],
                            token,
                        );
                    }
                    attention += 1;
                }
                Action::Compute(Kernel::Conv { .. } | Kernel::DeltaRule(_)) => {
                    for (token, feed) in feeds.iter().enumerate() {
                        sequences[feed.sequence].recurrences[recurrence].advance::<S>(
                            &pass,
                            step,
                            Some(token),
                        );
                    }
                    recurrence += 1;
                }
                Action::Compute(kernel) => {
                    (0..feeds.len()).for_each(|token| pass.compute_vector::<S>(kernel, step, token))
                }
                Action::Score => {
                    self.classify::<S>(pass.vector(step.operands[0], 0).data, feeds.len())
                }
                _ => {}
            }
        }
        feeds.iter().for_each(|feed| sequences[feed.sequence].position += 1);
    }

    unsafe fn attend_token<S: Simd>(&self, step: &Step, cache: &Cache, token: usize) {
        let (pass, position) = (self.pass(), self.tokens.positions[token] as usize);
        let [q, new_keys, new_values] =
            [0, 1, 2].map(|index| pass.vector(step.operands[index], token));
        for (new, cached) in [(new_keys, cache.keys), (new_values, cache.values)] {
            for (column, &value) in new.as_slice().iter().enumerate() {
                *cached.element::<S>(position, column) = value;
            }
        }
        let [k, v] =
            [cache.keys, cache.values].map(|cached| Panels { rows: position + 1, ..cached });
        let workspace = (pass.workspace(step), self.sizes.one_token_room(cache.heads));
        let out = pass.vector(step.results[0], token);
        cached_attention::attend::<S>(&self.model.pool, [q, k, v], cache.heads, workspace, out);
    }

    /// Fills `logits` from `count` hidden states.
    unsafe fn classify<S: Simd>(&self, hidden: *const f32, count: usize) {
        let mut steps = self.schedule.steps.iter().rev();
        let step =
            steps.find(|step| step.action == Action::Score).expect("a pass ends with its score");
        let table = self.pass().weight(step.operands[1]);
        let [vocabulary, width] = table.shape();
        let target = Target::new(Panels::new(self.logits.at(0), vocabulary, 1, S::LAYOUT));
        matrix_vector::parallel::<S>(
            &self.model.pool,
            &[(table, target)],
            Vectors::new(hidden, width, count),
        );
    }

    /// Copies out the logits of one token of the last pass.
    unsafe fn read_logits(&self, token: usize, into: &mut [f32]) {
        self.logits.at(token * vector_stride(into.len())).copy_to(into.as_mut_ptr(), into.len());
    }
}

impl<M: Deref<Target = LoadedModel>> CachedDecoder<M> {
    pub(crate) fn new(model: M, capacity: usize) -> Result<Self> {
        let layers = Layers::new(model, capacity)?;
        Ok(Self { sequences: vec![layers.new_sequence()?], layers })
    }

    /// Makes sure that a sequence exists, and can hold `tokens` in all.
    fn make_room(&mut self, sequence: usize, tokens: usize) -> Result<()> {
        let capacity = self.layers.sizes.span;
        check_capacity(tokens, capacity)?;
        while self.sequences.len() <= sequence {
            self.sequences.push(self.layers.new_sequence()?);
        }
        // SAFETY: the caches are in this model's layout, and the tokens were just checked.
        with_isa!(self.layers.model.isa, S => unsafe { self.sequences[sequence].make_room::<S>(tokens, capacity) })
    }

    /// # Safety
    /// `S` is the model's instruction set. The feeds are checked, and each sequence has room for its own.
    unsafe fn advance<S: Simd>(&mut self, feeds: &[Feed<'_>], logits: &mut [f32]) {
        let Self { layers, sequences } = self;
        let mut rows = logits.chunks_mut(layers.model.program.vocabulary());
        let runs = feeds.chunk_by(|a, b| a.tokens.len() == 1 && b.tokens.len() == 1);
        for feeds in runs.flat_map(|run| run.chunks(MOST_VECTORS)) {
            let Feed { sequence, tokens } = feeds[0];
            if tokens.len() == 1 {
                layers.decode::<S>(sequences, feeds);
            } else {
                tokens
                    .chunks(CHUNK)
                    .for_each(|chunk| layers.read_chunk::<S>(&mut sequences[sequence], chunk));
                layers.classify::<S>(layers.hidden.at(0), 1);
            }
            (0..feeds.len()).zip(&mut rows).for_each(|(token, row)| layers.read_logits(token, row));
        }
    }
}

impl<M: Deref<Target = LoadedModel> + Send> Decoder for CachedDecoder<M> {
    fn most_sequences(&self) -> usize {
        MOST_SEQUENCES
    }

    fn feed_each(&mut self, feeds: &[Feed<'_>], logits: &mut [f32]) -> Result<()> {
        check_feeds(
            self,
            feeds,
            logits,
            self.layers.sizes.span,
            self.layers.model.program.vocabulary(),
        )?;
        for &Feed { sequence, tokens } in feeds {
            self.make_room(sequence, self.position(sequence) + tokens.len())?;
        }
        // SAFETY: the feeds were checked, and have their room.
        with_isa!(self.layers.model.isa, S => unsafe { self.advance::<S>(feeds, logits) });
        Ok(())
    }

    fn position(&self, sequence: usize) -> usize {
        self.sequences.get(sequence).map_or(0, |sequence| sequence.position)
    }

    fn truncate(&mut self, sequence: usize, position: usize) {
        if let Some(sequence) = self.sequences.get_mut(sequence) {
            sequence.position = sequence.position.min(position);
        }
    }

    fn copy_prefix(&mut self, from: usize, to: usize, tokens: usize) -> Result<()> {
        let tokens = tokens.min(self.position(from));
        self.truncate(to, 0);
        self.make_room(to, tokens)?;
        if let Ok([from, to]) = self.sequences.get_disjoint_mut([from, to]) {
            // SAFETY: both are this model's, and hold so many tokens.
            with_isa!(self.layers.model.isa, S => unsafe { to.caches.copy_from::<S>(&from.caches, tokens) });
            to.position = tokens;
        }
        Ok(())
    }

    fn prefill_into(
        &mut self,
        tokens: &[u32],
        logits: &mut [f32],
        caches: &mut [KvCache<'_>],
    ) -> Result<()> {
        let (capacity, vocabulary) =
            (self.layers.sizes.span, self.layers.model.program.vocabulary());
        anetrain_ir::check_feed(tokens, logits, 0, capacity, vocabulary)?;
        check_caches(
            caches,
            self.sequences[0].caches.layers.iter().map(|cache| cache.heads),
            tokens.len(),
        )?;
        self.truncate(0, 0);
        self.feed(tokens, logits)?;
        let give = |ours: &mut f32, theirs: &mut u16| *theirs = f16::from_f32(*ours).to_bits();
        let ours = &mut self.sequences[0].caches;
        // SAFETY: the caches hold the tokens.
        with_isa!(self.layers.model.isa, S => unsafe { ours.pair_up::<S>(tokens.len(), caches, give) });
        Ok(())
    }

    fn adopt_cache(
        &mut self,
        tokens: usize,
        fill: &mut dyn FnMut(&mut [KvCache<'_>]) -> Result<()>,
    ) -> Result<()> {
        self.make_room(0, tokens)?;
        let (ours, channel_stride) = (&mut self.sequences[0], tokens.next_multiple_of(2));
        let room = |cache: &Cache| [(); 2].map(|()| vec![0; cache.keys.columns * channel_stride]);
        let mut halves: Vec<[Vec<u16>; 2]> = ours.caches.layers.iter().map(room).collect();
        let mut theirs = Vec::new();
        for ([keys, values], cache) in halves.iter_mut().zip(&ours.caches.layers) {
            let head_stride = cache.heads.size * channel_stride;
            theirs.push(KvCache { keys, values, head_stride, channel_stride });
        }
        fill(&mut theirs)?;

        let mut elements = theirs.iter().flat_map(|cache| cache.keys.iter().chain(&*cache.values));
        if !elements.all(|&bits| f16::from_bits(bits).is_finite()) {
            return Err(Error::Numeric("the prompt's keys or values overflow fp16".into()));
        }
        let take = |ours: &mut f32, theirs: &mut u16| *ours = f16::from_bits(*theirs).to_f32();
        // SAFETY: room was made for the tokens.
        with_isa!(self.layers.model.isa, S => unsafe { ours.caches.pair_up::<S>(tokens, &mut theirs, take) });
        ours.position = tokens;
        Ok(())
    }
}
