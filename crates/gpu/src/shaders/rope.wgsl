// RoPE on its own, where no attention takes it in.

struct Shape { x: View, y: View, size: u32, pairs: u32 }

@group(0) @binding(1) var<uniform> shape: Shape;
@group(0) @binding(2) var<storage> x: array<f32>;
@group(0) @binding(3) var<storage> tokens: array<Token>;
@group(0) @binding(4) var<storage> angles: array<vec2<f32>>;
@group(0) @binding(5) var<storage, read_write> y: array<f32>;

@compute @workgroup_size(64)
fn main(thread: Thread) {
    let own = token_and_item(thread, shape.x.width);
    if own.x < span.tokens && own.y < shape.x.width {
        y[at(shape.y, own.x, own.y)] = turned(shape.x, own.x, own.y, shape.size, shape.pairs);
    }
}
