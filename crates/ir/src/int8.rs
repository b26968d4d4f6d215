//! The int8 grid, rounded exactly as the Neural Engine is reported to round it.

use half::f16;

/// Rounds to fp16, with a tie going away from zero where IEEE would go to even.
pub fn round_half_away(x: f32) -> f32 {
    // A tie is exact in f32, so the next f32 outwards rounds away. Any other value rounds as it
    // did, provided that the last bit is set and not added: that cannot create a tie.
    // Infinity is left alone, since that bit would make it a NaN.
    f16::from_f32(f32::from_bits(x.to_bits() | u32::from(x.is_finite()))).to_f32()
}

/// The int8 code of `x`. `scale` is an fp16 number whose reciprocal is finite in fp16.
pub fn quantize(x: f32, scale: f32) -> i8 {
    let steps = round_half_away(f16::from_f32(x).to_f32() * round_half_away(1.0 / scale));
    steps.round() as i8
}

/// The fp16 number that an int8 code stands for.
pub fn dequantize(code: i8, scale: f32) -> f32 {
    round_half_away(f32::from(code) * scale)
}

/// `x` after a trip through int8.
pub fn fake_quantize(x: f32, scale: f32) -> f32 {
    dequantize(quantize(x, scale), scale)
}

/// The scale that puts `amax` at code 127, as a normal fp16 number.
pub fn scale_for(amax: f32) -> f32 {
    round_half_away((amax / 127.0).clamp(f16::MIN_POSITIVE.to_f32(), 511.0))
}
