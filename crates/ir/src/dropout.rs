//! Dropout's masks. Each element is a hash of its place, so every device finds the same one, and a
//! backward pass makes a mask again rather than keeping it.

/// What decides the masks of one forward pass.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Dropout {
    /// The share of elements that become zero, under 1. The default of 0 gives masks of ones.
    pub rate: f32,
    /// Differs from step to step.
    pub key: u64,
    /// The place of the batch's first token among those of its step. Any split of a step into
    /// micro-batches then has the same masks.
    pub first_token: u64,
}

impl Dropout {
    /// What an element that is kept is multiplied by.
    #[inline(always)]
    pub fn gain(&self) -> f32 {
        (1.0 - self.rate).recip()
    }

    /// What [`Dropout::factor`] takes for one token of the batch, in the mask with this number.
    pub fn token_key(&self, mask: usize, token: usize) -> u32 {
        let words = [self.key as u32, (self.key >> 32) as u32, mask as u32];
        let of_mask = words.into_iter().fold(0, mix);
        mix(of_mask, (self.first_token + token as u64) as u32)
    }

    /// One element of a mask.
    #[inline(always)]
    pub fn factor(&self, token_key: u32, channel: usize) -> f32 {
        let threshold = (f64::from(self.rate) * 2f64.powi(32)) as u32;
        if mix(token_key, channel as u32) < threshold { 0.0 } else { self.gain() }
    }
}

/// Spreads each bit of both numbers over the result. A resumed run depends on it, so it must not change.
#[inline(always)]
fn mix(key: u32, word: u32) -> u32 {
    let mut bits = key ^ word.wrapping_add(1).wrapping_mul(0x9e37_79b9);
    bits = (bits ^ bits >> 16).wrapping_mul(0x85eb_ca6b);
    bits = (bits ^ bits >> 13).wrapping_mul(0xc2b2_ae35);
    bits ^ bits >> 16
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn elements_are_dropped_at_the_rate_and_apart_from_their_neighbours() {
        let is_dropped = |[key, mask, token, channel]: [usize; 4]| {
            let dropout = Dropout { rate: 0.25, key: key as u64, first_token: 0 };
            dropout.factor(dropout.token_key(mask, token), channel) == 0.0
        };
        let places = (0..160_000).map(|at| [at % 10, at / 10 % 10, at / 100 % 40, at / 4000]);
        let share = |count: usize| count as f64 / 160_000.0;
        assert!((share(places.clone().filter(|&at| is_dropped(at)).count()) - 0.25).abs() < 0.005);
        for axis in 0..4 {
            let both = places.clone().filter(|&place| {
                let mut next = place;
                next[axis] += 1;
                is_dropped(place) && is_dropped(next)
            });
            assert!((share(both.count()) - 0.0625).abs() < 0.003, "axis {axis}");
        }
    }
}
