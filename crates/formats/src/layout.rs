//! Between a file's tensors and a program's parameters, where one tensor may hold several of those.

use std::collections::{BTreeSet, HashMap};

use anetrain_ir::{ParamId, Weights};
use anetrain_models::{Declared, Part, Place};

use crate::Result;
use crate::tensors::{StoredTensor, Tensors, shape};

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
        parts.insert(
            param.name.clone(),
            StoredTensor { shape: shape(param.ty), part, ..whole.clone() },
        );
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
