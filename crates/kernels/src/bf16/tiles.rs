//! Rounds operands to bf16, and pairs the neighbouring terms of each sum.
//!
//! In a tile of the left operand a vector has one pair of terms for 16 rows. In one of the right
//! operand it has 16 pairs for one column. Whatever lies outside a matrix is zero.

use std::arch::x86_64::*;
use std::mem::transmute;

use anetrain_ir::{Float, Storage};

use super::{SIDE, Step, Tile};
use crate::simd::x86::Avx512;
use crate::upcoming::Upcoming;
use crate::{Packed, Panels, Weight};

/// Writes the steps of each 32 rows of the operand, one such run after another.
#[target_feature(enable = "avx512f,avx512bw,avx512bf16")]
pub(super) unsafe fn left(a: Panels, is_transposed: bool, to: *mut Step, upcoming: &mut Upcoming) {
    let (rows, depth) = if is_transposed { (a.columns, a.rows) } else { (a.rows, a.columns) };
    let steps = depth.div_ceil(SIDE);
    for panel in 0..2 * rows.div_ceil(SIDE) {
        for step in 0..steps {
            (*to.add(panel / 2 * steps + step))[panel % 2] = match is_transposed {
                false => pair_columns(a, panel, step * SIDE),
                true => transposed(pair_rows(a, 2 * step, 16 * panel)),
            };
            upcoming.fetch(4);
        }
    }
}

/// Writes the steps of an operand of at most 32 columns. `room` holds that in f32.
#[target_feature(enable = "avx512f,avx512bw,avx512bf16")]
pub(super) unsafe fn right(b: Weight, is_transposed: bool, room: *mut f32, to: *mut Step) {
    let steps = b.shape()[usize::from(is_transposed)].div_ceil(SIDE);
    if let Weight::Packed(packed) = b
        && packed.storage == Storage::Float(Float::Bf16)
        && packed.rows.is_multiple_of(SIDE)
        && packed.columns.is_multiple_of(SIDE)
        && packed.token_rows::<Avx512>().next().is_none()
    {
        return right_from_bf16(packed, is_transposed, std::slice::from_raw_parts_mut(to, steps));
    }
    let b = b.widened::<Avx512>(room);
    for step in 0..steps {
        for half in 0..2 {
            (*to.add(step))[half] = match is_transposed {
                false => pair_rows(b, 2 * step, 16 * half),
                true => transposed(pair_columns(b, half, step * SIDE)),
            };
        }
    }
}

/// The words of a weight in bf16 are pairs of columns already.
#[target_feature(enable = "avx512f,avx512bw")]
unsafe fn right_from_bf16(b: Packed, is_transposed: bool, to: &mut [Step]) {
    let first_word = b.word_range().start;
    let tile =
        |panel: usize, word: usize| &*b.vector::<Avx512>(panel, first_word + word).cast::<Tile>();
    let evens = transmute::<[u16; 32], __m512i>(std::array::from_fn(|index| 2 * index as u16));
    let odds = _mm512_add_epi16(evens, _mm512_set1_epi16(1));
    for (step, to) in to.iter_mut().enumerate() {
        if is_transposed {
            to[0] = transposed(*tile(0, 16 * step));
            to[1] = transposed(*tile(1, 16 * step));
            continue;
        }
        let pairs = tile(2 * step, 0).iter().zip(tile(2 * step + 1, 0));
        for ((&upper, &lower), columns) in pairs.zip(to.as_flattened_mut().chunks_exact_mut(2)) {
            columns[0] = _mm512_permutex2var_epi16(upper, evens, lower);
            columns[1] = _mm512_permutex2var_epi16(upper, odds, lower);
        }
    }
}

/// The lanes of a panel that are rows of the matrix.
#[inline(always)]
fn lanes_within(matrix: Panels, panel: usize) -> __mmask16 {
    ((1u32 << matrix.rows.saturating_sub(16 * panel).min(16)) - 1) as __mmask16
}

/// A masked load touches no memory in the lanes that it leaves zero.
#[inline(always)]
unsafe fn load(matrix: Panels, lanes: __mmask16, panel: usize, column: usize) -> __m512 {
    let lanes = if column < matrix.columns { lanes } else { 0 };
    _mm512_maskz_loadu_ps(lanes, matrix.vector::<Avx512>(panel, column))
}

/// Rounds 32 floats, which keep their order.
#[inline(always)]
unsafe fn round(first: __m512, second: __m512) -> __m512i {
    transmute::<__m512bh, __m512i>(_mm512_cvtne2ps_pbh(second, first))
}

/// A vector for each two of 32 columns, with a pair for each row of one panel.
#[inline(always)]
unsafe fn pair_columns(matrix: Panels, panel: usize, first_column: usize) -> Tile {
    const INTERLEAVE: [u16; 32] = [
        0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23, 8, 24, 9, 25, 10, 26, 11, 27, 12,
        28, 13, 29, 14, 30, 15, 31,
    ];
    let order = transmute::<[u16; 32], __m512i>(INTERLEAVE);
    let (lanes, mut tile) = (lanes_within(matrix, panel), [_mm512_setzero_si512(); 16]);
    if lanes == __mmask16::MAX && first_column + SIDE <= matrix.columns {
        let columns = matrix.vector::<Avx512>(panel, first_column);
        for (index, pairs) in tile.iter_mut().enumerate() {
            let even = columns.add(32 * index);
            *pairs = _mm512_permutexvar_epi16(
                order,
                round(_mm512_loadu_ps(even), _mm512_loadu_ps(even.add(16))),
            );
        }
        return tile;
    }
    for (column, pairs) in (first_column..).step_by(2).zip(&mut tile) {
        let both =
            round(load(matrix, lanes, panel, column), load(matrix, lanes, panel, column + 1));
        *pairs = _mm512_permutexvar_epi16(order, both);
    }
    tile
}

/// A vector for each of 16 columns, with a pair for each two rows of two panels.
#[inline(always)]
unsafe fn pair_rows(matrix: Panels, first_panel: usize, first_column: usize) -> Tile {
    let (upper, lower) = (lanes_within(matrix, first_panel), lanes_within(matrix, first_panel + 1));
    let mut tile = [_mm512_setzero_si512(); 16];
    if lower == __mmask16::MAX && first_column + 16 <= matrix.columns {
        let columns = matrix.vector::<Avx512>(first_panel, first_column);
        for (index, pairs) in tile.iter_mut().enumerate() {
            let column = columns.add(16 * index);
            *pairs = round(_mm512_loadu_ps(column), _mm512_loadu_ps(column.add(matrix.stride)));
        }
        return tile;
    }
    for (column, pairs) in (first_column..).zip(&mut tile) {
        *pairs = round(
            load(matrix, upper, first_panel, column),
            load(matrix, lower, first_panel + 1, column),
        );
    }
    tile
}

/// Exchanges the vectors and the pairs of a tile.
#[inline(always)]
unsafe fn transposed(tile: Tile) -> Tile {
    // Each round takes two vectors a power of two apart, and swaps runs of that length between them.
    let (mut from, mut to) = (tile, tile);
    for first in (0..16).step_by(2) {
        to[first] = _mm512_unpacklo_epi32(from[first], from[first + 1]);
        to[first + 1] = _mm512_unpackhi_epi32(from[first], from[first + 1]);
    }
    for first in (0..16).step_by(4) {
        for offset in 0..2 {
            let (a, b) = (to[first + offset], to[first + offset + 2]);
            from[first + 2 * offset] = _mm512_unpacklo_epi64(a, b);
            from[first + 2 * offset + 1] = _mm512_unpackhi_epi64(a, b);
        }
    }
    for first in [0, 1, 2, 3, 8, 9, 10, 11] {
        to[first] = _mm512_shuffle_i32x4::<0x88>(from[first], from[first + 4]);
        to[first + 4] = _mm512_shuffle_i32x4::<0xdd>(from[first], from[first + 4]);
    }
    for first in 0..8 {
        from[first] = _mm512_shuffle_i32x4::<0x88>(to[first], to[first + 8]);
        from[first + 8] = _mm512_shuffle_i32x4::<0xdd>(to[first], to[first + 8]);
    }
    from
}
