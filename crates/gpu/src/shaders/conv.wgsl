// A causal convolution. A launch that convolves is followed by one that remembers the last tokens,
// each in the row of `history` that its place gives, modulo the taps.

struct Shape { x: View, y: View, taps: u32, remembers: u32 }

@group(0) @binding(1) var<uniform> shape: Shape;
@group(0) @binding(2) var<storage> x: array<f32>;
@group(0) @binding(3) var<storage> tokens: array<Token>;
@group(0) @binding(4) var<storage> weight: array<f32>;
@group(0) @binding(5) var<storage, read_write> history: array<f32>;
@group(0) @binding(6) var<storage, read_write> y: array<f32>;

fn remembered(place: u32, channel: u32) -> u32 {
    return place % shape.taps * shape.x.width + channel;
}

@compute @workgroup_size(64)
fn main(thread: Thread) {
    let own = token_and_item(thread, shape.x.width);
    let token = own.x;
    let channel = own.y;
    if token >= span.tokens || channel >= shape.x.width {
        return;
    }
    if shape.remembers == 1u {
        if token + shape.taps >= span.tokens {
            history[remembered(span.base + token, channel)] = x[at(shape.x, token, channel)];
        }
        return;
    }
    let last_tap = channel * 4u * ceil_div(shape.taps, 4u) + shape.taps - 1u;
    var sum = 0.0;
    for (var back = 0u; back < min(shape.taps, tokens[token].position + 1u); back++) {
        if back <= token {
            sum += weight[last_tap - back] * x[at(shape.x, token - back, channel)];
        } else {
            sum += weight[last_tap - back] * history[remembered(span.base + token - back, channel)];
        }
    }
    y[at(shape.y, token, channel)] = sum;
}
