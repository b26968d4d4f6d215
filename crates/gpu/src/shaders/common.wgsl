// Goes before every kernel. The host defines `Stored`, the type of weights and cached keys and
// values, which is f16 or f32. All arithmetic is in f32.

// The tokens of this pass, and the place of the first of them in the key/value caches.
struct Span { tokens: u32, base: u32 }

// Columns `first .. first + width` of a row-major buffer. `first` and `stride` are multiples of 4.
struct View { first: u32, stride: u32, width: u32, unused: u32 }

struct Token { id: u32, position: u32 }

struct Thread {
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(num_workgroups) groups: vec3<u32>,
    @builtin(local_invocation_index) lane: u32,
}

@group(0) @binding(0) var<uniform> span: Span;

// Below any score or logit. Metal's fast math makes no promise about infinities.
const LOWEST = -1e30f;

// Workgroups form one list, which the host folds into rows when it is too long for the adapter.
// The last row may then run past the end, so every kernel checks its token.
fn group_index(thread: Thread) -> u32 {
    return thread.group.y * thread.groups.x + thread.group.x;
}

fn at(view: View, token: u32, column: u32) -> u32 {
    return token * view.stride + view.first + column;
}

fn ceil_div(count: u32, size: u32) -> u32 {
    return (count + size - 1u) / size;
}

// For kernels of 64 threads with one thread to an item: the thread's token and item.
fn token_and_item(thread: Thread, items: u32) -> vec2<u32> {
    let groups = ceil_div(items, 64u);
    let index = group_index(thread);
    return vec2(index / groups, index % groups * 64u + thread.lane);
}
