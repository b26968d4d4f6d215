// What both kernels for `y = x · wᵀ` share. A product may normalise `x` first, and may end in
// SwiGLU or add a residual.

struct Shape {
    x: View,
    y: View,
    residual: View,
    // Rows of `w`, a multiple of 4. Each row is padded with zeros to whole quads.
    outputs: u32,
    // Rows of `w` alternate between gate and up.
    gated: u32,
    // Zero if there is no norm.
    epsilon: f32,
}

@group(0) @binding(1) var<uniform> shape: Shape;
@group(0) @binding(2) var<storage> x: array<vec4<f32>>;
@group(0) @binding(3) var<storage> w: array<vec4<Stored>>;
@group(0) @binding(4) var<storage> gain: array<vec4<f32>>;
@group(0) @binding(5) var<storage> residual: array<vec4<f32>>;
@group(0) @binding(6) var<storage, read_write> y: array<vec2<f32>>;

// The padding after a row of activations may hold anything, so it is read as zero.
fn x_quad(token: u32, quad: u32) -> vec4<f32> {
    let inside = vec4(4u * quad) + vec4(0u, 1u, 2u, 3u) < vec4(shape.x.width);
    return select(vec4(0.0), x[at(shape.x, token, 0u) / 4u + quad], inside);
}

fn with_gain(value: vec4<f32>, quad: u32) -> vec4<f32> {
    if shape.epsilon == 0.0 {
        return value;
    }
    return value * gain[quad];
}

// The norm's factor is the same for a whole row, so it can wait until after the product.
fn norm_factor(squares: f32) -> f32 {
    return select(inverseSqrt(squares / f32(shape.x.width) + shape.epsilon), 1.0, shape.epsilon == 0.0);
}

// Finishes and writes the products with rows `output .. output + 4` of `w`.
fn emit(token: u32, output: u32, products: vec4<f32>) {
    if token >= span.tokens || output >= shape.outputs {
        return;
    }
    if shape.gated != 0u {
        let gate = products.xz;
        y[at(shape.y, token, output / 2u) / 2u] = gate / (1.0 + exp(min(-gate, vec2(80.0)))) * products.yw;
        return;
    }
    var sum = products;
    if shape.residual.width != 0u {
        sum += residual[at(shape.residual, token, output) / 4u];
    }
    let index = at(shape.y, token, output) / 2u;
    y[index] = sum.xy;
    y[index + 1u] = sum.zw;
}
