//! Tensors that lie in files. Every format's reader only says where each one is.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use anetrain_ir::{Param, Type};
use anetrain_models::{CLASSIFIER, CUSTOM_PREFIX, Part};

use crate::float::{CHUNK, first_beyond};
use crate::source::Source;
use crate::{Error, Float, Result};

/// Where a tensor lies, and how its values become those of the standard model.
#[derive(Clone, Debug)]
pub(crate) struct StoredTensor {
    pub source: Arc<Source>,
    pub offset: u64,
    pub float: Float,
    pub shape: Vec<usize>,
    /// Its elements, if the file has it inside a larger tensor.
    pub part: Option<Part>,
    /// For each row of a matrix, the stored row that it is.
    pub rows: Option<Arc<[usize]>>,
    /// Likewise for its columns.
    pub columns: Option<Arc<[usize]>>,
    /// Multiplies every value.
    pub factor: f32,
}

impl StoredTensor {
    pub fn new(source: &Arc<Source>, offset: u64, float: Float, shape: Vec<usize>) -> Self {
        let source = source.clone();
        Self { source, offset, float, shape, part: None, rows: None, columns: None, factor: 1.0 }
    }

    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// Fills `into`, which has the tensor's length. A value that is not finite is an error.
    pub fn read(&self, name: &str, into: &mut [f32]) -> Result<()> {
        let width = self.shape.last().copied().unwrap_or(1);
        match (&self.rows, &self.part) {
            (None, Some(Part { period, taken })) => {
                let mut runs = into.chunks_mut(taken.len()).enumerate();
                runs.try_for_each(|(run, into)| {
                    self.read_run(name, run * period + taken.start, into)
                })?
            }
            (Some(rows), _) => std::iter::zip(&**rows, into.chunks_mut(width))
                .try_for_each(|(row, into)| self.read_run(name, row * width, into))?,
            (None, None) => self.read_run(name, 0, into)?,
        }
        if let Some(columns) = &self.columns {
            for row in into.chunks_mut(width) {
                let stored = row.to_vec();
                row.iter_mut().zip(&**columns).for_each(|(value, &column)| *value = stored[column]);
            }
        }
        if self.factor != 1.0 {
            into.iter_mut().for_each(|value| *value *= self.factor);
        }
        Ok(())
    }

    /// [`StoredTensor::read`] into a new vector.
    pub fn values(&self, name: &str) -> Result<Vec<f32>> {
        let mut values = vec![0.0; self.elements()];
        self.read(name, &mut values)?;
        Ok(values)
    }

    /// Reads consecutive elements as they are stored, from element `start`.
    pub fn read_run(&self, name: &str, start: usize, into: &mut [f32]) -> Result<()> {
        let mut offset = self.offset + (start * self.float.bytes()) as u64;
        let mut halves =
            vec![0u16; if self.float == Float::F32 { 0 } else { into.len().min(CHUNK) }];
        for chunk in into.chunks_mut(CHUNK) {
            if self.float == Float::F32 {
                self.source.fill(offset, bytemuck::cast_slice_mut(chunk))?;
            } else {
                let halves = &mut halves[..chunk.len()];
                self.source.fill(offset, bytemuck::cast_slice_mut(halves))?;
                self.float.widen(halves, chunk);
            }
            if let Some(value) = first_beyond(chunk, f32::INFINITY) {
                return Err(self.source.problem(format!(
                    "{name} holds {value}, which is not finite; use an undamaged copy of the model"
                )));
            }
            offset += (chunk.len() * self.float.bytes()) as u64;
        }
        Ok(())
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
