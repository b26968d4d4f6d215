//! Between a file's tensors and a program's parameters, where one tensor may hold several of those.

use std::collections::{BTreeSet, HashMap};

use anetrain_ir::{ParamId, Program, Weights};
use anetrain_models::{Declared, Part, Place};

use crate::Result;
use crate::tensors::{Tensors, shape};

/// Puts each of these parameters in `tensors` in place of the tensor that it lies in.
pub(crate) fn split<'a>(
    tensors: &mut Tensors,
    declared: impl IntoIterator<Item = &'a Declared>,
) -> Result<()> {
    let (mut parts, mut wholes) = (Tensors::new(), BTreeSet::new());
    for Declared { param, place, .. } in declared {
        let Some(place) = place else { continue };
        let Some(whole) = tensors.get(&place.tensor) else { continue };
        whole.expect_shape(&place.tensor, &place.shape)?;
        let part = (whole.elements() > param.elements()).then(|| place.part.clone());
        let mut stored = whole.clone();
        (stored.shape, stored.part) = (shape(param.ty), part);
        parts.insert(param.name.clone(), stored);
        wholes.insert(&place.tensor);
    }
    tensors.retain(|name, _| !wholes.contains(name));
    tensors.extend(parts);
    Ok(())
}

/// A tensor to write, and the parameters that it is made of.
pub(crate) struct Joined {
    pub name: String,
    pub shape: Vec<usize>,
    parts: Vec<(ParamId, Part)>,
}

impl Joined {
    /// A tensor that is one whole parameter.
    pub fn whole(name: String, shape: Vec<usize>, id: ParamId) -> Self {
        let period = shape.iter().product();
        Self { name, shape, parts: vec![(id, Part { period, taken: 0..period })] }
    }

    /// The tensors of those of a program's parameters that files hold, and that are `wanted`.
    pub fn all(declared: &[Declared], wanted: impl Fn(&Declared) -> bool) -> Vec<Self> {
        let (mut all, mut indices) = (Vec::new(), HashMap::new());
        for (id, declared) in declared.iter().enumerate().filter(|(_, it)| wanted(it)) {
            let Some(Place { tensor, shape, part }) = &declared.place else { continue };
            let index = *indices.entry(tensor).or_insert_with(|| {
                all.push(Self { name: tensor.clone(), shape: shape.clone(), parts: Vec::new() });
                all.len() - 1
            });
            all[index].parts.push((ParamId(id), part.clone()));
        }
        all
    }

    /// Likewise for all of them, where each parameter that `is_apart` is a tensor of its own.
    pub fn with_some_apart(declared: &[Declared], is_apart: impl Fn(&str) -> bool) -> Vec<Self> {
        let mut all = Self::all(declared, |it| !is_apart(&it.param.name));
        let apart = declared.iter().enumerate().filter(|(_, it)| is_apart(&it.param.name));
        all.extend(
            apart.map(|(id, it)| {
                Self::whole(it.param.name.clone(), shape(it.param.ty), ParamId(id))
            }),
        );
        all
    }

    pub fn renamed(&self, name: String) -> Self {
        Self { name, shape: self.shape.clone(), parts: self.parts.clone() }
    }

    /// All of its parameters have one width and one type.
    pub fn first_param(&self) -> ParamId {
        self.parts[0].0
    }

    /// Gives `each` the values in order, a few rows at a time if they can be read so.
    pub fn each_block(
        &self,
        weights: &dyn Weights,
        each: &mut dyn FnMut(&[f32]) -> Result<()>,
    ) -> Result<()> {
        let [(only, _)] = self.parts[..] else { return each(&self.values(weights)?) };
        let mut outcome = Ok(());
        weights.read_blocks(only, self.elements(), &mut |values| {
            if outcome.is_ok() {
                outcome = each(values);
            }
        })?;
        outcome
    }

    /// Its words, in the storage type that its parameters have in `program`.
    pub fn words(&self, weights: &dyn Weights, program: &Program) -> Result<Vec<u32>> {
        let storage = program.param(self.first_param()).storage;
        let mut whole = vec![0; storage.words(self.elements())];
        for (id, Part { period, taken }) in &self.parts {
            let mut words = Vec::new();
            weights.read_words(*id, program.param(*id), &mut |block| words.extend(block))?;
            let taken = storage.words(taken.start)..storage.words(taken.end);
            Part { period: storage.words(*period), taken }.scatter(&words, &mut whole);
        }
        Ok(whole)
    }

    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn values(&self, weights: &dyn Weights) -> Result<Vec<f32>> {
        let mut whole = vec![0.0; self.elements()];
        if let [(only, _)] = self.parts[..] {
            weights.read(only, &mut whole)?;
            return Ok(whole);
        }
        for (id, part) in &self.parts {
            let mut values = vec![0.0; part.count(whole.len())];
            weights.read(*id, &mut values)?;
            part.scatter(&values, &mut whole);
        }
        Ok(whole)
    }
}
