//! A frozen matrix in its storage type, and its widening to f32.
//!
//! Each row is the 32-bit words that [`Storage`] describes, and those words lie in panels: a vector
//! holds the same word of several rows. So a shift and a mask give a whole vector of one column, on
//! any instruction set, and a panel is one run of memory.

use std::ops::Range;

use anetrain_ir::{Affine, Float, Storage};

use crate::Panels;
use crate::simd::{LINE, Simd, prefetch, vectorized};
use crate::upcoming::Upcoming;
use crate::weight::RUN;

/// A packed matrix, or a part of one.
#[derive(Clone, Copy, Debug)]
pub struct Packed {
    /// The start of the whole matrix, and the words from one panel to the next.
    data: *mut f32,
    stride: usize,
    pub(crate) storage: Storage,
    /// Where the part starts.
    pub(crate) first_row: usize,
    first_column: usize,
    pub rows: usize,
    pub columns: usize,
    token_rows: Option<TokenRows>,
}

// SAFETY: as for `Panels`.
unsafe impl Send for Packed {}
// SAFETY: as for `Panels`.
unsafe impl Sync for Packed {}

/// Rows in f32 that stand in for some of a packed table's.
#[derive(Clone, Copy, Debug)]
pub struct TokenRows {
    /// Ascending, with a row of `values` for each. They must outlive the matrix.
    pub ids: *const [u32],
    pub values: Panels,
}

impl Packed {
    /// `data` has [`Packed::words`], which are zero until they are written.
    pub fn new(
        data: *mut f32,
        [rows, columns]: [usize; 2],
        storage: Storage,
        lanes: usize,
    ) -> Self {
        let stride = Self::words([1, columns], storage, lanes);
        Self {
            data,
            stride,
            storage,
            first_row: 0,
            first_column: 0,
            rows,
            columns,
            token_rows: None,
        }
    }

    /// The 32-bit words that a matrix of this shape takes. Each panel is an odd number of cache lines,
    /// so that panels do not compete for a few cache sets.
    pub fn words([rows, columns]: [usize; 2], storage: Storage, lanes: usize) -> usize {
        let lines = (storage.words(columns) * lanes).div_ceil(LINE) | 1;
        rows.div_ceil(lanes).saturating_mul(lines * LINE)
    }

    pub fn with_token_rows(self, token_rows: Option<TokenRows>) -> Self {
        Self { token_rows, ..self }
    }

    /// Stores whole rows of a whole matrix, from `first_row` on.
    pub unsafe fn write_rows<S: Simd>(self, first_row: usize, words: &[u32]) {
        for (row, words) in (first_row..).zip(words.chunks(self.storage.words(self.columns))) {
            let first = self.first_word::<S>(row);
            words.iter().enumerate().for_each(|(index, &word)| *first.add(index * S::LANES) = word);
        }
    }

    fn first_word<S: Simd>(self, row: usize) -> *mut u32 {
        self.data.wrapping_add(row / S::LANES * self.stride + row % S::LANES).cast()
    }

    /// Its first column must be a multiple of [`RUN`].
    #[inline(always)]
    pub(crate) fn block(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        let (first_row, first_column) =
            (self.first_row + rows.start, self.first_column + columns.start);
        Self { first_row, first_column, rows: rows.len(), columns: columns.len(), ..self }
    }

    /// The vector of words with this index, in one of the part's panels. Indices count from the start of a whole row.
    #[inline(always)]
    pub(crate) fn vector<S: Simd>(self, panel: usize, word: usize) -> *const f32 {
        self.data.wrapping_add((self.first_row / S::LANES + panel) * self.stride + word * S::LANES)
    }

    /// The words of each row that hold the part's columns.
    #[inline(always)]
    pub(crate) fn word_range(self) -> Range<usize> {
        let (unit, end) = (self.storage.unit(), self.first_column + self.columns);
        self.storage.words(self.first_column / unit * unit)
            ..self.storage.words(end.next_multiple_of(unit))
    }

    pub(crate) fn upcoming<S: Simd>(self) -> Upcoming {
        let words = self.word_range();
        let runs = (self.rows.div_ceil(S::LANES), words.len() * S::LANES);
        Upcoming::new(self.vector::<S>(0, words.start), runs, self.stride)
    }

    /// Each token row within the part: its row there, and its values for the part's columns.
    pub(crate) unsafe fn token_rows<S: Simd>(
        self,
    ) -> impl Iterator<Item = (usize, impl Iterator<Item = f32>)> {
        self.token_rows.into_iter().flat_map(move |TokenRows { ids, values }| {
            let (ids, columns) = (&*ids, self.first_column..self.first_column + self.columns);
            let before = |row: usize| ids.partition_point(|&id| (id as usize) < row);
            (before(self.first_row)..before(self.first_row + self.rows)).map(move |index| {
                let row = columns.clone().map(move |column| *values.element::<S>(index, column));
                (ids[index] as usize - self.first_row, row)
            })
        })
    }

    /// See [`crate::Weight::copy_row`].
    pub(crate) unsafe fn copy_row<S: Simd>(self, row: usize, to: *mut f32, step: usize) {
        if let Some((_, values)) =
            self.block(row..row + 1, 0..self.columns).token_rows::<S>().next()
        {
            return values.enumerate().for_each(|(column, value)| *to.add(column * step) = value);
        }
        let (mut words, mut values) = ([0; Affine::LARGEST_GROUP], [0.0; Affine::LARGEST_GROUP]);
        for start in (0..self.columns).step_by(values.len()) {
            let count = values.len().min(self.columns - start);
            let words = &mut words[..self.storage.words(count)];
            let first = self.first_word::<S>(row).add(self.storage.words(start) * S::LANES);
            words
                .iter_mut()
                .enumerate()
                .for_each(|(index, word)| *word = *first.add(index * S::LANES));
            self.storage.widen(words, &mut values[..count]);
            (0..count).for_each(|index| *to.add((start + index) * step) = values[index]);
        }
    }

    /// `to` has the part's shape.
    pub(crate) unsafe fn widen<S: Simd>(self, to: Panels) {
        match self.storage {
            Storage::Float(float) => self.widen_halves::<S>(float, to),
            Storage::Affine(affine) => match affine.bits {
                2 => self.widen_codes::<S, 2>(affine, to),
                3 => self.widen_codes::<S, 3>(affine, to),
                4 => self.widen_codes::<S, 4>(affine, to),
                5 => self.widen_codes::<S, 5>(affine, to),
                6 => self.widen_codes::<S, 6>(affine, to),
                8 => self.widen_codes::<S, 8>(affine, to),
                bits => unreachable!("a verified program has no codes of {bits} bits"),
            },
        }
        for (row, values) in self.token_rows::<S>() {
            values.enumerate().for_each(|(column, value)| *to.element::<S>(row, column) = value);
        }
    }

    unsafe fn widen_halves<S: Simd>(self, float: Float, to: Panels) {
        vectorized!(S, {
            for panel in 0..to.panels::<S>() {
                for (pair, word) in self.word_range().enumerate() {
                    prefetch(self.vector::<S>(panel + 1, word));
                    let [even, odd] = load_pair::<S>(float, self.vector::<S>(panel, word));
                    to.store(panel, 2 * pair, even);
                    to.store(panel, 2 * pair + 1, odd);
                }
            }
        });
    }

    unsafe fn widen_codes<S: Simd, const BITS: usize>(self, affine: Affine, to: Panels) {
        let group_shift = affine.group.trailing_zeros();
        vectorized!(S, {
            for panel in 0..to.panels::<S>() {
                for first in (0..self.columns).step_by(RUN) {
                    let column = self.first_column + first;
                    let group =
                        self.vector::<S>(panel, (column >> group_shift) * affine.group_words());
                    let [scale, bias] = load_pair::<S>(affine.float, group);
                    let skipped =
                        affine.header_words() + (column & (affine.group - 1)) / RUN * BITS;
                    let words = group.add(skipped * S::LANES);
                    // Unrolled, so that each shift is a constant.
                    macro_rules! write {
                        ($($index:literal)*) => {$(
                            to.store(panel, first + $index, code::<S, BITS>(words, $index).mul_add(scale, bias));
                        )*};
                    }
                    write!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
                    write!(16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31);
                }
            }
        });
    }
}

/// Two numbers of each row: two neighbouring weights, or a group's scale and bias.
#[inline(always)]
pub(crate) unsafe fn load_pair<S: Simd>(float: Float, words: *const f32) -> [S; 2] {
    match float {
        Float::F32 => [S::load(words), S::load(words.add(S::LANES))],
        Float::F16 => S::load(words).widen_f16(),
        Float::Bf16 => S::load(words).widen_bf16(),
    }
}

/// The code with this index in each row's stream of bits.
#[inline(always)]
unsafe fn code<S: Simd, const BITS: usize>(words: *const f32, index: usize) -> S {
    let (word, shift) = (index * BITS / 32, (index * BITS % 32) as u32);
    let mut bits = S::load(words.add(word * S::LANES)).shift_right(shift);
    if shift as usize + BITS > 32 {
        bits = bits.or(S::load(words.add((word + 1) * S::LANES)).shift_left(32 - shift));
    }
    bits.and(S::bits((1 << BITS) - 1)).to_floats()
}
