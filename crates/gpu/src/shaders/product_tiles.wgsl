// The product for many tokens. A workgroup computes TOKENS by OUTPUTS results, taking DEPTH quads
// of the inner axis through workgroup memory at a time. A thread keeps OWN_TOKENS by
// 4 · OWN_QUADS sums in registers. SLICES sets of threads divide the inner axis among them, which
// keeps a large GPU busy on a small product.

const ACROSS = OUTPUTS / (4u * OWN_QUADS);
const DOWN = TOKENS / OWN_TOKENS;
const THREADS = ACROSS * DOWN * SLICES;
// In a round of loading, the threads cover this many rows of a tile.
const LOAD_ROWS = THREADS / DEPTH;
const X_LOADS = TOKENS / LOAD_ROWS;
const W_LOADS = OUTPUTS / LOAD_ROWS;
// For each quad of depth: the tokens, then the outputs. An odd pitch spreads stores over the banks.
const PITCH = TOKENS + OUTPUTS + 1u;

var<workgroup> tile: array<vec4<f32>, DEPTH * PITCH>;
var<workgroup> factors: array<f32, TOKENS>;

var<private> next_x: array<vec4<f32>, X_LOADS>;
var<private> next_w: array<vec4<Stored>, W_LOADS>;
var<private> squares: array<f32, X_LOADS>;
var<private> sums: array<array<vec4<f32>, OWN_QUADS>, OWN_TOKENS>;

// Reads this thread's share of a tile. Rows past the end repeat the last, and are never written.
fn fetch(token: u32, output: u32, quad: u32, quads: u32) {
    let held = min(quad, quads - 1u);
    for (var i = 0u; i < X_LOADS; i++) {
        next_x[i] = x_quad(min(token + i * LOAD_ROWS, span.tokens - 1u), held);
    }
    for (var i = 0u; i < W_LOADS; i++) {
        next_w[i] = w[min(output + i * LOAD_ROWS, shape.outputs - 1u) * quads + held];
    }
}

fn stage(row: u32, quad: u32, quads: u32) {
    let start = quad % DEPTH * PITCH;
    let gains = with_gain(vec4(1.0), min(quad, quads - 1u));
    for (var i = 0u; i < X_LOADS; i++) {
        let value = select(vec4(0.0), next_x[i], quad < quads);
        squares[i] += dot(value, value);
        tile[start + row + i * LOAD_ROWS] = value * gains;
    }
    // Outputs are dealt out in fours, so that neighbouring threads later read neighbouring slots.
    for (var i = 0u; i < W_LOADS; i++) {
        let output = row + i * LOAD_ROWS;
        tile[start + TOKENS + output % 4u * (OUTPUTS / 4u) + output / 4u] = vec4<f32>(next_w[i]);
    }
}

fn multiply(start: u32, down: u32, across: u32) {
    var columns: array<mat4x4<f32>, OWN_QUADS>;
    for (var j = 0u; j < OWN_QUADS; j++) {
        let slot = start + TOKENS + across + j * ACROSS;
        const STEP = OUTPUTS / 4u;
        columns[j] = transpose(mat4x4(tile[slot], tile[slot + STEP], tile[slot + 2u * STEP], tile[slot + 3u * STEP]));
    }
    for (var i = 0u; i < OWN_TOKENS; i++) {
        let value = tile[start + down + i * DOWN];
        for (var j = 0u; j < OWN_QUADS; j++) {
            var sum = fma(value.xxxx, columns[j][0], sums[i][j]);
            sum = fma(value.yyyy, columns[j][1], sum);
            sum = fma(value.zzzz, columns[j][2], sum);
            sums[i][j] = fma(value.wwww, columns[j][3], sum);
        }
    }
}

fn find_factors(lane: u32) {
    for (var i = 0u; i < X_LOADS; i++) {
        tile[lane % DEPTH * PITCH + lane / DEPTH + i * LOAD_ROWS] = vec4(squares[i]);
    }
    workgroupBarrier();
    if lane < TOKENS {
        var total = 0.0;
        for (var quad = 0u; quad < DEPTH; quad++) {
            total += tile[quad * PITCH + lane].x;
        }
        factors[lane] = norm_factor(total);
    }
    workgroupBarrier();
}

// The sum of `own` over the threads that hold the same results in each slice.
fn over_slices(lane: u32, own: vec4<f32>) -> vec4<f32> {
    if SLICES == 1u {
        return own;
    }
    tile[lane] = own;
    workgroupBarrier();
    var total = vec4(0.0);
    for (var slice = 0u; slice < SLICES; slice++) {
        total += tile[slice * ACROSS * DOWN + lane % (ACROSS * DOWN)];
    }
    workgroupBarrier();
    return total;
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    let token_tiles = ceil_div(span.tokens, TOKENS);
    let token = group_index(thread) % token_tiles * TOKENS;
    let output = group_index(thread) / token_tiles * OUTPUTS;
    if output >= shape.outputs {
        return;
    }
    let lane = thread.lane;
    let across = lane % ACROSS;
    let down = lane / ACROSS % DOWN;
    let slice = lane / (ACROSS * DOWN);
    let row = lane / DEPTH;
    let quads = ceil_div(shape.x.width, 4u);

    fetch(token + row, output + row, lane % DEPTH, quads);
    for (var first = 0u; first < quads; first += DEPTH) {
        stage(row, first + lane % DEPTH, quads);
        workgroupBarrier();
        // The next tile travels while this one is multiplied.
        fetch(token + row, output + row, first + DEPTH + lane % DEPTH, quads);
        for (var step = 0u; step < DEPTH / SLICES; step++) {
            multiply((step * SLICES + slice) * PITCH, down, across);
        }
        workgroupBarrier();
    }

    find_factors(lane);
    for (var i = 0u; i < OWN_TOKENS; i++) {
        for (var j = 0u; j < OWN_QUADS; j++) {
            let total = over_slices(lane, sums[i][j]);
            if slice == i % SLICES {
                let own = down + i * DOWN;
                emit(token + own, output + 4u * (across + j * ACROSS), total * factors[own]);
            }
        }
    }
}
