//! A vector as integers, to multiply the nibbles of quantised weights with.
//!
//! Within each group of the weights, an element becomes a whole number of steps, written in three
//! signed digits of base 256. That keeps 22 bits of the group's largest element, nearly all that f32
//! has. A code of 8 bits is two nibbles, of which the high one takes 16 times the number, so the
//! number itself has 18 bits.

use anetrain_ir::Affine;

use crate::memory::{PART, scratch_blocks};
use crate::simd::{Simd, vectorized};

/// What multiplies one word of codes. By digit: a byte for each low nibble, and one for each high one.
pub(super) type Word = [[u32; 2]; 3];

#[derive(Clone, Copy)]
pub(super) struct Group {
    pub step: f32,
    /// Of the group's elements, in steps.
    pub sum: f32,
}

/// They lie in the scratch memory of the thread that made them.
#[derive(Clone, Copy)]
pub(super) struct Digits<'a> {
    groups: &'a [Group],
    words: &'a [Word],
}

impl<'a> Digits<'a> {
    /// `None` if the codes are not whole nibbles, or the digits do not fit.
    pub(super) unsafe fn of<S: Simd>(x: &[f32], affine: Affine) -> Option<Self> {
        let word_count = x.len() * affine.bits / 32;
        if ![4, 8].contains(&affine.bits)
            || word_count * size_of::<Word>() > 2 * PART * size_of::<f32>()
        {
            return None;
        }
        let [groups, words, _] = scratch_blocks();
        let groups = std::slice::from_raw_parts_mut(groups.cast::<Group>(), x.len() / affine.group);
        let words = std::slice::from_raw_parts_mut(words.cast::<Word>(), word_count);
        let parts = x.chunks(affine.group).zip(words.chunks_mut(word_count / groups.len()));
        let parts = groups.iter_mut().zip(parts);
        vectorized!(S, {
            for (group, (x, words)) in parts {
                *group = convert(x, affine.bits == 8, words);
            }
        });
        Some(Self { groups, words })
    }

    #[inline(always)]
    pub(super) fn groups(self) -> impl Iterator<Item = (&'a Group, &'a [Word])> {
        self.groups.iter().zip(self.words.chunks_exact(self.words.len() / self.groups.len()))
    }
}

#[inline(always)]
fn convert(x: &[f32], is_for_bytes: bool, words: &mut [Word]) -> Group {
    // Magnitudes order as their bits do, with NaN above all, which then reaches the result.
    let largest = x.iter().fold(0, |largest, x| largest.max(x.to_bits() & 0x7fff_ffff));
    let step = f32::from_bits(largest) / if is_for_bytes { 1 << 18 } else { 1 << 22 } as f32;
    let inverse = if step.is_normal() { step.recip() } else { 0.0 };
    // Adding 1.5 · 2²³ rounds to an integer and leaves it in the low bits.
    let rounder = 12_582_912f32;
    let mut numbers = [0; Affine::LARGEST_GROUP];
    for (number, x) in numbers.iter_mut().zip(x) {
        *number = (x * inverse + rounder).to_bits().wrapping_sub(rounder.to_bits()) as i32;
    }
    let numbers = &numbers[..x.len()];
    if is_for_bytes {
        for (word, numbers) in words.iter_mut().zip(numbers.as_chunks::<4>().0) {
            *word = digits_of([*numbers, numbers.map(|number| number.wrapping_mul(16))]);
        }
    } else {
        for (word, &[a, b, c, d, e, f, g, h]) in words.iter_mut().zip(numbers.as_chunks().0) {
            *word = digits_of([[a, c, e, g], [b, d, f, h]]);
        }
    }
    Group { step, sum: numbers.iter().fold(0i32, |sum, &number| sum.wrapping_add(number)) as f32 }
}

/// From the numbers for a word's low nibbles, and for its high ones.
#[inline(always)]
fn digits_of(numbers: [[i32; 4]; 2]) -> Word {
    // Each byte of the sum is a digit plus 128.
    let bytes = numbers
        .map(|four| four.map(|number| (number.wrapping_add(0x80_8080) ^ 0x80_8080).to_le_bytes()));
    std::array::from_fn(|digit| {
        bytes.map(|four| u32::from_le_bytes(four.map(|bytes| bytes[digit])))
    })
}
