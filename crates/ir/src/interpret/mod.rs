//! What each op means, in plain f64 loops. Nothing here is meant to be fast.

mod recurrent;

use crate::{Function, Heads, Op, Result, Type, Value, int8};

/// Runs `function` on row-major `inputs`, for as many tokens as there are `positions`.
pub fn run(function: &Function, inputs: Vec<Vec<f64>>, positions: &[u32]) -> Vec<Vec<f64>> {
    let mut values = inputs;
    for node in function.nodes() {
        let view = |value: &Value| Rows::new(&values[value.index()], function.ty(*value));
        let operands: Vec<Rows<'_>> = node.op.operands().iter().map(view).collect();
        let results = evaluate(function, &node.op, &operands, positions);
        values.extend(results);
    }
    function.outputs().iter().map(|output| values[output.index()].clone()).collect()
}

/// One value of a function, in f32. `given` has the values that it is computed from, and `read`
/// supplies each of those.
pub fn value_of(
    function: &Function,
    value: Value,
    given: &[Value],
    read: impl Fn(Value) -> Result<Vec<f32>>,
    positions: &[u32],
) -> Result<Vec<f32>> {
    let widen = |&source: &Value| Ok(read(source)?.into_iter().map(f64::from).collect());
    let inputs = given.iter().map(widen).collect::<Result<_>>()?;
    let part = function.extract(function.name(), given, &[value]);
    Ok(run(&part, inputs, positions)[0].iter().map(|&x| x as f32).collect())
}

/// A row-major matrix.
#[derive(Clone, Copy)]
pub(crate) struct Rows<'a> {
    data: &'a [f64],
    width: usize,
}

impl<'a> Rows<'a> {
    pub(crate) fn new(data: &'a [f64], ty: Type) -> Self {
        Self { data, width: ty.width() }
    }

    fn transposed(self) -> Vec<f64> {
        let column = |index| self.data.iter().skip(index).step_by(self.width);
        (0..self.width).flat_map(column).copied().collect()
    }

    fn zip(self, other: Self, combine: impl Fn(f64, f64) -> f64) -> Vec<f64> {
        self.data.iter().zip(other.data.iter().cycle()).map(|(&a, &b)| combine(a, b)).collect()
    }

    /// The channels of one head of one token.
    fn head(self, token: usize, head: usize, size: usize) -> std::ops::Range<usize> {
        let start = token * self.width + head * size;
        start..start + size
    }
}

fn evaluate(
    function: &Function,
    op: &Op,
    operands: &[Rows<'_>],
    positions: &[u32],
) -> Vec<Vec<f64>> {
    let first = operands[0];
    let result = match *op {
        Op::Add(..) | Op::AddBias { .. } => first.zip(operands[1], |a, b| a + b),
        Op::Mul(..) | Op::ScaleBy { .. } => first.zip(operands[1], |a, b| a * b),
        Op::Scale { factor, .. } => first.data.iter().map(|x| x * f64::from(factor)).collect(),
        Op::Glu { .. } => first.zip(operands[1], |x, gate| x / (1.0 + (-gate).exp())),
        Op::MatMul { transpose_a, transpose_b, .. } => {
            product(first, transpose_a, operands[1], transpose_b)
        }
        Op::SumTokens(..) => sum_rows(first.data, first.width),
        Op::RmsNorm { epsilon, .. } => {
            let normed = normalize(first.data, operands[1].width, epsilon);
            Rows { data: &normed, ..first }.zip(operands[1], |x, gain| x * gain)
        }
        Op::RmsNormGainGrad { size, epsilon, .. } => {
            let normed = normalize(operands[1].data, size, epsilon);
            sum_rows(&first.zip(Rows { data: &normed, ..first }, |dy, x| dy * x), size)
        }
        Op::RmsNormInputGrad { epsilon, .. } => {
            rms_norm_input_grad(first, operands[1], operands[2], epsilon)
        }
        Op::Rope { ref rotation, inverse, .. } => {
            let half = rotation.frequencies.len();
            let turn = |index: usize| {
                let channel = index % rotation.head_size;
                if channel >= 2 * half {
                    return first.data[index];
                }
                let (sin, cos) = rotation.sin_cos(positions[index / first.width], channel % half);
                let sin = if inverse { -sin } else { sin };
                let partner = if channel < half {
                    -first.data[index + half]
                } else {
                    first.data[index - half]
                };
                first.data[index] * cos + partner * sin
            };
            (0..first.data.len()).map(turn).collect()
        }
        Op::Attention { heads, .. } => attention(first, operands[1], operands[2], heads, positions),
        Op::AttentionGrad { heads, .. } => return attention_grad(operands, heads, positions),
        Op::Conv { reversed, .. } => recurrent::convolve(first, operands[1], reversed, positions),
        Op::ConvWeightGrad { taps, .. } => {
            recurrent::weight_grad(first, operands[1], taps, positions)
        }
        Op::DeltaRule { heads, .. } => recurrent::delta_rule(operands, heads, positions),
        Op::DeltaRuleGrad { heads, .. } => {
            return recurrent::delta_rule_grad(operands, heads, positions);
        }
        Op::Fused { .. } | Op::FusedGrad { .. } => {
            let parts = function.decomposition(op).expect("a verified node");
            let inputs = operands.iter().map(|rows| rows.data.to_vec()).collect();
            return run(&parts, inputs, positions);
        }
        Op::FakeQuant { .. } => {
            first.zip(operands[1], |x, scale| int8::fake_quantize(x as f32, scale as f32).into())
        }
    };
    vec![result]
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

pub(crate) fn add_scaled(into: &mut [f64], factor: f64, x: &[f64]) {
    into.iter_mut().zip(x).for_each(|(sum, x)| *sum += factor * x);
}

pub(crate) fn softmax(scores: &[f64]) -> Vec<f64> {
    let log_sum = log_sum_exp(scores);
    scores.iter().map(|score| (score - log_sum).exp()).collect()
}

pub(crate) fn log_sum_exp(scores: &[f64]) -> f64 {
    let largest = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    largest + scores.iter().map(|score| (score - largest).exp()).sum::<f64>().ln()
}

pub(crate) fn product(a: Rows<'_>, transpose_a: bool, b: Rows<'_>, transpose_b: bool) -> Vec<f64> {
    let depth = if transpose_a { a.data.len() / a.width } else { a.width };
    let rows = if transpose_a { a.transposed() } else { a.data.to_vec() };
    let columns = if transpose_b { b.data.to_vec() } else { b.transposed() };
    rows.chunks(depth)
        .flat_map(|row| columns.chunks(depth).map(|column| dot(row, column)))
        .collect()
}

fn sum_rows(data: &[f64], width: usize) -> Vec<f64> {
    let mut sum = vec![0.0; width];
    data.chunks(width).for_each(|row| add_scaled(&mut sum, 1.0, row));
    sum
}

fn inverse_rms(x: &[f64], epsilon: f32) -> f64 {
    (dot(x, x) / x.len() as f64 + f64::from(epsilon)).sqrt().recip()
}

fn normalize(x: &[f64], size: usize, epsilon: f32) -> Vec<f64> {
    let factors =
        x.chunks(size).flat_map(|run| std::iter::repeat_n(inverse_rms(run, epsilon), size));
    x.iter().zip(factors).map(|(x, factor)| x * factor).collect()
}

fn rms_norm_input_grad(dy: Rows<'_>, x: Rows<'_>, gain: Rows<'_>, epsilon: f32) -> Vec<f64> {
    let size = gain.width;
    let mut dx = dy.zip(gain, |dy, gain| dy * gain);
    for (dx, x) in dx.chunks_mut(size).zip(x.data.chunks(size)) {
        let factor = inverse_rms(x, epsilon);
        add_scaled(dx, -dot(dx, x) * factor * factor / size as f64, x);
        dx.iter_mut().for_each(|dx| *dx *= factor);
    }
    dx
}

/// For one query head of one token: each token that it sees, and the weight that it gives to it.
fn attention_weights(
    q: Rows<'_>,
    k: Rows<'_>,
    heads: Heads,
    at: (usize, usize),
    position: u32,
) -> Vec<(usize, f64)> {
    let (token, head) = at;
    let seen = token - heads.reach(position as usize)..token + 1;
    let query = &q.data[q.head(token, head, heads.size)];
    let score = |other| {
        dot(query, &k.data[k.head(other, head / heads.group(), heads.size)])
            / (heads.size as f64).sqrt()
    };
    let scores: Vec<f64> = seen.clone().map(score).collect();
    seen.zip(softmax(&scores)).collect()
}

fn attention(q: Rows<'_>, k: Rows<'_>, v: Rows<'_>, heads: Heads, positions: &[u32]) -> Vec<f64> {
    let mut y = vec![0.0; q.data.len()];
    for (token, &position) in positions.iter().enumerate() {
        for head in 0..heads.query {
            for (other, weight) in attention_weights(q, k, heads, (token, head), position) {
                let value = &v.data[v.head(other, head / heads.group(), heads.size)];
                add_scaled(&mut y[q.head(token, head, heads.size)], weight, value);
            }
        }
    }
    y
}

fn attention_grad(operands: &[Rows<'_>], heads: Heads, positions: &[u32]) -> Vec<Vec<f64>> {
    let [dy, q, k, v, y] = std::array::from_fn(|index| operands[index]);
    let [mut dq, mut dk, mut dv] = [q, k, v].map(|x| vec![0.0; x.data.len()]);
    for (token, &position) in positions.iter().enumerate() {
        for head in 0..heads.query {
            let here = q.head(token, head, heads.size);
            let dy = &dy.data[here.clone()];
            let mean = dot(dy, &y.data[here.clone()]);
            for (other, weight) in attention_weights(q, k, heads, (token, head), position) {
                let there = k.head(other, head / heads.group(), heads.size);
                let d_score =
                    weight * (dot(dy, &v.data[there.clone()]) - mean) / (heads.size as f64).sqrt();
                add_scaled(&mut dq[here.clone()], d_score, &k.data[there.clone()]);
                add_scaled(&mut dk[there.clone()], d_score, &q.data[here.clone()]);
                add_scaled(&mut dv[there], weight, dy);
            }
        }
    }
    vec![dq, dk, dv]
}
