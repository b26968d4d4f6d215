//! Products of panels through a BLAS, which needs each block copied to column-major order.

use crate::Panels;
use crate::memory::{BLOCK, scratch_blocks};
use crate::panels::{Strided, unpack};
use crate::simd::{Simd, vectorized};
use crate::tile::Product;

/// A product with a side shorter than this does not repay its copies.
#[cfg(target_os = "macos")]
pub const SMALLEST: usize = 32;

/// The signature of `accelerate::sgemm`.
type Sgemm = unsafe fn([usize; 3], Strided, Strided, Strided, bool) -> bool;

/// Computes `product`. Returns the sum of squares that it asks for, or 0.
pub unsafe fn multiply<S: Simd>(product: &Product, sgemm: Sgemm) -> f64 {
    let blocks = |length: usize| {
        (0..length).step_by(BLOCK).map(move |start| start..length.min(start + BLOCK))
    };
    let [left, right, sums] = scratch_blocks();
    let mut squares = 0.0;
    for rows in blocks(product.out.rows) {
        for columns in blocks(product.out.columns) {
            let part = |depth| product.block::<S>(rows.clone(), columns.clone(), depth);
            let height = rows.len().next_multiple_of(S::LANES);
            if height > rows.len() {
                sums.write_bytes(0, height * columns.len());
            }
            // `outᵀ = bᵀ · aᵀ` is row-major where `out` is column-major.
            let sums = Strided::row_major(sums, height);
            for depth in blocks(product.depth()) {
                let (shape, adds) = ([columns.len(), rows.len(), depth.len()], depth.start > 0);
                let Product { a, transpose_a, b, transpose_b, .. } = part(depth);
                let (a, b) =
                    (turned::<S>(a, transpose_a, left), turned::<S>(b, transpose_b, right));
                assert!(sgemm(shape, b, a, sums, adds), "BLAS takes any column-major block");
            }
            squares += finish::<S>(&part(0..product.depth()), sums);
        }
    }
    squares
}

/// Copies `matrix` to `room`, and returns the transpose of the operand that it stands for.
unsafe fn turned<S: Simd>(matrix: Panels, transposed: bool, room: *mut f32) -> Strided {
    let copy = Strided::row_major(room, matrix.rows.next_multiple_of(S::LANES)).transposed();
    unpack::<S>(matrix, copy);
    if transposed { copy } else { copy.transposed() }
}

/// Writes the product's result, given the transpose of `op(a) · op(b)`.
unsafe fn finish<S: Simd>(product: &Product, sums: Strided) -> f64 {
    vectorized!(S, {
        let (factor, mut total) = (S::splat(product.factor), 0.0);
        for panel in 0..product.out.panels::<S>() {
            let mut squares = S::zero();
            for column in 0..product.out.columns {
                let mut value = S::load(sums.at(column, panel * S::LANES).data) * factor;
                if let Some(addend) = product.addend {
                    value = value + addend.load(panel, column);
                }
                product.out.store(panel, column, value);
                squares = value.mul_add(value, squares);
            }
            total += f64::from(squares.sum());
        }
        if product.measure { total } else { 0.0 }
    })
}
