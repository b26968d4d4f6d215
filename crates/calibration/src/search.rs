//! Finds the activation scale that disturbs the results of its linears least.
//!
//! Errors in different channels are taken as independent. An error `e` in channel `c` then adds
//! `e² · |column c|²` to a result's squared error, and no product need be repeated for a candidate.

use anetrain_ir::int8::scale_for;
use rayon::prelude::*;

/// The candidates clip at the peak, and then at each step of √2 below it.
const CANDIDATES: usize = 12;

/// A linear that reads the activation.
pub(crate) struct Reader<'a> {
    weight: &'a [f32],
    result: &'a [f32],
    /// The weight's scale. It clips nothing, since a model leans hardest on its largest weights.
    pub scale: f32,
}

impl<'a> Reader<'a> {
    pub fn new(weight: &'a [f32], result: &'a [f32]) -> Self {
        Self { weight, result, scale: scale_for(peak(weight)) }
    }
}

/// The scale for `x`, which has `width` channels, and the relative error of the results with it.
pub(crate) fn best_scale(x: &[f32], width: usize, readers: &[Reader<'_>]) -> (f32, f32) {
    let tokens = x.len() / width;
    let (mut columns, mut results) = (vec![0.0; width], vec![f32::MIN_POSITIVE; tokens]);
    // What rounding the weights adds to a token's squared error, for each unit of `|x|²`.
    let mut weight_noise = 0.0;
    for reader in readers {
        for row in reader.weight.chunks(width) {
            columns.iter_mut().zip(row).for_each(|(sum, weight)| *sum += weight * weight);
        }
        let rows = reader.weight.len() / width;
        results.iter_mut().zip(reader.result.chunks(rows)).for_each(|(sum, y)| *sum += squares(y));
        weight_noise += rows as f32 * reader.scale * reader.scale / 12.0;
    }
    let mean_over_tokens = |error: &dyn Fn(&[f32]) -> f32| {
        let relative = x.chunks(width).zip(&results).map(|(x, result)| error(x) / result);
        relative.sum::<f32>() / tokens as f32
    };
    let peak = peak(x);
    let candidate = |step: usize| {
        let scale = scale_for(peak * (-0.5 * step as f32).exp2());
        (scale, mean_over_tokens(&|x| rounding_error(x, &columns, scale)))
    };
    let tried: Vec<(f32, f32)> = (0..CANDIDATES).into_par_iter().map(candidate).collect();
    let (scale, error) = tried.into_iter().min_by(|a, b| a.1.total_cmp(&b.1)).expect("a candidate");
    (scale, (error + mean_over_tokens(&|x| weight_noise * squares(x))).sqrt())
}

/// Sums in lanes, which lets the loop run as vector code.
fn rounding_error(x: &[f32], columns: &[f32], scale: f32) -> f32 {
    // Adding and subtracting this rounds to a whole number.
    const ROUNDER: f32 = 12_582_912.0;
    let (inverse, mut lanes) = (scale.recip(), [0.0; 16]);
    for (x, columns) in x.chunks(16).zip(columns.chunks(16)) {
        for ((lane, x), column) in lanes.iter_mut().zip(x).zip(columns) {
            let error = x - ((x * inverse).clamp(-128.0, 127.0) + ROUNDER - ROUNDER) * scale;
            *lane += error * error * column;
        }
    }
    lanes.iter().sum()
}

fn squares(values: &[f32]) -> f32 {
    values.iter().map(|value| value * value).sum()
}

fn peak(values: &[f32]) -> f32 {
    f32::from_bits(values.iter().map(|value| value.abs().to_bits()).max().unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use anetrain_ir::int8::fake_quantize;

    use super::*;

    const WIDTH: usize = 48;

    fn noise(count: usize, seed: f32) -> Vec<f32> {
        (0..count).map(|i| ((i as f32 + seed).sin() * 4375.85).fract()).collect()
    }

    fn linear(x: &[f32], weight: &[f32]) -> Vec<f32> {
        let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
        x.chunks(WIDTH).flat_map(|x| weight.chunks(WIDTH).map(move |row| dot(x, row))).collect()
    }

    #[test]
    fn the_estimated_error_is_the_error_of_really_rounding() {
        let (x, weight) = (noise(64 * WIDTH, 0.3), noise(WIDTH * WIDTH, 0.7));
        let exact = linear(&x, &weight);
        let reader = Reader::new(&weight, &exact);
        let round = |values: &[f32], scale| -> Vec<f32> {
            values.iter().map(|&value| fake_quantize(value, scale)).collect()
        };
        let rounded_weight = round(&weight, reader.scale);
        let (scale, estimate) = best_scale(&x, WIDTH, &[reader]);

        let rounded = linear(&round(&x, scale), &rounded_weight);
        let errors: Vec<f32> = rounded.iter().zip(&exact).map(|(a, b)| a - b).collect();
        let measured = (squares(&errors) / squares(&exact)).sqrt();
        assert!((estimate / measured - 1.0).abs() < 0.1, "{estimate} against {measured}");
    }

    #[test]
    fn an_outlier_is_clipped_only_if_no_linear_reads_it() {
        let (mut x, mut weight) = (noise(64 * WIDTH, 0.3), noise(WIDTH * WIDTH, 0.7));
        x.iter_mut().step_by(WIDTH).for_each(|value| *value = 30.0);
        let clip = |weight: &[f32]| {
            127.0 * best_scale(&x, WIDTH, &[Reader::new(weight, &linear(&x, weight))]).0
        };
        assert!(clip(&weight) > 29.0);
        weight.iter_mut().step_by(WIDTH).for_each(|value| *value = 0.0);
        assert!(clip(&weight) < 2.0);
    }
}
