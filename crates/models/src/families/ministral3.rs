//! Ministral 3: a Mistral with YaRN, whose queries grow at far positions.

use super::{Family, Outer, slide};
use crate::config::MAX_CONTEXT;
use crate::fields::{Fields, required};
use crate::{Config, Result, rope};

pub(super) const OUTER: Outer = Outer { model_type: "mistral3", tied: true };

pub(super) const FAMILY: Family = Family {
    model_type: "ministral3",
    class: "Ministral3ForCausalLM",
    gguf: "mistral3",
    defaults: r#"{
        "max_position_embeddings": 262144, "num_key_value_heads": 8, "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {
            "rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "mscale": 1.0,
            "mscale_all_dim": 1.0, "original_max_position_embeddings": 16384,
            "llama_4_scaling_beta": 0.1
        }
    }"#,
    describe,
    outer: Some(OUTER),
    ..Family::LLAMA_LIKE
};

fn describe(fields: Fields<'_>, config: &mut Config) -> Result<()> {
    let settings = required("rope_parameters", rope::settings(fields)?)?;
    let key = "original_max_position_embeddings";
    let period = required(key, settings.size(key, MAX_CONTEXT)?)? as u32;
    config.rope.far_queries = settings.number("llama_4_scaling_beta")?.map(|slope| (slope, period));
    let rope = config.rope.clone();
    config.attentions_mut().for_each(|(_, attention)| attention.rope = Some(rope.clone()));
    slide(fields, config, |_| true)
}
