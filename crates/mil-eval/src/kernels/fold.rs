//! Reductions, and the norms that are made of them.

use anetrain_mil::graph::{Binary, Reduction, Unary, Window};
use rayon::prelude::*;

use super::elementwise::{apply, larger, smaller};
use super::{Kernels, View};
use crate::loops::{CHUNK, TASK, chunks, map, spread, vectorized};
use crate::pool::Buffer;

/// The reductions that take one pass.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Fold {
    Sum,
    SumOfSquares,
    Max,
    Min,
}

impl Fold {
    /// The fold that joins this one's partial results.
    fn join(self) -> Self {
        if self == Self::SumOfSquares { Self::Sum } else { self }
    }

    /// Folds the rows of `x`, each as long as `out`, into `out`.
    fn rows(self, x: &[f32], out: &mut [f32]) {
        #[inline(always)]
        fn with(x: &[f32], out: &mut [f32], first: f32, step: impl Fn(f32, f32) -> f32) {
            out.fill(first);
            vectorized(
                #[inline(always)]
                move || {
                    for row in x.chunks(out.len()) {
                        out.iter_mut().zip(row).for_each(|(out, &x)| *out = step(*out, x));
                    }
                },
            );
        }
        match self {
            Self::Sum => with(x, out, 0.0, |sum, x| sum + x),
            Self::SumOfSquares => with(x, out, 0.0, |sum, x| sum + x * x),
            Self::Max => with(x, out, f32::NEG_INFINITY, larger),
            Self::Min => with(x, out, f32::INFINITY, smaller),
        }
    }

    /// Folds all of `x` into one number, in lanes so that it vectorises.
    pub fn all(self, x: &[f32]) -> f32 {
        #[inline(always)]
        fn with(
            x: &[f32],
            first: f32,
            term: impl Fn(f32) -> f32,
            join: impl Fn(f32, f32) -> f32,
        ) -> f32 {
            vectorized(
                #[inline(always)]
                move || {
                    let (groups, rest) = x.as_chunks::<16>();
                    let mut lanes = [first; 16];
                    for group in groups {
                        lanes = std::array::from_fn(|lane| join(lanes[lane], term(group[lane])));
                    }
                    lanes.into_iter().chain(rest.iter().map(|&x| term(x))).fold(first, &join)
                },
            )
        }
        match self {
            Self::Sum => with(x, 0.0, |x| x, |a, b| a + b),
            Self::SumOfSquares => with(x, 0.0, |x| x * x, |a, b| a + b),
            Self::Max => with(x, f32::NEG_INFINITY, |x| x, larger),
            Self::Min => with(x, f32::INFINITY, |x| x, smaller),
        }
    }

    /// Like `rows`. A long input is folded in blocks, on several threads.
    fn block(self, x: &[f32], out: &mut [f32]) {
        let size = out.len() * TASK.div_ceil(out.len()).max(16);
        if x.len() >= 2 * size {
            let part = |block| {
                let mut part = vec![0.0; out.len()];
                self.block(block, &mut part);
                part
            };
            let parts: Vec<_> = x.par_chunks(size).map(part).collect();
            self.join().rows(&parts.concat(), out);
        } else if let [only] = out {
            *only = self.all(x);
        } else {
            self.rows(x, out);
        }
    }
}

/// `shape` with size 1 on the axes whose mark is `mark`.
fn flattened(shape: &[usize], marks: &[bool], mark: bool) -> Vec<usize> {
    shape.iter().zip(marks).map(|(&size, &is)| if is == mark { 1 } else { size }).collect()
}

impl Kernels {
    /// Folds the middle axis of `[outer, length, inner]`, without rounding.
    pub(super) fn fold_axis(&self, fold: Fold, x: &[f32], length: usize, inner: usize) -> Buffer {
        let mut out = self.pool.take(x.len() / length);
        let size = inner * CHUNK.div_ceil(length * inner);
        spread(&mut out, size, x.len() >= 2 * TASK, &|at, chunk| {
            let blocks = x[at * length..].chunks(length * inner);
            chunk.chunks_mut(inner).zip(blocks).for_each(|(out, block)| fold.block(block, out));
        });
        out
    }

    /// Folds each group of neighbouring reduced axes in turn, from the last.
    fn fold(&self, mut fold: Fold, x: View, reduced: &[bool]) -> Buffer {
        let axes: Vec<_> = x.shape.iter().zip(reduced).filter(|(size, _)| **size > 1).collect();
        let (mut done, mut inner) = (None::<Buffer>, 1);
        for group in axes.chunk_by(|a, b| a.1 == b.1).rev() {
            let length = group.iter().map(|(size, _)| **size).product();
            if *group[0].1 {
                done = Some(self.fold_axis(fold, done.as_deref().unwrap_or(x.data), length, inner));
                fold = fold.join();
            } else {
                inner *= length;
            }
        }
        done.unwrap_or_else(|| self.fold_axis(fold, x.data, 1, inner))
    }

    /// `exp(x - max)`, the maxima, and the sums of the first, all without rounding.
    fn shifted_exponentials(&self, x: View, reduced: &[bool]) -> [Buffer; 3] {
        let (peaks, shape) = (self.fold(Fold::Max, x, reduced), &flattened(x.shape, reduced, true));
        let mut powers = self.exact().binary(Binary::Sub, x, View { data: &peaks, shape }, x.shape);
        chunks(&mut powers, CHUNK, |_, chunk| apply(Unary::Exp, chunk));
        let sums = self.fold(Fold::Sum, View { data: &powers, ..x }, reduced);
        [powers, peaks, sums]
    }

    pub(super) fn reduce(&self, function: Reduction, x: View, reduced: &[bool]) -> Buffer {
        let mut out = match function {
            Reduction::Sum | Reduction::Mean => self.fold(Fold::Sum, x, reduced),
            Reduction::SumSquare | Reduction::L2Norm => self.fold(Fold::SumOfSquares, x, reduced),
            Reduction::L1Norm => {
                let sizes = self.exact().unary(Unary::Abs, x.data);
                self.fold(Fold::Sum, View { data: &sizes, ..x }, reduced)
            }
            Reduction::Max => self.fold(Fold::Max, x, reduced),
            Reduction::Min => self.fold(Fold::Min, x, reduced),
            Reduction::LogSumExp => {
                let [_, peaks, mut sums] = self.shifted_exponentials(x, reduced);
                sums.iter_mut().zip(&*peaks).for_each(|(sum, peak)| *sum = sum.ln() + peak);
                sums
            }
        };
        let count = (x.data.len() / out.len()) as f32;
        match function {
            Reduction::Mean => map(&mut out, |sum| sum / count),
            Reduction::L2Norm => apply(Unary::Sqrt, &mut out),
            _ => {}
        }
        self.round(&mut out);
        out
    }

    pub(super) fn softmax(&self, x: View, axis: usize) -> Buffer {
        let length = x.shape[axis];
        if x.shape[axis + 1..].iter().any(|&size| size > 1) {
            let reduced: Vec<_> = (0..x.shape.len()).map(|other| other == axis).collect();
            let [powers, _, sums] = self.shifted_exponentials(x, &reduced);
            let sums = View { data: &sums, shape: &flattened(x.shape, &reduced, true) };
            return self.binary(Binary::RealDiv, View { data: &powers, ..x }, sums, x.shape);
        }
        self.fill(x.data.len(), length * CHUNK.div_ceil(length), |at, rows| {
            rows.copy_from_slice(&x.data[at..at + rows.len()]);
            for row in rows.chunks_mut(length) {
                let peak = Fold::Max.all(row);
                map(row, move |x| x - peak);
                apply(Unary::Exp, row);
                let sum = Fold::Sum.all(row);
                map(row, move |x| x / sum);
            }
            self.numerics.round(rows);
        })
    }

    pub(super) fn l2_norm(&self, x: View, epsilon: f32) -> Buffer {
        let reduced: Vec<_> = (0..x.shape.len()).map(|axis| axis + 3 >= x.shape.len()).collect();
        let mut lengths = self.fold(Fold::SumOfSquares, x, &reduced);
        map(&mut lengths, move |squares| (squares + epsilon).sqrt());
        let lengths = View { data: &lengths, shape: &flattened(x.shape, &reduced, true) };
        self.binary(Binary::RealDiv, x, lengths, x.shape)
    }

    pub(super) fn max_pool(
        &self,
        x: View,
        kernel: [usize; 2],
        window: Window,
        shape: &[usize],
    ) -> Buffer {
        let (sizes, positions) = (&x.shape[2..], shape[2] * shape[3]);
        // The padding is cut off first, so that a huge kernel costs no more than the image.
        let under = |axis: usize, position: usize| {
            let start = position * window.strides[axis];
            let [start, end] =
                [start, start + kernel[axis]].map(|at| at.saturating_sub(window.pad[axis]));
            start.min(sizes[axis])..end.min(sizes[axis])
        };
        self.fill(shape.iter().product(), positions, |at, plane| {
            let image = &x.data[at / positions * sizes[0] * sizes[1]..];
            for (position, out) in plane.iter_mut().enumerate() {
                let columns = under(1, position % shape[3]);
                let rows = under(0, position / shape[3])
                    .map(|row| &image[row * sizes[1]..][columns.clone()]);
                *out = rows.flatten().copied().fold(f32::NEG_INFINITY, larger);
            }
        })
    }

    pub(super) fn layer_norm(
        &self,
        x: View,
        reduced: &[bool],
        [gamma, beta]: [Option<&[f32]>; 2],
        epsilon: f32,
    ) -> Buffer {
        let exact = self.exact();
        let with = |function, data: &[f32], other: &[f32], shape: &[usize]| {
            exact.binary(function, View { data, ..x }, View { data: other, shape }, x.shape)
        };
        let [kept, learned] = [true, false].map(|mark| flattened(x.shape, reduced, mark));
        let centred = with(Binary::Sub, x.data, &exact.reduce(Reduction::Mean, x, reduced), &kept);
        let mut spreads = self.fold(Fold::SumOfSquares, View { data: &centred, ..x }, reduced);
        let count = (x.data.len() / spreads.len()) as f32;
        map(&mut spreads, |squares| (squares / count + epsilon).sqrt());
        let mut out = with(Binary::RealDiv, &centred, &spreads, &kept);
        for (function, given) in [(Binary::Mul, gamma), (Binary::Add, beta)] {
            if let Some(given) = given {
                out = with(function, &out, given, &learned);
            }
        }
        self.round(&mut out);
        out
    }
}
