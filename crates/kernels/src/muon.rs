//! Muon's step on a whole matrix: the Newton–Schulz iteration, in f32.

use anetrain_ir::Optimizer;

use crate::{Matrix, gemm, sum_of_squares};

/// Replaces a row-major update with Muon's: its singular vectors, with singular values that are nearly
/// equal. It runs on the current rayon pool.
pub fn orthogonalize(update: &mut [f32], [rows, columns]: [usize; 2]) {
    let norm = sum_of_squares(update).sqrt().max(Optimizer::SMALLEST_NORM);
    update.iter_mut().for_each(|x| *x = (f64::from(*x) / norm) as f32);

    // The Gram matrix is taken on the shorter side. It is symmetric, so a tall matrix takes it from the right.
    let (side, [a, b, c]) = (rows.min(columns), Optimizer::NEWTON_SCHULZ);
    let [mut gram, mut polynomial] = [(); 2].map(|()| vec![0.0; side * side]);
    let mut term = vec![0.0; update.len()];
    for _ in 0..Optimizer::NEWTON_SCHULZ_STEPS {
        let x = Matrix::new(update, rows, columns);
        let wide = if rows > columns { x.transposed() } else { x };
        gemm(wide, wide.transposed(), &mut gram, side);
        let square = Matrix::new(&gram, side, side);
        gemm(square, square, &mut polynomial, side);
        polynomial.iter_mut().zip(&gram).for_each(|(sum, gram)| *sum = c * *sum + b * gram);
        let polynomial = Matrix::new(&polynomial, side, side);
        let [left, right] = if rows > columns { [x, polynomial] } else { [polynomial, x] };
        gemm(left, right, &mut term, columns);
        update.iter_mut().zip(&term).for_each(|(x, term)| *x = a * *x + term);
    }
    let gain = Optimizer::muon_gain(rows, columns) as f32;
    update.iter_mut().for_each(|x| *x *= gain);
}
