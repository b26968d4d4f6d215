//! Products of column-major matrices through a BLAS, which reads and writes them where they lie.

use crate::Panels;
use crate::panels::Strided;
use crate::product::Product;
use crate::simd::{Simd, vectorized};

/// Computes `product`. Returns the sum of squares that it asks for, or 0.
pub(crate) unsafe fn multiply<S: Simd>(product: &Product) -> f64 {
    let Product { a, transpose_a, b, transpose_b, factor, addend, out, measure } = *product;
    let (columns, height) = out.runs::<S>();
    // A transposed operand has nothing for the spare rows, which would else keep what was there.
    let rows = if transpose_a { out.rows } else { height };
    for column in 0..columns {
        let to = out.vector::<S>(0, column);
        match addend {
            Some(addend) if addend.data == out.data => break,
            Some(addend) => addend.vector::<S>(0, column).copy_to_nonoverlapping(to, height),
            None => to.add(rows).write_bytes(0, height - rows),
        }
    }
    // `outᵀ = bᵀ · aᵀ` is row-major where `out` is column-major.
    let turned = |matrix: Panels, transposed: bool| {
        let turned = Strided::row_major(matrix.data, matrix.stride);
        if transposed { turned.transposed() } else { turned }
    };
    let operands = [turned(b, transpose_b), turned(a, transpose_a), turned(out, false)];
    sgemm([columns, rows, product.depth()], factor, operands, addend.is_some());
    if measure { sum_of_squares::<S>(out) } else { 0.0 }
}

unsafe fn sum_of_squares<S: Simd>(matrix: Panels) -> f64 {
    vectorized!(S, {
        let mut total = 0.0;
        for column in 0..matrix.columns {
            let mut squares = S::zero();
            for panel in 0..matrix.panels::<S>() {
                let value = matrix.load::<S>(panel, column);
                squares = value.mul_add(value, squares);
            }
            total += f64::from(squares.sum());
        }
        total
    })
}

#[cfg(target_os = "macos")]
unsafe fn sgemm(shape: [usize; 3], factor: f32, operands: [Strided; 3], adds: bool) {
    // Every thread of the pool has a part of its own.
    crate::accelerate::set_threaded(false);
    let is_done = crate::accelerate::sgemm(shape, factor, operands, adds);
    assert!(is_done, "BLAS takes any column-major matrix");
}

/// Stands in for Accelerate in tests, and refuses the leading dimensions that a BLAS refuses.
#[cfg(not(target_os = "macos"))]
unsafe fn sgemm([m, n, k]: [usize; 3], factor: f32, [a, b, out]: [Strided; 3], adds: bool) {
    for (matrix, rows, columns) in [(a, m, k), (b, k, n), (out, m, n)] {
        assert!(matrix.leading_dimension(rows, columns).is_some());
    }
    for (row, column) in (0..m * n).map(|at| (at / n, at % n)) {
        let terms = (0..k).map(|i| *a.at(row, i).data * *b.at(i, column).data);
        let to = out.at(row, column).data;
        *to = factor * terms.sum::<f32>() + if adds { *to } else { 0.0 };
    }
}
