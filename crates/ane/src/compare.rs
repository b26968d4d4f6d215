//! How far the engine's results are from the CPU's.

use anetrain_kernels::sum_of_squares;

/// The norm of the difference over the norm of `expected`. It is infinite if either has a NaN.
pub fn relative_error(actual: &[f32], expected: &[f32]) -> f64 {
    let differences: Vec<f32> = actual.iter().zip(expected).map(|(a, b)| a - b).collect();
    ratio(sum_of_squares(&differences), sum_of_squares(expected))
}

/// The median of the tokens' own relative errors, for activations that lie channel first. One
/// outlying token can make up nearly all of a norm, and would hide the others' errors.
pub fn typical_token_error(actual: &[f32], expected: &[f32], tokens: usize) -> f64 {
    let mut squares = vec![[0.0; 2]; tokens];
    for (actual, expected) in actual.chunks(tokens).zip(expected.chunks(tokens)) {
        for ([difference, size], (&a, &b)) in squares.iter_mut().zip(actual.iter().zip(expected)) {
            *difference += f64::from(a - b).powi(2);
            *size += f64::from(b).powi(2);
        }
    }
    squares.retain(|&[_, size]| size > 0.0);
    let mut errors: Vec<f64> =
        squares.iter().map(|&[difference, size]| ratio(difference, size)).collect();
    errors.sort_by(f64::total_cmp);
    errors.get(errors.len() / 2).copied().unwrap_or(0.0)
}

fn ratio(difference: f64, size: f64) -> f64 {
    let error = if difference == 0.0 { 0.0 } else { (difference / size).sqrt() };
    if error.is_nan() { f64::INFINITY } else { error }
}
