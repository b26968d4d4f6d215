//! Writes a model as a folder that [`StoredModel::open`] reads: Hugging Face's, or an adapter.

use std::path::Path;

use anetrain_disk as disk;
use anetrain_ir::{Program, Weights};
use anetrain_models::{Architecture, Scales};

use crate::outer_model::Surroundings;
use crate::{BaseDtype, Float, Result, StoredModel, hugging_face, peft, scales};

impl StoredModel {
    /// Atomically replaces `folder` with this model at other `weights`, in f32: an adapter if it
    /// has one, else a Hugging Face folder. Opening that gives the same bits back.
    pub fn save(&self, folder: &Path, program: &Program, weights: &dyn Weights) -> Result<()> {
        disk::replace_folder(folder, |new| self.write(new, folder, program, weights, Float::F32))
    }

    /// Fills the empty `folder`, which will be moved to `destination`.
    pub(crate) fn write(
        &self,
        folder: &Path,
        destination: &Path,
        program: &Program,
        weights: &dyn Weights,
        float: Float,
    ) -> Result<()> {
        if let Some(first) = &self.architecture.int8 {
            scales::write(folder, &current_scales(first, program, weights)?)?;
        }
        self.files.write(folder)?;
        let Some(lora) = self.lora() else {
            let none = Surroundings::default();
            let surroundings = self.base.as_ref().map_or(&none, |base| &base.surroundings);
            return hugging_face::write(folder, &self.architecture, surroundings, weights, float);
        };
        let base = self.refer_to_base(folder, destination)?;
        self.write_adapter(folder, lora, &base, program, weights, float)
    }

    /// Writes what an adapter in `folder` needs to find its very base again, and returns the base's name.
    pub(crate) fn refer_to_base(&self, folder: &Path, destination: &Path) -> Result<String> {
        self.base_dtype.write(folder)?;
        if let (Some(reference), Some(base)) = (&self.reference, &self.base) {
            base.write_fingerprint(folder)?;
            return Ok(reference.clone());
        }
        self.write_base(&folder.join(peft::BASE))?;
        let base = std::path::absolute(destination.join(peft::BASE));
        Ok(base.map_err(disk::Error::writing(destination))?.to_string_lossy().into_owned())
    }

    fn write_base(&self, folder: &Path) -> Result<()> {
        std::fs::create_dir(folder).map_err(disk::Error::writing(folder))?;
        let architecture = Architecture::new(self.base_config().clone());
        let mut base =
            Self { architecture, adapter: None, base_dtype: BaseDtype::Auto, ..self.clone() };
        base.files.remove(crate::export::CARD);
        let program = base.program()?;
        base.write(folder, folder, &program, &base.weights(&program), Float::F32)
    }
}

/// Training moves the scales on from the `first`, so they are read back like any other parameter.
fn current_scales(first: &Scales, program: &Program, weights: &dyn Weights) -> Result<Scales> {
    let mut current = Scales::default();
    for (id, param) in program.each_param().filter(|(_, param)| first.0.contains_key(&param.name)) {
        let mut value = [0.0];
        weights.read(id, &mut value)?;
        current.0.insert(param.name.clone(), value[0]);
    }
    Ok(current)
}
