//! A weight times a few vectors, as in decoding, where the time goes into reading the weight.
//!
//! A vector gets the same bits whichever others go with it, except from a BLAS.

mod codes;
mod digits;
mod floats;

use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use anetrain_ir::{Affine, Float, Storage};

use crate::memory::{BLOCK, scratch_blocks};
use crate::pool::Pool;
use crate::product::{Product, multiply, ranges};
use crate::simd::{LINE, MAX_LANES, Simd, prefetch};
use crate::weight::Operand;
use crate::{Packed, Panels, Weight};
use digits::Digits;
use floats::Halves;

/// The most panels read side by side. Several streams keep more requests to memory in flight.
const STREAMS: usize = 8;

/// How far ahead to fetch, in floats of all the streams together.
const AHEAD: usize = 2048;

/// The most vectors in one product. More would gain little, as its time then goes into multiplying.
pub const MOST_VECTORS: usize = 8;

/// The floats from the start of one vector to that of the next.
pub const fn vector_stride(length: usize) -> usize {
    length.next_multiple_of(MAX_LANES)
}

/// From one to [`MOST_VECTORS`] vectors, each a [`vector_stride`] after the last.
#[derive(Clone, Copy)]
pub struct Vectors {
    first: *const f32,
    length: usize,
    count: usize,
}

// SAFETY: as for `Panels`.
unsafe impl Sync for Vectors {}

impl Vectors {
    pub fn new(first: *const f32, length: usize, count: usize) -> Self {
        Self { first, length, count }
    }

    fn skip(self, count: usize) -> Self {
        let first = self.first.wrapping_add(count * vector_stride(self.length));
        Self { first, count: self.count - count, ..self }
    }

    unsafe fn get<'a>(self, index: usize) -> &'a [f32] {
        std::slice::from_raw_parts(self.skip(index).first, self.length)
    }
}

/// Where a product goes: `out = addend + factor · product`. `out` may be `addend`. Both are those of
/// the first vector, and the others' follow as [`Vectors`] do.
#[derive(Clone, Copy)]
pub struct Target {
    factor: f32,
    addend: Option<Panels>,
    out: Panels,
    stride: usize,
}

impl Target {
    pub fn new(out: Panels) -> Self {
        Self { factor: 1.0, addend: None, out, stride: vector_stride(out.rows) }
    }

    pub fn scaled_and_added(self, factor: f32, addend: Option<Panels>) -> Self {
        Self { factor, addend, ..self }
    }

    #[inline(always)]
    fn of_vector(self, index: usize) -> Self {
        let floats = index * self.stride;
        let mut target = Self { out: self.out.shifted(floats), ..self };
        if let Some(addend) = &mut target.addend {
            *addend = addend.shifted(floats);
        }
        target
    }

    fn rows<S: Simd>(self, rows: Range<usize>) -> Self {
        let part = |vector: Panels| vector.block::<S>(rows.clone(), 0..1);
        Self { addend: self.addend.map(part), out: part(self.out), ..self }
    }

    #[inline(always)]
    unsafe fn write<S: Simd>(self, panel: usize, sum: S) {
        let mut value = sum * S::splat(self.factor);
        if let Some(addend) = self.addend {
            value = value + addend.load(panel, 0);
        }
        self.out.store(panel, 0, value);
    }
}

/// How a weight's panels are shared out. Each task has an equal part of its own, and the last few
/// go to whichever is done first. A row's sum does not depend on the part that it is in.
struct Shares {
    tasks: usize,
    panels: usize,
    own: usize,
    unclaimed: AtomicUsize,
}

impl Shares {
    fn new(panels: usize, tasks: usize) -> Self {
        let own = (panels * 7 / 8 / tasks).next_multiple_of(STREAMS);
        Self { tasks, panels, own, unclaimed: AtomicUsize::new(tasks * own) }
    }

    fn own(&self, task: usize) -> Option<Range<usize>> {
        let own = task * self.own..self.panels.min((task + 1) * self.own);
        (!own.is_empty()).then_some(own)
    }

    /// The next of the last few, which get smaller so that the tasks end together.
    fn take(&self) -> Option<Range<usize>> {
        let end = |first: usize| {
            first + (self.panels - first).div_ceil(self.tasks).next_multiple_of(STREAMS)
        };
        let claim = |first| (first < self.panels).then(|| end(first));
        let first = self.unclaimed.fetch_update(Relaxed, Relaxed, claim).ok()?;
        Some(first..self.panels.min(end(first)))
    }
}

/// The most products that go together.
pub const MOST_TOGETHER: usize = 4;

/// Writes `w · x` for each of a few weights and each vector. They are one job, so threads wait for each
/// other once. A weight with token rows takes no addend.
pub unsafe fn parallel<S: Simd>(pool: &Pool, products: &[(Weight, Target)], x: Vectors) {
    let rows = products.iter().map(|(w, _)| w.shape()[0]).sum::<usize>();
    let floats = STREAMS * S::LANES * x.length * x.count;
    let tasks =
        pool.tasks_for(rows.div_ceil(STREAMS * S::LANES), floats).min(pool.threads_at_hand());
    let shares: [_; MOST_TOGETHER] = std::array::from_fn(|index| {
        let rows = products.get(index).map_or(0, |(w, _)| w.shape()[0]);
        Shares::new(rows.div_ceil(S::LANES), tasks)
    });
    let x = &x;
    pool.run(tasks, |task, _| {
        // Each task makes its own digits, which is faster than fetching them from another core.
        let mut last: Option<(Affine, Option<Digits>)> = None;
        let mut multiply = |(w, target): (Weight, Target), panels: Range<usize>| {
            let rows = panels.start * S::LANES..w.shape()[0].min(panels.end * S::LANES);
            let target = target.rows::<S>(rows.clone());
            match w.part::<S>(rows, 0..x.length) {
                Weight::Floats(w) => of_floats::<S>(w, *x, target),
                Weight::Packed(w) => {
                    let digits = w.storage.affine().and_then(|affine| {
                        let kept = last.filter(|&(of, _)| of == affine);
                        last.insert(kept.unwrap_or_else(|| (affine, Digits::of::<S>(*x, affine)))).1
                    });
                    of_packed::<S>(w, *x, digits, target)
                }
            }
        };
        let all = || products.iter().copied().zip(&shares);
        for (product, shares) in all() {
            shares.own(task).into_iter().for_each(|panels| multiply(product, panels));
        }
        for (product, shares) in all() {
            std::iter::from_fn(|| shares.take()).for_each(|panels| multiply(product, panels));
        }
    });
}

unsafe fn of_packed<S: Simd>(w: Packed, x: Vectors, digits: Option<Digits>, target: Target) {
    match (w.storage, digits) {
        (Storage::Float(Float::Bf16), _) => floats::multiply::<S>(Halves::<true>(w), x, target),
        (Storage::Float(_), _) => floats::multiply::<S>(Halves::<false>(w), x, target),
        (Storage::Affine(affine), Some(digits)) => {
            codes::multiply::<S>(w, affine, digits, x.count, target)
        }
        (Storage::Affine(_), None) => return of_widened::<S>(Weight::Packed(w), x, target),
    }
    for index in 0..x.count {
        for (row, values) in w.token_rows::<S>() {
            let sum: f32 = values.zip(x.get(index)).map(|(w, x)| w * x).sum();
            *target.of_vector(index).out.element::<S>(row, 0) = target.factor * sum;
        }
    }
}

/// Fetches ahead of a stream, once for each cache line.
#[inline(always)]
fn fetch_ahead<S: Simd, const STREAMS: usize>(vector: *const f32, index: usize) {
    if (index * S::LANES).is_multiple_of(LINE) {
        prefetch(vector.wrapping_add(AHEAD / STREAMS));
    }
}

unsafe fn of_floats<S: Simd>(w: Panels, x: Vectors, target: Target) {
    if !S::COLUMN_MAJOR {
        return floats::multiply::<S>(w, x, target);
    }
    // For a BLAS, the vectors are the columns of a matrix that lies as the weight does.
    let Vectors { first, length, count } = x;
    let all = |first: Panels| Panels { columns: count, stride: target.stride, ..first };
    let x = Panels {
        data: first.cast_mut(),
        rows: length,
        columns: count,
        stride: vector_stride(length),
    };
    let (factor, addend) = (target.factor, target.addend.map(all));
    multiply::<S>(&Product { factor, addend, ..Product::new(w, x, all(target.out)) });
}

/// For codes of any other width, which are widened a cache's worth at a time.
unsafe fn of_widened<S: Simd>(w: Weight, x: Vectors, target: Target) {
    for rows in ranges(target.out.rows, STREAMS * S::LANES) {
        let mut target = target.rows::<S>(rows.clone());
        for columns in ranges(x.length, BLOCK / 3) {
            let block =
                w.part::<S>(rows.clone(), columns.clone()).widened::<S>(scratch_blocks()[0]);
            for index in 0..x.count {
                let x = Vectors::new(x.get(index)[columns.clone()].as_ptr(), columns.len(), 1);
                of_floats::<S>(block, x, target.of_vector(index));
            }
            target.addend = Some(target.out);
        }
    }
}
