//! A weight times a few vectors, as in decoding, where the time goes into reading the weight.
//!
//! A vector gets the same bits whichever others go with it, except from a BLAS.

mod digits;
mod several;

use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use anetrain_ir::{Affine, Float, Storage};

use crate::memory::{BLOCK, scratch_blocks};
use crate::packed::load_pair;
use crate::pool::Pool;
use crate::product::{Product, multiply, ranges};
use crate::simd::{LINE, MAX_LANES, Simd, prefetch, vectorized};
use crate::weight::Operand;
use crate::{Packed, Panels, Weight};
use digits::Digits;
use several::Halves;

/// The panels read side by side. Several streams keep more requests to memory in flight.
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
                Weight::Floats(w) if S::COLUMN_MAJOR => by_blas::<S>(w, *x, target),
                Weight::Floats(w) if x.count > 1 => several::multiply::<S>(w, *x, target),
                Weight::Floats(w) => of_floats::<S>(w, x.get(0), target),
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
    match (w.storage, digits, x.count) {
        (Storage::Float(Float::Bf16), _, 1) => of_halves::<S, true>(w, x.get(0), target),
        (Storage::Float(Float::Bf16), ..) => several::multiply::<S>(Halves::<true>(w), x, target),
        (Storage::Float(_), _, 1) => of_halves::<S, false>(w, x.get(0), target),
        (Storage::Float(_), ..) => several::multiply::<S>(Halves::<false>(w), x, target),
        (Storage::Affine(affine), Some(digits), count) => {
            // The first vector brings these rows into the cache for the others.
            let at_once = if count == 1 { w.rows } else { STREAMS * S::LANES };
            for rows in ranges(w.rows, at_once) {
                let (w, target) = (w.block(rows.clone(), 0..w.columns), target.rows::<S>(rows));
                for index in 0..count {
                    let (x, target) = (digits.of_vector(index), target.of_vector(index));
                    // A stream has a sum for every digit, and only AVX-512 has the registers for four.
                    match S::LANES {
                        16 => of_codes::<S, 4>(w, affine, x, target),
                        _ => of_codes::<S, 2>(w, affine, x, target),
                    }
                }
            }
        }
        (Storage::Affine(_), None, _) => return of_widened::<S>(Weight::Packed(w), x, target),
    }
    for index in 0..x.count {
        for (row, values) in w.token_rows::<S>() {
            let sum: f32 = values.zip(x.get(index)).map(|(w, x)| w * x).sum();
            *target.of_vector(index).out.element::<S>(row, 0) = target.factor * sum;
        }
    }
}

/// Calls `$sums` with a few panels at a time, and writes the sum that it gives for each. Each stream
/// runs through neighbouring panels, which follow one another in memory.
macro_rules! in_streams {
    ($streams:expr, $target:ident, |$panels:ident| $sums:expr) => {
        vectorized!(S, {
            let count = $target.out.panels::<S>();
            let apart = count.div_ceil($streams);
            for first in 0..apart {
                let $panels: [usize; $streams] =
                    std::array::from_fn(|stream| (count - 1).min(first + stream * apart));
                let sums: [S; $streams] = $sums;
                for (panel, sum) in (first..count).step_by(apart).zip(sums) {
                    $target.write(panel, sum);
                }
            }
        })
    };
}

/// Fetches ahead of a stream, once for each cache line.
#[inline(always)]
fn fetch_ahead<S: Simd, const STREAMS: usize>(vector: *const f32, index: usize) {
    if (index * S::LANES).is_multiple_of(LINE) {
        prefetch(vector.wrapping_add(AHEAD / STREAMS));
    }
}

/// For a column-major weight. The vectors are the columns of a matrix that lies in the same way.
unsafe fn by_blas<S: Simd>(w: Panels, x: Vectors, target: Target) {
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

unsafe fn of_floats<S: Simd>(w: Panels, x: &[f32], target: Target) {
    if S::COLUMN_MAJOR {
        return by_blas::<S>(w, Vectors::new(x.as_ptr(), x.len(), 1), target);
    }
    in_streams!(STREAMS, target, |panels| {
        let mut sums = [S::zero(); STREAMS];
        for (column, &x) in x.iter().enumerate() {
            for (sum, panel) in sums.iter_mut().zip(panels) {
                fetch_ahead::<S, STREAMS>(w.vector::<S>(panel, column), column);
                *sum = w.load::<S>(panel, column).mul_add(S::splat(x), *sum);
            }
        }
        sums
    });
}

unsafe fn of_halves<S: Simd, const IS_BF16: bool>(w: Packed, x: &[f32], target: Target) {
    let float = if IS_BF16 { Float::Bf16 } else { Float::F16 };
    in_streams!(STREAMS, target, |panels| {
        let mut sums = [S::zero(); STREAMS];
        for (word, x) in x.as_chunks::<2>().0.iter().enumerate() {
            for (sum, panel) in sums.iter_mut().zip(panels) {
                fetch_ahead::<S, STREAMS>(w.vector::<S>(panel, word), word);
                let [even, odd] = load_pair::<S>(float, w.vector::<S>(panel, word));
                *sum = odd.mul_add(S::splat(x[1]), even.mul_add(S::splat(x[0]), *sum));
            }
        }
        sums
    });
}

/// For codes of 4 or 8 bits, which are multiplied as integers and never widened.
unsafe fn of_codes<S: Simd, const STREAMS: usize>(
    w: Packed,
    affine: Affine,
    x: Digits,
    target: Target,
) {
    match (S::has_vnni(), affine.bits) {
        (true, 8) => of_bytes::<S, STREAMS, true, false>(w, affine, x, target),
        (true, _) => of_bytes::<S, STREAMS, true, true>(w, affine, x, target),
        (false, _) => of_bytes::<S, STREAMS, false, true>(w, affine, x, target),
    }
}

unsafe fn of_bytes<S: Simd, const STREAMS: usize, const VNNI: bool, const IN_NIBBLES: bool>(
    w: Packed,
    affine: Affine,
    x: Digits,
    target: Target,
) {
    let (header, group_words) = (affine.header_words(), affine.group_words());
    in_streams!(STREAMS, target, |panels| {
        let (mut totals, nibbles) = ([S::zero(); STREAMS], S::bits(0x0f0f_0f0f));
        for index in 0..w.columns / affine.group {
            let (group, first) = (x.group::<S>(index), index * group_words);
            let mut sums = [[S::zero(); 3]; STREAMS];
            for word in 0..group_words - header {
                for (sums, panel) in sums.iter_mut().zip(panels) {
                    let codes = w.vector::<S>(panel, first + header + word);
                    fetch_ahead::<S, STREAMS>(codes, word);
                    let codes = S::load(codes);
                    for (digit, sum) in sums.iter_mut().enumerate() {
                        if IN_NIBBLES {
                            *sum = sum.add_byte_products::<VNNI>(
                                codes.and(nibbles),
                                group.bytes(word, digit, 0),
                            );
                            *sum = sum.add_byte_products::<VNNI>(
                                codes.shift_right(4).and(nibbles),
                                group.bytes(word, digit, 1),
                            );
                        } else {
                            *sum =
                                sum.add_byte_products::<VNNI>(codes, group.bytes(word, digit, 0));
                        }
                    }
                }
            }
            for ((total, [low, middle, high]), panel) in totals.iter_mut().zip(sums).zip(panels) {
                fetch_ahead::<S, STREAMS>(w.vector::<S>(panel, first), 0);
                let [scale, bias] = load_pair::<S>(affine.float, w.vector::<S>(panel, first));
                let base = S::splat(256.0);
                let steps = high
                    .to_floats()
                    .mul_add(base, middle.to_floats())
                    .mul_add(base, low.to_floats());
                let in_steps = scale.mul_add(steps, bias * group.sum());
                *total = in_steps.mul_add(group.step(), *total);
            }
        }
        totals
    });
}

/// For codes of any other width, which are widened a cache's worth at a time.
unsafe fn of_widened<S: Simd>(w: Weight, x: Vectors, target: Target) {
    for rows in ranges(target.out.rows, STREAMS * S::LANES) {
        let mut target = target.rows::<S>(rows.clone());
        for columns in ranges(x.length, BLOCK / 3) {
            let block =
                w.part::<S>(rows.clone(), columns.clone()).widened::<S>(scratch_blocks()[0]);
            for index in 0..x.count {
                of_floats::<S>(block, &x.get(index)[columns.clone()], target.of_vector(index));
            }
            target.addend = Some(target.out);
        }
    }
}
