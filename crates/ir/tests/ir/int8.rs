//! The int8 grid.

use anetrain_ir::int8::{dequantize, fake_quantize, quantize, round_half_away, scale_for};
use half::f16;

#[test]
fn every_fp16_tie_rounds_away_and_its_neighbours_to_the_nearest() {
    for bits in 0..f16::MAX.to_bits() {
        let [low, high] = [bits, bits + 1].map(|bits| f16::from_bits(bits).to_f32());
        let tie = (low + high) / 2.0;
        for (x, expected) in
            [(low, low), (tie.next_down(), low), (tie, high), (tie.next_up(), high)]
        {
            assert_eq!([round_half_away(x), round_half_away(-x)], [expected, -expected], "{x}");
        }
    }
}

#[test]
fn a_tie_between_codes_goes_away_from_zero() {
    let codes = [-1.25, -0.25, -0.24, 0.24, 0.25, 0.75, 1.25].map(|x| quantize(x, 0.5));
    assert_eq!(codes, [-3, -1, 0, 0, 1, 2, 3]);
}

#[test]
fn values_past_the_ends_are_clamped_even_if_they_overflow_fp16() {
    for x in [64.0, 40_000.0, 1e9, f32::INFINITY] {
        assert_eq!([quantize(x, 0.5), quantize(-x, 0.5)], [127, -128], "{x}");
    }
}

#[test]
fn a_scale_puts_its_peak_at_the_last_code() {
    for peak in [0.01, 0.73, 1.0, 2612.0, 19_268.0] {
        let scale = scale_for(peak);
        assert_eq!(f16::from_f32(scale).to_f32(), scale);
        assert_eq!(quantize(peak, scale), 127);
    }
}

#[test]
fn the_grid_of_any_scale_is_finite_and_rounds_to_itself() {
    for scale in [0.0, 1e-9, 0.3, 77.0, 1e9, f32::INFINITY].map(scale_for) {
        for value in (i8::MIN..=i8::MAX).map(|code| dequantize(code, scale)) {
            assert!(value.is_finite());
            assert_eq!(fake_quantize(value, scale), value, "at scale {scale}");
        }
    }
}
