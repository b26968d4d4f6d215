//! Tensors that lie in files. Every format's reader only says where each one is.
//!
//! Files are read, not mapped: mapped pages would count as the process's memory, and a file that
//! shrank would end it with a signal. They stay open, so replacing their folder disturbs nothing.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anetrain_disk::{self as disk, Output};
use anetrain_ir::{Param, Type};
use half::slice::HalfFloatSliceExt;
use half::vec::HalfFloatVecExt;
use half::{bf16, f16};

use crate::{Error, Result};

const _: () = assert!(cfg!(target_endian = "little"), "tensors are copied as the files hold them");

/// Elements that are converted at a time, few enough to stay in the cache.
pub(crate) const CHUNK: usize = 1 << 16;

/// A floating-point type that weights are stored in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Float {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// The upper half of an f32.
    Bf16,
}

impl Float {
    pub(crate) fn bytes(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }

    /// As safetensors spells it.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::F32 => "F32",
            Self::F16 => "F16",
            Self::Bf16 => "BF16",
        }
    }

    /// Writes `values`, or refuses the tensor `name` if one would not be finite.
    pub(crate) fn write(self, name: &str, values: &[f32], output: &mut Output) -> Result<()> {
        for chunk in values.chunks(CHUNK) {
            self.check_range(name, chunk)?;
            match self {
                Self::F32 => output.put(bytemuck::cast_slice(chunk))?,
                Self::F16 => {
                    output.put(bytemuck::cast_slice(&Vec::<f16>::from_f32_slice(chunk)))?
                }
                Self::Bf16 => {
                    output.put(bytemuck::cast_slice(&Vec::<bf16>::from_f32_slice(chunk)))?
                }
            }
        }
        Ok(())
    }

    fn check_range(self, name: &str, values: &[f32]) -> Result<()> {
        // The least magnitudes that round to infinity.
        let limit = match self {
            Self::F32 => f32::INFINITY,
            Self::F16 => 65_520.0,
            Self::Bf16 => f32::from_bits(0x7f7f_8000),
        };
        let Some(value) = first_beyond(values, limit) else { return Ok(()) };
        Err(Error::Refused(if value.is_finite() {
            let float = self.name().to_lowercase();
            format!("{name} holds {value}, which overflows {float}; use `--dtype f32`")
        } else {
            format!("{name} holds {value}, so the model was not written; train with a lower `--lr`")
        }))
    }
}

/// The first value that is not a number, or whose magnitude is at least `limit`.
fn first_beyond(values: &[f32], limit: f32) -> Option<f32> {
    let within = |value: &f32| value.abs() < limit;
    // With no early exit, the usual case runs as vector code.
    if values.iter().fold(true, |all, value| all & within(value)) {
        return None;
    }
    values.iter().copied().find(|value| !within(value))
}

/// An open file.
#[derive(Debug)]
pub(crate) struct Source {
    file: File,
    pub path: PathBuf,
    pub length: u64,
}

impl Source {
    pub fn open(path: &Path) -> Result<Arc<Self>> {
        let (file, length) = disk::open_regular(path)?;
        Ok(Arc::new(Self { file, path: path.into(), length }))
    }

    pub fn bytes(&self, offset: u64, count: usize) -> Result<Vec<u8>> {
        if offset.saturating_add(count as u64) > self.length {
            return Err(self.problem(format!(
                "the file is cut short at {} bytes; download or copy it again",
                self.length
            )));
        }
        let mut bytes = vec![0; count];
        self.fill(offset, &mut bytes)?;
        Ok(bytes)
    }

    /// The first `N` little-endian i32 of the file.
    pub fn header<const N: usize>(&self) -> Result<[i64; N]> {
        let bytes = self.bytes(0, 4 * N)?;
        Ok(std::array::from_fn(|i| i32::from_le_bytes(bytes.as_chunks().0[i]).into()))
    }

    pub fn problem(&self, problem: impl Display) -> Error {
        Error::file(&self.path, problem)
    }

    fn fill(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        Ok(self.file.read_exact_at(into, offset).map_err(disk::Error::reading(&self.path))?)
    }
}

/// Where a tensor lies, and how its values become those of the standard model.
#[derive(Clone, Debug)]
pub(crate) struct Stored {
    pub source: Arc<Source>,
    pub offset: u64,
    pub float: Float,
    pub shape: Vec<usize>,
    /// For each row of a matrix, the stored row that it is.
    pub rows: Option<Arc<[usize]>>,
    /// Likewise for its columns.
    pub columns: Option<Arc<[usize]>>,
    /// Multiplies every value.
    pub factor: f32,
}

impl Stored {
    pub fn new(source: &Arc<Source>, offset: u64, float: Float, shape: Vec<usize>) -> Self {
        Self {
            source: source.clone(),
            offset,
            float,
            shape,
            rows: None,
            columns: None,
            factor: 1.0,
        }
    }

    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// Fills `into`, which has the tensor's length. A value that is not finite is an error.
    pub fn read(&self, name: &str, into: &mut [f32]) -> Result<()> {
        let width = self.shape.last().copied().unwrap_or(1);
        match &self.rows {
            Some(rows) => std::iter::zip(&**rows, into.chunks_mut(width))
                .try_for_each(|(row, into)| self.read_run(name, row * width, into))?,
            None => self.read_run(name, 0, into)?,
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
                if self.float == Float::F16 {
                    bytemuck::cast_slice::<_, f16>(halves).convert_to_f32_slice(chunk);
                } else {
                    let widen = |bits: u16| f32::from_bits(u32::from(bits) << 16);
                    chunk.iter_mut().zip(&*halves).for_each(|(value, &bits)| *value = widen(bits));
                }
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
        let (name, expected) = (&param.name, shape(param.ty));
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
pub(crate) type Tensors = BTreeMap<String, Stored>;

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
            let advice = if param.name == anetrain_models::CLASSIFIER {
                "if the classifier is the embedding, set `tie_word_embeddings` to true"
            } else {
                "use the config that belongs to these weights, or fetch them again"
            };
            return Err(Error::file(
                path,
                format!("the tensor {} is missing; {advice}", param.name),
            ));
        };
        stored.check_shape(param)?;
    }
    let known: std::collections::HashSet<&String> =
        params.iter().map(|param| &param.name).collect();
    let is_custom = |name: &str| name.starts_with(anetrain_models::CUSTOM_PREFIX);
    match tensors.iter().find(|(name, _)| !known.contains(name) && !is_custom(name)) {
        Some((name, stored)) => Err(stored.source.problem(format!(
            "the tensor {name:?} has no place in the model that the config describes, and leaving \
             it out could change the result; use the config that belongs to these weights"
        ))),
        None => Ok(()),
    }
}
