//! A function's values with no rounding. Products go to the CPU's kernels, and the cheap ops to
//! the interpreter.

use anetrain_ir::{Function, Heads, Op, Result, Value, interpret};
use anetrain_kernels::{Matrix, gemm};

/// Every value of `function`, by index. `FakeQuant` passes its operand on.
pub(crate) fn trace(
    function: &Function,
    inputs: Vec<Vec<f32>>,
    positions: &[u32],
) -> Result<Vec<Vec<f32>>> {
    let mut values = inputs;
    for node in function.nodes() {
        let matrix = |value: Value, transpose: bool| {
            let (rows, columns) = function.ty(value).dims(positions.len());
            let matrix = Matrix::new(&values[value.index()], rows, columns);
            if transpose { matrix.transposed() } else { matrix }
        };
        let result = if let Op::FakeQuant { x, .. } = node.op {
            values[x.index()].clone()
        } else if let Op::MatMul { a, b, transpose_a, transpose_b } = node.op {
            let (rows, columns) = function.ty(node.results[0]).dims(positions.len());
            let mut product = vec![0.0; rows * columns];
            gemm(matrix(a, transpose_a), matrix(b, transpose_b), &mut product, columns);
            product
        } else if let Op::Attention { q, k, v, heads } = node.op {
            attention([q, k, v].map(|value| &values[value.index()][..]), heads, positions)
        } else {
            let read = |value: Value| Ok(values[value.index()].clone());
            interpret::value_of(function, node.results[0], &node.op.operands(), read, positions)?
        };
        values.push(result);
    }
    Ok(values)
}

fn attention([q, k, v]: [&[f32]; 3], heads: Heads, positions: &[u32]) -> Vec<f32> {
    let (size, scale) = (heads.size, (heads.size as f32).sqrt().recip());
    let mut result = vec![0.0; q.len()];
    let mut start = 0;
    for length in positions.chunk_by(|_, &next| next != 0).map(<[u32]>::len) {
        let offset = |head: usize, of: usize| (start * of + head) * size;
        let mut scores = vec![0.0; length * length];
        for head in 0..heads.query {
            let part = |data, head, of| {
                let data: &[f32] = data;
                Matrix::strided(&data[offset(head, of)..], length, size, of * size, 1)
            };
            let [keys, values] =
                [k, v].map(|data| part(data, head / heads.group(), heads.key_value));
            gemm(part(q, head, heads.query), keys.transposed(), &mut scores, length);
            for (token, row) in scores.chunks_mut(length).enumerate() {
                let (seen, masked) = row.split_at_mut(token + 1);
                softmax(seen, scale);
                masked.fill(0.0);
            }
            let out = &mut result[offset(head, heads.query)..];
            gemm(Matrix::new(&scores, length, length), values, out, heads.query * size);
        }
        start += length;
    }
    result
}

fn softmax(scores: &mut [f32], scale: f32) {
    let largest = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    scores.iter_mut().for_each(|score| *score = ((*score - largest) * scale).exp());
    let sum: f32 = scores.iter().sum();
    scores.iter_mut().for_each(|score| *score /= sum);
}

#[cfg(test)]
mod tests {
    use anetrain_ir::{Builder, Type};

    use super::*;

    #[test]
    fn packed_grouped_attention_matches_the_interpreter() {
        let builder = Builder::new("attend");
        let types = [Type::Activation(12), Type::Matrix(4, 3), Type::Matrix(3, 12)];
        let [x, b, a] = types.map(|ty| builder.input(ty));
        let keys = x.linear(b.matmul(a));
        let heads = Heads::new(6, 2, 2);
        let function = builder.finish(x.attention(keys, keys * keys, heads)).unwrap();
        let positions = [0, 1, 2, 3, 0, 0, 1, 2];
        let fill = |ty: Type| (0..ty.elements(8)).map(|i| (i as f32 * 1.7).sin()).collect();
        let inputs: Vec<Vec<f32>> = types.map(fill).into();

        let wide = inputs.iter().map(|input| input.iter().map(|&x| x.into()).collect()).collect();
        let expected = interpret::run(&function, wide, &positions).remove(0);
        let actual = trace(&function, inputs, &positions).unwrap().pop().unwrap();
        assert_eq!(actual.len(), expected.len());
        for (actual, expected) in actual.into_iter().zip(expected) {
            assert!((f64::from(actual) - expected).abs() < 1e-4 * (1.0 + expected.abs()));
        }
    }
}
