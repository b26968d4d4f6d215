//! Granite: a Llama with four multipliers.

use super::Family;
use crate::fields::Fields;
use crate::{Config, Result};

pub(super) const FAMILY: Family = Family {
    model_type: "granite",
    class: "GraniteForCausalLM",
    gguf: "granite",
    defaults: r#"{"max_position_embeddings": 2048}"#,
    describe,
    reads: &[
        "embedding_multiplier",
        "residual_multiplier",
        "logits_scaling",
        "attention_multiplier",
    ],
    ..Family::LLAMA_LIKE
};

fn describe(fields: Fields<'_>, config: &mut Config) -> Result<()> {
    let unless_one =
        |key| Ok::<_, crate::Error>(fields.positive(key)?.filter(|&factor| factor != 1.0));
    config.features.embedding_scale = unless_one("embedding_multiplier")?;
    config.features.residual_scale = unless_one("residual_multiplier")?;
    config.features.logit_divisor = unless_one("logits_scaling")?;
    config.features.score_scale = Some(fields.positive("attention_multiplier")?.unwrap_or(1.0));
    super::llama::describe(fields, config)
}
