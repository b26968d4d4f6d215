//! The sums of one square of a product, on either unit. Rust has no stable intrinsics for AMX.

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::transmute;
use std::sync::LazyLock;

use super::{SIDE, Step, Sums};
use crate::Bf16Unit;

/// The units that this process may use, the slower first.
pub(crate) fn units() -> [Option<Bf16Unit>; 2] {
    static MAY_USE_TILES: LazyLock<bool> = LazyLock::new(ask_for_tiles);
    let has_vectors =
        is_x86_feature_detected!("avx512bf16") && is_x86_feature_detected!("avx512bw");
    [
        has_vectors.then_some(Bf16Unit::Avx512),
        (has_vectors && *MAY_USE_TILES).then_some(Bf16Unit::Amx),
    ]
}

/// Linux saves the tiles of a process only once it has asked.
#[cfg(target_os = "linux")]
fn ask_for_tiles() -> bool {
    const AMX_BF16_AND_TILE: u32 = 1 << 22 | 1 << 24;
    const REQUEST_PERMISSION: libc::c_long = 0x1023;
    const TILE_DATA: libc::c_long = 18;
    // SAFETY: the call takes two numbers, and only changes what the kernel allows.
    __cpuid_count(7, 0).edx & AMX_BF16_AND_TILE == AMX_BF16_AND_TILE
        && unsafe { libc::syscall(libc::SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) } == 0
}

#[cfg(not(target_os = "linux"))]
fn ask_for_tiles() -> bool {
    false
}

/// While it lives, this thread has eight tiles of 16 rows of 64 bytes.
pub(super) struct TilesInUse(());

impl TilesInUse {
    pub(super) unsafe fn new() -> Self {
        #[repr(C, align(64))]
        struct Configuration {
            palette: u8,
            reserved: [u8; 15],
            row_bytes: [u16; 16],
            rows: [u8; 16],
        }
        let configuration = Configuration {
            palette: 1,
            reserved: [0; 15],
            row_bytes: std::array::from_fn(|tile| if tile < 8 { 64 } else { 0 }),
            rows: std::array::from_fn(|tile| if tile < 8 { 16 } else { 0 }),
        };
        asm!("ldtilecfg [{}]", in(reg) &raw const configuration, options(nostack, readonly, preserves_flags));
        Self(())
    }
}

impl Drop for TilesInUse {
    fn drop(&mut self) {
        // SAFETY: the processor has tiles, as they were configured.
        unsafe { asm!("tilerelease", options(nostack, nomem, preserves_flags)) };
    }
}

/// Needs [`TilesInUse`]. The compiler never uses the tiles, so they keep their values between statements.
#[inline(always)]
pub(super) unsafe fn on_tiles(
    [left, right]: [&[Step]; 2],
    sums: &mut Sums,
    mut between_steps: impl FnMut(),
) {
    asm!(
        "tilezero tmm0",
        "tilezero tmm1",
        "tilezero tmm2",
        "tilezero tmm3",
        options(nostack, nomem, preserves_flags)
    );
    for (left, right) in left.iter().zip(right) {
        // The left operand streams through, and must not push the right one out of the first-level cache.
        asm!(
            "tileloadd tmm4, [{right} + {row}]",
            "tileloaddt1 tmm6, [{left} + {row}]",
            "tdpbf16ps tmm0, tmm4, tmm6",
            "tileloadd tmm5, [{right} + {row} + 1024]",
            "tdpbf16ps tmm1, tmm5, tmm6",
            "tileloaddt1 tmm7, [{left} + {row} + 1024]",
            "tdpbf16ps tmm2, tmm4, tmm7",
            "tdpbf16ps tmm3, tmm5, tmm7",
            left = in(reg) left.as_ptr(),
            right = in(reg) right.as_ptr(),
            row = in(reg) 64usize,
            options(nostack, readonly, preserves_flags),
        );
        between_steps();
    }
    asm!(
        "tilestored [{sums} + {row}], tmm0",
        "tilestored [{sums} + {row} + 1024], tmm1",
        "tilestored [{sums} + {row} + 2048], tmm2",
        "tilestored [{sums} + {row} + 3072], tmm3",
        sums = in(reg) sums.0.as_mut_ptr(),
        row = in(reg) 64usize,
        options(nostack, preserves_flags),
    );
}

#[target_feature(enable = "avx512f,avx512bf16")]
pub(super) unsafe fn on_vectors(
    [left, right]: [&[Step]; 2],
    sums: &mut Sums,
    mut between_steps: impl FnMut(),
) {
    const COLUMNS: usize = 8;
    let pairs = |bits| transmute::<__m512i, __m512bh>(bits);
    for first in (0..SIDE).step_by(COLUMNS) {
        let mut totals = [[_mm512_setzero_ps(); 2]; COLUMNS];
        for (step, (left, right)) in left.iter().zip(right).enumerate() {
            let columns = right.as_flattened()[first..].as_ptr().cast::<i32>();
            for (pair, (&upper, &lower)) in left[0].iter().zip(&left[1]).enumerate() {
                for (column, totals) in totals.iter_mut().enumerate() {
                    let terms = pairs(_mm512_set1_epi32(*columns.add(16 * column + pair)));
                    totals[0] = _mm512_dpbf16_ps(totals[0], pairs(upper), terms);
                    totals[1] = _mm512_dpbf16_ps(totals[1], pairs(lower), terms);
                }
            }
            // Each step comes once for each few columns.
            if step % (SIDE / COLUMNS) == first / COLUMNS {
                between_steps();
            }
        }
        for (column, totals) in (first..).zip(totals) {
            _mm512_storeu_ps(sums.0[0][column].as_mut_ptr(), totals[0]);
            _mm512_storeu_ps(sums.0[1][column].as_mut_ptr(), totals[1]);
        }
    }
}
