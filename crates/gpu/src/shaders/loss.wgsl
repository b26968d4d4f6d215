// The cross-entropy of each pick. A workgroup takes one row of logits.

// A `cap` of zero is none.
struct Shape { logits: View, cap: f32 }

@group(0) @binding(1) var<uniform> shape: Shape;
@group(0) @binding(2) var<storage> picks: array<vec2<u32>>;
@group(0) @binding(3) var<storage> logits: array<f32>;
@group(0) @binding(4) var<storage, read_write> losses: array<f32>;

const THREADS = 128u;

// A maximum, and the sum of the exponentials of the differences from it.
var<workgroup> partials: array<vec2<f32>, THREADS>;

fn logit(row: u32, id: u32) -> f32 {
    let raw = logits[at(shape.logits, row, id)];
    if shape.cap == 0.0 {
        return raw;
    }
    // Metal's fast tanh gives NaN for large arguments.
    return shape.cap * tanh(clamp(raw / shape.cap, -15.0, 15.0));
}

fn merge(a: vec2<f32>, b: vec2<f32>) -> vec2<f32> {
    let peak = max(a.x, b.x);
    return vec2(peak, a.y * exp(a.x - peak) + b.y * exp(b.x - peak));
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    let row = group_index(thread);
    if row >= span.tokens {
        return;
    }
    var own = vec2(LOWEST, 0.0);
    for (var id = thread.lane; id < shape.logits.width; id += THREADS) {
        own = merge(own, vec2(logit(row, id), 1.0));
    }
    partials[thread.lane] = own;
    workgroupBarrier();
    if thread.lane == 0u {
        for (var other = 1u; other < THREADS; other++) {
            own = merge(own, partials[other]);
        }
        losses[row] = own.x - logit(row, picks[row].y) + log(own.y);
    }
}
