//! A chain of square linear layers whose whole output is cheap to check.
//!
//! Each layer is a Hadamard matrix with random column signs. It is dense, so no engine can skip
//! work; it is orthogonal, so values keep their size at any depth; and the host can apply it in
//! `n log n`.

use anetrain_mil::{Builder, Value};
use half::f16;

use crate::tensor::{ProbeValues, round};
use crate::trial::{Draft, Trial};

/// Tokens repeat with this period, so the host computes only so many. It shares no factor with a
/// tile, so a misplaced tile still shows.
const DISTINCT_TOKENS: usize = 61;
/// Values have a deviation of 0.58, so this grid reaches past five deviations.
const INT8_STEP: f32 = 3.0 / 128.0;
const INT8_CODE: i8 = 64;

/// How a layer is written.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layer {
    /// A convolution, whose weights are constants or else inputs.
    Conv { constant: bool },
    /// A matrix product, likewise.
    Matmul { constant: bool },
    /// A convolution with int8 constant weights and int8 activations.
    W8a8,
}

#[derive(Clone, Copy, Debug)]
pub struct Chain {
    pub layer: Layer,
    /// A power of two, unless the depth is 1.
    pub channels: usize,
    /// The tokens as height and width.
    pub area: [usize; 2],
    pub depth: usize,
}

impl Chain {
    pub fn tokens(&self) -> usize {
        self.area[0] * self.area[1]
    }

    pub fn flops(&self) -> f64 {
        2.0 * (self.channels * self.channels * self.tokens() * self.depth) as f64
    }

    /// The bytes of all weights, the input and the output.
    pub fn bytes(&self) -> usize {
        let weight = if self.layer == Layer::W8a8 { 1 } else { 2 };
        self.channels * (self.channels * self.depth * weight + 4 * self.tokens())
    }

    /// The size of every weight.
    fn magnitude(&self) -> f32 {
        round((self.channels as f32).powf(-0.5))
    }

    fn signs(&self, layer: usize) -> Vec<f32> {
        let noise = ProbeValues::noise([1, 1, 1, self.channels], 1 + layer);
        noise.data.iter().map(|value| value.signum()).collect()
    }

    /// A layer's matrix, from the two values that its elements take.
    fn matrix<T: Copy>(&self, layer: usize, [plus, minus]: [T; 2]) -> Vec<T> {
        let signs = self.signs(layer);
        let mut matrix = Vec::with_capacity(self.channels * self.channels);
        for row in 0..self.channels {
            matrix.extend(signs.iter().enumerate().map(|(column, &sign)| {
                if ((row & column).count_ones() % 2 == 0) == (sign > 0.0) { plus } else { minus }
            }));
        }
        matrix
    }

    fn weight(&self, d: &mut Draft, layer: usize) -> Value {
        let (n, size) = (self.channels, self.magnitude());
        let (shape, constant) = match self.layer {
            Layer::Conv { constant } => ([n, n, 1, 1], constant),
            Layer::Matmul { constant } => ([1, 1, n, n], constant),
            Layer::W8a8 => {
                let codes = self.matrix(layer, [INT8_CODE, -INT8_CODE]);
                let scale = size / f32::from(INT8_CODE);
                return d.mil.constexpr_affine_dequantize(&[n, n, 1, 1], &codes, &[scale]);
            }
        };
        if constant {
            return d.mil.constant(&shape, &self.matrix(layer, [size, -size].map(f16::from_f32)));
        }
        // As a port, `[n, n, 1, 1]` would take a 64-byte row for each weight (R4).
        let data = self.matrix(layer, [size, -size]);
        let (port, _) = d.given(ProbeValues { shape: [1, 1, n, n], data });
        d.mil.reshape(port, &shape)
    }

    fn apply(&self, mil: &mut Builder, x: Value, weight: Value, layer: usize) -> Value {
        match self.layer {
            Layer::Matmul { .. } => mil.matmul(weight, x, false, false),
            Layer::W8a8 if layer > 0 => {
                let rounded = mil.through_int8(x, &[INT8_STEP]);
                mil.conv(rounded, weight)
            }
            Layer::Conv { .. } | Layer::W8a8 => mil.conv(x, weight),
        }
    }

    /// The exact outputs of the tokens in `start`, one row a token.
    fn exact(&self, start: &ProbeValues) -> Vec<Vec<f32>> {
        let mut tokens: Vec<_> = start.data.chunks(self.channels).map(<[f32]>::to_vec).collect();
        let size = self.magnitude();
        for layer in 0..self.depth {
            let signs = self.signs(layer);
            for token in &mut tokens {
                token.iter_mut().zip(&signs).for_each(|(value, sign)| *value *= sign * size);
                token.resize(self.channels.next_power_of_two(), 0.0);
                hadamard(token);
                token.truncate(self.channels);
            }
        }
        tokens
    }

    pub fn trial(&self) -> Trial {
        let ([height, width], channels) = (self.area, self.channels);
        let as_matrix = matches!(self.layer, Layer::Matmul { .. });
        let shape =
            if as_matrix { [1, 1, channels, self.tokens()] } else { [1, channels, height, width] };
        let place = |[_, c, h, w]: [usize; 4]| {
            let (channel, token) = if as_matrix { (h, w) } else { (c, h * width + w) };
            (token % DISTINCT_TOKENS, channel)
        };
        let start = ProbeValues::noise([1, 1, DISTINCT_TOKENS, channels], 0);
        let mut d = Draft::new();
        let (mut x, _) = d.input(shape, |at| start.at([0, 0, place(at).0, place(at).1]));
        for layer in 0..self.depth {
            let weight = self.weight(&mut d, layer);
            x = self.apply(&mut d.mil, x, weight, layer);
        }
        let exact = self.exact(&start);
        d.expect(x, |at| exact[place(at).0][place(at).1]);
        // Rounding errors are independent, so they grow with the root of the depth. One rounding
        // to the int8 grid is off by step / √12, which is step / 2 of our deviation of 1 / √3.
        let per_layer =
            if self.layer == Layer::W8a8 { f64::from(INT8_STEP) / 2.0 } else { 1.0 / 2048.0 };
        d.tolerance = 2.0 * per_layer * (self.depth as f64).sqrt();
        d.finish()
    }
}

/// The fast Walsh-Hadamard transform, in place.
fn hadamard(values: &mut [f32]) {
    for half in (0..values.len().ilog2()).map(|level| 1 << level) {
        for block in values.chunks_mut(2 * half) {
            let (low, high) = block.split_at_mut(half);
            low.iter_mut().zip(high).for_each(|(a, b)| (*a, *b) = (*a + *b, *a - *b));
        }
    }
}

#[cfg(test)]
mod tests {
    use anetrain_ane_sim::Simulator;
    use anetrain_ane_sys::Chip;

    use super::*;
    use crate::trial::once;

    #[test]
    fn the_tolerance_holds_at_full_depth_and_is_far_below_the_error_of_a_wrong_output() {
        for layer in [Layer::Conv { constant: true }, Layer::W8a8] {
            let trial = Chain { layer, channels: 512, area: [2, 32], depth: 128 }.trial();
            for chip in [Chip::M1, Chip::M2] {
                let error = trial.error(&once(&Simulator::new(chip), &trial).unwrap());
                assert!(error < trial.tolerance, "{layer:?} on {chip}: {error}");
            }
            // Zeros are off by 1, and unrelated numbers by √2.
            assert!(trial.tolerance < 0.3);
        }
    }
}
