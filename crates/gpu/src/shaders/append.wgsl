// Appends keys and values to their caches, which are `[position, head, quads of a head]`.

struct Shape { k: View, v: View, pairs: u32, size: u32 }

@group(0) @binding(1) var<uniform> shape: Shape;
@group(0) @binding(2) var<storage> x: array<f32>;
@group(0) @binding(3) var<storage> tokens: array<Token>;
@group(0) @binding(4) var<storage> angles: array<vec2<f32>>;
@group(0) @binding(5) var<storage> v: array<f32>;
@group(0) @binding(6) var<storage, read_write> keys: array<vec4<Stored>>;
@group(0) @binding(7) var<storage, read_write> values: array<vec4<Stored>>;

@compute @workgroup_size(64)
fn main(thread: Thread) {
    let quads = ceil_div(shape.size, 4u);
    let items = shape.k.width / shape.size * quads;
    let own = token_and_item(thread, items);
    if own.x >= span.tokens || own.y >= items {
        return;
    }
    let head = own.y / quads;
    let quad = own.y % quads;
    var value = vec4(0.0);
    for (var i = 0u; i < 4u; i++) {
        if 4u * quad + i < shape.size {
            value[i] = v[at(shape.v, own.x, head * shape.size + 4u * quad + i)];
        }
    }
    let index = (span.base + own.x) * items + own.y;
    keys[index] = vec4<Stored>(head_quad(shape.k, own.x, head, shape.size, quad, shape.pairs));
    values[index] = vec4<Stored>(value);
}
