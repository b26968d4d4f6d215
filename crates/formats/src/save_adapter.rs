//! Writes an adapter in PEFT's layout, with whatever it has changed in the embedding and classifier.

use std::path::Path;

use anetrain_disk as disk;
use anetrain_ir::{self as ir, ParamId, Program, Weights};
use anetrain_models::{CLASSIFIER, EMBEDDING, Lora};
use serde_json::json;

use crate::layout::Joined;
use crate::outer_model::{Spelling, target_modules};
use crate::tensors::Tensors;
use crate::vocabulary::gather;
use crate::{Float, ModelWeights, Result, StoredModel, peft, safetensors};

/// How the tables are written.
enum Tables {
    /// The rows of these ids, which may be none. Rows that the base lacks are among them even if
    /// they do not train, as PEFT would draw them at random.
    Rows(Vec<u32>),
    /// Whole, because the adapter came with more than rows.
    Whole,
}

impl StoredModel {
    /// Writes the adapter's config and its tensors. `base` is the name that finds the base.
    pub(crate) fn write_adapter(
        &self,
        folder: &Path,
        lora: &Lora,
        base: &str,
        program: &Program,
        weights: &dyn Weights,
        float: Float,
    ) -> Result<()> {
        let tables = if self.adapter.as_ref().is_some_and(|adapter| adapter.tables.are_whole()) {
            Tables::Whole
        } else {
            let new = self.base_config().vocabulary as u32..self.config().vocabulary as u32;
            Tables::Rows(lora.clone().with_tokens(&new.collect::<Vec<_>>()).tokens)
        };
        disk::write_json(&folder.join(peft::CONFIG), &self.settings(lora, base, &tables))?;
        let contents = Contents { program, trained: weights, start: self.weights(program), tables };
        let mut tensors = Joined::all(&self.architecture.build()?.1, |it| it.param.trainable);
        tensors.extend(contents.tables());
        let spelling = Spelling::of(self.config());
        tensors.iter_mut().for_each(|tensor| tensor.name = spelling.spell(&tensor.name));
        safetensors::write(&folder.join(peft::WEIGHTS), &tensors, &contents, float, &Tensors::new())
    }

    fn settings(&self, lora: &Lora, base: &str, tables: &Tables) -> serde_json::Value {
        let alpha =
            if lora.alpha.fract() == 0.0 { json!(lora.alpha as u64) } else { json!(lora.alpha) };
        let mut settings = json!({
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base,
            "r": lora.rank,
            "lora_alpha": alpha,
            "target_modules": target_modules(lora, self.config()),
            "lora_dropout": self.architecture.lora_dropout,
            "bias": "none",
            "inference_mode": true,
        });
        if let (Some(_), Some(revision)) = (&self.reference, &self.revision) {
            settings["revision"] = json!(revision);
        }
        let tied = self.config().tied;
        match tables {
            Tables::Rows(ids) if ids.is_empty() => {}
            Tables::Rows(ids) if tied => settings["trainable_token_indices"] = json!(ids),
            Tables::Rows(ids) => {
                settings["trainable_token_indices"] = json!({"embed_tokens": ids, "lm_head": ids});
            }
            Tables::Whole => {
                settings["modules_to_save"] = json!(["embed_tokens", "lm_head"]);
                if tied {
                    settings["ensure_weight_tying"] = json!(true);
                }
            }
        }
        settings
    }
}

/// The tensors of an adapter's file. The id of a table stands for what is written of that table.
struct Contents<'a> {
    program: &'a Program,
    trained: &'a dyn Weights,
    /// Frozen rows come from here, since a device may have rounded them.
    start: ModelWeights<'a>,
    tables: Tables,
}

impl Contents<'_> {
    fn tables(&self) -> Vec<Joined> {
        let (program, mut tensors) = (self.program, Vec::new());
        for (id, table) in [(program.embedding, EMBEDDING), (program.classifier, CLASSIFIER)] {
            let is_shared = table == CLASSIFIER && id == program.embedding;
            let (name, rows) = match &self.tables {
                Tables::Rows(ids) if ids.is_empty() || is_shared => continue,
                Tables::Rows(ids) => (Lora::token_rows_of(table), ids.len()),
                Tables::Whole => (format!("base_model.model.{table}"), program.vocabulary()),
            };
            tensors.push(Joined::whole(name, vec![rows, program.width()], id));
        }
        tensors
    }

    /// A table with its token rows as they are now.
    fn read_table(&self, id: ParamId, into: &mut [f32]) -> ir::Result<()> {
        self.start.read(id, into)?;
        if let Some(rows) = self.rows_of(id) {
            let mut values = vec![0.0; self.program.param(rows).elements()];
            self.trained.read(rows, &mut values)?;
            self.program.place_token_rows(&values, into);
        }
        Ok(())
    }

    fn rows_of(&self, id: ParamId) -> Option<ParamId> {
        self.program.tables_with_rows().find(|&(table, _)| table == id).map(|(_, rows)| rows)
    }
}

impl Weights for Contents<'_> {
    fn read(&self, id: ParamId, into: &mut [f32]) -> ir::Result<()> {
        let program = self.program;
        if id != program.embedding && id != program.classifier {
            return self.trained.read(id, into);
        }
        match (&self.tables, self.rows_of(id)) {
            (Tables::Whole, _) => self.read_table(id, into),
            (Tables::Rows(ids), Some(rows)) if ids == program.token_row_ids() => {
                self.trained.read(rows, into)
            }
            (Tables::Rows(ids), _) => {
                let mut table = vec![0.0; program.param(id).elements()];
                self.read_table(id, &mut table)?;
                gather(&table, ids, into);
                Ok(())
            }
        }
    }
}
