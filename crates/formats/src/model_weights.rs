//! The values of a model's parameters: its base's, with an adapter's changes.

use std::collections::HashMap;

use anetrain_ir::{self as ir, Executable, Param, ParamId, Program, Slot, Storage, Type, Weights};
use anetrain_models::{CLASSIFIER, Declared, EMBEDDING, Init, Lora};

use crate::kept::Block;
use crate::{Error, Result, StoredModel};

impl StoredModel {
    /// The values of the parameters of `program`, which [`StoredModel::program`] gave.
    pub fn weights<'a>(&'a self, program: &'a Program) -> ModelWeights<'a> {
        let named = |(_, declared): (Program, Vec<Declared>)| {
            declared.into_iter().map(|it| (it.param.name, it.init)).collect()
        };
        // If the architecture does not build, each read says that its parameter is unknown.
        let inits = self.architecture.build().map(named).unwrap_or_default();
        ModelWeights { model: self, program, inits }
    }

    /// The same parameter with as many rows as the base has. Only a table may have gained some.
    pub(crate) fn in_base(&self, param: &Param) -> Param {
        let stored =
            self.base.as_ref().and_then(|base| base.tensors.get(self.base_name(&param.name)));
        let ty = match (param.ty, stored) {
            (Type::Matrix(_, columns), Some(stored)) => {
                Type::Matrix(stored.elements() / columns, columns)
            }
            (Type::Matrix(_, columns), None) if is_table(&param.name) => {
                Type::Matrix(self.base_config().vocabulary, columns)
            }
            (ty, _) => ty,
        };
        Param { ty, ..param.clone() }
    }

    /// Whether a parameter's values are the base's, as far as the base has rows.
    fn is_unchanged(&self, name: &str) -> bool {
        let Some(adapter) = &self.adapter else { return !Lora::owns(name) };
        let is_changed = match is_table(name) {
            true => {
                adapter.tables.are_whole()
                    || self.lora().is_none() && !adapter.lora.tokens.is_empty()
            }
            false => self.lora().is_none() && adapter.has_factors_for(name),
        };
        !is_changed && !adapter.tensors.contains_key(name) && !Lora::owns(name)
    }

    /// A type that holds every value of a frozen parameter that `program` reads.
    pub(crate) fn storage(&self, program: &Program, param: &Param) -> Storage {
        let (stored_rows, rows) = (self.in_base(param).ty.dims(0).0, param.ty.dims(0).0);
        // What a table holds under its token rows has no effect.
        let is_hidden = |row: usize| {
            is_table(&param.name) && program.token_row_ids().binary_search(&(row as u32)).is_ok()
        };
        match self.is_unchanged(&param.name)
            && stored_rows <= rows
            && (stored_rows..rows).all(is_hidden)
        {
            true => self.kept_type(param),
            false => Storage::F32,
        }
    }
}

fn is_table(name: &str) -> bool {
    [EMBEDDING, CLASSIFIER].contains(&name)
}

/// A [`StoredModel`]'s weights, each read from its file or drawn when it is asked for.
pub struct ModelWeights<'a> {
    model: &'a StoredModel,
    program: &'a Program,
    inits: HashMap<String, Init>,
}

impl ModelWeights<'_> {
    /// The values of the parameter with this name.
    pub fn named(&self, name: &str) -> Result<Vec<f32>> {
        let param = self.program.params.iter().find(|param| param.name == name);
        let param = param.ok_or_else(|| unknown(name))?;
        let mut values = vec![0.0; param.elements()];
        self.fill(param, &mut values)?;
        Ok(values)
    }

    fn init(&self, param: &Param) -> Result<Init> {
        self.inits.get(&param.name).copied().ok_or_else(|| unknown(&param.name))
    }

    /// Gives `each` the base's blocks for a parameter that is no more than those, or that is packed
    /// and so has zeros for any further rows. Returns false, and does nothing, for any other.
    fn stream(&self, param: &Param, each: &mut dyn FnMut(Block<'_>)) -> Result<bool> {
        let (model, stored) = (self.model, self.model.in_base(param));
        if param.storage == Storage::F32
            && (stored.ty != param.ty || !model.is_unchanged(&param.name))
        {
            return Ok(false);
        }
        let added = param.elements() - stored.elements();
        model.read_kept(&stored, self.init(param)?, &mut |block| {
            if added == 0 || block.start + block.values.len() < stored.elements() {
                return each(block);
            }
            let values = [block.values, &vec![0.0; added]].concat();
            let words = [block.words, &vec![0; param.storage.words(added)]].concat();
            each(Block { values: &values, words: &words, ..block });
        })?;
        Ok(true)
    }

    fn fill(&self, param: &Param, into: &mut [f32]) -> Result<()> {
        let (model, name) = (self.model, &*param.name);
        if self.stream(param, &mut |block| {
            into[block.start..][..block.values.len()].copy_from_slice(block.values)
        })? {
            return Ok(());
        }
        if let Some(table) =
            [EMBEDDING, CLASSIFIER].into_iter().find(|table| Lora::token_rows_of(table) == name)
        {
            return model.read_rows(table, self.program.token_row_ids(), into);
        }
        match (is_table(name), model.lora()) {
            (true, Some(_)) => model.read_frozen_table(name, into),
            (true, None) => model.read_table(name, into),
            (false, _) => self.fill_layer(param, into),
        }
    }

    fn fill_layer(&self, param: &Param, into: &mut [f32]) -> Result<()> {
        let (model, name) = (self.model, &param.name);
        match model.adapter.as_ref().and_then(|adapter| adapter.tensors.get(name)) {
            Some(stored) => stored.read(name, into)?,
            None => model.read_resized(param, self.init(param)?, into)?,
        }
        match &model.adapter {
            Some(adapter) if model.lora().is_none() => adapter.merge_into(name, into),
            _ => Ok(()),
        }
    }
}

fn unknown(name: &str) -> Error {
    Error::Refused(format!("the model has no parameter named {name}"))
}

fn for_devices(error: Error) -> ir::Error {
    ir::Error::Weights(error.to_string())
}

impl Weights for ModelWeights<'_> {
    fn read(&self, id: ParamId, into: &mut [f32]) -> ir::Result<()> {
        self.fill(self.program.param(id), into).map_err(for_devices)
    }

    fn read_blocks(&self, id: ParamId, _: usize, each: &mut dyn FnMut(&[f32])) -> ir::Result<()> {
        let param = self.program.param(id);
        if !self.stream(param, &mut |block| each(block.values)).map_err(for_devices)? {
            each(&self.values(id, param)?);
        }
        Ok(())
    }

    fn read_words(
        &self,
        id: ParamId,
        param: &Param,
        each: &mut dyn FnMut(&[u32]),
    ) -> ir::Result<()> {
        if param.storage == Storage::F32 {
            return self.read_blocks(id, param.elements(), &mut |values| {
                each(bytemuck::cast_slice(values))
            });
        }
        self.stream(param, &mut |block| each(block.words)).map(drop).map_err(for_devices)
    }
}

/// The weights that a device holds at present.
pub struct Trained<'a>(pub &'a dyn Executable);

impl Weights for Trained<'_> {
    fn read(&self, param: ParamId, into: &mut [f32]) -> ir::Result<()> {
        self.0.read(Slot::Weight(param), into)
    }
}

/// The same, but packed weights come from their files, since a device gives none back in that form.
pub struct TrainedOn<'a>(pub Trained<'a>, pub ModelWeights<'a>);

impl Weights for TrainedOn<'_> {
    fn read(&self, param: ParamId, into: &mut [f32]) -> ir::Result<()> {
        self.0.read(param, into)
    }

    fn read_words(
        &self,
        id: ParamId,
        param: &Param,
        each: &mut dyn FnMut(&[u32]),
    ) -> ir::Result<()> {
        self.1.read_words(id, param, each)
    }
}
