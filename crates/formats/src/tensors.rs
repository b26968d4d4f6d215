//! Tensors that lie in files. Every format's reader only says where each one is.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use anetrain_ir::{Affine, Param, Storage, Type};
use anetrain_models::{CLASSIFIER, CUSTOM_PREFIX, Part};

use crate::float::{CHUNK, first_beyond};
use crate::peft_tables::transposed;
use crate::source::Source;
use crate::{Error, Float, Result};

/// What a tensor's file holds for each value.
#[derive(Clone, Debug)]
pub(crate) enum Element {
    Float(Float),
    /// 32-bit words of codes, which have yet to meet their scales and biases.
    Codes,
    /// Codes, with the tensors of their scales and of their biases.
    Affine(Affine, Box<[StoredTensor; 2]>),
}

impl Element {
    fn storage(&self) -> Storage {
        match *self {
            Self::Float(float) => Storage::Float(float),
            Self::Codes => Storage::F32,
            Self::Affine(affine, _) => Storage::Affine(affine),
        }
    }
}

/// Where a tensor lies, and how its values become those of the standard model.
#[derive(Clone, Debug)]
pub(crate) struct StoredTensor {
    pub source: Arc<Source>,
    pub offset: u64,
    pub element: Element,
    pub shape: Vec<usize>,
    /// Its elements, if the file has it inside a larger tensor.
    pub part: Option<Part>,
    /// For each row of a matrix, the stored row that it is.
    pub rows: Option<Arc<[usize]>>,
    /// Likewise for its columns.
    pub columns: Option<Arc<[usize]>>,
    /// If the file has the matrix transposed, its rows there.
    pub transposed_rows: Option<usize>,
    /// The elements that the file has, which are more than a part's.
    stored_elements: usize,
    /// Multiplies every value.
    pub factor: f32,
    /// Is then added to every value.
    pub addend: f32,
    /// Whether MLX wrote the file.
    pub is_from_mlx: bool,
}

impl StoredTensor {
    pub fn new(source: &Arc<Source>, offset: u64, float: Float, shape: Vec<usize>) -> Self {
        Self {
            source: source.clone(),
            offset,
            element: Element::Float(float),
            stored_elements: shape.iter().product(),
            shape,
            part: None,
            rows: None,
            columns: None,
            transposed_rows: None,
            factor: 1.0,
            addend: 0.0,
            is_from_mlx: false,
        }
    }

    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// A type that holds its values exactly. If that is packed, [`StoredTensor::read_words`] gives them.
    pub fn exact_type(&self) -> Storage {
        let is_moved = self.columns.is_some() || self.transposed_rows.is_some();
        let is_changed = is_moved || (self.factor, self.addend) != (1.0, 0.0);
        if is_changed { Storage::F32 } else { self.element.storage() }
    }

    /// Where some of its elements lie in the file's tensor, in runs.
    fn runs(&self, elements: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let width = self.shape.last().copied().unwrap_or(1);
        let mut at = elements.start;
        std::iter::from_fn(move || {
            (at < elements.end).then(|| {
                let (start, length) = match (&self.rows, &self.part) {
                    (Some(rows), _) => (rows[at / width] * width, width),
                    (None, Some(Part { period, taken })) => {
                        (at / taken.len() * period + taken.start, taken.len())
                    }
                    (None, None) => (0, self.elements()),
                };
                let (start, count) =
                    (start + at % length, (length - at % length).min(elements.end - at));
                at += count;
                start..start + count
            })
        })
    }

    /// Fills `into`, which has the tensor's length. A value that is not finite is an error.
    pub fn read(&self, name: &str, into: &mut [f32]) -> Result<()> {
        self.read_from(name, 0, into)
    }

    /// Likewise for some whole rows, from element `start`.
    pub fn read_from(&self, name: &str, start: usize, into: &mut [f32]) -> Result<()> {
        let mut whole = Vec::new();
        if let Some(rows) = self.transposed_rows {
            whole.resize(self.stored_elements, 0.0);
            self.read_run(name, 0, &mut whole)?;
            whole = transposed(&whole, self.stored_elements / rows);
        }
        let mut done = 0;
        for run in self.runs(start..start + into.len()) {
            let into = &mut into[done..done + run.len()];
            done += run.len();
            match self.transposed_rows {
                Some(_) => into.copy_from_slice(&whole[run]),
                None => self.read_run(name, run.start, into)?,
            }
        }
        if let Some(columns) = &self.columns {
            for row in into.chunks_mut(columns.len()) {
                let stored = row.to_vec();
                row.iter_mut().zip(&**columns).for_each(|(value, &column)| *value = stored[column]);
            }
        }
        if self.factor != 1.0 {
            into.iter_mut().for_each(|value| *value *= self.factor);
        }
        if self.addend != 0.0 {
            into.iter_mut().for_each(|value| *value += self.addend);
        }
        Ok(())
    }

    /// Likewise, and makes `words` the same values in the tensor's exact type.
    pub fn read_words(
        &self,
        name: &str,
        start: usize,
        words: &mut Vec<u32>,
        into: &mut [f32],
    ) -> Result<()> {
        words.clear();
        self.runs(start..start + into.len()).try_for_each(|run| self.append_words(run, words))?;
        self.exact_type().widen(words, into);
        self.check_finite(name, into)
    }

    /// [`StoredTensor::read`] into a new vector.
    pub fn values(&self, name: &str) -> Result<Vec<f32>> {
        let mut values = vec![0.0; self.elements()];
        self.read(name, &mut values)?;
        Ok(values)
    }

    /// Reads consecutive elements as they are stored, from element `start`.
    pub fn read_run(&self, name: &str, start: usize, into: &mut [f32]) -> Result<()> {
        let (mut words, mut halves) = (Vec::new(), Vec::new());
        for (start, chunk) in (start..).step_by(CHUNK).zip(into.chunks_mut(CHUNK)) {
            match self.element {
                Element::Float(Float::F32) => {
                    self.fill(4 * start, bytemuck::cast_slice_mut(chunk))?
                }
                Element::Float(float) => {
                    halves.resize(chunk.len(), 0u16);
                    self.fill(2 * start, bytemuck::cast_slice_mut(&mut halves))?;
                    float.widen(&halves, chunk);
                }
                Element::Affine(affine, _) => {
                    let groups = start / affine.group * affine.group
                        ..(start + chunk.len()).next_multiple_of(affine.group);
                    let mut values = vec![0.0; groups.len()];
                    words.clear();
                    self.append_words(groups, &mut words)?;
                    Storage::Affine(affine).widen(&words, &mut values);
                    chunk.copy_from_slice(&values[start % affine.group..][..chunk.len()]);
                }
                Element::Codes => return Err(self.source.problem(unreadable_type(name, "U32"))),
            }
            self.check_finite(name, chunk)?;
        }
        Ok(())
    }

    /// Reads the stored bytes from `start` on.
    fn fill(&self, start: usize, into: &mut [u8]) -> Result<()> {
        self.source.fill(self.offset + start as u64, into)
    }

    /// Adds the words of consecutive stored elements, which fill whole words and whole groups.
    fn append_words(&self, elements: Range<usize>, words: &mut Vec<u32>) -> Result<()> {
        let (storage, earlier) = (self.element.storage(), words.len());
        words.resize(earlier + storage.words(elements.len()), 0);
        let into: &mut [u8] = bytemuck::cast_slice_mut(&mut words[earlier..]);
        let Element::Affine(affine, grids) = &self.element else {
            return self.fill(4 * storage.words(elements.start), into);
        };
        // Each group's scale, bias and codes come from three tensors.
        let (first, groups) = (elements.start / affine.group, elements.len() / affine.group);
        let (number, codes) = (affine.float.bytes(), affine.group * affine.bits / 8);
        for (tensor, place, size) in
            [(&grids[0], 0, number), (&grids[1], number, number), (self, 2 * number, codes)]
        {
            let mut bytes = vec![0; groups * size];
            tensor.fill(first * size, &mut bytes)?;
            for (group, bytes) in into.chunks_mut(2 * number + codes).zip(bytes.chunks(size)) {
                group[place..place + size].copy_from_slice(bytes);
            }
        }
        Ok(())
    }

    fn check_finite(&self, name: &str, values: &[f32]) -> Result<()> {
        let Some(value) = first_beyond(values, f32::INFINITY) else { return Ok(()) };
        Err(self.source.problem(format!(
            "{name} holds {value}, which is not finite; use an undamaged copy of the model"
        )))
    }

    /// Checks that the tensor has the shape of `param`.
    pub fn check_shape(&self, param: &Param) -> Result<()> {
        self.expect_shape(&param.name, &shape(param.ty))
    }

    pub fn expect_shape(&self, name: &str, expected: &[usize]) -> Result<()> {
        if self.shape == expected {
            return Ok(());
        }
        Err(self.source.problem(format!(
            "{name} has shape {:?}, but the config implies {expected:?}; use the config that \
             belongs to these weights",
            self.shape
        )))
    }
}

pub(crate) fn unreadable_type(name: &str, dtype: &str) -> String {
    format!(
        "the tensor {name:?} has type {dtype}; use a model in f32, f16 or bf16, or in MLX's affine format"
    )
}

/// Tensors by their names in a program.
pub(crate) type Tensors = BTreeMap<String, StoredTensor>;

/// A parameter's name as that of its tensor, and any `:PART` after that.
pub(crate) fn without_part(name: &str) -> (&str, &str) {
    name.split_at(name.find(':').unwrap_or(name.len()))
}

/// A parameter's shape, as files give it.
pub(crate) fn shape(ty: Type) -> Vec<usize> {
    match ty {
        Type::Matrix(rows, columns) => vec![rows, columns],
        Type::Vector(length) | Type::Activation(length) => vec![length],
    }
}

/// Checks that `tensors`, from the file or folder `path`, are exactly `params` and any custom
/// layers' tensors.
pub(crate) fn check_complete(path: &Path, tensors: &Tensors, params: &[&Param]) -> Result<()> {
    for param in params {
        let Some(stored) = tensors.get(&param.name) else {
            let advice = if param.name == CLASSIFIER {
                "if the classifier is the embedding, set `tie_word_embeddings` to true"
            } else {
                "use the config that belongs to these weights, or fetch them again"
            };
            let problem =
                format!("the tensor {} is missing; {advice}", without_part(&param.name).0);
            return Err(Error::file(path, problem));
        };
        stored.check_shape(param)?;
    }
    let known: HashSet<&String> = params.iter().map(|param| &param.name).collect();
    let is_custom = |name: &str| name.starts_with(CUSTOM_PREFIX);
    match tensors.iter().find(|(name, _)| !known.contains(name) && !is_custom(name)) {
        Some((name, stored)) => Err(stored.source.problem(format!(
            "the tensor {name:?} has no place in the model that the config describes, and leaving \
             it out could change the result; use the config that belongs to these weights"
        ))),
        None => Ok(()),
    }
}
