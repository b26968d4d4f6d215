//! The dense models of Granite 4. They share a `model_type` with those that have experts or Mamba.

use super::{Family, granite};
use crate::config::MAX_HIDDEN;
use crate::fields::Fields;
use crate::spec::Names;
use crate::{Config, Error, Result};

const NAMES: Names = Names {
    ffn: "shared_mlp",
    ffn_linears: ["input_linear", "input_linear", "output_linear"],
    ..Names::LLAMA
};

pub(super) const FAMILY: Family = Family {
    model_type: "granitemoehybrid",
    class: "GraniteMoeHybridForCausalLM",
    defaults: r#"{"max_position_embeddings": 2048, "num_local_experts": 8, "shared_intermediate_size": 1024}"#,
    describe,
    names: NAMES,
    ..granite::FAMILY
};

fn describe(fields: Fields<'_>, config: &mut Config) -> Result<()> {
    let attends = |kind: &serde_json::Value| Some(kind == "attention" || kind == "full_attention");
    if fields
        .list("layer_types", config.layers, "names", attends)?
        .is_none_or(|all| all.contains(&false))
    {
        let rule = "`layer_types` gives this Granite Mamba layers, which are not supported; use a dense one";
        return Err(Error::Unsupported(rule.into()));
    }
    config.hidden = fields.required_size("shared_intermediate_size", MAX_HIDDEN)?;
    config.specs.iter_mut().for_each(|spec| spec.hidden = config.hidden);
    if fields.text("position_embedding_type")? != Some("rope") {
        config.attentions_mut().for_each(|(_, attention)| attention.rope = None);
    }
    (granite::FAMILY.describe)(fields, config)
}
