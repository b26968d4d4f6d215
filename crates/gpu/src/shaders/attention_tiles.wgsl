// Attention for many tokens. A workgroup takes one head of 16 · OWN tokens, and 32 keys at a time
// through workgroup memory. Eight threads share OWN tokens: each scores four of the keys, then
// weighs the values of every eighth quad.

const THREADS = 128u;
const QUERIES = 16u * OWN;
const KEYS = 32u;
const OWN_QUADS = (QUADS + 7u) / 8u;
const LOADS = (KEYS * QUADS + THREADS - 1u) / THREADS;
// An odd pitch spreads the rows over the banks.
const PITCH = QUADS | 1u;

var<workgroup> queries: array<vec4<f32>, QUERIES * PITCH>;
// The keys, and then the values of the same tokens.
var<workgroup> tile: array<vec4<f32>, KEYS * PITCH>;
var<workgroup> weights: array<vec4<f32>, QUERIES * 9u>;
// A maximum or a sum from each of a query's eight threads.
var<workgroup> partials: array<f32, QUERIES * 8u>;

var<private> next_keys: array<vec4<Stored>, LOADS>;
var<private> next_values: array<vec4<Stored>, LOADS>;
var<private> scores: array<vec4<f32>, OWN>;
var<private> peaks: array<f32, OWN>;
var<private> totals: array<f32, OWN>;
var<private> sums: array<array<vec4<f32>, OWN_QUADS>, OWN>;

// Keys past `last` repeat it: what the cache holds there may not even be finite.
fn fetch(lane: u32, head: u32, first: u32, last: u32) {
    for (var i = 0u; i < LOADS; i++) {
        let item = lane + i * THREADS;
        let index = cached(min(first + item / QUADS, last), head) + item % QUADS;
        next_keys[i] = keys[index];
        next_values[i] = values[index];
    }
}

fn stage(lane: u32, of_keys: bool) {
    for (var i = 0u; i < LOADS; i++) {
        let item = lane + i * THREADS;
        if item < KEYS * QUADS {
            tile[item / QUADS * PITCH + item % QUADS] = vec4<f32>(select(next_values[i], next_keys[i], of_keys));
        }
    }
}

// Scores keys `part`, `part + 8`, `part + 16` and `part + 24` of the tile.
fn score(row: u32, part: u32) {
    for (var i = 0u; i < OWN; i++) {
        scores[i] = vec4(0.0);
    }
    for (var quad = 0u; quad < QUADS; quad++) {
        let slot = part * PITCH + quad;
        const STEP = 8u * PITCH;
        let channels = transpose(mat4x4(tile[slot], tile[slot + STEP], tile[slot + 2u * STEP], tile[slot + 3u * STEP]));
        for (var i = 0u; i < OWN; i++) {
            let query = queries[(row + 16u * i) * PITCH + quad];
            var sum = fma(query.xxxx, channels[0], scores[i]);
            sum = fma(query.yyyy, channels[1], sum);
            sum = fma(query.zzzz, channels[2], sum);
            scores[i] = fma(query.wwww, channels[3], sum);
        }
    }
}

// Turns scores into weights, and brings the sums so far to the new maximum.
fn soften(row: u32, part: u32) {
    for (var i = 0u; i < OWN; i++) {
        let query = row + 16u * i;
        var peak = peaks[i];
        for (var other = 0u; other < 8u; other++) {
            peak = max(peak, partials[query * 8u + other]);
        }
        let own = select(exp(scores[i] - peak), vec4(0.0), scores[i] == vec4(LOWEST));
        weights[query * 9u + part] = own;
        let fade = exp(peaks[i] - peak);
        peaks[i] = peak;
        totals[i] = totals[i] * fade + dot(own, vec4(1.0));
        for (var j = 0u; j < OWN_QUADS; j++) {
            sums[i][j] *= fade;
        }
    }
}

fn weigh_values(row: u32, part: u32) {
    for (var key = 0u; key < 8u; key++) {
        for (var j = 0u; j < OWN_QUADS; j++) {
            let slot = key * PITCH + min(part + 8u * j, QUADS - 1u);
            const STEP = 8u * PITCH;
            let rows = mat4x4(tile[slot], tile[slot + STEP], tile[slot + 2u * STEP], tile[slot + 3u * STEP]);
            for (var i = 0u; i < OWN; i++) {
                let weight = weights[(row + 16u * i) * 9u + key];
                var sum = fma(weight.xxxx, rows[0], sums[i][j]);
                sum = fma(weight.yyyy, rows[1], sum);
                sum = fma(weight.zzzz, rows[2], sum);
                sums[i][j] = fma(weight.wwww, rows[3], sum);
            }
        }
    }
}

fn finish(token: u32, head: u32, row: u32, part: u32) {
    for (var i = 0u; i < OWN; i++) {
        partials[(row + 16u * i) * 8u + part] = totals[i];
    }
    workgroupBarrier();
    for (var i = 0u; i < OWN; i++) {
        let query = row + 16u * i;
        var total = 0.0;
        for (var other = 0u; other < 8u; other++) {
            total += partials[query * 8u + other];
        }
        if token + query < span.tokens {
            for (var j = 0u; j < OWN_QUADS; j++) {
                write_quad(token + query, head, part + 8u * j, sums[i][j] / total);
            }
        }
    }
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    let blocks = ceil_div(span.tokens, QUERIES);
    let block = group_index(thread) / shape.query_heads;
    if block >= blocks {
        return;
    }
    // The last tokens see the most keys, so they start first.
    let token = (blocks - 1u - block) * QUERIES;
    let head = group_index(thread) % shape.query_heads;
    let lane = thread.lane;
    let row = lane / 8u;
    let part = lane % 8u;
    let last_token = min(token + QUERIES, span.tokens) - 1u;
    let last = span.base + last_token;

    fetch(lane, head, first_key(token), last);
    for (var item = lane; item < QUERIES * QUADS; item += THREADS) {
        let query = item / QUADS;
        queries[query * PITCH + item % QUADS] = query_quad(min(token + query, last_token), head, item % QUADS);
    }
    // The first and last key that each of this thread's queries sees.
    var seen: array<vec2<u32>, OWN>;
    for (var i = 0u; i < OWN; i++) {
        let own = min(token + row + 16u * i, last_token);
        seen[i] = vec2(first_key(own), span.base + own);
        peaks[i] = LOWEST;
    }

    for (var first = first_key(token); first <= last; first += KEYS) {
        stage(lane, true);
        workgroupBarrier();
        score(row, part);
        let own_keys = vec4(first + part) + vec4(0u, 8u, 16u, 24u);
        for (var i = 0u; i < OWN; i++) {
            let visible = (own_keys >= seen[i].xxxx) & (own_keys <= seen[i].yyyy);
            let own = select(vec4(LOWEST), scores[i], visible);
            scores[i] = own;
            partials[(row + 16u * i) * 8u + part] = max(max(own.x, own.y), max(own.z, own.w));
        }
        workgroupBarrier();
        stage(lane, false);
        fetch(lane, head, first + KEYS, last);
        soften(row, part);
        workgroupBarrier();
        weigh_values(row, part);
        workgroupBarrier();
    }
    finish(token, head, row, part);
}
