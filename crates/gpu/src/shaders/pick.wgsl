// Gathers the tokens that go on to the classifier. A pick is a token and its target.

struct Shape { quads: u32 }

@group(0) @binding(1) var<uniform> shape: Shape;
@group(0) @binding(2) var<storage> picks: array<vec2<u32>>;
@group(0) @binding(3) var<storage> x: array<vec4<f32>>;
@group(0) @binding(4) var<storage, read_write> y: array<vec4<f32>>;

@compute @workgroup_size(64)
fn main(thread: Thread) {
    let own = token_and_item(thread, shape.quads);
    if own.x < span.tokens && own.y < shape.quads {
        y[own.x * shape.quads + own.y] = x[picks[own.x].x * shape.quads + own.y];
    }
}
