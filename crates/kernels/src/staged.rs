//! Products in f32 whose operands go through this thread's scratch memory first, a cache's worth at
//! a time: a packed weight to be widened, or both operands to be rounded to bf16.

use crate::memory::{BLOCK, scratch_blocks};
use crate::product::{Product, multiply_fetching, ranges};
use crate::simd::{Simd, vectorized};
use crate::tile::pass_depth;
use crate::upcoming::Upcoming;
use crate::{Panels, Weight};

/// Computes `product`, with its operands rounded if it `rounds`. Returns the sum of squares that it asks for, or 0.
pub(crate) unsafe fn multiply<S: Simd>(
    product: &Product<Weight>,
    rounds: bool,
    next: Option<&Product<Weight>>,
) -> f64 {
    let ([left, right, _], out) = (scratch_blocks(), product.out);
    let after_the_last = next.and_then(|next| parts::<S>(next).next());
    let (mut parts, mut squares) = (parts::<S>(product).peekable(), 0.0);
    while let Some(part) = parts.next() {
        let following = parts.peek().or(after_the_last.as_ref());
        let mut upcoming = following.map_or_else(Upcoming::default, |it| it.b.upcoming::<S>());
        let widened = part.b.widened::<S>(right);
        if !rounds {
            squares += multiply_fetching::<S>(&part.with_b(widened), &mut upcoming);
            continue;
        }
        let part = part.with_b(rounded::<S>(widened, right));
        for rows in ranges(out.rows, BLOCK) {
            let part = part.block::<S>(rows, 0..part.out.columns, 0..part.depth());
            squares += multiply_fetching::<S>(
                &Product { a: rounded::<S>(part.a, left), ..part },
                &mut upcoming,
            );
        }
    }
    squares
}

/// The products that each take one block of the weight.
fn parts<S: Simd>(product: &Product<Weight>) -> impl Iterator<Item = Product<Weight>> {
    // A BLAS is fastest on large squares. Processors with 16 lanes have the larger caches.
    let of_tiles = if S::LANES == 16 { 192 } else { 96 };
    let (out, width) = (product.out, if S::COLUMN_MAJOR { BLOCK } else { of_tiles });
    let passes = ranges(product.depth(), pass_depth::<S>(product.depth()));
    ranges(out.columns, width).flat_map(move |columns| {
        passes.clone().map(move |depth| product.block::<S>(0..out.rows, columns.clone(), depth))
    })
}

/// A copy in `room`, where `from` may already lie.
unsafe fn rounded<S: Simd>(from: Panels, room: *mut f32) -> Panels {
    let to = Panels::new(room, from.rows, from.columns, S::LAYOUT);
    vectorized!(S, {
        let (runs, floats) = from.runs::<S>();
        for run in 0..runs {
            for at in (0..floats).step_by(S::LANES) {
                let value = S::load(from.data.add(run * from.stride + at));
                value.round_to_bf16().store(to.data.add(run * to.stride + at));
            }
        }
    });
    to
}
