// The elementwise ops that no product took in. A vector `b` is a view with a stride of zero.

struct Shape { a: View, b: View, y: View, op: u32, factor: f32 }

const ADD = 0u;
const MUL = 1u;
const SCALE = 2u;
const SWIGLU = 3u;
const GLU = 4u;
const FAKE_QUANT = 5u;
const SCALE_BY = 6u;

@group(0) @binding(1) var<uniform> shape: Shape;
@group(0) @binding(2) var<storage> a: array<f32>;
@group(0) @binding(3) var<storage> b: array<f32>;
@group(0) @binding(4) var<storage, read_write> y: array<f32>;

// Rounds to a whole number, with a tie going away from zero.
fn round_away(value: f32) -> f32 {
    let whole = trunc(value);
    return whole + select(0.0, sign(value), abs(value - whole) >= 0.5);
}

// Rounds to fp16's precision. A conversion would leave the choice of rounding to the driver.
fn round_half(value: f32, ties_away: bool) -> f32 {
    let exponent = max((bitcast<u32>(value) >> 23u) & 255u, 127u - 14u) - 10u;
    let steps = value * bitcast<f32>((254u - exponent) << 23u);
    return select(round(steps), round_away(steps), ties_away) * bitcast<f32>(exponent << 23u);
}

// The same steps as `int8::fake_quantize`.
fn fake_quantize(value: f32, scale: f32, reciprocal: f32) -> f32 {
    let steps = round_half(round_half(value, false) * reciprocal, true);
    return round_half(clamp(round_away(steps), -128.0, 127.0) * scale, true);
}

@compute @workgroup_size(64)
fn main(thread: Thread) {
    let own = token_and_item(thread, shape.y.width);
    if own.x >= span.tokens || own.y >= shape.y.width {
        return;
    }
    let left = a[at(shape.a, own.x, own.y)];
    let right = at(shape.b, own.x, own.y);
    var result = 0.0;
    switch shape.op {
        case ADD: { result = left + b[right]; }
        case MUL: { result = left * b[right]; }
        case SCALE: { result = left * shape.factor; }
        case SCALE_BY: { result = left * b[0]; }
        case SWIGLU: { result = left / (1.0 + exp(min(-left, 80.0))) * b[right]; }
        case GLU: { result = left / (1.0 + exp(min(-b[right], 80.0))); }
        case FAKE_QUANT, default: { result = fake_quantize(left, b[0], b[1]); }
    }
    y[at(shape.y, own.x, own.y)] = result;
}
