//! Matrix products, convolutions and attention. Each sum is rounded to fp16 once, at its end (R34).

use anetrain_kernels::{Matrix, fixed_point_gemm, gemm};
use anetrain_mil::DType;
use anetrain_mil::graph::{Binary, Window};

use super::walk::Walk;
use super::{Kernels, View};
use crate::loops::{CHUNK, chunks, map, spread};
use crate::numerics::{FP16_NORMAL, Products};
use crate::pool::{Array, Buffer};

/// The terms that are worth handing to another thread.
const TASK_TERMS: usize = 1 << 20;

/// Row-major matrices, one after another, that may be read transposed.
#[derive(Clone, Copy)]
struct Matrices<'a> {
    data: &'a [f32],
    /// As stored.
    size: [usize; 2],
    transposed: bool,
}

impl<'a> Matrices<'a> {
    fn of(x: View<'a>, transposed: bool) -> Self {
        Self { data: x.data, size: *x.shape.last_chunk().expect("a rank of 2"), transposed }
    }

    fn rows(self) -> usize {
        self.size[usize::from(self.transposed)]
    }

    fn columns(self) -> usize {
        self.size[usize::from(!self.transposed)]
    }

    fn nth(self, index: usize) -> Self {
        let length = self.size[0] * self.size[1];
        Self { data: &self.data[index * length..][..length], ..self }
    }

    fn matrix(self) -> Matrix<'a> {
        let stored = Matrix::new(self.data, self.size[0], self.size[1]);
        if self.transposed { stored.transposed() } else { stored }
    }
}

/// A product's result is infinite from this magnitude (R35).
const OVERFLOW: f32 = 32768.0;

#[inline(always)]
fn zero_below(x: f32, least: f32) -> f32 {
    if x.abs() < least { 0.0 } else { x }
}

impl Kernels {
    /// Fills `out` with sums that are not yet rounded to fp16. `pick` gives the indices of the
    /// operands of each matrix of the result.
    fn multiply(
        &self,
        [a, b]: [Matrices; 2],
        out: &mut [f32],
        pick: &(dyn Fn(usize) -> [usize; 2] + Sync),
    ) {
        let products = self.numerics.products;
        let flush = |x: &[f32]| self.mapped(x, |chunk| map(chunk, |x| zero_below(x, FP16_NORMAL)));
        let flushed =
            [a, b].map(|x| (products == Products::FlushedFixedPoint).then(|| flush(x.data)));
        let a = Matrices { data: flushed[0].as_deref().unwrap_or(a.data), ..a };
        let b = Matrices { data: flushed[1].as_deref().unwrap_or(b.data), ..b };
        let (size, terms) = (a.rows() * b.columns(), out.len() * a.columns());
        spread(out, size, terms > TASK_TERMS, &|at, out| {
            let [left, right] = pick(at / size);
            let (left, right) = (a.nth(left).matrix(), b.nth(right).matrix());
            match products {
                Products::Exact => gemm(left, right, out, b.columns()),
                Products::FixedPoint | Products::FlushedFixedPoint => {
                    fixed_point_gemm(left, right, out)
                }
            }
        });
    }

    /// Adds any bias, which broadcasts over `shape`, and rounds the sums as the engine does.
    fn conclude(&self, mut sums: Buffer, bias: Option<View>, shape: &[usize]) -> Buffer {
        if let Some(bias) = bias {
            sums = self.exact().binary(Binary::Add, View { data: &sums, shape }, bias, shape);
        }
        let least = match self.numerics.products {
            Products::Exact => return sums,
            Products::FixedPoint => 0.0,
            Products::FlushedFixedPoint => FP16_NORMAL,
        };
        chunks(&mut sums, CHUNK, |_, chunk| {
            self.numerics.round(chunk);
            map(
                chunk,
                move |x| if x.abs() >= OVERFLOW { x * f32::INFINITY } else { zero_below(x, least) },
            );
        });
        sums
    }

    /// `[.., C, H, K]` with `[.., K, H, W]` gives `[.., C, H, W]`: a product for each `H`.
    pub(super) fn einsum(&self, operands: [(&Array, &[usize]); 2], shape: &[usize]) -> Array {
        let mut swap: Vec<usize> = (0..shape.len()).collect();
        swap.swap(shape.len() - 3, shape.len() - 2);
        let swapped = |shape: &[usize]| swap.iter().map(|&axis| shape[axis]).collect::<Vec<_>>();
        let turned = operands.map(|(x, shape)| (self.transpose(x, shape, &swap), swapped(shape)));
        let views = turned.each_ref().map(|(data, shape)| View { data, shape });
        let product = self.matmul(views, [false; 2], &swapped(shape));
        self.transpose(&product.into(), &swapped(shape), &swap)
    }

    pub(super) fn matmul(
        &self,
        operands: [View; 2],
        transposed: [bool; 2],
        shape: &[usize],
    ) -> Buffer {
        let batch = |shape: &'_ [usize]| shape.len() - 2;
        let walk =
            Walk::broadcast(&shape[..batch(shape)], operands.map(|x| &x.shape[..batch(x.shape)]));
        let matrices = [0, 1].map(|side| Matrices::of(operands[side], transposed[side]));
        let mut sums = self.pool.take(shape.iter().product());
        let pick = |index| walk.offsets(index).map(|at| at as usize);
        self.multiply(matrices, &mut sums, &pick);
        self.conclude(sums, None, shape)
    }

    pub(super) fn linear(&self, x: View, weight: View, bias: Option<View>) -> Buffer {
        let weight = Matrices::of(weight, true);
        let rows = x.data.len() / weight.rows();
        let x = Matrices { data: x.data, size: [rows, weight.rows()], transposed: false };
        let mut sums = self.pool.take(rows * weight.columns());
        self.multiply([x, weight], &mut sums, &|_| [0, 0]);
        self.conclude(sums, bias, &[rows, weight.columns()])
    }

    pub(super) fn conv(
        &self,
        x: View,
        weight: View,
        bias: Option<View>,
        window: Window,
        shape: &[usize],
    ) -> Buffer {
        let (groups, positions) = (window.groups, shape[2] * shape[3]);
        let (outputs, taps) = (shape[1] / groups, weight.data.len() / shape[1]);
        let filters = Matrices { data: weight.data, size: [outputs, taps], transposed: false };
        let pointwise =
            weight.shape[2..] == [1, 1] && window.strides == [1, 1] && shape[2..] == x.shape[2..];
        let mut sums = self.pool.take(shape.iter().product());
        let images = x.data.chunks(x.data.len() / (shape[0] * groups));
        for (index, (image, out)) in images.zip(sums.chunks_mut(outputs * positions)).enumerate() {
            let image = View { data: image, shape: &x.shape[2..] };
            let patches =
                (!pointwise).then(|| self.patches(image, weight.shape, window, &shape[2..]));
            let data = patches.as_deref().unwrap_or(image.data);
            let columns = Matrices { data, size: [taps, positions], transposed: false };
            self.multiply([filters.nth(index % groups), columns], out, &|_| [0, 0]);
        }
        let per_channel = [shape[1], 1, 1];
        self.conclude(sums, bias.map(|bias| View { shape: &per_channel, ..bias }), shape)
    }

    /// For each tap of the kernel, the pixel under it at each position of the result.
    /// `image` holds the planes of one group, and its shape is that of one plane.
    fn patches(&self, image: View, kernel: &[usize], window: Window, result: &[usize]) -> Buffer {
        let (area, positions) = (kernel[2] * kernel[3], result[0] * result[1]);
        self.fill(kernel[1] * area * positions, positions, |at, patch| {
            let (channel, tap) = (at / positions / area, at / positions % area);
            let source = |axis: usize, position: usize, tap: usize| {
                let padded = position * window.strides[axis] + tap * window.dilations[axis];
                padded.checked_sub(window.pad[axis]).filter(|&index| index < image.shape[axis])
            };
            for (position, out) in patch.iter_mut().enumerate() {
                let row = source(0, position / result[1], tap / kernel[3]);
                let column = source(1, position % result[1], tap % kernel[3]);
                *out = row.zip(column).map_or(0.0, |(row, column)| {
                    image.data[(channel * image.shape[0] + row) * image.shape[1] + column]
                });
            }
        })
    }

    pub(super) fn attention(
        &self,
        [query, key, value]: [View; 3],
        mask: Option<(View, DType)>,
        result: &[usize],
    ) -> Buffer {
        let (exact, last) = (self.exact(), result.len() - 1);
        let shape = &[&result[..last], &[key.shape[last - 1]]].concat();
        let mut scores = exact.matmul([query, key], [false, true], shape);
        let scale = 1.0 / (query.shape[last] as f32).sqrt();
        map(&mut scores, move |score| score * scale);
        if let Some((mask, dtype)) = mask {
            let open = View { data: &scores, shape };
            scores = match dtype {
                DType::Bool => exact
                    .select([mask, open, View { data: &[f32::NEG_INFINITY], shape: &[] }], shape),
                _ => exact.binary(Binary::Add, open, mask, shape),
            };
        }
        let weights = exact.softmax(View { data: &scores, shape }, last);
        self.matmul([View { data: &weights, shape }, value], [false, false], result)
    }
}
