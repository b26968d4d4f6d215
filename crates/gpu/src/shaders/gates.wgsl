// The delta rule's decay and strength, for each token and value head.

struct Shape { step: View, log_rate: View, strength: View }

@group(0) @binding(1) var<uniform> shape: Shape;
@group(0) @binding(2) var<storage> steps: array<f32>;
@group(0) @binding(3) var<storage> log_rates: array<f32>;
@group(0) @binding(4) var<storage> strengths: array<f32>;
@group(0) @binding(5) var<storage> tokens: array<Token>;
@group(0) @binding(6) var<storage, read_write> gates: array<vec2<f32>>;

// A GPU's logarithm is imprecise near 1, so `log(1 + e)` is the series of `2 · atanh(e / (2 + e))`.
fn softplus(x: f32) -> f32 {
    let e = exp(-abs(x));
    let z = e / (2.0 + e);
    var series = 0.0;
    for (var odd = 13.0; odd > 0.0; odd -= 2.0) {
        series = series * z * z + 1.0 / odd;
    }
    return max(x, 0.0) + 2.0 * z * series;
}

@compute @workgroup_size(64)
fn main(thread: Thread) {
    let own = token_and_item(thread, shape.step.width);
    if own.x >= span.tokens || own.y >= shape.step.width {
        return;
    }
    let rate = exp(min(log_rates[at(shape.log_rate, own.x, own.y)], 60.0));
    let decay = exp(-min(rate * softplus(steps[at(shape.step, own.x, own.y)]), 80.0));
    let strength = 1.0 / (1.0 + exp(min(-strengths[at(shape.strength, own.x, own.y)], 80.0)));
    gates[own.x * shape.step.width + own.y] = vec2(select(decay, 0.0, tokens[own.x].position == 0u), strength);
}
