//! The gated delta rule, and its gradients.
//!
//! Each value channel has a state of its own, a vector as long as a key. A few channels go through
//! all tokens together, so their states stay in the fastest cache. The backward pass keeps the states
//! at the start of each chunk of tokens, and computes those within a chunk again.

use std::ops::Range;

use anetrain_ir::DeltaHeads;
use anetrain_kernels::Panels;
use anetrain_kernels::pool::Pool;
use anetrain_kernels::recurrent::Gates;
use anetrain_kernels::simd::{LINE, Simd, vectorized};

/// The value channels that go together, and the tokens in a chunk.
const CHANNELS: usize = 16;
const CHUNK: usize = 16;

/// Where each part of one thread's workspace starts, in floats. Most have a row for each token.
#[derive(Clone, Copy)]
struct Room {
    /// The floats in a row: a key, padded with zeros.
    row: usize,
    queries: usize,
    keys: usize,
    d_queries: usize,
    d_keys: usize,
    /// For each token: its [`Gates`], the product of its query and key, and two gradients.
    numbers: usize,
    d_state: usize,
    /// The states within a chunk, and then those at the start of each chunk.
    states: usize,
    checkpoints: usize,
    end: usize,
}

/// What a token has beside its vectors.
#[derive(Clone, Copy)]
struct Numbers {
    gates: Gates,
    overlap: f32,
    d_log_decay: f32,
    d_strength: f32,
}

impl Room {
    fn new(heads: DeltaHeads, tokens: usize, is_backward: bool) -> Self {
        let (row, mut end) = (heads.key_size.next_multiple_of(LINE), 0);
        let mut take = |floats: usize| {
            end += floats.next_multiple_of(LINE);
            end - floats.next_multiple_of(LINE)
        };
        let (backward, state) = (usize::from(is_backward), CHANNELS * row);
        let [queries, keys, d_queries, d_keys] =
            [1, 1, backward, backward].map(|it| take(it * tokens * row));
        let (numbers, d_state) = (take(tokens * size_of::<Numbers>() / 4), take(state));
        let [states, checkpoints] = [1 + backward * CHUNK, backward * (tokens.div_ceil(CHUNK) + 1)]
            .map(|it| take(it * state));
        Self { row, queries, keys, d_queries, d_keys, numbers, d_state, states, checkpoints, end }
    }
}

/// The floats that all threads need.
pub(crate) fn workspace(
    heads: DeltaHeads,
    tokens: usize,
    threads: usize,
    is_backward: bool,
) -> usize {
    threads.saturating_mul(Room::new(heads, tokens, is_backward).end)
}

/// The floats in the states that a decoder keeps.
pub(crate) fn state_floats(heads: DeltaHeads) -> usize {
    heads.value * heads.value_size * heads.key_size.next_multiple_of(LINE)
}

/// An activation: a matrix, or one token's plain vector.
#[derive(Clone, Copy)]
pub(crate) struct Channels {
    pub(crate) panels: Panels,
    pub(crate) is_vector: bool,
}

impl Channels {
    pub(crate) fn matrix(panels: Panels) -> Self {
        Self { panels, is_vector: false }
    }

    #[inline(always)]
    pub(crate) fn at<S: Simd>(self, token: usize, channel: usize) -> *mut f32 {
        if self.is_vector {
            self.panels.data.wrapping_add(channel)
        } else {
            self.panels.element::<S>(token, channel)
        }
    }
}

pub(crate) struct DeltaRule<'a> {
    pub(crate) heads: DeltaHeads,
    pub(crate) operands: [Channels; 6],
    /// One for each token to take.
    pub(crate) positions: &'a [u32],
    pub(crate) workspace: Panels,
}

/// One value head on one thread.
#[derive(Clone, Copy)]
struct Head<'a> {
    rule: &'a DeltaRule<'a>,
    index: usize,
    room: Room,
    memory: *mut f32,
}

impl DeltaRule<'_> {
    fn head(&self, index: usize, worker: usize, is_backward: bool) -> Head<'_> {
        let room = Room::new(self.heads, self.positions.len(), is_backward);
        Head { rule: self, index, room, memory: self.workspace.shifted(worker * room.end).data }
    }

    /// `kept` has [`state_floats`], if the states go on from one call to the next.
    pub(crate) unsafe fn forward<S: Simd>(&self, pool: &Pool, kept: Option<Panels>, y: Channels) {
        pool.run(self.heads.value, |index, worker| {
            let head = self.head(index, worker, false);
            head.gather::<S>();
            for channels in head.blocks() {
                let own = || head.cleared(head.room.states);
                let state =
                    kept.map_or_else(own, |all| all.data.add(channels.start * head.room.row));
                vectorized!(S, {
                    for token in 0..self.positions.len() {
                        head.step::<S>(token, channels.clone(), [state; 2], Some(y));
                    }
                });
            }
        });
    }

    /// Writes a gradient for each operand.
    pub(crate) unsafe fn backward<S: Simd>(&self, pool: &Pool, dy: Panels, gradients: [Panels; 6]) {
        let group = self.heads.group();
        pool.run(self.heads.key, |key_head, worker| {
            for index in key_head * group..(key_head + 1) * group {
                let head = self.head(index, worker, true);
                head.gather::<S>();
                let Room { d_queries, numbers, .. } = head.room;
                if index.is_multiple_of(group) {
                    head.memory.add(d_queries).write_bytes(0, numbers - d_queries);
                }
                head.blocks().for_each(|channels| head.backward::<S>(channels, dy, gradients[2]));
                head.scatter::<S>(gradients);
            }
        });
    }
}

impl Head<'_> {
    /// The head's channels of the values, a few at a time.
    fn blocks(self) -> impl Iterator<Item = Range<usize>> {
        let (start, end) = (
            self.index * self.rule.heads.value_size,
            (self.index + 1) * self.rule.heads.value_size,
        );
        (start..end).step_by(CHANNELS).map(move |first| first..end.min(first + CHANNELS))
    }

    #[inline(always)]
    fn row(self, part: usize, index: usize) -> *mut f32 {
        self.memory.wrapping_add(part + index * self.room.row)
    }

    #[inline(always)]
    fn numbers(self, token: usize) -> *mut Numbers {
        self.memory.wrapping_add(self.room.numbers).cast::<Numbers>().wrapping_add(token)
    }

    /// The states of a block of channels that start here, set to zero.
    unsafe fn cleared(self, part: usize) -> *mut f32 {
        self.row(part, 0).write_bytes(0, CHANNELS * self.room.row);
        self.row(part, 0)
    }

    /// The head's first channel of the keys, and what its queries and keys are multiplied by.
    fn key_layout(self) -> (usize, [f32; 2]) {
        let heads = self.rule.heads;
        let size = heads.key_size as f32;
        (self.index / heads.group() * heads.key_size, [size.recip(), size.sqrt().recip()])
    }

    /// Copies the queries and keys into rows, and works out the gates.
    unsafe fn gather<S: Simd>(self) {
        let ([q, k, _, gates @ ..], size) = (self.rule.operands, self.rule.heads.key_size);
        let (first, [of_query, of_key]) = self.key_layout();
        for (token, &position) in self.rule.positions.iter().enumerate() {
            let [query, key] =
                [self.room.queries, self.room.keys].map(|part| self.row(part, token));
            [query, key].iter().for_each(|row| row.add(size).write_bytes(0, self.room.row - size));
            let mut overlap = 0.0;
            for channel in 0..size {
                *query.add(channel) = *q.at::<S>(token, first + channel) * of_query;
                *key.add(channel) = *k.at::<S>(token, first + channel) * of_key;
                overlap += *query.add(channel) * *key.add(channel);
            }
            let gates = Gates::new(gates.map(|x| *x.at::<S>(token, self.index)), position as usize);
            *self.numbers(token) = Numbers { gates, overlap, d_log_decay: 0.0, d_strength: 0.0 };
        }
    }

    /// Takes the states `from` before a token `to` after it, which may be the same place. Returns each
    /// channel's error.
    #[inline(always)]
    unsafe fn step<S: Simd>(
        self,
        token: usize,
        channels: Range<usize>,
        [from, to]: [*mut f32; 2],
        y: Option<Channels>,
    ) -> [f32; CHANNELS] {
        let Numbers { gates: Gates { decay, strength, .. }, overlap, .. } = *self.numbers(token);
        let (query, key, row) =
            (self.row(self.room.queries, token), self.row(self.room.keys, token), self.room.row);
        let mut errors = [0.0; CHANNELS];
        for (index, channel) in channels.clone().enumerate() {
            let (mut recalled, mut read) = (S::zero(), S::zero());
            for at in (0..row).step_by(S::LANES) {
                let state = S::load(from.add(index * row + at));
                recalled = state.mul_add(S::load(key.add(at)), recalled);
                if y.is_some() {
                    read = state.mul_add(S::load(query.add(at)), read);
                }
            }
            errors[index] = *self.rule.operands[2].at::<S>(token, channel) - decay * recalled.sum();
            if let Some(y) = y {
                *y.at::<S>(token, channel) =
                    decay * read.sum() + overlap * strength * errors[index];
            }
        }
        for (index, error) in errors[..channels.len()].iter().enumerate() {
            let update = S::splat(strength * error);
            for at in (0..row).step_by(S::LANES) {
                let decayed = S::load(from.add(index * row + at)) * S::splat(decay);
                S::load(key.add(at)).mul_add(update, decayed).store(to.add(index * row + at));
            }
        }
        errors
    }

    unsafe fn backward<S: Simd>(self, channels: Range<usize>, dy: Panels, dv: Panels) {
        let (tokens, Room { states, checkpoints, d_state, .. }) =
            (self.rule.positions.len(), self.room);
        let chunks = (0..tokens)
            .step_by(CHUNK)
            .map(move |first| first..tokens.min(first + CHUNK))
            .enumerate();
        self.cleared(checkpoints);
        self.cleared(d_state);
        vectorized!(S, {
            for (index, chunk) in chunks.clone() {
                let [mut from, to] =
                    [index, index + 1].map(|it| self.row(checkpoints, it * CHANNELS));
                for token in chunk {
                    self.step::<S>(
                        token,
                        channels.clone(),
                        [std::mem::replace(&mut from, to), to],
                        None,
                    );
                }
            }
            for (index, chunk) in chunks.rev() {
                let before = |offset: usize| match offset {
                    0 => self.row(checkpoints, index * CHANNELS),
                    _ => self.row(states, offset * CHANNELS),
                };
                let mut errors = [[0.0; CHANNELS]; CHUNK];
                for (offset, token) in chunk.clone().enumerate() {
                    errors[offset] = self.step::<S>(
                        token,
                        channels.clone(),
                        [before(offset), before(offset + 1)],
                        None,
                    );
                }
                for (offset, token) in chunk.enumerate().rev() {
                    self.step_back::<S>(
                        token,
                        channels.clone(),
                        before(offset),
                        &errors[offset],
                        [dy, dv],
                    );
                }
            }
        });
    }

    /// Takes the states' gradient from after a token to before it, where the states were `before`.
    #[inline(always)]
    unsafe fn step_back<S: Simd>(
        self,
        token: usize,
        channels: Range<usize>,
        before: *const f32,
        errors: &[f32; CHANNELS],
        [dy, dv]: [Panels; 2],
    ) {
        let (numbers, Room { row, queries, keys, d_queries, d_keys, d_state, .. }) =
            (&mut *self.numbers(token), self.room);
        let (Gates { decay, strength, .. }, d_state) = (numbers.gates, self.row(d_state, 0));
        let [query, key, d_query, d_key] =
            [queries, keys, d_queries, d_keys].map(|part| self.row(part, token));
        let (mut d_results, mut d_errors, mut along_key) = ([0.0; CHANNELS], [0.0; CHANNELS], 0.0);
        for (index, channel) in channels.clone().enumerate() {
            let (d_result, mut d_update) = (*dy.element::<S>(token, channel), S::zero());
            for at in (0..row).step_by(S::LANES) {
                d_update =
                    S::load(d_state.add(index * row + at)).mul_add(S::load(key.add(at)), d_update);
            }
            let d_update = d_update.sum() + d_result * numbers.overlap;
            numbers.d_strength += d_update * errors[index];
            along_key += d_result * strength * errors[index];
            (d_results[index], d_errors[index]) = (d_result, strength * d_update);
            *dv.element::<S>(token, channel) = d_errors[index];
        }
        let mut d_log_decay = S::zero();
        for at in (0..row).step_by(S::LANES) {
            let (query, key) = (S::load(query.add(at)), S::load(key.add(at)));
            let mut of_query = key.mul_add(S::splat(along_key), S::load(d_query.add(at)));
            let (mut written, mut recalled) = (S::load(d_key.add(at)), S::zero());
            for index in 0..channels.len() {
                let (place, d_result, d_error) =
                    (index * row + at, S::splat(d_results[index]), S::splat(d_errors[index]));
                let decayed = S::load(before.add(place)) * S::splat(decay);
                let d_updated = query.mul_add(d_result, S::load(d_state.add(place)));
                let d_decayed = d_updated - key * d_error;
                of_query = decayed.mul_add(d_result, of_query);
                written = d_updated.mul_add(S::splat(strength * errors[index]), written);
                recalled = decayed.mul_add(d_error, recalled);
                d_log_decay = d_decayed.mul_add(decayed, d_log_decay);
                (d_decayed * S::splat(decay)).store(d_state.add(place));
            }
            of_query.store(d_query.add(at));
            (written - recalled).store(d_key.add(at));
        }
        numbers.d_log_decay += d_log_decay.sum();
    }

    /// Writes the gates' gradients, and those of the queries and keys as far as they are summed.
    unsafe fn scatter<S: Simd>(self, [dq, dk, _, d_gates @ ..]: [Panels; 6]) {
        let (first, [of_query, of_key]) = self.key_layout();
        for token in 0..self.rule.positions.len() {
            for channel in 0..self.rule.heads.key_size {
                *dq.element::<S>(token, first + channel) =
                    *self.row(self.room.d_queries, token).add(channel) * of_query;
                *dk.element::<S>(token, first + channel) =
                    *self.row(self.room.d_keys, token).add(channel) * of_key;
            }
            let Numbers { gates: Gates { strength, slopes, .. }, d_log_decay, d_strength, .. } =
                *self.numbers(token);
            let values = [
                d_log_decay * slopes[0],
                d_log_decay * slopes[1],
                d_strength * strength * (1.0 - strength),
            ];
            d_gates
                .iter()
                .zip(values)
                .for_each(|(out, value)| *out.element::<S>(token, self.index) = value);
        }
    }
}
