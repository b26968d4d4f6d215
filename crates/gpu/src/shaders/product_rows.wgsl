// The product for a few tokens. A workgroup takes one token and four rows of `w`, and its threads
// read along those rows side by side.

var<workgroup> partial_sums: array<vec4<f32>, 64>;
var<workgroup> partial_squares: array<f32, 64>;

// Adds eight partial sums that lie `step` apart into the first of them.
fn fold(first: u32, step: u32) {
    var sums = vec4(0.0);
    var squares = 0.0;
    for (var i = 0u; i < 8u; i++) {
        sums += partial_sums[first + i * step];
        squares += partial_squares[first + i * step];
    }
    partial_sums[first] = sums;
    partial_squares[first] = squares;
}

@compute @workgroup_size(64)
fn main(thread: Thread) {
    // Tokens are the inner index, so that neighbouring workgroups read the same weights.
    let token = group_index(thread) % span.tokens;
    let output = group_index(thread) / span.tokens * 4u;
    if output >= shape.outputs {
        return;
    }
    let quads = ceil_div(shape.x.width, 4u);
    var sums = vec4(0.0);
    var squares = 0.0;
    for (var quad = thread.lane; quad < quads; quad += 64u) {
        let first = output * quads + quad;
        let rows = mat4x4(
            vec4<f32>(w[first]),
            vec4<f32>(w[first + quads]),
            vec4<f32>(w[first + 2u * quads]),
            vec4<f32>(w[first + 3u * quads]),
        );
        let value = x_quad(token, quad);
        squares += dot(value, value);
        sums += with_gain(value, quad) * rows;
    }
    partial_sums[thread.lane] = sums;
    partial_squares[thread.lane] = squares;
    workgroupBarrier();
    if thread.lane < 8u {
        fold(thread.lane, 8u);
    }
    workgroupBarrier();
    if thread.lane == 0u {
        fold(0u, 1u);
        emit(token, output, partial_sums[0] * norm_factor(partial_squares[0]));
    }
}
