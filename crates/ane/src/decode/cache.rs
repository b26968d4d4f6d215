//! The keys and values of past tokens, in surfaces that attention reads directly.
//!
//! Each is `[1, heads, padded size, length]` at its true size, so another device can write it.
//! Attention multiplies masked positions too, so every position must stay in range, used or not.

use anetrain_ir::{Error, Heads, KvCache, Result};
use half::f16;
use half::slice::HalfFloatSliceExt;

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
    halves: [ScaledBuffer; 2],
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
            Ok(Cache { heads, halves: [half()?, half()?] })
        };
        Ok(Self { length, layers: layers.map(cache).collect::<Result<_>>()? })
    }

    /// Moves to longer surfaces. After an error the old ones are still in use.
    pub fn grow(&mut self, engine: &Engine, length: usize) -> Result<()> {
        let mut longer = Self::new(engine, self.layers.iter().map(|cache| cache.heads), length)?;
        for (new, old) in longer.halves().zip(self.halves()) {
            new.buffer.paste([0, 0], &old.buffer)?;
            new.scale = old.scale;
        }
        *self = longer;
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
    /// Writes the first `tokens` columns of new keys and values at `position`, and nothing else.
    /// What is out of range is refused before it is written.
    pub fn append(
        &mut self,
        new: [&ScaledBuffer; 2],
        position: usize,
        tokens: usize,
        layer: &str,
    ) -> Result<[ScaledBuffer; 2]> {
        let Heads { key_value, size, .. } = self.heads;
        for (half, new) in self.halves.iter_mut().zip(new) {
            let factor = new.scale.factor().recip();
            let values: Vec<f32> = new.buffer.read(|data| {
                let rows = data.chunks(new.buffer.stride()).take(key_value * size);
                rows.flat_map(|row| &row[..tokens]).map(|x| x.to_f32() * factor).collect()
            })?;
            let amax = amax_of(&values);
            in_range(amax, layer)?;
            half.scale.amax = half.scale.amax.max(f16::from_f32(amax).to_f32());
            half.buffer.write(|cache| {
                for (channel, row) in values.chunks(tokens).enumerate() {
                    let place = channel / size * padded(size) + channel % size;
                    let start = place * half.buffer.stride() + position;
                    cache[start..][..tokens].convert_from_f32_slice(row);
                }
            })?;
        }
        Ok(self.halves.clone())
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
