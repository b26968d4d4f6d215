//! AVX2 with FMA and F16C, and AVX-512. Of the latter only the foundation and BW are detected and
//! used, so bitwise ops go through integers: their forms for floats belong to AVX-512DQ. VNNI is
//! written in assembly, so that the code around it need not be compiled a second time with that feature.

#![expect(clippy::undocumented_unsafe_blocks, reason = "the parent module gives the one condition")]

use std::arch::asm;
use std::arch::x86_64::*;

use super::{Simd, lanewise, operators};

#[derive(Clone, Copy)]
pub struct Avx2(__m256);

#[derive(Clone, Copy)]
pub struct Avx512(__m512);

macro_rules! zip {
    ($intrinsic:expr, $($operand:expr),+) => {
        Self(unsafe { $intrinsic($($operand.0),+) })
    };
}

operators!([] Avx2: _mm256_add_ps, _mm256_sub_ps, _mm256_mul_ps, _mm256_div_ps);
operators!([] Avx512: _mm512_add_ps, _mm512_sub_ps, _mm512_mul_ps, _mm512_div_ps);

impl Avx2 {
    #[inline(always)]
    fn integers(self) -> __m256i {
        unsafe { _mm256_castps_si256(self.0) }
    }
}

impl Simd for Avx2 {
    const LANES: usize = 8;
    const TILE_COLUMNS: usize = 4;

    fn has_vnni() -> bool {
        is_x86_feature_detected!("avxvnni")
    }

    #[inline(always)]
    fn enter<R>(body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enabled<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        unsafe { enabled(body) }
    }

    #[inline(always)]
    fn splat(x: f32) -> Self {
        Self(unsafe { _mm256_set1_ps(x) })
    }

    #[inline(always)]
    fn pinned(self) -> Self {
        #[inline]
        #[target_feature(enable = "avx")]
        unsafe fn pin(value: __m256) -> __m256 {
            asm!("/* {0} */", in(ymm_reg) value, options(nostack, preserves_flags));
            value
        }
        zip!(pin, self)
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        Self(_mm256_loadu_ps(from))
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        _mm256_storeu_ps(to, self.0);
    }

    #[inline(always)]
    unsafe fn transpose(from: *const f32, from_stride: usize, to: *mut f32, to_stride: usize) {
        // The loads put rows r and r + 4 side by side, which leaves two 4 × 4 transposes.
        for column in [0, 4] {
            let mut rows = [_mm256_setzero_ps(); 4];
            for (row, both) in rows.iter_mut().enumerate() {
                let low = from.add(row * from_stride + column);
                *both = _mm256_loadu2_m128(low.add(4 * from_stride), low);
            }
            let [a, b, c, d] = rows;
            let (ab_low, ab_high) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
            let (cd_low, cd_high) = (_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
            let to = to.add(column * to_stride);
            _mm256_storeu_ps(to, _mm256_shuffle_ps::<0x44>(ab_low, cd_low));
            _mm256_storeu_ps(to.add(to_stride), _mm256_shuffle_ps::<0xee>(ab_low, cd_low));
            _mm256_storeu_ps(to.add(2 * to_stride), _mm256_shuffle_ps::<0x44>(ab_high, cd_high));
            _mm256_storeu_ps(to.add(3 * to_stride), _mm256_shuffle_ps::<0xee>(ab_high, cd_high));
        }
    }

    lanewise! {
        fn mul_add(factor, addend) = _mm256_fmadd_ps;
        fn max(other) = _mm256_max_ps;
        fn min(other) = _mm256_min_ps;
        fn sqrt() = _mm256_sqrt_ps;
        fn and(other) = _mm256_and_ps;
        fn or(other) = _mm256_or_ps;
    }

    #[inline(always)]
    fn if_less(self, other: Self, then: Self, otherwise: Self) -> Self {
        let less = zip!(_mm256_cmp_ps::<_CMP_LT_OQ>, self, other);
        zip!(_mm256_blendv_ps, otherwise, then, less)
    }

    #[inline(always)]
    fn shift_left(self, bits: u32) -> Self {
        Self(unsafe {
            _mm256_castsi256_ps(_mm256_sllv_epi32(self.integers(), Self::bits(bits).integers()))
        })
    }

    #[inline(always)]
    fn shift_right(self, bits: u32) -> Self {
        Self(unsafe {
            _mm256_castsi256_ps(_mm256_srlv_epi32(self.integers(), Self::bits(bits).integers()))
        })
    }

    #[inline(always)]
    fn to_floats(self) -> Self {
        Self(unsafe { _mm256_cvtepi32_ps(self.integers()) })
    }

    #[inline(always)]
    fn widen_f16(self) -> [Self; 2] {
        unsafe {
            // Each half of the register gathers its low numbers and its high ones, and then they swap.
            let order = _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
            let sorted = _mm256_shuffle_epi8(self.integers(), _mm256_broadcastsi128_si256(order));
            let sorted = _mm256_permute4x64_epi64::<0b11_01_10_00>(sorted);
            let (low, high) =
                (_mm256_castsi256_si128(sorted), _mm256_extracti128_si256::<1>(sorted));
            [Self(_mm256_cvtph_ps(low)), Self(_mm256_cvtph_ps(high))]
        }
    }

    #[inline(always)]
    fn add_byte_products<const VNNI: bool>(self, codes: Self, digits: Self) -> Self {
        #[inline]
        #[target_feature(enable = "avx")]
        unsafe fn add_dot(mut sums: __m256, a: __m256, b: __m256) -> __m256 {
            asm!("{{vex}} vpdpbusd {}, {}, {}", inout(ymm_reg) sums, in(ymm_reg) a, in(ymm_reg) b, options(pure, nomem, nostack, preserves_flags));
            sums
        }
        if VNNI {
            return zip!(add_dot, self, codes, digits);
        }
        unsafe {
            let pairs = _mm256_maddubs_epi16(codes.integers(), digits.integers());
            let sums = _mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
            self.add_integers(Self(_mm256_castsi256_ps(sums)))
        }
    }

    #[inline(always)]
    fn to_integers(self) -> Self {
        Self(unsafe { _mm256_castsi256_ps(_mm256_cvtps_epi32(self.0)) })
    }

    #[inline(always)]
    fn add_integers(self, other: Self) -> Self {
        Self(unsafe { _mm256_castsi256_ps(_mm256_add_epi32(self.integers(), other.integers())) })
    }
}

impl Avx512 {
    #[inline(always)]
    fn integers(self) -> __m512i {
        unsafe { _mm512_castps_si512(self.0) }
    }
}

impl Simd for Avx512 {
    const LANES: usize = 16;
    const TILE_COLUMNS: usize = 8;

    fn has_vnni() -> bool {
        is_x86_feature_detected!("avx512vnni")
    }

    #[inline(always)]
    fn enter<R>(body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx2,fma,f16c")]
        fn enabled<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        unsafe { enabled(body) }
    }

    #[inline(always)]
    fn splat(x: f32) -> Self {
        Self(unsafe { _mm512_set1_ps(x) })
    }

    #[inline(always)]
    fn pinned(self) -> Self {
        #[inline]
        #[target_feature(enable = "avx512f")]
        unsafe fn pin(value: __m512) -> __m512 {
            asm!("/* {0} */", in(zmm_reg) value, options(nostack, preserves_flags));
            value
        }
        zip!(pin, self)
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        Self(_mm512_loadu_ps(from))
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        _mm512_storeu_ps(to, self.0);
    }

    #[inline(always)]
    unsafe fn transpose(from: *const f32, from_stride: usize, to: *mut f32, to_stride: usize) {
        for (row, column) in [(0, 0), (8, 0), (0, 8), (8, 8)] {
            let from = from.add(row * from_stride + column);
            Avx2::transpose(from, from_stride, to.add(column * to_stride + row), to_stride);
        }
    }

    lanewise! {
        fn mul_add(factor, addend) = _mm512_fmadd_ps;
        fn max(other) = _mm512_max_ps;
        fn min(other) = _mm512_min_ps;
        fn sqrt() = _mm512_sqrt_ps;
    }

    #[inline(always)]
    fn and(self, other: Self) -> Self {
        Self(unsafe { _mm512_castsi512_ps(_mm512_and_si512(self.integers(), other.integers())) })
    }

    #[inline(always)]
    fn or(self, other: Self) -> Self {
        Self(unsafe { _mm512_castsi512_ps(_mm512_or_si512(self.integers(), other.integers())) })
    }

    #[inline(always)]
    fn if_less(self, other: Self, then: Self, otherwise: Self) -> Self {
        let less = unsafe { _mm512_cmp_ps_mask::<_CMP_LT_OQ>(self.0, other.0) };
        Self(unsafe { _mm512_mask_blend_ps(less, otherwise.0, then.0) })
    }

    #[inline(always)]
    fn shift_left(self, bits: u32) -> Self {
        Self(unsafe {
            _mm512_castsi512_ps(_mm512_sllv_epi32(self.integers(), Self::bits(bits).integers()))
        })
    }

    #[inline(always)]
    fn shift_right(self, bits: u32) -> Self {
        Self(unsafe {
            _mm512_castsi512_ps(_mm512_srlv_epi32(self.integers(), Self::bits(bits).integers()))
        })
    }

    #[inline(always)]
    fn to_floats(self) -> Self {
        Self(unsafe { _mm512_cvtepi32_ps(self.integers()) })
    }

    #[inline(always)]
    fn widen_f16(self) -> [Self; 2] {
        unsafe {
            let low = _mm512_cvtepi32_epi16(self.integers());
            let high = _mm512_cvtepi32_epi16(self.shift_right(16).integers());
            [Self(_mm512_cvtph_ps(low)), Self(_mm512_cvtph_ps(high))]
        }
    }

    #[inline(always)]
    fn add_byte_products<const VNNI: bool>(self, codes: Self, digits: Self) -> Self {
        #[inline]
        #[target_feature(enable = "avx512f")]
        unsafe fn add_dot(mut sums: __m512, a: __m512, b: __m512) -> __m512 {
            asm!("vpdpbusd {}, {}, {}", inout(zmm_reg) sums, in(zmm_reg) a, in(zmm_reg) b, options(pure, nomem, nostack, preserves_flags));
            sums
        }
        if VNNI {
            return zip!(add_dot, self, codes, digits);
        }
        unsafe {
            let pairs = _mm512_maddubs_epi16(codes.integers(), digits.integers());
            let sums = _mm512_madd_epi16(pairs, _mm512_set1_epi16(1));
            self.add_integers(Self(_mm512_castsi512_ps(sums)))
        }
    }

    #[inline(always)]
    fn to_integers(self) -> Self {
        Self(unsafe { _mm512_castsi512_ps(_mm512_cvtps_epi32(self.0)) })
    }

    #[inline(always)]
    fn add_integers(self, other: Self) -> Self {
        Self(unsafe { _mm512_castsi512_ps(_mm512_add_epi32(self.integers(), other.integers())) })
    }
}
