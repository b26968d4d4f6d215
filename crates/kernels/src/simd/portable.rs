//! Lanes in plain Rust: four for processors with none of the other instruction sets, and more
//! to test AVX-512's shapes and a Mac's layout on any processor.

use half::f16;

use super::{Simd, lanewise, operators};

#[derive(Clone, Copy)]
pub struct Portable<const LANES: usize, const COLUMN_MAJOR: bool = false>([f32; LANES]);

macro_rules! zip {
    ($function:expr, $($operand:expr),+) => {
        Portable(std::array::from_fn(|lane| $function($($operand.0[lane]),+)))
    };
}

operators!([const LANES: usize, const COLUMN_MAJOR: bool] Portable<LANES, COLUMN_MAJOR>: f32::add, f32::sub, f32::mul, f32::div);

impl<const LANES: usize, const COLUMN_MAJOR: bool> Simd for Portable<LANES, COLUMN_MAJOR> {
    const LANES: usize = LANES;
    const COLUMN_MAJOR: bool = COLUMN_MAJOR;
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

    #[inline(always)]
    fn shift_left(self, bits: u32) -> Self {
        zip!(|a: f32| f32::from_bits(a.to_bits() << bits), self)
    }

    #[inline(always)]
    fn shift_right(self, bits: u32) -> Self {
        zip!(|a: f32| f32::from_bits(a.to_bits() >> bits), self)
    }

    #[inline(always)]
    fn widen_f16(self) -> [Self; 2] {
        let low = |a: f32| f16::from_bits(a.to_bits() as u16).to_f32();
        [zip!(low, self), zip!(low, self.shift_right(16))]
    }

    #[inline(always)]
    fn add_byte_products<const VNNI: bool>(self, codes: Self, digits: Self) -> Self {
        let dot = |codes: f32, digits: f32| {
            let pairs = codes.to_le_bytes().into_iter().zip(digits.to_le_bytes());
            let products = pairs.map(|(code, digit)| i32::from(code) * i32::from(digit as i8));
            f32::from_bits(products.sum::<i32>() as u32)
        };
        self.add_integers(zip!(dot, codes, digits))
    }

    lanewise! {
        fn sqrt() = f32::sqrt;
        fn and(other) = |a: f32, b: f32| f32::from_bits(a.to_bits() & b.to_bits());
        fn or(other) = |a: f32, b: f32| f32::from_bits(a.to_bits() | b.to_bits());
        fn if_less(other, then, otherwise) = |a: f32, b: f32, then, otherwise| if a < b { then } else { otherwise };
        fn to_floats() = |a: f32| a.to_bits() as i32 as f32;
        fn to_integers() = |a: f32| f32::from_bits(a.round_ties_even() as i32 as u32);
        fn add_integers(other) = |a: f32, b: f32| f32::from_bits(a.to_bits().wrapping_add(b.to_bits()));
    }
}
