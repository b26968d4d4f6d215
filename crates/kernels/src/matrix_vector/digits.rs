//! A vector as integers, to multiply the codes of quantised weights with.
//!
//! Within each group of the weights, an element becomes a whole number of steps, written in three
//! signed digits of base 256. That keeps 22 bits of the group's largest element, nearly all that f32
//! has. Without VNNI a code of 8 bits is two nibbles, of which the high one takes 16 times the number, so the
//! number itself has 18 bits.
//!
//! The work is done with a group in each lane, so each group's results lie a vector apart.

use anetrain_ir::Affine;

use super::{MOST_VECTORS, Vectors};
use crate::memory::{PART, scratch_blocks};
use crate::simd::{MAX_LANES, Simd, vectorized};

/// The vectors that a panel of groups starts with: their steps, and the sums of their numbers.
const HEADER: usize = 2;
/// Then there are so many for each word of codes: by digit, the bytes for its low and its high nibbles.
const PER_WORD: usize = 6;

/// The floats for the digits of each vector.
const ROOM: usize = 2 * PART / MOST_VECTORS;

/// They lie in the scratch memory of the thread that made them.
#[derive(Clone, Copy)]
pub(super) struct Digits {
    data: *mut f32,
    /// The floats from one panel of groups to the next.
    stride: usize,
}

/// What multiplies one group of weights, in every lane.
#[derive(Clone, Copy)]
pub(super) struct Group(*const f32);

impl Digits {
    /// `None` if the codes are not whole nibbles, or the digits do not fit.
    pub(super) unsafe fn of<S: Simd>(x: Vectors, affine: Affine) -> Option<Self> {
        let stride = (HEADER + PER_WORD * affine.group * affine.bits / 32) * S::LANES;
        if ![4, 8].contains(&affine.bits)
            || x.length.div_ceil(S::LANES * affine.group) * stride > ROOM
        {
            return None;
        }
        let digits = Self { data: scratch_blocks()[0], stride };
        (0..x.count).for_each(|index| digits.of_vector(index).write::<S>(x.get(index), affine));
        Some(digits)
    }

    pub(super) fn of_vector(self, index: usize) -> Self {
        Self { data: self.data.wrapping_add(index * ROOM), ..self }
    }

    unsafe fn write<S: Simd>(self, x: &[f32], affine: Affine) {
        let (Self { data, stride }, size, padded) = (self, affine.group, scratch_blocks()[2]);
        let (panels, turned) = (x.chunks(S::LANES * size), padded.add(MAX_LANES * size));
        vectorized!(S, {
            for (panel, x) in panels.enumerate() {
                let mut from = x.as_ptr();
                if x.len() < S::LANES * size {
                    from.copy_to_nonoverlapping(padded, x.len());
                    padded.add(x.len()).write_bytes(0, S::LANES * size - x.len());
                    from = padded;
                }
                for first in (0..size).step_by(S::LANES) {
                    S::transpose(from.add(first), size, turned.add(first * S::LANES), S::LANES);
                }
                convert::<S>(turned, affine, data.add(panel * stride));
            }
        });
    }

    #[inline(always)]
    pub(super) fn group<S: Simd>(self, index: usize) -> Group {
        Group(self.data.wrapping_add(index / S::LANES * self.stride + index % S::LANES))
    }
}

impl Group {
    #[inline(always)]
    pub(super) unsafe fn step<S: Simd>(self) -> S {
        S::splat(*self.0)
    }

    /// Of the group's elements, in steps.
    #[inline(always)]
    pub(super) unsafe fn sum<S: Simd>(self) -> S {
        S::splat(*self.0.add(S::LANES))
    }

    /// One digit's bytes for a word of codes: for their low nibbles or all of them (0), or for their high nibbles (1).
    #[inline(always)]
    pub(super) unsafe fn bytes<S: Simd>(self, word: usize, digit: usize, half: usize) -> S {
        S::splat(*self.0.add((HEADER + PER_WORD * word + 2 * digit + half) * S::LANES))
    }
}

/// `x` has a vector for each element of a group.
#[inline(always)]
unsafe fn convert<S: Simd>(x: *const f32, affine: Affine, to: *mut f32) {
    let (mut largest, mut spoilt) = (S::zero(), S::zero());
    for element in 0..affine.group {
        let x = S::load(x.add(element * S::LANES));
        largest = largest.max(x.and(S::bits(0x7fff_ffff)));
        // It becomes NaN if any element is not finite, which then reaches the result.
        spoilt = x.mul_add(S::zero(), spoilt);
    }
    let is_for_bytes = affine.bits == 8;
    let step = largest
        * S::splat(1.0 / if is_for_bytes && !S::has_vnni() { 262_144.0 } else { 4_194_304.0 });
    let inverse = step.if_less(S::splat(f32::MIN_POSITIVE), S::zero(), S::splat(1.0) / step);

    let (mut sum, halves) = (S::zero(), if is_for_bytes && S::has_vnni() { 1 } else { 2 });
    for word in 0..affine.group * affine.bits / 32 {
        let (mut lows, mut highs) = ([S::zero(); 4], [S::zero(); 4]);
        for byte in 0..4 {
            let first = x.add((4 * word + byte) * (8 / affine.bits) * S::LANES);
            let low = (S::load(first) * inverse).to_integers();
            let high = if is_for_bytes {
                low.shift_left(4)
            } else {
                (S::load(first.add(S::LANES)) * inverse).to_integers()
            };
            sum = sum.add_integers(if is_for_bytes { low } else { low.add_integers(high) });
            (lows[byte], highs[byte]) = (low, high);
        }
        for (half, numbers) in [lows, highs].into_iter().enumerate().take(halves) {
            for digit in 0..3 {
                digit_of_each(numbers, digit as u32)
                    .store(to.add((HEADER + PER_WORD * word + 2 * digit + half) * S::LANES));
            }
        }
    }
    (step + spoilt).store(to);
    sum.to_floats().store(to.add(S::LANES));
}

/// One digit of each of four numbers, as the bytes of a word.
#[inline(always)]
fn digit_of_each<S: Simd>(numbers: [S; 4], digit: u32) -> S {
    // A lower digit of 128 or more stands for a negative one, and so carries into this one.
    let carries = S::bits(0x8080 & ((1 << (8 * digit)) - 1));
    let mut word = S::zero();
    for (byte, number) in (0..).zip(numbers) {
        let digit = number.add_integers(carries).shift_right(8 * digit).and(S::bits(0xff));
        word = word.or(digit.shift_left(8 * byte));
    }
    word
}
