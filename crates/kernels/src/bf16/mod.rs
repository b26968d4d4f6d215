//! Products on the bf16 units of x86: AVX-512 BF16, and AMX.
//!
//! Both multiply pairs of neighbouring terms of a sum. `tiles` converts the operands to that form, in
//! scratch memory: all of a task's rows of the left one, and 32 columns of the right one at a time.
//! `units` multiplies 32 rows by those, while the next columns are fetched.

mod tiles;
mod units;

use std::arch::x86_64::__m512i;

pub(crate) use units::units;

use crate::memory::{PART, scratch_blocks};
use crate::product::{Product, ranges};
use crate::simd::x86::Avx512;
use crate::simd::{LINE, Simd, vectorized};
use crate::upcoming::Upcoming;
use crate::{Bf16Unit, Layout, Weight};

/// That of the matrices which these products take.
pub(crate) const LAYOUT: Layout = Layout { lanes: 16, is_column_major: false };

/// The rows and the columns of a square of the result, and the terms in one step of its sums.
const SIDE: usize = 32;
/// The most rows and depth that are converted at once, which stay in the second-level cache.
const ROWS: usize = 512;
const DEPTH: usize = 768;

/// 16 vectors of 16 pairs.
type Tile = [__m512i; 16];
/// One step's operand for a square.
type Step = [Tile; 2];
/// The sums of a square, by panel and column.
#[repr(align(64))]
struct Sums([[[f32; LINE]; SIDE]; 2]);

const _: () = assert!((ROWS + SIDE) * DEPTH / 2 <= 2 * PART);

/// Computes `product`. Returns the sum of squares that it asks for, or 0.
pub(crate) unsafe fn multiply(product: &Product<Weight>, unit: Bf16Unit) -> f64 {
    let (out, depth) = (product.out, product.depth());
    let pass = depth.div_ceil(depth.div_ceil(DEPTH)).next_multiple_of(SIDE);
    let parts = ranges(out.rows, ROWS).flat_map(|rows| {
        ranges(depth, pass)
            .map(move |depth| product.block::<Avx512>(rows.clone(), 0..out.columns, depth))
    });
    let _tiles = (unit == Bf16Unit::Amx).then(|| units::TilesInUse::new());
    parts.map(|part| multiply_part(&part, unit)).sum()
}

/// The product has at most [`ROWS`] and [`DEPTH`].
unsafe fn multiply_part(product: &Product<Weight>, unit: Bf16Unit) -> f64 {
    let (out, steps) = (product.out, product.depth().div_ceil(SIDE));
    let [converted, _, widened] = scratch_blocks();
    let (right, left) = (converted.cast::<Step>(), converted.cast::<Step>().add(steps));
    let strip = |columns| product.block::<Avx512>(0..out.rows, columns, 0..product.depth());
    let mut strips = ranges(out.columns, SIDE).map(strip).peekable();

    let mut upcoming = strips.peek().expect("a product has columns").b.upcoming::<Avx512>();
    tiles::left(product.a, product.transpose_a, left, &mut upcoming);
    let (mut sums, mut squares) = (Sums([[[0.0; LINE]; SIDE]; 2]), 0.0);
    while let Some(strip) = strips.next() {
        tiles::right(strip.b, strip.transpose_b, widened, right);
        upcoming = strips.peek().map_or_else(Upcoming::default, |next| next.b.upcoming::<Avx512>());
        let lines_a_step = upcoming.lines().div_ceil(steps * out.rows.div_ceil(SIDE));
        for (index, rows) in ranges(out.rows, SIDE).enumerate() {
            let square = strip.block::<Avx512>(rows, 0..strip.out.columns, 0..product.depth());
            // The sums go to memory that may be cold, such as a gradient.
            let mut results =
                Weight::Floats(square.addend.unwrap_or(square.out)).upcoming::<Avx512>();
            let result_lines = (2 * SIDE).div_ceil(steps);
            let between_steps = || {
                results.fetch(result_lines);
                upcoming.fetch(lines_a_step);
            };
            let operands = [left.add(index * steps), right]
                .map(|first| std::slice::from_raw_parts(first, steps));
            match unit {
                Bf16Unit::Amx => units::on_tiles(operands, &mut sums, between_steps),
                Bf16Unit::Avx512 => units::on_vectors(operands, &mut sums, between_steps),
                Bf16Unit::None => unreachable!("such a product is staged"),
            }
            squares += finish(&square, &sums);
        }
    }
    squares
}

/// Writes a square of the result.
unsafe fn finish(square: &Product<Weight>, sums: &Sums) -> f64 {
    let Product { addend, out, factor, measure, .. } = *square;
    vectorized!(Avx512, {
        let mut squares = [Avx512::zero(); 2];
        for (column, (first, second)) in
            sums.0[0].iter().zip(&sums.0[1]).enumerate().take(out.columns)
        {
            for (panel, sum) in [first, second].into_iter().enumerate().take(out.panels::<Avx512>())
            {
                let earlier = match addend {
                    Some(addend) => addend.load(panel, column),
                    None => Avx512::zero(),
                };
                let value = Avx512::load(sum.as_ptr()).mul_add(Avx512::splat(factor), earlier);
                out.store(panel, column, value);
                squares[panel] = value.mul_add(value, squares[panel]);
            }
        }
        if measure { (squares[0] + squares[1]).sum().into() } else { 0.0 }
    })
}
