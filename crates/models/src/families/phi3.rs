//! Phi-3 and Phi-4-mini: fused projections, RoPE on a part of each head, and LongRoPE.

use super::{Family, slide};
use crate::fields::Fields;
use crate::spec::Names;
use crate::{Config, Result};

pub(super) const FAMILY: Family = Family {
    model_type: "phi3",
    class: "Phi3ForCausalLM",
    gguf: "phi3",
    defaults: r#"{
        "max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5
    }"#,
    describe,
    names: Names { ffn_linears: ["gate_up_proj", "gate_up_proj", "down_proj"], ..Names::LLAMA },
    reads: &["partial_rotary_factor"],
    ..Family::LLAMA_LIKE
};

fn describe(fields: Fields<'_>, config: &mut Config) -> Result<()> {
    config.features.fused_qkv = true;
    ["resid_pdrop", "embd_pdrop"]
        .iter()
        .try_for_each(|key| fields.refuse_unless(key, &0.into()))?;
    slide(fields, config, |_| true)
}
