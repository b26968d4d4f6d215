// Looks up the tokens whose rows lie in one shard of the embedding.

struct Shape { y: View, first_row: u32, rows: u32 }

@group(0) @binding(1) var<uniform> shape: Shape;
@group(0) @binding(2) var<storage> tokens: array<Token>;
@group(0) @binding(3) var<storage> table: array<vec4<Stored>>;
@group(0) @binding(4) var<storage, read_write> y: array<vec4<f32>>;

@compute @workgroup_size(64)
fn main(thread: Thread) {
    let quads = shape.y.stride / 4u;
    let own = token_and_item(thread, quads);
    if own.x >= span.tokens || own.y >= quads {
        return;
    }
    // An id before the shard wraps around to a large number.
    let row = tokens[own.x].id - shape.first_row;
    if row < shape.rows {
        y[own.x * quads + own.y] = vec4<f32>(table[row * quads + own.y]);
    }
}
