// The gated delta rule. A thread takes one value channel through some tokens of the pass. Its state
// is a column of `state`, which is `[key channel, value channel]`.

struct Shape {
    q: View, k: View, v: View, y: View,
    key_size: u32, value_size: u32, group: u32, first_token: u32, end_token: u32,
}

@group(0) @binding(1) var<uniform> shape: Shape;
@group(0) @binding(2) var<storage> q: array<f32>;
@group(0) @binding(3) var<storage> k: array<f32>;
@group(0) @binding(4) var<storage> v: array<f32>;
@group(0) @binding(5) var<storage> gates: array<vec2<f32>>;
@group(0) @binding(6) var<storage, read_write> state: array<f32>;
@group(0) @binding(7) var<storage, read_write> y: array<f32>;

@compute @workgroup_size(64)
fn main(thread: Thread) {
    let channel = group_index(thread) * 64u + thread.lane;
    let width = shape.v.width;
    if channel >= width {
        return;
    }
    let head = channel / shape.value_size;
    let first = head / shape.group * shape.key_size;
    let shrink = inverseSqrt(f32(shape.key_size));
    for (var token = shape.first_token; token < min(shape.end_token, span.tokens); token++) {
        let gate = gates[token * (width / shape.value_size) + head];
        let query = at(shape.q, token, first);
        let key = at(shape.k, token, first);
        var recalled = 0.0;
        for (var i = 0u; i < shape.key_size; i++) {
            recalled += state[i * width + channel] * k[key + i];
        }
        let update = gate.y * shrink * (v[at(shape.v, token, channel)] - gate.x * shrink * recalled);
        var read = 0.0;
        for (var i = 0u; i < shape.key_size; i++) {
            let next = gate.x * state[i * width + channel] + update * k[key + i];
            state[i * width + channel] = next;
            read += next * q[query + i];
        }
        y[at(shape.y, token, channel)] = read * shrink * shrink;
    }
}
