//! Causal attention over one example, with products in f32 and the softmax in f64.
//!
//! Every operand has a row for each token. If there are fewer queries than keys, the queries are
//! those of the last tokens.

use anetrain_ir::Heads;
use anetrain_kernels::{Matrix, gemm};
use rayon::prelude::*;

/// One query head's part of the operands.
struct Head<'a> {
    q: Matrix<'a>,
    k: Matrix<'a>,
    v: Matrix<'a>,
    heads: Heads,
}

/// The columns of one head, from rows of `count` heads.
fn columns(rows: &[f32], head: usize, count: usize, size: usize) -> Matrix<'_> {
    Matrix::strided(&rows[head * size..], rows.len() / (count * size), size, count * size, 1)
}

pub fn product(a: Matrix<'_>, b: Matrix<'_>) -> Vec<f32> {
    let (rows, columns) = (a.shape()[0], b.shape()[1]);
    let mut out = vec![0.0; rows * columns];
    gemm(a, b, &mut out, columns);
    out
}

impl<'a> Head<'a> {
    fn new([q, k, v]: [&'a [f32]; 3], heads: Heads, index: usize) -> Self {
        let shared = |rows| columns(rows, index / heads.group(), heads.key_value, heads.size);
        Self { q: columns(q, index, heads.query, heads.size), k: shared(k), v: shared(v), heads }
    }

    /// Views a number for each query and key.
    fn by_query_and_key<'b>(&self, data: &'b [f32]) -> Matrix<'b> {
        Matrix::new(data, self.q.shape()[0], self.k.shape()[0])
    }

    fn root_of_size(&self) -> f64 {
        (self.q.shape()[1] as f64).sqrt()
    }

    /// The softmax of each query's scores.
    fn weights(&self) -> Vec<f32> {
        let (queries, keys) = (self.q.shape()[0], self.k.shape()[0]);
        let mut scores = product(self.q, self.k.transposed());
        for (query, row) in scores.chunks_mut(keys).enumerate() {
            let last = keys - queries + query;
            let (seen, hidden) = row.split_at_mut(last + 1);
            seen[..last - self.heads.reach(last)].fill(f32::NEG_INFINITY);
            let largest = seen.iter().copied().fold(f32::NEG_INFINITY, f32::max);
            seen.iter_mut()
                .for_each(|x| *x = (f64::from(*x - largest) / self.root_of_size()).exp() as f32);
            let total: f64 = seen.iter().map(|&x| f64::from(x)).sum();
            seen.iter_mut().for_each(|x| *x = (f64::from(*x) / total) as f32);
            hidden.fill(0.0);
        }
        scores
    }

    /// The gradients of this head's queries, and its share of those of its keys and values.
    fn gradients(&self, dy: Matrix<'_>) -> [Vec<f32>; 3] {
        let (weights, keys) = (self.weights(), self.k.shape()[0]);
        let mut d_scores = product(dy, self.v.transposed());
        for (row, weights) in d_scores.chunks_mut(keys).zip(weights.chunks(keys)) {
            // Dividing by the rounded weights' own sum keeps a saturated row's gradient precise.
            let total: f64 = weights.iter().map(|&weight| f64::from(weight)).sum();
            let terms =
                row.iter().zip(weights).map(|(&x, &weight)| f64::from(x) * f64::from(weight));
            let mean = terms.sum::<f64>() / total;
            for (x, &weight) in row.iter_mut().zip(weights) {
                *x = (f64::from(weight) * (f64::from(*x) - mean) / self.root_of_size()) as f32;
            }
        }
        let (d_scores, weights) =
            (self.by_query_and_key(&d_scores), self.by_query_and_key(&weights));
        [
            product(d_scores, self.k),
            product(d_scores.transposed(), self.q),
            product(weights.transposed(), dy),
        ]
    }
}

/// Rows of `count` heads, from each query head's part. Parts that share a head are added.
fn join<'a>(
    parts: impl ExactSizeIterator<Item = &'a Vec<f32>>,
    count: usize,
    size: usize,
) -> Vec<f32> {
    let (group, mut rows) = (parts.len() / count, Vec::new());
    for (index, part) in parts.enumerate() {
        rows.resize(part.len() * count, 0.0);
        for (row, addend) in rows.chunks_mut(count * size).zip(part.chunks(size)) {
            row[index / group * size..].iter_mut().zip(addend).for_each(|(sum, x)| *sum += x);
        }
    }
    rows
}

/// The attention of these queries, keys and values.
pub fn attend(qkv: [&[f32]; 3], heads: Heads) -> Vec<f32> {
    let of_head = |index| {
        let head = Head::new(qkv, heads, index);
        product(head.by_query_and_key(&head.weights()), head.v)
    };
    let parts: Vec<_> = (0..heads.query).into_par_iter().map(of_head).collect();
    join(parts.iter(), heads.query, heads.size)
}

/// The gradients of the queries, keys and values.
pub fn gradients(dy: &[f32], qkv: [&[f32]; 3], heads: Heads) -> [Vec<f32>; 3] {
    let of_head =
        |index| Head::new(qkv, heads, index).gradients(columns(dy, index, heads.query, heads.size));
    let parts: Vec<_> = (0..heads.query).into_par_iter().map(of_head).collect();
    let counts = [heads.query, heads.key_value, heads.key_value];
    std::array::from_fn(|which| join(parts.iter().map(|it| &it[which]), counts[which], heads.size))
}
