//! One vector type for each instruction set, so that a kernel is written once.
//!
//! Only [`with_isa`] names these types, and an [`Isa`] exists only once the processor is known to
//! support it. That is the safety condition of every intrinsic in this module.

use std::ops::{Add, Div, Mul, Sub};

use crate::panels::Layout;

#[cfg(target_arch = "aarch64")]
pub mod neon;
pub mod portable;
#[cfg(target_arch = "x86_64")]
pub mod x86;

/// The most lanes in any vector.
pub const MAX_LANES: usize = 16;

/// The floats in a cache line.
pub const LINE: usize = 16;

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isa {
    Portable,
    /// Lets tests use AVX-512's shapes on any processor. Only a test build has code for it.
    PortableWide,
    /// Likewise for a Mac's column-major matrices.
    PortableColumns,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "aarch64")]
    Neon,
}

/// Evaluates `$body` with `$S` standing for the vector type of `$isa`.
#[macro_export]
macro_rules! with_isa {
    ($isa:expr, $S:ident => $body:expr) => {
        match $isa {
            $crate::simd::Isa::Portable => {
                type $S = $crate::simd::portable::Portable<4>;
                $body
            }
            #[cfg(not(test))]
            $crate::simd::Isa::PortableWide | $crate::simd::Isa::PortableColumns => {
                unreachable!("only tests choose it")
            }
            #[cfg(test)]
            $crate::simd::Isa::PortableColumns => {
                type $S = $crate::simd::portable::Portable<8, true>;
                $body
            }
            #[cfg(test)]
            $crate::simd::Isa::PortableWide => {
                type $S = $crate::simd::portable::Portable<16>;
                $body
            }
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Isa::Avx2 => {
                type $S = $crate::simd::x86::Avx2;
                $body
            }
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Isa::Avx512 => {
                type $S = $crate::simd::x86::Avx512;
                $body
            }
            #[cfg(target_arch = "aarch64")]
            $crate::simd::Isa::Neon => {
                type $S = $crate::simd::neon::Neon;
                $body
            }
        }
    };
}
pub use with_isa;

/// Compiles `$body` with the instructions of `$S` enabled. Whatever it calls on vectors must be
/// `#[inline(always)]`, and no closure, or each intrinsic becomes a function call.
#[macro_export]
macro_rules! vectorized {
    ($S:ty, $body:expr) => {
        <$S as $crate::simd::Simd>::enter(
            #[inline(always)]
            move || $body,
        )
    };
}
pub use vectorized;

impl Isa {
    /// Every instruction set of this processor, the fastest last.
    #[inline]
    pub fn available() -> impl Iterator<Item = Isa> {
        #[cfg(target_arch = "x86_64")]
        let vector = {
            use std::arch::is_x86_feature_detected as has;
            let avx2 = has!("avx2") && has!("fma") && has!("f16c");
            let avx512 = avx2 && has!("avx512f") && has!("avx512bw");
            [avx2.then_some(Isa::Avx2), avx512.then_some(Isa::Avx512)]
        };
        #[cfg(target_arch = "aarch64")]
        let vector = [std::arch::is_aarch64_feature_detected!("dotprod").then_some(Isa::Neon)];
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        let vector = [None];
        let stand_ins = [Isa::PortableWide, Isa::PortableColumns];
        let stand_ins = stand_ins.into_iter().filter(|_| cfg!(target_arch = "x86_64"));
        stand_ins.chain([Isa::Portable]).chain(vector.into_iter().flatten())
    }

    #[inline]
    pub fn best() -> Isa {
        Self::available().last().unwrap_or(Isa::Portable)
    }

    pub fn layout(self) -> Layout {
        match self {
            Isa::PortableWide => portable::Portable::<16>::LAYOUT,
            Isa::PortableColumns => portable::Portable::<8, true>::LAYOUT,
            _ => with_isa!(self, S => S::LAYOUT),
        }
    }
}

/// A vector of f32 lanes.
pub trait Simd:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self> + 'static
{
    /// A power of two, at most [`MAX_LANES`].
    const LANES: usize;
    /// The columns of a product's register tile: a divisor of `LANES`, at most 8. Three vectors
    /// for each, three operands and one broadcast must fit in the registers.
    const TILE_COLUMNS: usize;
    /// On a Mac, where products belong to Accelerate, matrices lie as that reads them.
    const COLUMN_MAJOR: bool = cfg!(target_os = "macos");
    const LAYOUT: Layout = Layout { lanes: Self::LANES, is_column_major: Self::COLUMN_MAJOR };

    /// See [`vectorized`].
    fn enter<R>(body: impl FnOnce() -> R) -> R;

    fn splat(x: f32) -> Self;

    /// # Safety
    /// `LANES` floats must be readable. They need not be aligned.
    unsafe fn load(from: *const f32) -> Self;

    /// # Safety
    /// `LANES` floats must be writable. They need not be aligned.
    unsafe fn store(self, to: *mut f32);

    /// Transposes a square of `LANES` rows.
    ///
    /// # Safety
    /// Every row must be valid for [`Simd::load`] or [`Simd::store`], and the squares disjoint.
    unsafe fn transpose(from: *const f32, from_stride: usize, to: *mut f32, to_stride: usize);

    /// `self · factor + addend`.
    fn mul_add(self, factor: Self, addend: Self) -> Self;

    /// A NaN in `other` gives NaN.
    fn max(self, other: Self) -> Self;

    /// A NaN in `other` gives NaN.
    fn min(self, other: Self) -> Self;

    fn sqrt(self) -> Self;

    fn and(self, other: Self) -> Self;

    fn or(self, other: Self) -> Self;

    /// `then` where `self < other`, and `otherwise` elsewhere, NaN included.
    fn if_less(self, other: Self, then: Self, otherwise: Self) -> Self;

    /// Shifts each lane's bits, by less than 32.
    fn shift_left(self, bits: u32) -> Self;

    /// Likewise, and zeros come in.
    fn shift_right(self, bits: u32) -> Self;

    /// The bits of the nearest `i32`, with ties to even. Past that range the result is unspecified.
    fn to_integers(self) -> Self;

    /// The values of lanes that hold the bits of an `i32`.
    fn to_floats(self) -> Self;

    /// Adds lanes that hold the bits of integers, wrapping around.
    fn add_integers(self, other: Self) -> Self;

    /// The two f16 numbers in each lane, the low one first.
    fn widen_f16(self) -> [Self; 2];

    /// Adds four products to the `i32` in each lane: those of its unsigned bytes in `codes` with its
    /// signed ones in `digits`. The codes are under 16, unless `VNNI` is set, which needs [`Simd::has_vnni`].
    fn add_byte_products<const VNNI: bool>(self, codes: Self, digits: Self) -> Self;

    /// Whether this processor has x86's instruction for that.
    fn has_vnni() -> bool {
        false
    }

    /// The two bf16 numbers in each lane, the low one first.
    #[inline(always)]
    fn widen_bf16(self) -> [Self; 2] {
        [self.shift_left(16), self.and(Self::bits(0xffff_0000))]
    }

    /// The nearest bf16 number, with ties to even.
    #[inline(always)]
    fn round_to_bf16(self) -> Self {
        let is_odd = self.shift_right(16).and(Self::bits(1));
        self.add_integers(Self::bits(0x7fff)).add_integers(is_odd).and(Self::bits(0xffff_0000))
    }

    /// Has the compiler finish this value before any later load. Left to itself, it starts loads
    /// early, runs out of registers in a product's tile, and halves the speed.
    #[inline(always)]
    fn pinned(self) -> Self {
        self
    }

    #[inline(always)]
    fn zero() -> Self {
        Self::splat(0.0)
    }

    #[inline(always)]
    fn bits(bits: u32) -> Self {
        Self::splat(f32::from_bits(bits))
    }

    /// The lanes, followed by zeros.
    #[inline(always)]
    fn to_array(self) -> [f32; MAX_LANES] {
        let mut lanes = [0.0; MAX_LANES];
        // SAFETY: the array holds the widest vector.
        unsafe { self.store(lanes.as_mut_ptr()) };
        lanes
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        let (mut lanes, mut width) = (self.to_array(), Self::LANES / 2);
        while width > 0 {
            for lane in 0..width {
                lanes[lane] += lanes[lane + width];
            }
            width /= 2;
        }
        lanes[0]
    }

    /// `eˣ` within 3 ULP, with `x` clamped to the range of normal results. NaN stays NaN.
    #[inline(always)]
    fn exp(self) -> Self {
        // Adding 1.5 · 2²³ rounds to an integer and leaves it in the low bits; 127 is the bias.
        let rounder = Self::splat(12_582_912.0 + 127.0);
        let x = Self::splat(88.0).min(Self::splat(-87.0).max(self));
        let biased = x.mul_add(Self::splat(std::f32::consts::LOG2_E), rounder);
        let power = biased - rounder;
        // ln 2 in two parts, the first short enough for an exact product.
        let rest = power.mul_add(Self::splat(-355.0 / 512.0), x);
        let rest = power.mul_add(Self::splat(2.121_944_4e-4), rest);
        // Taylor's series, whose first omitted term is under 2⁻²⁷ for |rest| ≤ ln 2 / 2.
        let mut series = Self::splat(1.0 / 5040.0);
        for coefficient in [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
            series = series.mul_add(rest, Self::splat(coefficient));
        }
        series * biased.shift_left(f32::MANTISSA_DIGITS - 1)
    }

    /// `eˣ` for a score less the largest score. Below e⁻⁵⁰ it is 0: such terms are lost to
    /// rounding anyway, and their products would be subnormal, which is slow on Intel's cores.
    #[inline(always)]
    fn softmax_term(self) -> Self {
        self.if_less(Self::splat(-50.0), Self::zero(), Self::splat(-50.0).max(self).exp())
    }
}

/// Asks for a cache line. The address need not be valid.
#[inline(always)]
pub fn prefetch(address: *const f32) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{0}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}

/// Likewise for a line that is needed later, and should stay out of the first-level cache till then.
#[inline(always)]
pub fn prefetch_far(address: *const f32) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{0}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}

/// Implements `+`, `-`, `*` and `/` through the module's `zip!`, with one function for each.
macro_rules! operators {
    ($generics:tt $vector:ty: $add:expr, $sub:expr, $mul:expr, $div:expr) => {
        $crate::simd::operators!(@one $generics $vector, Add, add, $add);
        $crate::simd::operators!(@one $generics $vector, Sub, sub, $sub);
        $crate::simd::operators!(@one $generics $vector, Mul, mul, $mul);
        $crate::simd::operators!(@one $generics $vector, Div, div, $div);
    };
    (@one [$($generics:tt)*] $vector:ty, $operator:ident, $method:ident, $function:expr) => {
        impl<$($generics)*> std::ops::$operator for $vector {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                zip!($function, self, other)
            }
        }
    };
}
use operators;

/// Implements methods that apply one function through the module's `zip!`.
macro_rules! lanewise {
    ($(fn $method:ident($($operand:ident),*) = $function:expr;)*) => {$(
        #[inline(always)]
        fn $method(self, $($operand: Self),*) -> Self {
            zip!($function, self $(, $operand)*)
        }
    )*};
}
use lanewise;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_is_within_three_ulp_and_keeps_nan() {
        for isa in Isa::available() {
            let exp = |x: f32| with_isa!(isa, S => vectorized!(S, S::splat(x).exp().to_array()[0]));
            for x in (-8690..8790).map(|step| step as f32 * 0.010_003) {
                let error = (f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs();
                assert!(error < 1.5 * f64::from(f32::EPSILON), "{isa:?} at {x}: {error}");
            }
            assert!(exp(f32::NAN).is_nan());
        }
    }

    #[test]
    fn byte_products_are_the_same_with_vnni_and_without() {
        fn sums<S: Simd, const VNNI: bool>() -> i32 {
            let codes = S::bits(0x0f01_020f);
            let digits = S::bits(0x80ff_037f);
            vectorized!(
                S,
                S::bits(7).add_byte_products::<VNNI>(codes, digits).to_array()[0].to_bits() as i32
            )
        }
        let expected = 7 - 15 * 128 + 15 * 127 + 2 * 3 - 1;
        for isa in Isa::available() {
            with_isa!(isa, S => {
                assert_eq!(sums::<S, false>(), expected);
                assert!(!S::has_vnni() || sums::<S, true>() == expected);
            });
        }
    }
}
