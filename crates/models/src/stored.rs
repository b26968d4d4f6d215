//! Where a parameter lies in a model's files.
//!
//! Some tensors hold several linears, such as Phi-3's `qkv_proj`. Each of those is a parameter of its
//! own here, named `TENSOR:PART`, so no device has to cut a result apart.

use std::ops::Range;

/// A parameter's place in a file.
#[derive(Clone, Debug, PartialEq)]
pub struct Place {
    /// The tensor's name.
    pub tensor: String,
    /// The tensor's shape.
    pub shape: Vec<usize>,
    /// The parameter's elements among the tensor's.
    pub part: Part,
}

/// Of each run of `period` elements, those in `taken`.
#[derive(Clone, Debug, PartialEq)]
#[expect(missing_docs, reason = "the comment above describes the fields")]
pub struct Part {
    pub period: usize,
    pub taken: Range<usize>,
}

impl Part {
    /// The same in units of rows that have this many elements.
    pub(crate) fn of_rows(&self, row: usize) -> Self {
        Self { period: self.period * row, taken: self.taken.start * row..self.taken.end * row }
    }

    /// How many of so many elements it takes.
    pub fn count(&self, whole: usize) -> usize {
        whole / self.period * self.taken.len()
    }

    /// Copies a parameter's `values` to their places in the `whole` tensor.
    pub fn scatter<T: Copy>(&self, values: &[T], whole: &mut [T]) {
        for (run, values) in whole.chunks_mut(self.period).zip(values.chunks(self.taken.len())) {
            run[self.taken.clone()].copy_from_slice(values);
        }
    }
}

/// Some rows of a tensor, and the word that names them. An empty word stands for all rows.
#[derive(Clone, Debug)]
pub(crate) struct Rows {
    pub word: String,
    pub part: Part,
    /// The rows of the tensor.
    pub of: usize,
}

impl Rows {
    pub fn all(rows: usize) -> Self {
        Self { word: String::new(), part: Part { period: rows, taken: 0..rows }, of: rows }
    }

    /// Cuts a tensor that has these parts one after another, and all of that `repeats` times.
    pub fn cut<const N: usize>(parts: [(&str, usize); N], repeats: usize) -> [Self; N] {
        let (period, mut start) = (parts.iter().map(|(_, rows)| rows).sum(), 0);
        parts.map(|(word, rows)| {
            start += rows;
            let part = Part { period, taken: start - rows..start };
            Self { word: word.into(), part, of: period * repeats }
        })
    }

    pub fn count(&self) -> usize {
        self.part.count(self.of)
    }

    /// The name and place of the parameter that holds these rows of a tensor with further `axes`.
    pub fn of_tensor(&self, tensor: String, axes: &[usize]) -> (String, Place) {
        let name =
            if self.word.is_empty() { tensor.clone() } else { format!("{tensor}:{}", self.word) };
        let part = self.part.of_rows(axes.iter().product());
        (name, Place { tensor, shape: [&[self.of], axes].concat(), part })
    }
}
