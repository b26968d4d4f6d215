//! The first values of a parameter that no file holds.

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{RngCore, SeedableRng};
use xxhash_rust::xxh3::xxh3_128;

/// How a parameter starts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Init {
    /// Every element has this value.
    Constant(f32),
    /// Random, with mean zero and this standard deviation.
    Random(f32),
}

impl Init {
    /// Fills a parameter. The values depend on the seed and the name alone, so they do not change
    /// with the order of reading, the device or the other parameters.
    pub fn fill(self, name: &str, seed: u64, into: &mut [f32]) {
        self.fill_from(name, seed, 0, into);
    }

    /// Likewise for its elements from `start` on.
    pub fn fill_from(self, name: &str, seed: u64, start: usize, into: &mut [f32]) {
        match self {
            Self::Constant(value) => into.fill(value),
            Self::Random(deviation) => {
                let mut key = [0; 32];
                key[..16].copy_from_slice(&xxh3_128(name.as_bytes()).to_le_bytes());
                key[16..24].copy_from_slice(&seed.to_le_bytes());
                let mut generator = ChaCha8Rng::from_seed(key);
                generator.set_word_pos(start as u128);
                // The difference of two uniform numbers has variance 1/6. It trains as well as a
                // normal does, at a fraction of the cost.
                let step = deviation * 6f32.sqrt() / 65_536.0;
                for chunk in into.chunks_mut(4096) {
                    generator.fill_bytes(bytemuck::cast_slice_mut(chunk));
                    for value in chunk {
                        let bits = value.to_bits();
                        *value = ((bits >> 16) as f32 - (bits & 0xffff) as f32) * step;
                    }
                }
            }
        }
    }
}
