//! The settings of the ops that work on heads.

use std::sync::Arc;

/// How attention splits its operands. Query head `h` reads key/value head `h / group()`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heads {
    /// The number of query heads.
    pub query: usize,
    /// The number of key/value heads, a divisor of `query`.
    pub key_value: usize,
    /// The channels in one head.
    pub size: usize,
    /// The most tokens that one attends to, itself included.
    pub window: Option<usize>,
}

impl Heads {
    /// Heads with no window.
    pub const fn new(query: usize, key_value: usize, size: usize) -> Self {
        Self { query, key_value, size, window: None }
    }

    /// The number of query heads that share one key/value head.
    pub fn group(self) -> usize {
        self.query / self.key_value
    }

    /// How many earlier tokens the one at this position attends to.
    pub fn reach(self, position: usize) -> usize {
        self.window.map_or(position, |window| position.min(window - 1))
    }
}

/// How the gated delta rule splits its operands. Value head `h` reads key head `h / group()`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeltaHeads {
    /// The number of heads of the queries and of the keys, a divisor of `value`.
    pub key: usize,
    /// The number of value heads, each with a state of its own.
    pub value: usize,
    /// The channels in a key head.
    pub key_size: usize,
    /// The channels in a value head.
    pub value_size: usize,
}

impl DeltaHeads {
    /// The number of value heads that share one key head.
    pub fn group(self) -> usize {
        self.value / self.key
    }

    /// The width of each operand of the rule.
    pub fn widths(self) -> [usize; 6] {
        let (keys, values) = (self.key * self.key_size, self.value * self.value_size);
        [keys, keys, values, self.value, self.value, self.value]
    }

    /// The elements in the states of all heads.
    pub fn state_elements(self) -> usize {
        self.value * self.key_size * self.value_size
    }
}

/// Rotary position embedding, in Hugging Face's pairing: with `n` frequencies, channels `i` and
/// `i + n` of a head turn together, and those from `2n` on stay as they are.
#[derive(Clone, Debug, PartialEq)]
pub struct Rotation {
    /// Radians per position, for each pair.
    pub frequencies: Arc<[f32]>,
    /// The channels in one head.
    pub head_size: usize,
    /// Multiplies the channels that turn.
    pub gain: f32,
    /// A slope and a period: the gain is also multiplied by `1 + slope · ln(1 + ⌊position / period⌋)`.
    pub far_gain: Option<(f32, u32)>,
}

impl Rotation {
    /// Turns all channels of a head, and keeps their size.
    pub fn new(frequencies: Arc<[f32]>) -> Self {
        Self { head_size: 2 * frequencies.len(), frequencies, gain: 1.0, far_gain: None }
    }

    /// The number of pairs that turn.
    pub fn pairs(&self) -> usize {
        self.frequencies.len()
    }

    /// What the channels that turn are multiplied by at a position.
    pub fn gain_at(&self, position: u32) -> f64 {
        let far =
            |(slope, period): (f32, u32)| f64::from(slope) * f64::from(position / period).ln_1p();
        f64::from(self.gain) * (1.0 + self.far_gain.map_or(0.0, far))
    }

    /// The sine and cosine of a pair's angle, times the gain. The angle is rounded to f32, as in
    /// `transformers`.
    pub fn sin_cos(&self, position: u32, pair: usize) -> (f64, f64) {
        let (sin, cos) = f64::from(position as f32 * self.frequencies[pair]).sin_cos();
        let gain = self.gain_at(position);
        (gain * sin, gain * cos)
    }
}
