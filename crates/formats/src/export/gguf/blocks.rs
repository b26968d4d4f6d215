//! The blocks of llama.cpp's quantised types. Each function writes one, from as many values as it holds.

use anetrain_ir::Grid;
use half::f16;

use crate::export::quantize::Run;

/// The values in a block of Q8_0 or Q5_0, and in one of Q4_K or Q6_K.
pub(super) const SMALL: usize = 32;
pub(super) const LARGE: usize = 256;

/// Writes a number in f16, and returns what that holds.
fn put_half(value: f32, bytes: &mut [u8]) -> f32 {
    let half = f16::from_f32(value);
    bytes[..2].copy_from_slice(&half.to_le_bytes());
    half.to_f32()
}

/// The value of the largest magnitude, with its sign.
fn peak(values: impl Iterator<Item = f32>) -> f32 {
    values.fold(0.0, |peak, value| if value.abs() > peak.abs() { value } else { peak })
}

/// `value / unit` as a whole number, or 0 if there is no unit.
fn in_units(value: f32, unit: f32) -> f32 {
    if unit == 0.0 { 0.0 } else { (value / unit).round() }
}

/// The grid of `2 · half` codes in which code `half` stands for zero.
fn centred(scale: f32, half: f32) -> Grid {
    Grid { scale, bias: -half * scale, top: 2.0 * half - 1.0 }
}

/// The scale for such a grid. The peak takes the side that has one code more, and a few scales near
/// that one are tried.
fn centred_scale(values: &[f32], half: f32) -> f32 {
    let (peak, mut best) = (peak(values.iter().copied()), (0.0, 0.0));
    for extra in [0.0, -0.6, -0.3, 0.3, 0.6] {
        let mut codes = [0; SMALL];
        centred(-peak / (half + extra), half).nearest_codes(values, &mut codes);
        let (mut of_both, mut of_squares) = (0.0, 0.0);
        for (value, &code) in values.iter().zip(&codes) {
            let (weight, code) = (value.abs() + peak.abs() / 2.0, f32::from(code) - half);
            of_both += weight * code * value;
            of_squares += weight * code * code;
        }
        let scale = of_both / of_squares;
        if scale * of_both > best.1 {
            best = (scale, scale * of_both);
        }
    }
    best.0
}

/// A scale in f16, and 32 signed bytes.
pub(super) fn q8_0(run: Run<'_>, bytes: &mut [u8]) {
    let scale = peak(run.anchor().iter().copied()).abs() / 127.0;
    let stored = put_half(scale, bytes);
    if run.base.is_some() {
        run.codes(Grid { scale: stored, bias: -127.0 * stored, top: 254.0 }, &mut bytes[2..]);
        return bytes[2..].iter_mut().for_each(|code| *code = code.wrapping_sub(127));
    }
    // These are llama.cpp's own codes.
    let inverse = if scale == 0.0 { 0.0 } else { scale.recip() };
    for (code, value) in bytes[2..].iter_mut().zip(run.values) {
        *code = (value * inverse).round() as i8 as u8;
    }
}

/// A scale in f16, the fifth bit of each code, and then the low bits of codes `i` and `i + 16` in a byte.
pub(super) fn q5_0(run: Run<'_>, bytes: &mut [u8]) {
    let mut codes = [0; SMALL];
    run.codes(centred(put_half(centred_scale(run.anchor(), 16.0), bytes), 16.0), &mut codes);
    let fifth_bits = codes.iter().rfold(0, |bits, &code| bits << 1 | u32::from(code >> 4));
    bytes[2..6].copy_from_slice(&fifth_bits.to_le_bytes());
    for (index, byte) in bytes[6..].iter_mut().enumerate() {
        *byte = codes[index] & 15 | codes[index + 16] << 4;
    }
}

fn squared_error(values: &[f32], grid: Grid) -> f32 {
    let mut codes = [0; SMALL];
    grid.nearest_codes(values, &mut codes);
    values.iter().zip(codes).map(|(value, code)| (grid.value(code.into()) - value).powi(2)).sum()
}

/// Eight groups of 32. A weight is `unit · scale · code − floor_unit · floor`, with the units in f16
/// and each group's scale and floor in six bits.
pub(super) fn q4_k(run: Run<'_>, bytes: &mut [u8]) {
    let extra_steps: [f32; 13] = std::array::from_fn(|index| (index as f32 - 6.0) / 6.0);
    let mut grids = [Grid { scale: 0.0, bias: 0.0, top: 15.0 }; 8];
    for (grid, group) in grids.iter_mut().zip(run.parts(SMALL)) {
        *grid = Grid::fit_among(group.anchor(), 15.0, &extra_steps);
        // A floor cannot lie above zero.
        if grid.bias > 0.0 {
            (grid.scale, grid.bias) = (grid.value(15.0) / 15.0, 0.0);
        }
    }
    let unit = put_half(peak(grids.iter().map(|it| it.scale)) / 63.0, bytes);
    let floor_unit = put_half(-peak(grids.iter().map(|it| it.bias)) / 63.0, &mut bytes[2..]);
    let (sixes, nibbles) = bytes[4..].split_at_mut(12);
    for (index, (grid, group)) in grids.into_iter().zip(run.parts(SMALL)).enumerate() {
        let grid_of = |[scale, floor]: [u8; 2]| Grid {
            scale: unit * f32::from(scale),
            bias: -floor_unit * f32::from(floor),
            ..grid
        };
        // Each of the two may be better rounded down or up.
        let [scales, floors] =
            [(grid.scale, unit), (-grid.bias, floor_unit)].map(|(value, unit)| {
                [-0.5, 0.5].map(|side| in_units(value + side * unit, unit).clamp(0.0, 63.0) as u8)
            });
        let pairs = scales.into_iter().flat_map(|scale| floors.map(|floor| [scale, floor]));
        let errors = pairs.map(|pair| (pair, squared_error(group.anchor(), grid_of(pair))));
        let [scale, floor] = errors.min_by(|a, b| a.1.total_cmp(&b.1)).expect("there are four").0;
        if index < 4 {
            (sixes[index], sixes[index + 4]) = (scale, floor);
        } else {
            sixes[index + 4] = scale & 15 | floor << 4;
            sixes[index - 4] |= scale >> 4 << 6;
            sixes[index] |= floor >> 4 << 6;
        }
        let mut codes = [0; SMALL];
        group.codes(grid_of([scale, floor]), &mut codes);
        for (byte, code) in nibbles[index / 2 * SMALL..].iter_mut().zip(codes) {
            *byte |= code << (index % 2 * 4);
        }
    }
}

/// Sixteen groups of 16. A weight is `unit · scale · (code − 32)`. The codes' low four bits come
/// first, then their high two, a signed byte for each scale, and the unit in f16.
pub(super) fn q6_k(run: Run<'_>, bytes: &mut [u8]) {
    let mut scales = [0.0; 16];
    scales
        .iter_mut()
        .zip(run.parts(16))
        .for_each(|(scale, group)| *scale = centred_scale(group.anchor(), 32.0));
    let unit = put_half(peak(scales.into_iter()) / -128.0, &mut bytes[208..]);
    let mut codes = [0; LARGE];
    for (index, group) in run.parts(16).enumerate() {
        let scale = in_units(scales[index], unit).clamp(-128.0, 127.0);
        bytes[192 + index] = scale as i8 as u8;
        group.codes(centred(unit * scale, 32.0), &mut codes[16 * index..]);
    }
    for (index, code) in codes.into_iter().enumerate() {
        let (half, quarter, place) = (index / 128, index % 128 / 32, index % 32);
        bytes[64 * half + quarter % 2 * 32 + place] |= (code & 15) << (quarter / 2 * 4);
        bytes[128 + 32 * half + place] |= code >> 4 << (2 * quarter);
    }
}
