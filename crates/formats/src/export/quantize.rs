//! Quantising a tuned model without rounding its tuning away.
//!
//! A light fine-tune moves a weight by a small part of a 4-bit step. If the base was in floats, its
//! weights lie anywhere between two codes, so the nearest code is right on average. If the base was
//! quantised, each weight starts on a code, and the nearest one is that same code again: the export
//! would be the base. There the change is added to the base's code with stochastic rounding, which
//! is right on average too.

use anetrain_ir::{Affine, Grid, Program, Storage};
use anetrain_kernels::simd::{Isa, vectorized, with_isa};
use rayon::prelude::*;

use crate::float::first_beyond;
use crate::layout::Joined;
use crate::rounding::noise_for;
use crate::{Error, Result, StoredModel};

/// A change of this many steps is as good as noise, and nearest rounding keeps over 98% of it.
const LARGE_CHANGE: f32 = 0.5;
/// Values in floats are about 0.29 steps from their nearest codes. These have been quantised before.
const NEAR_THE_GRID: f32 = 0.12;

/// A merged model, and its base if that is quantised.
pub(super) struct Tuning {
    merged: (StoredModel, Program),
    base: Option<(StoredModel, Program)>,
}

/// A tensor's values, and those that it had before the tuning if they were quantised.
pub(super) struct TunedTensor {
    pub values: Vec<f32>,
    pub base: Option<Vec<f32>>,
    /// How the base was quantised, and its words.
    base_words: Option<(Storage, Vec<u32>)>,
}

impl Tuning {
    pub fn of(merged: &StoredModel) -> Result<Self> {
        let base = merged.clone().without_adapter().frozen();
        let program = base.program()?;
        Ok(Self {
            merged: (merged.clone(), merged.program()?),
            base: program.is_quantized().then_some((base, program)),
        })
    }

    pub fn read(&self, tensor: &Joined) -> Result<TunedTensor> {
        let values = tensor.values(&self.merged.0.weights(&self.merged.1))?;
        let mut tuned = TunedTensor { values, base: None, base_words: None };
        if let Some((base, program)) = &self.base
            && let storage @ Storage::Affine(_) = program.param(tensor.first_param()).storage
        {
            let (words, mut values) =
                (tensor.words(&base.weights(program), program)?, vec![0.0; tensor.elements()]);
            storage.widen(&words, &mut values);
            (tuned.base, tuned.base_words) = (Some(values), Some((storage, words)));
        }
        Ok(tuned)
    }
}

/// Some weights that are quantised together.
#[derive(Clone, Copy)]
pub(super) struct Run<'a> {
    pub values: &'a [f32],
    /// Their quantised base, if they are so near to it that rounding would lead back there.
    pub base: Option<&'a [f32]>,
    noise: &'a [u16],
}

impl<'a> Run<'a> {
    /// What the grid is to fit.
    #[inline(always)]
    pub fn anchor(self) -> &'a [f32] {
        self.base.unwrap_or(self.values)
    }

    /// Its parts of `size`.
    #[inline(always)]
    pub fn parts(self, size: usize) -> impl Iterator<Item = Self> {
        (0..self.values.len()).step_by(size).map(move |start| Self {
            values: &self.values[start..start + size],
            base: self.base.map(|base| &base[start..start + size]),
            noise: &self.noise[start..start + size],
        })
    }

    /// Drops a base that is far away, in steps of codes up to `top`.
    #[inline(always)]
    fn for_codes_up_to(self, top: f32) -> Self {
        let is_near = |base: &&[f32]| {
            let (low, high) =
                base.iter().fold((f32::MAX, f32::MIN), |(low, high), &x| (low.min(x), high.max(x)));
            distance(base.iter().zip(self.values).map(|(base, value)| value - base))
                <= LARGE_CHANGE * (high - low) / top
        };
        Self { base: self.base.filter(is_near), ..self }
    }

    /// Writes a code for each value.
    #[inline(always)]
    pub fn codes(self, grid: Grid, codes: &mut [u8]) {
        let (inverse, codes) = (grid.steps_a_unit(), &mut codes[..self.values.len()]);
        grid.nearest_codes(self.anchor(), codes);
        let start =
            |index: usize, code: u8| self.base.map_or(grid.value(code.into()), |base| base[index]);
        let change = |index: usize, code: u8| (self.values[index] - start(index, code)) * inverse;
        if self.base.is_none() {
            let residual =
                distance(codes.iter().enumerate().map(|(index, &code)| change(index, code)));
            // Beside an outlier the others all lie near one code, which says nothing of their past.
            let codes_in_use =
                codes.iter().fold(0u64, |used, code| used | 1 << (code % 64)).count_ones();
            if residual > NEAR_THE_GRID || codes_in_use < 6 {
                return;
            }
        }
        for (index, code) in codes.iter_mut().enumerate() {
            let steps = (change(index, *code) + f32::from(self.noise[index]) / 65_536.0).floor();
            *code = (f32::from(*code) + steps).clamp(0.0, grid.top) as u8;
        }
    }
}

/// The root of the mean square.
#[inline(always)]
fn distance(differences: impl ExactSizeIterator<Item = f32>) -> f32 {
    let count = differences.len() as f32;
    (differences.map(|it| it * it).sum::<f32>() / count).sqrt()
}

/// Calls `write` on all threads, with each run of `size` values, its index, and its part of `into`.
pub(super) fn each_run<T: Send>(
    (values, base): (&[f32], Option<&[f32]>),
    (size, top): (usize, f32),
    into: &mut [T],
    write: impl Fn(Run<'_>, usize, &mut [T]) + Sync,
) {
    let write = &write;
    const TASK: usize = 1 << 14;
    let part = into.len() / (values.len() / size);
    values.par_chunks(TASK).zip(into.par_chunks_mut(TASK / size * part)).enumerate().for_each(
        |(task, (values, into))| {
            let base = base.map(|base| &base[task * TASK..][..values.len()]);
            let noise = noise_for(values);
            let runs = Run { values, base, noise: &noise }.parts(size);
            with_isa!(Isa::best(), S => vectorized!(S, {
                for (index, (run, into)) in runs.zip(into.chunks_mut(part)).enumerate() {
                    write(run.for_codes_up_to(top), task * TASK / size + index, into);
                }
            }));
        },
    );
}

/// Refuses a tensor that holds a value beyond `limit`.
pub(super) fn check_range(name: &str, values: &[f32], limit: f32) -> Result<()> {
    let Some(value) = first_beyond(values, limit) else { return Ok(()) };
    Err(Error::Refused(format!(
        "{name} holds {value}, which is too large to quantise; use `--dtype f32`"
    )))
}

/// The words of a tensor in MLX's format. A base in that very format keeps its scales and biases.
pub(super) fn quantize_affine(name: &str, tuned: &TunedTensor, affine: Affine) -> Result<Vec<u32>> {
    check_range(name, &tuned.values, half::f16::MAX.to_f32())?;
    let storage = Storage::Affine(affine);
    let own = tuned.base_words.as_ref().filter(|(theirs, _)| *theirs == storage);
    let mut words = vec![0; storage.words(tuned.values.len())];
    let shape = (affine.group, ((1 << affine.bits) - 1) as f32);
    each_run((&tuned.values, tuned.base.as_deref()), shape, &mut words, |run, index, words| {
        let grid = match own.filter(|_| run.base.is_some()) {
            Some((_, own)) => {
                words.copy_from_slice(&own[index * words.len()..][..words.len()]);
                affine.grid(words)
            }
            None => affine.write_grid(run.anchor(), words),
        };
        let mut codes = [0; Affine::LARGEST_GROUP];
        run.codes(grid, &mut codes);
        affine.write_codes(&codes[..affine.group], words);
    });
    Ok(words)
}
