//! Qwen3.5: three layers of the gated delta rule to one of gated attention.

use anetrain_ir::DeltaHeads;

use super::{Family, Outer, layers_of_type};
use crate::config::{MAX_HEADS, MAX_LAYERS, MAX_TAPS};
use crate::fields::Fields;
use crate::{Config, Error, Mixer, Result};

/// The Neural Engine's bounds on the rule's sums hold up to this size.
const MAX_HEAD_SIZE: usize = 512;

pub(super) const FAMILY: Family = Family {
    model_type: "qwen3_5_text",
    class: "Qwen3_5ForCausalLM",
    gguf: "qwen35",
    defaults: r#"{
        "max_position_embeddings": 32768, "num_key_value_heads": 4, "head_dim": 256,
        "partial_rotary_factor": 0.25, "full_attention_interval": 4, "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 16,
        "linear_num_value_heads": 32
    }"#,
    describe,
    outer: Some(Outer { model_type: "qwen3_5", tied: false }),
    reads: &["partial_rotary_factor"],
    ..Family::LLAMA_LIKE
};

fn describe(fields: Fields<'_>, config: &mut Config) -> Result<()> {
    let features = &mut config.features;
    (features.head_norms, features.gains_from_one, features.output_gate) = (true, true, true);
    fields.refuse_unless("attn_output_gate", &true.into())?;
    let heads = DeltaHeads {
        key: fields.required_size("linear_num_key_heads", MAX_HEADS)?,
        value: fields.required_size("linear_num_value_heads", MAX_HEADS)?,
        key_size: fields.required_size("linear_key_head_dim", MAX_HEAD_SIZE)?,
        value_size: fields.required_size("linear_value_head_dim", MAX_HEAD_SIZE)?,
    };
    if !heads.value.is_multiple_of(heads.key) {
        let rule = "`linear_num_value_heads` must be a multiple of `linear_num_key_heads`";
        return Err(Error::Invalid(rule.into()));
    }
    let taps = fields.required_size("linear_conv_kernel_dim", MAX_TAPS)?;
    let interval = fields.required_size("full_attention_interval", MAX_LAYERS)?;
    let is_linear = layers_of_type("linear_attention", fields, config, |layer| {
        !(layer + 1).is_multiple_of(interval)
    })?;
    for (spec, _) in config.specs.iter_mut().zip(is_linear).filter(|(_, is_linear)| *is_linear) {
        spec.mixer = Mixer::DeltaNet { heads, taps };
    }
    super::attention_bias(fields, config)
}
