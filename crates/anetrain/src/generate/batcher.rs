//! Continues several prompts at once. Requests come and go between steps, and each step takes all that
//! are under way one token further.
//!
//! Each of the decoder's sequences is a slot. It keeps its tokens when its request ends, and a later prompt
//! starts from the longest prefix that any slot has.

use std::cmp::Reverse;
use std::ops::ControlFlow;
use std::time::Instant;

use anetrain_ir::{Decoder, Feed, MOST_SEQUENCES};
use anetrain_text::Tokenizer;

use super::writing::{Request, Writing};
use super::{Finish, GenerateOptions, Generation, Prompt};
use crate::{DeviceKind, Error, Result};

/// About the most tokens of prompts in a step, so that a long one does not hold the others up.
const PROMPT_TOKENS: usize = 512;
/// A prompt waits a step for an earlier one that will give it so many more tokens.
const WORTH_WAITING: usize = 8;

/// How many sequences a device decodes in little more time than one.
pub fn default_sequences(device: DeviceKind) -> usize {
    if device == DeviceKind::CPU {
        anetrain_kernels::matrix_vector::MOST_VECTORS
    } else {
        MOST_SEQUENCES
    }
}

/// Each request carries a `T` of its caller's.
pub struct Batcher<'a, T> {
    decoder: Box<dyn Decoder + 'a>,
    /// Reads the first prompt and hands its keys and values over. It is then unloaded.
    pub prefill: Option<Box<dyn Decoder>>,
    tokenizer: Tokenizer,
    vocabulary: usize,
    /// The most tokens in a sequence, prompt and new ones together.
    pub capacity: usize,
    slots: Vec<Slot<T>>,
    logits: Vec<f32>,
    notices: Vec<String>,
}

struct Slot<T> {
    /// What the decoder's sequence of this number holds.
    cached: Vec<u32>,
    last_used: Option<Instant>,
    task: Option<(Writing, T)>,
}

/// A request that is over.
pub type Ended<T> = (T, Result<Generation>);

impl<'a, T> Batcher<'a, T> {
    /// It has one slot to begin with.
    pub fn new(
        decoder: Box<dyn Decoder + 'a>,
        tokenizer: &Tokenizer,
        vocabulary: usize,
        capacity: usize,
    ) -> Self {
        let (slots, logits, notices, tokenizer) =
            (Vec::new(), Vec::new(), Vec::new(), tokenizer.clone());
        let mut batcher = Self {
            decoder,
            prefill: None,
            tokenizer,
            vocabulary,
            capacity,
            slots,
            logits,
            notices,
        };
        batcher.widen(1);
        batcher
    }

    /// Adds slots until there are so many, or as many as the decoder has. Returns how many there are.
    pub fn widen(&mut self, slots: usize) -> usize {
        let slots = slots.min(self.decoder.most_sequences()).max(self.slots.len());
        self.slots.resize_with(slots, || Slot { cached: Vec::new(), last_used: None, task: None });
        slots
    }

    pub fn has_room(&self) -> bool {
        self.slots.iter().any(|slot| slot.task.is_none())
    }

    pub fn is_idle(&self) -> bool {
        self.slots.iter().all(|slot| slot.task.is_none())
    }

    /// There must be room, and the prompt must have been checked. It takes the slot that it mostly
    /// continues, and else the one that has been unused the longest.
    pub fn start(&mut self, request: Request, tag: T) {
        let continued = |slot: &Slot<T>| {
            let shared = shared_prefix(&slot.cached, &request.prompt.ids);
            if 2 * shared >= slot.cached.len() { shared } else { 0 }
        };
        let free = self.slots.iter_mut().filter(|slot| slot.task.is_none());
        let slot = free
            .min_by_key(|slot| (Reverse(continued(slot)), slot.last_used))
            .expect("there is room");
        slot.task = Some((Writing::new(request, &self.tokenizer), tag));
    }

    /// Ends the requests that `is_unwanted` picks, as interrupted.
    pub fn interrupt(&mut self, is_unwanted: impl Fn(&T) -> bool) -> Vec<Ended<T>> {
        self.end_where(|_, tag| is_unwanted(tag).then_some(Finish::Interrupted))
    }

    /// Takes each request a token further, or further through its prompt. `on_text` hears each piece of
    /// new text, and can interrupt its request. If the device fails, all requests do.
    pub fn step(
        &mut self,
        mut on_text: impl FnMut(&mut T, &str) -> ControlFlow<()>,
    ) -> Vec<Ended<T>> {
        let capacity = self.capacity;
        let mut ended = self.end_where(|writing, _| writing.finish(capacity));
        let fed = match self.feed() {
            Ok(fed) => fed,
            Err(error) => {
                for (number, slot) in self.slots.iter_mut().enumerate() {
                    slot.cached.clear();
                    self.decoder.truncate(number, 0);
                    ended.extend(slot.task.take().map(|(_, tag)| (tag, Err(error.clone()))));
                }
                return ended;
            }
        };
        self.notices.extend(self.decoder.take_notices());
        for (number, logits) in fed.into_iter().zip(self.logits.chunks_mut(self.vocabulary)) {
            let slot = &mut self.slots[number];
            let Some((writing, tag)) =
                slot.task.as_mut().filter(|(it, _)| it.tokens.len() == slot.cached.len())
            else {
                continue;
            };
            let is_unwanted =
                writing.draw(logits).map(|text| !text.is_empty() && on_text(tag, text).is_break());
            let finish = is_unwanted
                .map(|it| writing.finish(capacity).or(it.then_some(Finish::Interrupted)));
            ended.extend(finish.transpose().and_then(|finish| slot.end(finish, &mut self.notices)));
        }
        ended
    }

    fn end_where(&mut self, finish: impl Fn(&Writing, &T) -> Option<Finish>) -> Vec<Ended<T>> {
        let end = |slot: &mut Slot<T>| {
            let finish = slot.task.as_ref().and_then(|(writing, tag)| finish(writing, tag))?;
            slot.end(Ok(finish), &mut self.notices)
        };
        self.slots.iter_mut().filter_map(end).collect()
    }

    /// Runs the decoder. Returns the slot of each row of logits.
    fn feed(&mut self) -> Result<Vec<usize>> {
        let shares = self.share_out()?;
        self.logits.resize(shares.len() * self.vocabulary, 0.0);
        let unread = |&(sequence, count): &(usize, usize)| {
            let slot = &self.slots[sequence];
            Feed { sequence, tokens: &slot.tokens()[slot.cached.len()..][..count] }
        };
        let feeds: Vec<Feed> = shares.iter().map(unread).collect();
        match (self.prefill.take(), &feeds[..]) {
            (_, []) => {}
            (Some(mut prefill), &[Feed { sequence: 0, tokens }]) => {
                hand_over(&mut *prefill, &mut *self.decoder, tokens, &mut self.logits)?;
                self.notices.extend(prefill.take_notices());
            }
            _ => self.decoder.feed_each(&feeds, &mut self.logits)?,
        }
        for &(number, count) in &shares {
            let slot = &mut self.slots[number];
            let read = slot.tokens()[slot.cached.len()..][..count].to_vec();
            slot.cached.extend(read);
        }
        Ok(shares.into_iter().map(|(number, _)| number).collect())
    }

    /// The slots that go into this step, each with its number of tokens. Single tokens come first.
    fn share_out(&mut self) -> Result<Vec<(usize, usize)>> {
        let started = |number: usize| Some((self.slots[number].task.as_ref()?.0.started, number));
        let mut oldest_first: Vec<_> = (0..self.slots.len()).filter_map(started).collect();
        oldest_first.sort();
        let (mut shares, mut prompt_tokens) = (Vec::new(), 0);
        for (_, number) in oldest_first {
            let is_new =
                self.slots[number].task.as_ref().is_some_and(|(it, _)| it.cached_tokens.is_none());
            if is_new && (prompt_tokens >= PROMPT_TOKENS || !self.take_prefix(number)?) {
                continue;
            }
            let slot = &self.slots[number];
            let unread = slot.tokens().len() - slot.cached.len();
            if unread == 1 || self.prefill.is_some() {
                shares.push((number, unread));
            } else if prompt_tokens < PROMPT_TOKENS {
                shares.push((number, unread.min(PROMPT_TOKENS)));
                prompt_tokens += unread;
            }
        }
        shares.sort_by_key(|&(_, count)| count > 1);
        Ok(shares)
    }

    /// Starts a new request's slot from the longest cached prefix of its prompt. Returns false if it had
    /// better wait for a prompt that is being read.
    fn take_prefix(&mut self, number: usize) -> Result<bool> {
        // The last token is always read, for its logits.
        let (_, prompt) = self.slots[number].tokens().split_last().expect("a prompt has a token");
        let held = |other: usize| {
            (shared_prefix(&self.slots[other].cached, prompt), other == number, other)
        };
        let (kept, is_own, source) =
            (0..self.slots.len()).map(held).max().expect("there is a slot");
        let is_begun =
            |slot: &&Slot<T>| slot.task.as_ref().is_some_and(|(it, _)| it.cached_tokens.is_some());
        if self
            .slots
            .iter()
            .filter(is_begun)
            .any(|it| shared_prefix(it.tokens(), prompt) >= kept + WORTH_WAITING)
        {
            return Ok(false);
        }
        self.slots[number].cached = prompt[..kept].to_vec();
        match is_own {
            true => self.decoder.truncate(number, kept),
            false => self.decoder.copy_prefix(source, number, kept)?,
        }
        let cached = Some(self.decoder.cached(number));
        self.slots[number].task.iter_mut().for_each(|(it, _)| it.cached_tokens = cached);
        Ok(true)
    }
}

impl<T> Slot<T> {
    /// Those of its request.
    fn tokens(&self) -> &[u32] {
        self.task.as_ref().map_or(&[], |(writing, _)| &writing.tokens)
    }

    fn end(&mut self, finish: Result<Finish>, notices: &mut Vec<String>) -> Option<Ended<T>> {
        let (writing, tag) = self.task.take()?;
        self.last_used = Some(Instant::now());
        Some((tag, finish.map(|finish| writing.into_generation(finish, std::mem::take(notices)))))
    }
}

impl Batcher<'_, usize> {
    /// Continues each checked prompt. `on_text` hears its index too. The first draws as request `first_number`.
    pub fn continue_all(
        &mut self,
        prompts: &[Prompt],
        options: &GenerateOptions,
        first_number: u64,
        on_text: &mut dyn FnMut(usize, &str),
    ) -> Result<Vec<Generation>> {
        // An earlier call may have failed midway.
        self.interrupt(|_| true);
        let (mut waiting, mut done) = (prompts.iter().enumerate(), Vec::new());
        while done.len() < prompts.len() {
            while self.has_room()
                && let Some((index, prompt)) = waiting.next()
            {
                self.start(
                    Request::new(prompt.clone(), options, first_number + index as u64)?,
                    index,
                );
            }
            let ended = match options.is_stopped() {
                true => self.interrupt(|_| true),
                false => self.step(|index, text| {
                    on_text(*index, text);
                    ControlFlow::Continue(())
                }),
            };
            for (index, generation) in ended {
                done.push((index, generation?));
            }
        }
        done.sort_by_key(|(index, _)| *index);
        Ok(done.into_iter().map(|(_, generation)| generation).collect())
    }
}

fn shared_prefix(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

/// Has `prefill` read a prompt, and `decoder` go on from its keys and values.
pub fn hand_over(
    prefill: &mut dyn Decoder,
    decoder: &mut dyn Decoder,
    prompt: &[u32],
    logits: &mut [f32],
) -> Result<()> {
    let adopted = decoder
        .adopt_cache(prompt.len(), &mut |caches| prefill.prefill_into(prompt, logits, caches));
    adopted.map_err(|cause| Error::device(format!("{cause}; leave --prefill-device out")))
}
