//! Stochastic rounding to 16 bits.
//!
//! A model that was published in bf16 has every weight on that type's grid, and a light fine-tune
//! moves most of them by less than half a step. Rounding to the nearest would put those back, and
//! undo the tuning. Here a value goes to one of its two neighbours on the grid, and the nearer one
//! is the likelier, so that the mean is the value itself. A value on the grid stays as it is.

use half::{bf16, f16};
use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{RngCore, SeedableRng};
use xxhash_rust::xxh3::xxh3_64;

/// The bits of an f32's mantissa that f16 lacks.
const F16_DROPS: u32 = f32::MANTISSA_DIGITS - f16::MANTISSA_DIGITS;
const BF16_DROPS: u32 = f32::MANTISSA_DIGITS - bf16::MANTISSA_DIGITS;

/// `values` must not round to infinity. One beyond the largest number becomes that number.
pub(crate) fn to_bf16(values: &[f32]) -> Vec<bf16> {
    let largest = bf16::MAX.to_f32();
    let round = |(value, noise): (&f32, u16)| {
        bf16::from_f32(drop_bits(value.clamp(-largest, largest), BF16_DROPS, noise))
    };
    values.iter().zip(noise_for(values)).map(round).collect()
}

/// Like [`to_bf16`].
pub(crate) fn to_f16(values: &[f32]) -> Vec<f16> {
    let (largest, least_normal) = (f16::MAX.to_f32(), f16::MIN_POSITIVE.to_f32());
    let round = |(value, noise): (&f32, u16)| {
        let magnitude = value.abs().min(largest);
        // Subnormals are as far apart as the least normal numbers, so they are rounded as those.
        let lift = if magnitude < least_normal { least_normal } else { 0.0 };
        f16::from_f32((drop_bits(magnitude + lift, F16_DROPS, noise) - lift).copysign(*value))
    };
    values.iter().zip(noise_for(values)).map(round).collect()
}

/// Rounds to f16's precision but not to its range, for weights that will be stored in f16 once
/// they are scaled by a power of two.
pub(crate) fn to_f16_precision(values: &mut [f32]) {
    let noise = noise_for(values);
    for (value, noise) in values.iter_mut().zip(noise) {
        let rounded = drop_bits(*value, F16_DROPS, noise);
        *value = if rounded.is_finite() { rounded } else { *value };
    }
}

/// Clears the lowest `count` bits. The chance that the noise carries into the bit above them is
/// the share of a step that they stood for.
fn drop_bits(value: f32, count: u32, noise: u16) -> f32 {
    let mask = (1 << count) - 1;
    f32::from_bits((value.to_bits() + (u32::from(noise) & mask)) & !mask)
}

/// The values are their own seed. The same model thus always gives the same file, while a model
/// that is tuned and exported again gets new noise, so that errors do not pile up in one place.
pub(crate) fn noise_for(values: &[f32]) -> Vec<u16> {
    let mut noise = vec![0; values.len()];
    let mut generator = ChaCha8Rng::seed_from_u64(xxh3_64(bytemuck::cast_slice(values)));
    generator.fill_bytes(bytemuck::cast_slice_mut(&mut noise));
    noise
}

#[cfg(test)]
mod tests {
    use super::*;

    type Round = fn(&[f32]) -> Vec<f32>;
    const BF16: Round = |values| to_bf16(values).into_iter().map(bf16::to_f32).collect();
    const F16: Round = |values| to_f16(values).into_iter().map(f16::to_f32).collect();

    #[test]
    fn every_number_of_a_type_keeps_its_bits() {
        let all = |widen: fn(u16) -> f32| -> Vec<f32> {
            (0..=u16::MAX).map(widen).filter(|value| value.is_finite()).collect()
        };
        let bits = |values: &[f32]| values.iter().map(|value| value.to_bits()).collect::<Vec<_>>();
        let (brains, halves) =
            (all(|bits| bf16::from_bits(bits).into()), all(|bits| f16::from_bits(bits).into()));
        assert_eq!(bits(&BF16(&brains)), bits(&brains));
        assert_eq!(bits(&F16(&halves)), bits(&halves));
    }

    #[test]
    fn a_value_becomes_one_of_its_neighbours_and_is_their_mean() {
        const DRAWS: usize = 40_000;
        // A number of the type, and the step to the next one away from zero.
        let power = |exponent| 2f32.powi(exponent);
        let cases = [
            (BF16, 1.0, power(-7)),
            (BF16, -2.0 + power(-7), -power(-7)),
            (F16, 1.0, power(-10)),
            (F16, -2.0 + power(-10), -power(-10)),
            (F16, 0.0, power(-24)),
            (F16, -power(-14) + power(-24), -power(-24)),
        ];
        for (round, near, step) in cases {
            for share in [1.0 / 64.0, 0.25, 0.5, 0.875] {
                let rounded = round(&[near + share * step; DRAWS]);
                assert!(rounded.iter().all(|value| [near, near + step].contains(value)));
                let far = rounded.iter().filter(|&&value| value != near).count();
                // Five standard deviations of a binomial share.
                let limit = 5.0 * (share * (1.0 - share) / DRAWS as f32).sqrt();
                assert!((far as f32 / DRAWS as f32 - share).abs() < limit, "{near} and {share}");
            }
        }
    }

    #[test]
    fn nothing_is_rounded_up_to_infinity() {
        assert_eq!(F16(&[-65_519.0; 100]), [-65_504.0; 100]);
        assert_eq!(BF16(&[f32::from_bits(0x7f7f_7fff); 100]), [bf16::MAX.to_f32(); 100]);
    }
}
