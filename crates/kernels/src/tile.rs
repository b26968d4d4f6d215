//! The product of two matrices on one thread, straight from their panels.
//!
//! The left operand is read as vectors and the right one is broadcast an element at a time. A
//! broadcast does not care which way its matrix lies, so one copy of a weight serves both `x · wᵀ`
//! and `dy · w`. Only a transposed left operand is copied, a cache's worth at a time.

use crate::Panels;
use crate::memory::BLOCK;
use crate::panels::transpose;
use crate::product::Product;
use crate::simd::{LINE, MAX_LANES, Simd, prefetch, vectorized};
use crate::upcoming::Upcoming;
use crate::weight::RUN;

/// The panels in a register tile.
pub const TILE_PANELS: usize = 3;

/// The most depth in one pass, with any lanes. A staged pass must fit a scratch block.
const DEPTH: usize = BLOCK;

/// The lines of upcoming weights to ask for with each tile: as many as a core has in flight.
const LINES_A_TILE: usize = 12;

/// The depth of each pass but the last. It does not depend on how a weight is kept, so nor do the bits.
pub(crate) fn pass_depth<S: Simd>(depth: usize) -> usize {
    // With few lanes, a tile's left operand stays in the first-level cache. With 16, that would take
    // passes so short that adding up their results costs more than reading the second level.
    let most = if S::LANES == 16 { DEPTH } else { 256 };
    depth.div_ceil(depth.div_ceil(most)).next_multiple_of(RUN)
}

/// Computes `product`, and fetches what is `upcoming`. Returns the sum of squares that it asks for, or 0.
pub(crate) unsafe fn multiply<S: Simd>(product: &Product, upcoming: &mut Upcoming) -> f64 {
    /// Room for one transposed strip of the left operand.
    #[repr(align(64))]
    struct Turned(#[expect(dead_code)] [f32; TILE_PANELS * MAX_LANES * (DEPTH + MAX_LANES)]);
    let mut turned = std::mem::MaybeUninit::<Turned>::uninit();
    let turned = turned.as_mut_ptr().cast::<f32>();

    let (depth, out) = (product.depth(), product.out);
    let pass = pass_depth::<S>(depth);
    let mut squares = 0.0;
    for start in (0..depth).step_by(pass) {
        let mut row = 0;
        while row < out.rows {
            // A tile of one panel has too few sums to hide their latency, so 4 is cut as 2 + 2.
            let panels = match (out.rows - row).div_ceil(S::LANES) {
                4 => 2,
                left => left.min(TILE_PANELS),
            };
            let end = out.rows.min(row + panels * S::LANES);
            let mut strip =
                product.block::<S>(row..end, 0..out.columns, start..depth.min(start + pass));
            if strip.transpose_a {
                let from = strip.a;
                let to = Panels {
                    data: turned,
                    rows: end - row,
                    columns: from.rows,
                    stride: pass * S::LANES,
                };
                vectorized!(S, transpose::<S>(from, to));
                (strip.a, strip.transpose_a) = (to, false);
            }
            squares += match (panels, strip.transpose_b) {
                (1, false) => sweep::<S, 1, false>(&strip, upcoming),
                (2, false) => sweep::<S, 2, false>(&strip, upcoming),
                (_, false) => sweep::<S, 3, false>(&strip, upcoming),
                (1, true) => sweep::<S, 1, true>(&strip, upcoming),
                (2, true) => sweep::<S, 2, true>(&strip, upcoming),
                (_, true) => sweep::<S, 3, true>(&strip, upcoming),
            };
            row = end;
        }
    }
    squares
}

/// Computes a product that is `PANELS` high, a tile at a time.
#[inline(never)]
unsafe fn sweep<S: Simd, const PANELS: usize, const TRANSPOSE_B: bool>(
    strip: &Product,
    upcoming: &mut Upcoming,
) -> f64 {
    vectorized!(S, {
        let (mut column, mut squares) = (0, 0.0);
        while column + S::TILE_COLUMNS <= strip.out.columns {
            upcoming.fetch(LINES_A_TILE);
            squares += tile::<S, PANELS, TRANSPOSE_B>(strip, column, S::TILE_COLUMNS);
            column += S::TILE_COLUMNS;
        }
        for column in column..strip.out.columns {
            squares += tile::<S, PANELS, TRANSPOSE_B>(strip, column, 1);
        }
        squares
    })
}

/// `width` is a constant at each call, so every loop over the tile unrolls into registers.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "the indices also make addresses")]
unsafe fn tile<S: Simd, const PANELS: usize, const TRANSPOSE_B: bool>(
    strip: &Product,
    first: usize,
    width: usize,
) -> f64 {
    let Product { a, b, out, .. } = *strip;
    let tile_floats = S::TILE_COLUMNS * S::LANES;
    // Where `b` starts, its step for each run of `LANES` in depth, and the tile to fetch ahead.
    let (mut right, step, ahead) = if TRANSPOSE_B {
        let share = first % S::LANES * S::LANES;
        (b.element::<S>(first, 0), S::LANES * S::LANES, b.stride + share)
    } else {
        (b.element::<S>(0, first), b.stride, 2 * tile_floats)
    };
    for panel in 0..PANELS {
        for line in (0..tile_floats).step_by(LINE) {
            prefetch(out.vector::<S>(panel, first + S::TILE_COLUMNS).wrapping_add(line));
        }
    }

    let mut sums = [[S::zero(); PANELS]; 8];
    let mut left = a.data;
    for _ in 0..a.columns / S::LANES {
        for line in (0..tile_floats).step_by(LINE) {
            prefetch(right.wrapping_add(ahead + line));
        }
        for k in 0..S::LANES {
            add_outer::<S, PANELS, TRANSPOSE_B>(&mut sums, width, left, a.stride, right, k);
        }
        left = left.wrapping_add(S::LANES * S::LANES);
        right = right.wrapping_add(step);
    }
    for k in 0..a.columns % S::LANES {
        add_outer::<S, PANELS, TRANSPOSE_B>(&mut sums, width, left, a.stride, right, k);
    }

    let factor = S::splat(strip.factor);
    let mut squares = S::zero();
    for panel in 0..PANELS {
        for column in 0..width {
            sums[column][panel] = match strip.addend {
                Some(addend) => {
                    sums[column][panel].mul_add(factor, addend.load(panel, first + column))
                }
                None => sums[column][panel] * factor,
            };
            out.store(panel, first + column, sums[column][panel]);
        }
    }
    if !strip.measure {
        return 0.0;
    }
    for panel in 0..PANELS {
        for column in 0..width {
            squares = sums[column][panel].mul_add(sums[column][panel], squares);
        }
    }
    squares.sum().into()
}

/// Adds the outer product of column `k` of the left operand and row `k` of the right one.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "the indices also make addresses")]
unsafe fn add_outer<S: Simd, const PANELS: usize, const TRANSPOSE_B: bool>(
    sums: &mut [[S; PANELS]; 8],
    width: usize,
    left: *const f32,
    left_stride: usize,
    right: *const f32,
    k: usize,
) {
    let mut vectors = [S::zero(); PANELS];
    for panel in 0..PANELS {
        vectors[panel] = S::load(left.add(panel * left_stride + k * S::LANES));
    }
    for column in 0..width {
        let offset = if TRANSPOSE_B { k * S::LANES + column } else { column * S::LANES + k };
        let scalar = S::splat(*right.add(offset));
        for panel in 0..PANELS {
            sums[column][panel] = vectors[panel].mul_add(scalar, sums[column][panel]).pinned();
        }
    }
}
