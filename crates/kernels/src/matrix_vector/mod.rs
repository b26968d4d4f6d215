//! A weight times one vector, as in decoding, where the time goes into reading the weight.

mod digits;

use anetrain_ir::{Affine, Float, Storage};

use crate::memory::{BLOCK, scratch_blocks};
use crate::packed::load_pair;
use crate::pool::{Pool, share};
use crate::product::{Product, multiply, ranges};
use crate::simd::{LINE, Simd, prefetch, vectorized};
use crate::weight::Operand;
use crate::{Packed, Panels, Weight};
use digits::Digits;

/// The panels read side by side. Several streams keep more requests to memory in flight.
const STREAMS: usize = 4;

/// How far ahead of each stream to fetch, in floats.
const AHEAD: usize = 256;

/// Where a product goes: `out = addend + factor · product`. `out` may be `addend`.
#[derive(Clone, Copy)]
pub struct Target {
    pub factor: f32,
    pub addend: Option<Panels>,
    pub out: Panels,
}

impl Target {
    pub fn new(out: Panels) -> Self {
        Self { factor: 1.0, addend: None, out }
    }

    fn rows<S: Simd>(self, rows: std::ops::Range<usize>) -> Self {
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

/// Writes `w · x`. A weight with token rows takes no addend.
pub unsafe fn parallel<S: Simd>(pool: &Pool, w: Weight, x: &[f32], target: Target) {
    let ([rows, columns], unit) = (w.shape(), STREAMS * S::LANES);
    let digits = match w {
        Weight::Packed(Packed { storage: Storage::Affine(affine), .. }) => {
            Digits::of::<S>(x, affine)
        }
        _ => None,
    };
    let tasks = pool.tasks_for(rows.div_ceil(unit), unit * columns).min(pool.threads());
    pool.run(tasks, |task, _| {
        let rows = share(rows, unit, tasks, task);
        let (w, target) = (w.part::<S>(rows.clone(), 0..columns), target.rows::<S>(rows));
        let packed = match w {
            Weight::Floats(w) => return serial::<S>(w, x, target),
            Weight::Packed(packed) => packed,
        };
        match (packed.storage, digits) {
            (Storage::Float(Float::Bf16), _) => of_halves::<S, true>(packed, x, target),
            (Storage::Float(_), _) => of_halves::<S, false>(packed, x, target),
            (Storage::Affine(affine), Some(digits)) => {
                of_nibbles::<S>(packed, affine, digits, target)
            }
            (Storage::Affine(_), None) => return of_widened::<S>(w, x, target),
        }
        for (row, values) in packed.token_rows::<S>() {
            let sum: f32 = values.zip(x).map(|(w, x)| w * x).sum();
            *target.out.element::<S>(row, 0) = target.factor * sum;
        }
    });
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
fn fetch_ahead<S: Simd>(vector: *const f32, index: usize) {
    if (index * S::LANES).is_multiple_of(LINE) {
        prefetch(vector.wrapping_add(AHEAD));
    }
}

/// Likewise on this thread, for a weight in f32.
pub unsafe fn serial<S: Simd>(w: Panels, x: &[f32], target: Target) {
    if S::COLUMN_MAJOR {
        let Target { factor, addend, out } = target;
        let x = Panels::new(x.as_ptr().cast_mut(), x.len(), 1, S::LAYOUT);
        multiply::<S>(&Product { factor, addend, ..Product::new(w, x, out) });
        return;
    }
    in_streams!(STREAMS, target, |panels| {
        let mut sums = [S::zero(); STREAMS];
        for (column, &x) in x.iter().enumerate() {
            for (sum, panel) in sums.iter_mut().zip(panels) {
                fetch_ahead::<S>(w.vector::<S>(panel, column), column);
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
                fetch_ahead::<S>(w.vector::<S>(panel, word), word);
                let [even, odd] = load_pair::<S>(float, w.vector::<S>(panel, word));
                *sum = odd.mul_add(S::splat(x[1]), even.mul_add(S::splat(x[0]), *sum));
            }
        }
        sums
    });
}

/// For codes of 4 or 8 bits, which are multiplied as integers and never widened.
unsafe fn of_nibbles<S: Simd>(w: Packed, affine: Affine, x: Digits, target: Target) {
    /// Each has a sum for every digit, so more would not fit in AVX2's or NEON's registers.
    const STREAMS: usize = 2;
    let (header, group_words) = (affine.header_words(), affine.group_words());
    in_streams!(STREAMS, target, |panels| {
        let (mut totals, nibbles) = ([S::zero(); STREAMS], S::bits(0x0f0f_0f0f));
        for (index, (group, words)) in x.groups().enumerate() {
            let first = index * group_words;
            let mut sums = [[S::zero(); 3]; STREAMS];
            for (word, digits) in (first + header..).zip(words) {
                for (sums, panel) in sums.iter_mut().zip(panels) {
                    fetch_ahead::<S>(w.vector::<S>(panel, word), word);
                    let codes = S::load(w.vector::<S>(panel, word));
                    let codes = [codes.and(nibbles), codes.shift_right(4).and(nibbles)];
                    for (sum, &[low, high]) in sums.iter_mut().zip(digits) {
                        *sum = sum.add_byte_products(codes, [S::bits(low), S::bits(high)]);
                    }
                }
            }
            for ((total, [low, middle, high]), panel) in totals.iter_mut().zip(sums).zip(panels) {
                fetch_ahead::<S>(w.vector::<S>(panel, first), first);
                let [scale, bias] = load_pair::<S>(affine.float, w.vector::<S>(panel, first));
                let base = S::splat(256.0);
                let steps = high
                    .to_floats()
                    .mul_add(base, middle.to_floats())
                    .mul_add(base, low.to_floats());
                let in_steps = scale.mul_add(steps, bias * S::splat(group.sum));
                *total = in_steps.mul_add(S::splat(group.step), *total);
            }
        }
        totals
    });
}

/// For codes of any other width, which are widened a cache's worth at a time.
unsafe fn of_widened<S: Simd>(w: Weight, x: &[f32], target: Target) {
    for rows in ranges(target.out.rows, STREAMS * S::LANES) {
        let mut target = target.rows::<S>(rows.clone());
        for columns in ranges(x.len(), BLOCK / 3) {
            let block =
                w.part::<S>(rows.clone(), columns.clone()).widened::<S>(scratch_blocks()[0]);
            serial::<S>(block, &x[columns], target);
            target.addend = Some(target.out);
        }
    }
}
