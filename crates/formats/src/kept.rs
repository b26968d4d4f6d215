//! A base's weights as the model keeps them: read or drawn a few rows at a time, and then rounded to
//! its [`BaseDtype`]. An adapter's changes come on top of these values.

use std::ops::Range;

use anetrain_ir::{BLOCK_ROWS, Param, Storage, Type};
use anetrain_kernels::simd::{Isa, vectorized, with_isa};
use anetrain_models::{CLASSIFIER, CUSTOM_PREFIX, EMBEDDING, Init, Lora};
use rayon::prelude::*;

use crate::{BaseDtype, Error, Result, StoredModel};

/// About so many values are read at a time.
const BLOCK_VALUES: usize = 1 << 18;

/// Some whole rows of a tensor.
pub(crate) struct Block<'a> {
    /// The index of the first value in the tensor.
    pub start: usize,
    pub values: &'a [f32],
    /// The same in the type that they are kept in. Empty if that is f32.
    pub words: &'a [u32],
}

/// The elements of each block of a tensor. A vector is one block.
pub(crate) fn blocks(ty: Type) -> impl Iterator<Item = Range<usize>> {
    let elements = ty.elements(0);
    let size = match ty {
        Type::Matrix(_, columns) => {
            BLOCK_VALUES.div_ceil(columns).next_multiple_of(BLOCK_ROWS) * columns
        }
        Type::Vector(_) | Type::Activation(_) => elements,
    };
    (0..elements).step_by(size).map(move |start| start..elements.min(start + size))
}

/// [`Storage::pack`] on all threads. It then makes `values` what the words hold.
pub(crate) fn round(storage: Storage, values: &mut [f32], words: &mut Vec<u32>) {
    const TASK: usize = 1 << 13;
    words.resize(storage.words(values.len()), 0);
    let tasks = values.par_chunks_mut(TASK).zip(words.par_chunks_mut(storage.words(TASK)));
    tasks.for_each(|(values, words)| {
        with_isa!(Isa::best(), S => vectorized!(S, {
            storage.pack(values, words);
            storage.widen(words, values);
        }))
    });
}

impl StoredModel {
    /// Keeps the frozen matrices in `dtype`. `Auto` leaves them as they are.
    pub fn with_base_dtype(mut self, dtype: BaseDtype) -> Result<Self> {
        if [BaseDtype::Auto, self.base_dtype].contains(&dtype) {
            return Ok(self);
        }
        let mut params = self.architecture.build()?.0.params;
        params.retain(|param| is_of_base(&param.name));
        let before = self.roundings(&params);
        let trained_on = std::mem::replace(&mut self.base_dtype, dtype);
        let is_changed = self.roundings(&params) != before;
        if self.adapter.is_some() && is_changed {
            let then = if trained_on.rounds() {
                format!("in {trained_on}")
            } else {
                "as published".into()
            };
            self.notices.push(format!(
                "The adapter was trained on its base {then}, and is now on it in {dtype}."
            ));
        }
        if matches!(dtype, BaseDtype::Int8 | BaseDtype::Int4) {
            let is_left_out = |param: &&Param| {
                let is_large = matches!(param.ty, Type::Matrix(_, columns) if columns >= 32);
                is_large && self.kept_type(param).affine().is_none()
            };
            match params.iter().filter(is_left_out).count() {
                0 if is_changed
                    || params.iter().all(|it| self.kept_type(it).affine().is_none()) => {}
                0 => self.notices.push(format!(
                    "The model is quantised already, and {dtype} would not make it smaller."
                )),
                count => self.notices.push(format!(
                    "{count} matrices are not quantised: {dtype} needs rows of a multiple of 32."
                )),
            }
        }
        Ok(self)
    }

    /// The type that each parameter's values are rounded to, where that is not their file's.
    fn roundings(&self, params: &[Param]) -> Vec<Option<Storage>> {
        let rounding = |param| {
            Some(self.kept_type(param))
                .filter(|kept| ![Storage::F32, self.file_type(param)].contains(kept))
        };
        params.iter().map(rounding).collect()
    }

    /// What was asked for, or what the adapter was trained on.
    pub fn base_dtype(&self) -> BaseDtype {
        self.base_dtype
    }

    /// Takes a random model to be in the types that its config names, so that a plan needs no weights.
    pub fn assuming_its_files(self) -> Self {
        Self { assumes_files: true, ..self }
    }

    /// The name of a parameter's tensor in the base. An adapter may have untied a tied base.
    pub(crate) fn base_name<'a>(&self, name: &'a str) -> &'a str {
        if name == CLASSIFIER && self.base_config().tied { EMBEDDING } else { name }
    }

    /// The type of the base's values for this parameter.
    pub(crate) fn kept_type(&self, param: &Param) -> Storage {
        if !is_of_base(&param.name) {
            return Storage::F32;
        }
        self.base_dtype.storage(param, self.file_type(param), self.config().width)
    }

    fn file_type(&self, param: &Param) -> Storage {
        let types = &self.config().file_types;
        let stored = match &self.base {
            Some(base) => base.tensors.get(self.base_name(&param.name)).map(|it| it.exact_type()),
            None if self.assumes_files => {
                let named = [types.of_matrix(&param.name), Storage::Float(types.float)];
                named.into_iter().find(|&storage| param.fits(storage))
            }
            None => None,
        };
        stored.unwrap_or(Storage::F32)
    }

    /// Gives `each` the base's values for `param`, which has the base's shape. If no file holds
    /// them, they start as `init` says.
    pub(crate) fn read_kept(
        &self,
        param: &Param,
        init: Init,
        each: &mut dyn FnMut(Block<'_>),
    ) -> Result<()> {
        let (kept, name) = (self.kept_type(param), self.base_name(&param.name));
        let base = self.base.as_ref().filter(|base| base.tensors.contains_key(name));
        let mut reader = base.map(|base| base.reader(name, self.lora().is_some()));
        let (mut values, mut words) = (Vec::new(), Vec::new());
        for elements in blocks(param.ty) {
            values.resize(elements.len(), 0.0);
            match &mut reader {
                Some(reader) if kept != Storage::F32 && reader.tensor.exact_type() == kept => {
                    reader.read_words(&mut words, &mut values)?;
                }
                reader => {
                    match reader {
                        Some(reader) => reader.read(&mut values)?,
                        None => init.fill_from(name, self.seed, elements.start, &mut values),
                    }
                    if kept != Storage::F32 {
                        round(kept, &mut values, &mut words);
                        check_rounded(name, kept, &values)?;
                    }
                }
            }
            each(Block { start: elements.start, values: &values, words: &words });
        }
        reader.map_or(Ok(()), |reader| reader.finish())
    }

    /// The same into one slice.
    pub(crate) fn fill_kept(&self, param: &Param, init: Init, into: &mut [f32]) -> Result<()> {
        self.read_kept(param, init, &mut |block| {
            into[block.start..][..block.values.len()].copy_from_slice(block.values)
        })
    }
}

/// An adapter's factors and a researcher's layers are not.
fn is_of_base(name: &str) -> bool {
    !name.starts_with(CUSTOM_PREFIX) && !Lora::owns(name)
}

fn check_rounded(name: &str, storage: Storage, values: &[f32]) -> Result<()> {
    match crate::float::first_beyond(values, f32::INFINITY) {
        Some(_) => {
            Err(Error::Refused(format!("{name} overflows {storage}; leave --base-dtype out")))
        }
        None => Ok(()),
    }
}
