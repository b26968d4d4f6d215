// Reads heads of `x`, turned by RoPE if there are angles. The kernel that follows binds `x`,
// `tokens` and `angles`, which holds a cosine and a sine for each position and pair.

fn turned(view: View, token: u32, column: u32, size: u32, pairs: u32) -> f32 {
    let index = at(view, token, column);
    let channel = column % size;
    if channel >= 2u * pairs {
        return x[index];
    }
    let angle = angles[tokens[token].position * pairs + channel % pairs];
    if channel < pairs {
        return x[index] * angle.x - x[index + pairs] * angle.y;
    }
    return x[index] * angle.x + x[index - pairs] * angle.y;
}

// Four channels of a head, with zeros past its end.
fn head_quad(view: View, token: u32, head: u32, size: u32, quad: u32, pairs: u32) -> vec4<f32> {
    var value = vec4(0.0);
    for (var i = 0u; i < 4u; i++) {
        if 4u * quad + i < size {
            value[i] = turned(view, token, head * size + 4u * quad + i, size, pairs);
        }
    }
    return value;
}
