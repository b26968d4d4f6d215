//! A matrix product, its sharing among threads, and the choice of the kernel for each part.
//! Each element is summed by one task, in one order.

use std::ops::Range;

use crate::memory::BLOCK;
use crate::pool::{Pool, share};
use crate::simd::Simd;
use crate::tile::TILE_PANELS;
use crate::upcoming::Upcoming;
use crate::weight::{Operand, RUN};
use crate::{Bf16Unit, Panels, Precision, Weight, blas, staged, tile};

/// The fewest multiplications worth a task of their own.
const GRAIN: usize = 1 << 17;

/// A product with a shorter side, such as an adapter's, stays in f32: rounding would cost more than it saves.
const SHORTEST_BF16_SIDE: usize = 32;

/// `out = addend + factor · op(a) · op(b)`, where `op` transposes if the operand's flag is set.
#[derive(Clone, Copy, Debug)]
pub struct Product<B = Panels> {
    pub a: Panels,
    pub transpose_a: bool,
    pub b: B,
    pub transpose_b: bool,
    pub factor: f32,
    /// Has the shape and stride of `out`, and may be `out`.
    pub addend: Option<Panels>,
    pub out: Panels,
    /// Whether to return the sum of the squares of `out`, taken while it is in registers.
    pub measure: bool,
}

impl<B: Operand> Product<B> {
    /// `out = a · b`.
    #[inline]
    pub fn new(a: Panels, b: B, out: Panels) -> Self {
        let (transpose_a, transpose_b) = (false, false);
        Self { a, transpose_a, b, transpose_b, factor: 1.0, addend: None, out, measure: false }
    }

    /// The length of each sum, which is never 0.
    #[inline]
    pub fn depth(&self) -> usize {
        if self.transpose_a { self.a.rows } else { self.a.columns }
    }

    /// The product that gives a part of `out` from a part of the depth. Each range starts at a
    /// multiple of the lanes, and one of a packed weight's columns at a multiple of 32.
    #[inline(always)]
    pub fn block<S: Simd>(
        &self,
        rows: Range<usize>,
        columns: Range<usize>,
        depth: Range<usize>,
    ) -> Self {
        #[inline(always)]
        fn part<S: Simd, M: Operand>(
            matrix: M,
            transposed: bool,
            rows: &Range<usize>,
            columns: &Range<usize>,
        ) -> M {
            let (rows, columns) = if transposed { (columns, rows) } else { (rows, columns) };
            matrix.part::<S>(rows.clone(), columns.clone())
        }
        let addend = if depth.start == 0 { self.addend } else { Some(self.out) };
        Self {
            a: part::<S, _>(self.a, self.transpose_a, &rows, &depth),
            b: part::<S, _>(self.b, self.transpose_b, &depth, &columns),
            addend: addend.map(|addend| part::<S, _>(addend, false, &rows, &columns)),
            out: part::<S, _>(self.out, false, &rows, &columns),
            measure: self.measure && depth.end == self.depth(),
            ..*self
        }
    }

    /// The same product, with `b` in another form.
    #[inline(always)]
    pub(crate) fn with_b<C>(&self, b: C) -> Product<C> {
        let Self { a, transpose_a, transpose_b, factor, addend, out, measure, .. } = *self;
        Product { a, transpose_a, b, transpose_b, factor, addend, out, measure }
    }

    /// The precision for all parts of this product, where `wanted` was asked for.
    pub fn precision(&self, wanted: Precision) -> Precision {
        let shortest = self.out.rows.min(self.out.columns).min(self.depth());
        if shortest < SHORTEST_BF16_SIDE { Precision::F32 } else { wanted }
    }
}

/// `0..length` in ranges of `size`, of which the last may be shorter.
pub(crate) fn ranges(length: usize, size: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    (0..length).step_by(size).map(move |start| start..length.min(start + size))
}

/// How a product is cut into tasks, in rows and columns.
struct Tasks {
    /// The size that a task aims for.
    shape: [usize; 2],
    /// It is a multiple of this.
    unit: [usize; 2],
}

impl Tasks {
    fn of<S: Simd>(product: &Product<Weight>, precision: Precision) -> Self {
        // Whole tiles, once there are so many that uneven shares do not matter.
        let rows =
            if product.out.rows >= 64 * S::LANES { TILE_PANELS * S::LANES } else { S::LANES };
        // Processors with 16 lanes have at least 1 MiB of second-level cache, and others often half.
        let narrow = if S::LANES == 16 { 384 } else { 96 };
        let (shape, unit) = match (precision, product.b) {
            _ if S::COLUMN_MAJOR => ([BLOCK; 2], [S::LANES, RUN]),
            // Wide, as each task converts all of its rows of the left operand.
            (Precision::Bf16(unit), _) if unit != Bf16Unit::None => ([512, 2048], [RUN; 2]),
            (Precision::Bf16(_), _) | (_, Weight::Packed(_)) => ([528, narrow], [rows, RUN]),
            // Wide, so that each transposed strip is used often, and low, so that the sums stay cached.
            _ if product.transpose_a => ([48, 1024], [rows, S::LANES]),
            // High, so that a weight comes from memory once, and narrow, so that it then stays cached.
            _ => ([528, narrow], [rows, S::LANES]),
        };
        Self { shape, unit }
    }

    /// Into how many parts to cut the rows and the columns. Each part has at least one unit.
    fn cuts(&self, product: &Product<Weight>, threads: usize) -> [usize; 2] {
        let (shape, depth) = ([product.out.rows, product.out.columns], product.depth());
        let most = [0, 1].map(|axis| shape[axis].div_ceil(self.unit[axis]));
        let mut cuts = [0, 1].map(|axis| shape[axis].div_ceil(self.shape[axis]));

        let wanted = (shape[0] * shape[1] * depth / GRAIN).min(threads);
        while cuts[0] * cuts[1] < wanted && cuts != most {
            let is_high = cuts[0] < most[0] && shape[0] / cuts[0] > 2 * shape[1] / cuts[1];
            cuts[usize::from(!is_high && cuts[1] < most[1])] += 1;
        }
        // A last round that only some threads take part in matters when the rounds are few.
        let axis = usize::from(!product.transpose_a && most[1] > cuts[1]);
        let comes_out_even = |&count: &usize| (count * cuts[1 - axis]).is_multiple_of(threads);
        if wanted == threads && cuts[0] * cuts[1] < 16 * threads {
            cuts[axis] = (cuts[axis]..=most[axis].min(2 * cuts[axis]))
                .find(comes_out_even)
                .unwrap_or(cuts[axis]);
        }
        cuts
    }
}

/// Computes `product`. Returns the sum of squares that it asks for, or 0.
pub unsafe fn parallel<S: Simd>(
    pool: &Pool,
    product: &Product<Weight>,
    precision: Precision,
) -> f64 {
    let precision = product.precision(precision);
    let tasks = Tasks::of::<S>(product, precision);
    // A thread that takes two tasks in bf16 converts the left operand twice. Only the order of a sum of
    // squares depends on the cuts.
    let threads = if product.measure { pool.threads() } else { pool.threads_at_hand() };
    let [down, across] = tasks.cuts(product, threads);
    let part = |task: usize| {
        let rows = share(product.out.rows, tasks.unit[0], down, task / across);
        let columns = share(product.out.columns, tasks.unit[1], across, task % across);
        product.block::<S>(rows, columns, 0..product.depth())
    };
    pool.sum(down * across, |task| {
        let fetches =
            |&next: &usize| next < down * across && matches!(product.b, Weight::Packed(_));
        let likely_next = Some(task + threads).filter(fetches);
        serial::<S>(&part(task), precision, likely_next.map(part).as_ref())
    })
}

/// Likewise on this thread, in exactly this precision. It may start to fetch the weight of the `next`.
pub unsafe fn serial<S: Simd>(
    product: &Product<Weight>,
    precision: Precision,
    next: Option<&Product<Weight>>,
) -> f64 {
    match (precision, product.b) {
        (Precision::F32, Weight::Floats(b)) => multiply::<S>(&product.with_b(b)),
        (Precision::F32, Weight::Packed(_)) => staged::multiply::<S>(product, false, next),
        #[cfg(target_arch = "x86_64")]
        (Precision::Bf16(unit), _)
            if unit != Bf16Unit::None && S::LAYOUT == crate::bf16::LAYOUT =>
        {
            crate::bf16::multiply(product, unit)
        }
        (Precision::Bf16(_), _) => staged::multiply::<S>(product, true, next),
    }
}

/// Likewise on this thread, in f32.
pub unsafe fn multiply<S: Simd>(product: &Product) -> f64 {
    multiply_fetching::<S>(product, &mut Upcoming::default())
}

pub(crate) unsafe fn multiply_fetching<S: Simd>(product: &Product, upcoming: &mut Upcoming) -> f64 {
    if S::COLUMN_MAJOR {
        blas::multiply::<S>(product)
    } else {
        tile::multiply::<S>(product, upcoming)
    }
}

#[cfg(test)]
mod tests;
