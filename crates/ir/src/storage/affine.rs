//! Weights that are quantised in groups, as MLX has them.

use super::{Float, Grid};

/// A weight is `scale · code + bias`, with an unsigned code, and a scale and a bias for its group.
///
/// A group's words are its scale and its bias, and then its codes as one little-endian stream of bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Affine {
    /// Of a code: one of [`Affine::BITS`].
    pub bits: usize,
    /// The neighbours in a row that share a scale and a bias: one of [`Affine::GROUPS`].
    pub group: usize,
    /// The type of the scales and the biases.
    pub float: Float,
}

impl Affine {
    /// The widths that a code may have.
    pub const BITS: [usize; 6] = [2, 3, 4, 5, 6, 8];
    /// The sizes that a group may have.
    pub const GROUPS: [usize; 3] = [32, 64, Self::LARGEST_GROUP];
    /// The last of those.
    pub const LARGEST_GROUP: usize = 128;

    /// Whether it has one of those widths and sizes.
    pub fn is_known(self) -> bool {
        Self::BITS.contains(&self.bits) && Self::GROUPS.contains(&self.group)
    }

    /// The words of a group's scale and bias.
    #[inline]
    pub fn header_words(self) -> usize {
        self.float.bytes() / 2
    }

    /// The words of a whole group.
    #[inline]
    pub fn group_words(self) -> usize {
        self.header_words() + self.group * self.bits / 32
    }

    /// The grid of the group whose words these are.
    #[inline(always)]
    pub fn grid(self, words: &[u32]) -> Grid {
        let mut pair = [0.0; 2];
        self.float.widen(bytemuck::cast_slice(&words[..self.header_words()]), &mut pair);
        Grid { scale: pair[0], bias: pair[1], top: self.top() }
    }

    #[inline(always)]
    fn top(self) -> f32 {
        ((1 << self.bits) - 1) as f32
    }

    /// Writes the header that suits a group's values, and returns the grid that it holds.
    #[inline(always)]
    pub fn write_grid(self, values: &[f32], words: &mut [u32]) -> Grid {
        let Grid { scale, bias, .. } = Grid::fit(values, self.top());
        self.float
            .narrow(&[scale, bias], bytemuck::cast_slice_mut(&mut words[..self.header_words()]));
        self.grid(words)
    }

    /// Writes a group's codes after its header.
    #[inline(always)]
    pub fn write_codes(self, codes: &[u8], words: &mut [u32]) {
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut words[self.header_words()..]);
        match self.bits {
            8 => bytes.copy_from_slice(codes),
            4 => bytes
                .iter_mut()
                .zip(codes.as_chunks().0)
                .for_each(|(byte, [low, high])| *byte = low | high << 4),
            // Eight codes fill whole bytes.
            bits => {
                for (bytes, codes) in bytes.chunks_mut(bits).zip(codes.chunks(8)) {
                    let stream =
                        codes.iter().rfold(0, |stream, &code| stream << bits | u64::from(code));
                    bytes.copy_from_slice(&stream.to_le_bytes()[..bits]);
                }
            }
        }
    }

    #[inline(always)]
    fn read_codes(self, words: &[u32], codes: &mut [u8]) {
        let bytes: &[u8] = bytemuck::cast_slice(&words[self.header_words()..]);
        match self.bits {
            8 => codes.copy_from_slice(bytes),
            4 => {
                for (pair, byte) in codes.as_chunks_mut().0.iter_mut().zip(bytes) {
                    *pair = [byte & 15, byte >> 4];
                }
            }
            bits => {
                for (bytes, codes) in bytes.chunks(bits).zip(codes.chunks_mut(8)) {
                    let stream =
                        bytes.iter().rfold(0, |stream, &byte| stream << 8 | u64::from(byte));
                    for (index, code) in codes.iter_mut().enumerate() {
                        *code = (stream >> (index * bits)) as u8 & ((1 << bits) - 1);
                    }
                }
            }
        }
    }

    #[inline(always)]
    pub(super) fn widen(self, words: &[u32], into: &mut [f32]) {
        let mut codes = [0; Self::LARGEST_GROUP];
        for (words, into) in words.chunks(self.group_words()).zip(into.chunks_mut(self.group)) {
            let grid = self.grid(words);
            self.read_codes(words, &mut codes[..self.group]);
            for (value, &code) in into.iter_mut().zip(&codes) {
                *value = grid.value(code.into());
            }
        }
    }

    #[inline(always)]
    pub(super) fn pack(self, values: &[f32], words: &mut [u32]) {
        let mut codes = [0; Self::LARGEST_GROUP];
        for (values, words) in values.chunks(self.group).zip(words.chunks_mut(self.group_words())) {
            self.write_grid(values, words).nearest_codes(values, &mut codes);
            self.write_codes(&codes[..self.group], words);
        }
    }
}
