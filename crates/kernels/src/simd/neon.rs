//! NEON with its dot products of bytes. A vector is two registers, so that a product's tile fills the 32 that there are.

#![expect(clippy::undocumented_unsafe_blocks, reason = "the parent module gives the one condition")]

use std::arch::aarch64::*;
use std::arch::asm;

use super::{Simd, lanewise, operators};

#[derive(Clone, Copy)]
pub struct Neon(float32x4_t, float32x4_t);

macro_rules! zip {
    ($intrinsic:expr, $($operand:expr),+) => {
        unsafe { Neon($intrinsic($($operand.0),+), $intrinsic($($operand.1),+)) }
    };
}

operators!([] Neon: vaddq_f32, vsubq_f32, vmulq_f32, vdivq_f32);

#[inline(always)]
unsafe fn and(a: float32x4_t, b: float32x4_t) -> float32x4_t {
    vreinterpretq_f32_u32(vandq_u32(vreinterpretq_u32_f32(a), vreinterpretq_u32_f32(b)))
}

#[inline(always)]
unsafe fn or(a: float32x4_t, b: float32x4_t) -> float32x4_t {
    vreinterpretq_f32_u32(vorrq_u32(vreinterpretq_u32_f32(a), vreinterpretq_u32_f32(b)))
}

#[inline(always)]
unsafe fn if_less(
    a: float32x4_t,
    b: float32x4_t,
    yes: float32x4_t,
    no: float32x4_t,
) -> float32x4_t {
    vbslq_f32(vcltq_f32(a, b), yes, no)
}

#[inline(always)]
unsafe fn shift(a: float32x4_t, left: i32) -> float32x4_t {
    vreinterpretq_f32_u32(vshlq_u32(vreinterpretq_u32_f32(a), vdupq_n_s32(left)))
}

#[inline(always)]
unsafe fn to_floats(a: float32x4_t) -> float32x4_t {
    vcvtq_f32_s32(vreinterpretq_s32_f32(a))
}

/// The eight f16 numbers of a register.
#[inline(always)]
unsafe fn widen_f16(halves: uint16x8_t) -> Neon {
    let (low, high);
    asm!(
        "fcvtl {low:v}.4s, {halves:v}.4h",
        "fcvtl2 {high:v}.4s, {halves:v}.8h",
        halves = in(vreg) halves,
        low = out(vreg) low,
        high = lateout(vreg) high,
        options(pure, nomem, nostack),
    );
    Neon(low, high)
}

/// Rust has no stable intrinsic for it.
#[inline]
#[target_feature(enable = "dotprod")]
unsafe fn add_dot(mut sums: float32x4_t, a: float32x4_t, b: float32x4_t) -> float32x4_t {
    asm!(
        "sdot {0:v}.4s, {1:v}.16b, {2:v}.16b",
        inout(vreg) sums,
        in(vreg) a,
        in(vreg) b,
        options(pure, nomem, nostack, preserves_flags),
    );
    sums
}

#[inline(always)]
unsafe fn to_integers(a: float32x4_t) -> float32x4_t {
    vreinterpretq_f32_s32(vcvtnq_s32_f32(a))
}

#[inline(always)]
unsafe fn add_integers(a: float32x4_t, b: float32x4_t) -> float32x4_t {
    vreinterpretq_f32_s32(vaddq_s32(vreinterpretq_s32_f32(a), vreinterpretq_s32_f32(b)))
}

impl Simd for Neon {
    const LANES: usize = 8;
    const TILE_COLUMNS: usize = 4;

    #[inline(always)]
    fn enter<R>(body: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "dotprod")]
        fn enabled<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        unsafe { enabled(body) }
    }

    #[inline(always)]
    fn splat(x: f32) -> Self {
        unsafe { Self(vdupq_n_f32(x), vdupq_n_f32(x)) }
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        Self(vld1q_f32(from), vld1q_f32(from.add(4)))
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        vst1q_f32(to, self.0);
        vst1q_f32(to.add(4), self.1);
    }

    #[inline(always)]
    unsafe fn transpose(from: *const f32, from_stride: usize, to: *mut f32, to_stride: usize) {
        for (row, column) in [(0, 0), (4, 0), (0, 4), (4, 4)] {
            let (from, to) =
                (from.add(row * from_stride + column), to.add(column * to_stride + row));
            let ac = vzipq_f32(vld1q_f32(from), vld1q_f32(from.add(2 * from_stride)));
            let bd =
                vzipq_f32(vld1q_f32(from.add(from_stride)), vld1q_f32(from.add(3 * from_stride)));
            let (low, high) = (vzipq_f32(ac.0, bd.0), vzipq_f32(ac.1, bd.1));
            for (index, vector) in [low.0, low.1, high.0, high.1].into_iter().enumerate() {
                vst1q_f32(to.add(index * to_stride), vector);
            }
        }
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        zip!(vfmaq_f32, addend, self, factor)
    }

    #[inline(always)]
    fn shift_left(self, bits: u32) -> Self {
        unsafe { Self(shift(self.0, bits as i32), shift(self.1, bits as i32)) }
    }

    #[inline(always)]
    fn shift_right(self, bits: u32) -> Self {
        unsafe { Self(shift(self.0, -(bits as i32)), shift(self.1, -(bits as i32))) }
    }

    #[inline(always)]
    fn widen_f16(self) -> [Self; 2] {
        unsafe {
            let (a, b) = (vreinterpretq_u16_f32(self.0), vreinterpretq_u16_f32(self.1));
            [widen_f16(vuzp1q_u16(a, b)), widen_f16(vuzp2q_u16(a, b))]
        }
    }

    #[inline(always)]
    fn add_byte_products<const VNNI: bool>(self, codes: Self, digits: Self) -> Self {
        zip!(add_dot, self, codes, digits)
    }

    lanewise! {
        fn max(other) = vmaxq_f32;
        fn min(other) = vminq_f32;
        fn sqrt() = vsqrtq_f32;
        fn and(other) = and;
        fn or(other) = or;
        fn if_less(other, then, otherwise) = if_less;
        fn to_floats() = to_floats;
        fn to_integers() = to_integers;
        fn add_integers(other) = add_integers;
    }
}
