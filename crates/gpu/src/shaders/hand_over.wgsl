// Writes a cache in the Neural Engine's layout: fp16, channel first. A thread writes one word,
// which holds two positions. Strides count words.

struct Shape { heads: u32, size: u32, head_stride: u32, channel_stride: u32 }

@group(0) @binding(1) var<uniform> shape: Shape;
@group(0) @binding(2) var<storage> cache: array<Stored>;
@group(0) @binding(3) var<storage, read_write> surface: array<u32>;

@compute @workgroup_size(64)
fn main(thread: Thread) {
    let channels = shape.heads * shape.size;
    let blocks = ceil_div(span.tokens, 128u);
    let channel = group_index(thread) / blocks;
    let word = group_index(thread) % blocks * 64u + thread.lane;
    if channel >= channels || 2u * word >= span.tokens {
        return;
    }
    let head = channel / shape.size;
    let padded = 4u * ceil_div(shape.size, 4u);
    let pitch = shape.heads * padded;
    let source = 2u * word * pitch + head * padded + channel % shape.size;
    let index = head * shape.head_stride + channel % shape.size * shape.channel_stride + word;
    if 2u * word + 1u < span.tokens {
        surface[index] = pack2x16float(vec2(f32(cache[source]), f32(cache[source + pitch])));
    } else {
        surface[index] = (surface[index] & 0xffff0000u) | pack2x16float(vec2(f32(cache[source]), 0.0));
    }
}
