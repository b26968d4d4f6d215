// Attention for a few tokens. A workgroup takes one head of one token, and a key to each thread.

const THREADS = 256u;
// To weigh the values, the threads regroup into sets with one quad of the head each.
const SETS = THREADS / QUADS;

var<workgroup> query: array<vec4<f32>, QUADS>;
var<workgroup> scores: array<f32, THREADS>;
var<workgroup> peaks: array<f32, 16>;
var<workgroup> partial_sums: array<vec4<f32>, THREADS>;

// The largest of the threads' scores. It leaves them in `scores`.
fn largest_score(lane: u32, score: f32) -> f32 {
    scores[lane] = score;
    workgroupBarrier();
    if lane < 16u {
        var peak = LOWEST;
        for (var i = 0u; i < THREADS; i += 16u) {
            peak = max(peak, scores[lane + i]);
        }
        peaks[lane] = peak;
    }
    workgroupBarrier();
    var peak = LOWEST;
    for (var i = 0u; i < 16u; i++) {
        peak = max(peak, peaks[i]);
    }
    return peak;
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    let token = group_index(thread) / shape.query_heads;
    let head = group_index(thread) % shape.query_heads;
    if token >= span.tokens {
        return;
    }
    let lane = thread.lane;
    if lane < QUADS {
        query[lane] = query_quad(token, head, lane);
    }
    workgroupBarrier();

    let end = span.base + token + 1u;
    var peak = LOWEST;
    var total = 0.0;
    var sum = vec4(0.0);
    for (var first = first_key(token); first < end; first += THREADS) {
        var score = LOWEST;
        if first + lane < end {
            let key = cached(first + lane, head);
            var products = vec4(0.0);
            for (var quad = 0u; quad < QUADS; quad++) {
                products = fma(query[quad], vec4<f32>(keys[key + quad]), products);
            }
            score = dot(products, vec4(1.0));
        }
        let earlier = peak;
        peak = max(peak, largest_score(lane, score));
        total *= exp(earlier - peak);
        sum *= exp(earlier - peak);
        if lane < SETS * QUADS {
            for (var i = lane / QUADS; i < min(THREADS, end - first); i += SETS) {
                let weight = exp(scores[i] - peak);
                total += weight;
                sum += weight * vec4<f32>(values[cached(first + i, head) + lane % QUADS]);
            }
        }
        workgroupBarrier();
    }

    scores[lane] = total;
    partial_sums[lane] = sum;
    workgroupBarrier();
    if lane < QUADS {
        for (var i = 1u; i < SETS; i++) {
            total += scores[i * QUADS + lane];
            sum += partial_sums[i * QUADS + lane];
        }
        write_quad(token, head, lane, sum / total);
    }
}
