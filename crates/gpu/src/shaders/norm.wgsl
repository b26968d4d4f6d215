// An RMS norm that no product took in. A workgroup takes one run of `size` channels.

struct Shape { x: View, y: View, size: u32, epsilon: f32 }

@group(0) @binding(1) var<uniform> shape: Shape;
@group(0) @binding(2) var<storage> x: array<f32>;
@group(0) @binding(3) var<storage> gain: array<f32>;
@group(0) @binding(4) var<storage, read_write> y: array<f32>;

var<workgroup> partials: array<f32, 32>;

@compute @workgroup_size(32)
fn main(thread: Thread) {
    let runs = shape.x.width / shape.size;
    let token = group_index(thread) / runs;
    let first = group_index(thread) % runs * shape.size;
    if token >= span.tokens {
        return;
    }
    let source = at(shape.x, token, first);
    var squares = 0.0;
    for (var i = thread.lane; i < shape.size; i += 32u) {
        squares += x[source + i] * x[source + i];
    }
    partials[thread.lane] = squares;
    workgroupBarrier();
    squares = 0.0;
    for (var i = 0u; i < 32u; i++) {
        squares += partials[i];
    }
    let factor = inverseSqrt(squares / f32(shape.size) + shape.epsilon);
    for (var i = thread.lane; i < shape.size; i += 32u) {
        y[at(shape.y, token, first + i)] = x[source + i] * factor * gain[i];
    }
}
