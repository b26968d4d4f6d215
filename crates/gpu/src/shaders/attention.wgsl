// What both attention kernels share. Each keeps a running maximum and sum, so that the scores
// never reach memory. The host defines SIZE, the channels in a head.

struct Shape { q: View, y: View, pairs: u32, query_heads: u32, key_heads: u32, reach: u32, scale: f32 }

@group(0) @binding(1) var<uniform> shape: Shape;
@group(0) @binding(2) var<storage> x: array<f32>;
@group(0) @binding(3) var<storage> tokens: array<Token>;
@group(0) @binding(4) var<storage> angles: array<vec2<f32>>;
@group(0) @binding(5) var<storage> keys: array<vec4<Stored>>;
@group(0) @binding(6) var<storage> values: array<vec4<Stored>>;
@group(0) @binding(7) var<storage, read_write> y: array<f32>;

const QUADS = (SIZE + 3u) / 4u;

fn query_quad(token: u32, head: u32, quad: u32) -> vec4<f32> {
    return head_quad(shape.q, token, head, SIZE, quad, shape.pairs) * shape.scale;
}

// Where a query head finds a cached token's keys or values.
fn cached(key: u32, head: u32) -> u32 {
    return (key * shape.key_heads + head / (shape.query_heads / shape.key_heads)) * QUADS;
}

// The first cached token that `token` sees: it is in the same example, and at most `reach` back.
fn first_key(token: u32) -> u32 {
    return span.base + token - min(tokens[token].position, shape.reach);
}

fn write_quad(token: u32, head: u32, quad: u32, value: vec4<f32>) {
    for (var i = 0u; i < 4u; i++) {
        if 4u * quad + i < SIZE {
            y[at(shape.y, token, head * SIZE + 4u * quad + i)] = value[i];
        }
    }
}
