//! Lanes in plain Rust: four for processors with none of the other instruction sets, and sixteen
//! to test the shapes that AVX-512 uses on any processor.

use super::{Simd, lanewise, operators};

#[derive(Clone, Copy)]
pub struct Portable<const LANES: usize>([f32; LANES]);

macro_rules! zip {
    ($function:expr, $($operand:expr),+) => {
        Portable(std::array::from_fn(|lane| $function($($operand.0[lane]),+)))
    };
}

operators!([const LANES: usize] Portable<LANES>: f32::add, f32::sub, f32::mul, f32::div);

impl<const LANES: usize> Simd for Portable<LANES> {
    const LANES: usize = LANES;
    const TILE_COLUMNS: usize = if LANES == 16 { 8 } else { 4 };

    fn enter<R>(body: impl FnOnce() -> R) -> R {
        body()
    }

    #[inline(always)]
    fn splat(x: f32) -> Self {
        Self([x; LANES])
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        Self(from.cast::<[f32; LANES]>().read())
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        to.cast::<[f32; LANES]>().write(self.0);
    }

    #[inline(always)]
    unsafe fn transpose(from: *const f32, from_stride: usize, to: *mut f32, to_stride: usize) {
        for row in 0..LANES {
            for column in 0..LANES {
                *to.add(column * to_stride + row) = *from.add(row * from_stride + column);
            }
        }
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        self * factor + addend
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        other.if_less(self, self, other)
    }

    #[inline(always)]
    fn min(self, other: Self) -> Self {
        self.if_less(other, self, other)
    }

    lanewise! {
        fn sqrt() = f32::sqrt;
        fn and(other) = |a: f32, b: f32| f32::from_bits(a.to_bits() & b.to_bits());
        fn or(other) = |a: f32, b: f32| f32::from_bits(a.to_bits() | b.to_bits());
        fn if_less(other, then, otherwise) = |a: f32, b: f32, then, otherwise| if a < b { then } else { otherwise };
        fn shift_to_exponent() = |a: f32| f32::from_bits(a.to_bits() << 23);
        fn to_integers() = |a: f32| f32::from_bits(a.round_ties_even() as i32 as u32);
        fn add_integers(other) = |a: f32, b: f32| f32::from_bits(a.to_bits().wrapping_add(b.to_bits()));
    }
}
