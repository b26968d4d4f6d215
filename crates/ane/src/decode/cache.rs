//! The keys and values of past tokens, in surfaces that attention reads directly.
//!
//! Each is `[1, heads, padded size, length]` at its true size, so another device can write it.
//! Attention multiplies masked positions too, so every position must stay in range, used or not.

use anetrain_ir::{Error, Heads, KvCache, Result};
use half::f16;

use crate::buffer::{Buffer, ScaledBuffer, amax_of};
use crate::engine::Engine;
use crate::graph::{LARGEST_SLICED, padded};

pub struct Caches {
    pub length: usize,
    pub layers: Vec<Cache>,
}

pub struct Cache {
    heads: Heads,
    /// Keys, then values.
    pub halves: [ScaledBuffer; 2],
    /// In a layer whose keys the host makes: those keys in f32, token by token.
    pub exact_keys: Vec<f32>,
}

impl Caches {
    pub fn new(
        engine: &Engine,
        layers: impl Iterator<Item = Heads>,
        length: usize,
    ) -> Result<Self> {
        let cache = |heads: Heads| {
            let shape = [1, heads.key_value, padded(heads.size), length];
            let half = || engine.buffer(shape).map(|buffer| buffer.unscaled(0.0));
            Ok(Cache { heads, halves: [half()?, half()?], exact_keys: Vec::new() })
        };
        Ok(Self { length, layers: layers.map(cache).collect::<Result<_>>()? })
    }

    /// Moves to longer surfaces. After an error the old ones are still in use.
    pub fn grow(&mut self, engine: &Engine, length: usize) -> Result<()> {
        let mut longer = Self::new(engine, self.layers.iter().map(|cache| cache.heads), length)?;
        longer.copy_from(self)?;
        *self = longer;
        Ok(())
    }

    /// Takes all that `other` holds, which is no longer than these.
    pub fn copy_from(&mut self, other: &Self) -> Result<()> {
        for (to, from) in self.layers.iter_mut().zip(&other.layers) {
            to.exact_keys.clone_from(&from.exact_keys);
            for (to, from) in to.halves.iter_mut().zip(&from.halves) {
                to.scale.amax = to.scale.amax.max(from.scale.amax);
                to.buffer.paste([0, 0], &from.buffer)?;
            }
        }
        Ok(())
    }

    /// Lets `fill` write the caches. After an error they hold zeros.
    pub fn adopt(&mut self, fill: &mut dyn FnMut(&mut [KvCache<'_>]) -> Result<()>) -> Result<()> {
        let adopted = lock_all(&self.layers, Vec::new(), fill).and_then(|()| self.measure());
        if adopted.is_err() {
            for half in self.halves() {
                half.scale.amax = 0.0;
                half.buffer.clear()?;
            }
        }
        adopted
    }

    fn measure(&mut self) -> Result<()> {
        self.halves().try_for_each(|half| {
            half.scale.amax = half.buffer.amax()?;
            in_range(half.scale.amax, "the prompt")
        })
    }

    fn halves(&mut self) -> impl Iterator<Item = &mut ScaledBuffer> {
        self.layers.iter_mut().flat_map(|cache| &mut cache.halves)
    }
}

/// A surface is open only during a callback, so each layer's are opened one call deeper.
fn lock_all(
    layers: &[Cache],
    open: Vec<KvCache<'_>>,
    fill: &mut dyn FnMut(&mut [KvCache<'_>]) -> Result<()>,
) -> Result<()> {
    let Some((cache, rest)) = layers.split_first() else { return fill(&mut { open }) };
    let [keys, values]: [&Buffer; 2] = cache.halves.each_ref().map(|half| &half.buffer);
    let (channel_stride, head_stride) = (keys.stride(), keys.stride() * padded(cache.heads.size));
    keys.write_whole(|keys| {
        values.write_whole(|values| {
            let mut open: Vec<KvCache<'_>> = open;
            let (keys, values) = (bytemuck::cast_slice_mut(keys), bytemuck::cast_slice_mut(values));
            open.push(KvCache { keys, values, head_stride, channel_stride });
            lock_all(rest, open, fill)
        })
    })??
}

impl Cache {
    /// Where a surface holds a channel at position 0.
    fn start_of(&self, channel: usize) -> usize {
        let size = self.heads.size;
        (channel / size * padded(size) + channel % size) * self.halves[0].buffer.stride()
    }

    /// Writes keys and values, which have a row for each token, from `position` on. What is out of
    /// range is refused before it is written.
    pub fn write(&mut self, new: [&[f32]; 2], position: usize, source: &str) -> Result<()> {
        let width = self.heads.key_value * self.heads.size;
        for (index, rows) in new.into_iter().enumerate() {
            let amax = amax_of(rows);
            in_range(amax, source)?;
            let scale = &mut self.halves[index].scale;
            scale.amax = scale.amax.max(f16::from_f32(amax).to_f32());
            self.halves[index].buffer.write(|cache| {
                for channel in 0..width {
                    let into = cache[self.start_of(channel) + position..].iter_mut();
                    into.zip(rows.chunks(width))
                        .for_each(|(to, row)| *to = f16::from_f32(row[channel]));
                }
            })?;
        }
        Ok(())
    }

    /// The keys and values of the first `tokens` positions, with a row for each.
    pub fn read(&self, tokens: usize) -> Result<[Vec<f32>; 2]> {
        let starts: Vec<usize> = (0..self.heads.key_value * self.heads.size)
            .map(|channel| self.start_of(channel))
            .collect();
        let rows = |cache: &[f16]| {
            let places =
                (0..tokens).flat_map(|token| starts.iter().map(move |start| start + token));
            places.map(|place| cache[place].to_f32()).collect()
        };
        Ok([self.halves[0].buffer.read(rows)?, self.halves[1].buffer.read(rows)?])
    }
}

/// The packed form slices the cache out of a wider input.
fn in_range(amax: f32, source: &str) -> Result<()> {
    if amax <= LARGEST_SLICED {
        return Ok(());
    }
    Err(Error::Numeric(format!(
        "the keys or values of {source} reach {amax}, too large for the Neural Engine's cache; \
         use --device cpu"
    )))
}
