//! What a decoder keeps of one sequence: keys and values, which grow with it, and recurrent states.

use anetrain_ir::{Heads, KvCache, Result};
use anetrain_kernels::memory::Memory;
use anetrain_kernels::simd::Simd;
use anetrain_kernels::{Layout, Panels};

use crate::recurrence::Recurrence;

/// The positions that a sequence starts with room for, unless its capacity is less.
const FIRST_ROOM: usize = 256;

/// The keys and values of one attention step, with a row for each position.
#[derive(Clone, Copy)]
pub(crate) struct Cache {
    pub(crate) heads: Heads,
    pub(crate) keys: Panels,
    pub(crate) values: Panels,
}

pub(crate) struct Sequence {
    pub(crate) caches: Caches,
    /// For each convolution and delta rule, in order.
    pub(crate) recurrences: Vec<Recurrence>,
    pub(crate) position: usize,
}

pub(crate) struct Caches {
    /// For each attention step, in order.
    pub(crate) layers: Vec<Cache>,
    room: usize,
    _memory: Memory,
}

impl Caches {
    /// With room for at least `tokens`, and for no more than `capacity`.
    pub(crate) fn new(
        heads: impl Iterator<Item = Heads> + Clone,
        tokens: usize,
        capacity: usize,
        layout: Layout,
    ) -> Result<Self> {
        let room = tokens.next_power_of_two().max(FIRST_ROOM).min(capacity);
        let channels = |heads: Heads| heads.key_value * heads.size;
        let floats = heads.clone().map(|heads| 2 * layout.floats(room, channels(heads))).sum();
        let (memory, mut used) = (Memory::new(floats, "the keys and values")?, 0);
        let cache = |heads: Heads| {
            let [keys, values] = [(); 2].map(|()| {
                let matrix = Panels::new(memory.at(used), room, channels(heads), layout);
                used += layout.floats(room, channels(heads));
                matrix
            });
            Cache { heads, keys, values }
        };
        Ok(Self { layers: heads.map(cache).collect(), room, _memory: memory })
    }

    /// Takes the first `tokens` positions of `other`.
    ///
    /// # Safety
    /// Both are for one model, in the layout of `S`, and have that much room.
    pub(crate) unsafe fn copy_from<S: Simd>(&mut self, other: &Self, tokens: usize) {
        for (to, from) in self.layers.iter().zip(&other.layers) {
            for (to, from) in [(to.keys, from.keys), (to.values, from.values)] {
                let (runs, floats) = Panels { rows: tokens, ..from }.runs::<S>();
                for run in 0..runs {
                    to.data
                        .add(run * to.stride)
                        .copy_from(from.data.add(run * from.stride), floats);
                }
            }
        }
    }

    /// Calls `visit` with each of our cached elements of the first `tokens`, and with theirs.
    ///
    /// # Safety
    /// `S` has the layout, and there is room for the tokens.
    pub(crate) unsafe fn pair_up<S: Simd>(
        &mut self,
        tokens: usize,
        theirs: &mut [KvCache<'_>],
        visit: impl Fn(&mut f32, &mut u16),
    ) {
        for (&Cache { heads, keys, values }, theirs) in self.layers.iter().zip(theirs) {
            for (channel, elements) in theirs.channels(heads, tokens).enumerate() {
                for (token, element) in elements.enumerate() {
                    visit(&mut *keys.element::<S>(token, channel), &mut theirs.keys[element]);
                    visit(&mut *values.element::<S>(token, channel), &mut theirs.values[element]);
                }
            }
        }
    }
}

impl Sequence {
    /// Moves to larger caches if `tokens` in all do not fit these.
    ///
    /// # Safety
    /// `S` has the caches' layout, and `tokens` is within the `capacity`.
    pub(crate) unsafe fn make_room<S: Simd>(
        &mut self,
        tokens: usize,
        capacity: usize,
    ) -> Result<()> {
        if tokens > self.caches.room {
            let heads = self.caches.layers.iter().map(|cache| cache.heads);
            let mut larger = Caches::new(heads, tokens, capacity, S::LAYOUT)?;
            larger.copy_from::<S>(&self.caches, self.position);
            self.caches = larger;
        }
        Ok(())
    }
}
