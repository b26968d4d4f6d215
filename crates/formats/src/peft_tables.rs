//! What a PEFT adapter does to the embedding and the classifier.
//!
//! PEFT has four ways to change a table: trained rows (`trainable_token_indices`), a trained copy
//! (`modules_to_save`), LoRA factors, and a frozen copy of the base's table, which it saves when
//! the vocabulary was resized (`save_embedding_layers`). All are merged as a table is read.

use std::path::Path;

use anetrain_ir::{Param, Type};
use anetrain_models::{CLASSIFIER, Config, EMBEDDING, Lora};
use serde::Deserialize;
use serde_json::Value;

use crate::peft::{CONFIG, Settings, add_product};
use crate::tensors::{StoredTensor, Tensors};
use crate::{Error, Result, hugging_face};

pub const MERGE: &str = "merge the adapter with PEFT's `merge_and_unload` and use the result";

/// An adapter's changes to one table, in the order in which they apply.
#[derive(Clone, Debug, Default)]
pub(crate) struct Change {
    /// Replaces the base's table, and may have another number of rows.
    pub whole: Option<StoredTensor>,
    /// Whether that is a trained copy, which a tied model's other table does not share.
    is_trained_copy: bool,
    /// A and B.
    factors: Option<[StoredTensor; 2]>,
    /// Ids in any order, and a row for each.
    rows: Option<(Vec<u32>, StoredTensor)>,
}

/// An adapter's changes to both tables.
#[derive(Clone, Debug)]
pub(crate) struct Tables {
    embedding: Change,
    /// Unused if the adapted model is tied.
    classifier: Change,
}

impl Tables {
    /// Takes the tables' tensors out of an adapter's. Also returns the config of the adapted model.
    pub fn take(
        folder: &Path,
        settings: &Settings,
        tensors: &mut Tensors,
        base: &Config,
    ) -> Result<(Self, Config)> {
        let refuse = |problem: String| Error::file(&folder.join(CONFIG), problem);
        refuse_other_modules(settings).map_err(refuse)?;
        let mut tables = Self {
            embedding: Change::take(EMBEDDING, false, settings, tensors).map_err(refuse)?,
            classifier: Change::take(CLASSIFIER, base.tied, settings, tensors).map_err(refuse)?,
        };
        if base.tied {
            tables.share_frozen_table()?;
        }
        let tied = base.tied && tables.stay_tied(settings).map_err(refuse)?;
        if tied {
            tables.classifier = Change::default();
        }
        let vocabulary = tables.vocabulary(base.vocabulary, tied).map_err(refuse)?;
        let config = base.resized(vocabulary, tied).map_err(|error| refuse(error.to_string()))?;
        Ok((tables, config))
    }

    /// The change to [`EMBEDDING`] or [`CLASSIFIER`].
    pub fn of(&self, table: &str) -> &Change {
        if table == EMBEDDING { &self.embedding } else { &self.classifier }
    }

    fn both(&self) -> [&Change; 2] {
        [&self.embedding, &self.classifier]
    }

    /// The ids that have a trained row in either table.
    pub fn token_ids(&self) -> Vec<u32> {
        self.both().into_iter().flat_map(Change::token_ids).copied().collect()
    }

    /// Whether rows alone cannot express the changes.
    pub fn are_whole(&self) -> bool {
        self.both().iter().any(|change| change.whole.is_some() || change.factors.is_some())
    }

    pub fn have_factors(&self) -> bool {
        self.both().iter().any(|change| change.factors.is_some())
    }

    pub fn check_shapes(&self, config: &Config, rank: usize) -> Result<()> {
        let Config { vocabulary, width, .. } = *config;
        let of_factors = [[(rank, vocabulary), (width, rank)], [(rank, width), (vocabulary, rank)]];
        for (table, of_factors) in [EMBEDDING, CLASSIFIER].into_iter().zip(of_factors) {
            let Change { whole, factors, rows, .. } = self.of(table);
            let check = |part: &str, stored: &StoredTensor, (rows, columns)| {
                let (name, ty) = (format!("{part} {table}"), Type::Matrix(rows, columns));
                stored.check_shape(&Param::new(name, ty, false))
            };
            whole.iter().try_for_each(|it| check("the copy of", it, (vocabulary, width)))?;
            for (factor, shape) in factors.iter().flatten().zip(of_factors) {
                check("a LoRA factor of", factor, shape)?;
            }
            if let Some((ids, stored)) = rows {
                check("the tensor of trained rows of", stored, (ids.len(), width))?;
            }
        }
        Ok(())
    }

    /// A tied base has one table, so a frozen copy under either name replaces it for both.
    fn share_frozen_table(&mut self) -> Result<()> {
        let frozen = |change: &Change| change.whole.clone().filter(|_| !change.is_trained_copy);
        let shared = match self.both().map(frozen) {
            [Some(one), Some(other)] if !hugging_face::equal(&one, &other)? => {
                return Err(one.source.problem(
                    "its embedding and classifier differ, though its base ties them; use the \
                     untied base that it was trained on",
                ));
            }
            [one, other] => one.or(other),
        };
        for change in [&mut self.embedding, &mut self.classifier] {
            change.whole = change.whole.take().or_else(|| shared.clone());
        }
        Ok(())
    }

    /// Whether a tied base stays tied. PEFT shares rows always, and the rest only if it is told to.
    fn stay_tied(&self, settings: &Settings) -> Result<bool, String> {
        let [embedding, classifier] = self.both();
        let has_copy = embedding.is_trained_copy || classifier.is_trained_copy;
        let has_rows = embedding.rows.is_some() || classifier.rows.is_some();
        let keeps_tie = settings.is_set("ensure_weight_tying");
        let rows_differ = classifier.rows.as_ref().is_some_and(|it| it.0 != embedding.token_ids());
        if rows_differ {
            return Err(format!(
                "`trainable_token_indices` gives the classifier other rows than the embedding \
                 that it is tied to; {MERGE}"
            ));
        }
        match (has_rows, has_copy, self.have_factors()) {
            (_, false, false) => Ok(true),
            (false, true, true) if !keeps_tie => Ok(false),
            (false, true, false) | (false, false, true) => Ok(keeps_tie),
            (true, ..) | (false, true, true) => Err(format!(
                "the tied embedding is adapted in more than one of `trainable_token_indices`, \
                 `modules_to_save` and `target_modules`; {MERGE}"
            )),
        }
    }

    /// The rows of a whole table if there is one. Else the base's, and enough for every trained row.
    fn vocabulary(&self, base: usize, tied: bool) -> Result<usize, String> {
        let needed = self.token_ids().into_iter().max().map_or(0, |id| id as usize + 1);
        let height = |change: &Change| change.whole.as_ref()?.shape.first().copied();
        let heights = self.both().map(height);
        match heights[0].or(heights[1]) {
            None => Ok(base.max(needed)),
            Some(rows) if rows < needed => Err(format!(
                "`trainable_token_indices` has id {}, but the adapter's embedding has {rows} rows",
                needed - 1
            )),
            Some(rows) if rows != base && !tied && heights.contains(&None) => Err(format!(
                "the adapter resizes the vocabulary from {base} to {rows}, but holds only one of \
                 the embedding and the classifier; {MERGE}"
            )),
            Some(rows) => Ok(rows),
        }
    }
}

impl Change {
    /// `shares_rows` says that this is a classifier that is tied to the embedding.
    fn take(
        table: &str,
        shares_rows: bool,
        settings: &Settings,
        tensors: &mut Tensors,
    ) -> Result<Self, String> {
        let module = table.trim_end_matches(".weight");
        let mut take = |end: &str| tensors.remove(&format!("base_model.model.{module}.{end}"));
        // Each of PEFT's wrappers has its own name for the table that it wraps.
        let wrapped = ["base_layer", "token_adapter.base_layer", "original_module"];
        let frozen = wrapped.map(|name| take(&format!("{name}.weight"))).into_iter().flatten();
        let plain = take("weight").or(take("modules_to_save.weight"));
        let is_trained_copy = saved_modules(settings).any(|name| module.ends_with(name));
        if is_trained_copy && plain.is_none() {
            return Err(format!(
                "`modules_to_save` names {module}, which the adapter's file lacks"
            ));
        }
        let names = match table {
            EMBEDDING => ["lora_embedding_A", "lora_embedding_B"],
            _ => ["lora_A.weight", "lora_B.weight"],
        };
        let factors = match names.map(&mut take) {
            [Some(a), Some(b)] => Some([a, b]),
            [None, None] => None,
            [Some(_), None] | [None, Some(_)] => {
                return Err(format!("the adapter's file lacks one LoRA factor of {module}"));
            }
        };
        let stored_rows = tensors.remove(&Lora::token_rows_of(table));
        let rows = match (listed_ids(settings, module)?, stored_rows) {
            (Some(ids), Some(stored)) => Some((ids, stored)),
            (None, None) => None,
            // PEFT may or may not repeat shared rows, in its config and in its file.
            (None, Some(_)) | (Some(_), None) if shares_rows => None,
            (None, Some(_)) | (Some(_), None) => {
                return Err(format!(
                    "`trainable_token_indices` and the adapter's file disagree on whether \
                     {module} has trained rows"
                ));
            }
        };
        Ok(Self { whole: plain.or(frozen.last()), is_trained_copy, factors, rows })
    }

    pub fn token_ids(&self) -> &[u32] {
        self.rows.as_ref().map_or(&[], |(ids, _)| ids)
    }

    /// Adds the product of any LoRA factors to `values`, the table of this name.
    pub fn add_factors(&self, table: &str, lora: &Lora, values: &mut [f32]) -> Result<()> {
        let Some([a, b]) = &self.factors else { return Ok(()) };
        let (a, b) = (a.values(table)?, b.values(table)?);
        if table == EMBEDDING {
            // An embedding's factors make the transpose of its table.
            let vocabulary = a.len() / lora.rank;
            add_product(lora, &transposed(&b, lora.rank), &transposed(&a, vocabulary), values);
        } else {
            add_product(lora, &a, &b, values);
        }
        Ok(())
    }

    /// Gives `each` the id and the values of any trained rows of the table of this name.
    pub fn each_row(&self, table: &str, mut each: impl FnMut(usize, &[f32])) -> Result<()> {
        let Some((ids, stored)) = &self.rows else { return Ok(()) };
        for (&id, row) in ids.iter().zip(stored.values(table)?.chunks(stored.shape[1])) {
            each(id as usize, row);
        }
        Ok(())
    }
}

pub(crate) fn transposed(matrix: &[f32], columns: usize) -> Vec<f32> {
    (0..columns).flat_map(|column| matrix[column..].iter().step_by(columns)).copied().collect()
}

/// The ends of the paths of the modules that train whole.
fn saved_modules(settings: &Settings) -> impl Iterator<Item = &str> {
    let lists = ["modules_to_save", "modules_to_tie"].map(|key| settings.option(key).as_array());
    lists.into_iter().flatten().flatten().filter_map(Value::as_str)
}

fn refuse_other_modules(settings: &Settings) -> Result<(), String> {
    let is_table = |name: &str| {
        [EMBEDDING, CLASSIFIER].iter().any(|it| it.trim_end_matches(".weight").ends_with(name))
    };
    let by_module = settings.option("trainable_token_indices").as_object();
    let with_rows = by_module.into_iter().flat_map(|ids| ids.keys());
    let mut named = saved_modules(settings)
        .map(|name| ("modules_to_save", name))
        .chain(with_rows.map(|name| ("trainable_token_indices", name.as_str())));
    match named.find(|(_, name)| !is_table(name)) {
        Some((key, name)) => Err(format!(
            "`{key}` names {name:?}, and anetrain reads it only for embed_tokens and lm_head; {MERGE}"
        )),
        None => Ok(()),
    }
}

/// A module's ids in `trainable_token_indices`: a list for the embedding, or lists by module.
fn listed_ids(settings: &Settings, module: &str) -> Result<Option<Vec<u32>>, String> {
    let listed = match settings.option("trainable_token_indices") {
        Value::Null => None,
        Value::Object(lists) => {
            lists.iter().find(|(name, _)| module.ends_with(*name)).map(|(_, ids)| ids)
        }
        ids => EMBEDDING.starts_with(module).then_some(ids),
    };
    let ids = listed.map(Vec::<u32>::deserialize).transpose();
    let ids = ids.map_err(|_| "`trainable_token_indices` must list token ids; correct it")?;
    Ok(ids.filter(|ids| !ids.is_empty()))
}
