//! The files of mlx-lm. A model is a Hugging Face folder that may be quantised, and that spells a few
//! tensors in its own way. An adapter has LoRA's factors under other names, and transposed.

pub(crate) mod adapter;
mod quantized;

use anetrain_models::{Config, Mixer};
pub(crate) use quantized::join_quantized;

use crate::outer_model::Spelling;
use crate::tensors::Tensors;

/// Granite 4's modules: the end of a parameter's name, and of the tensor that mlx-lm has for it.
const GRANITE_MODULES: [[&str; 2]; 3] = [
    ["shared_mlp.input_linear.weight:gate", "mlp.gate_proj.weight"],
    ["shared_mlp.input_linear.weight:up", "mlp.up_proj.weight"],
    ["shared_mlp.output_linear.weight", "mlp.down_proj.weight"],
];

/// What mlx-lm calls this tensor of the standard model.
pub(crate) fn spell(name: &str, config: &Config) -> String {
    let is_wrapped = config.outer_type().is_some() || is_qwen3_5(config);
    let spelling = if is_wrapped { Spelling::OLDER } else { Spelling::PLAIN };
    spelling.spell(own_name(name).as_deref().unwrap_or(name))
}

fn is_qwen3_5(config: &Config) -> bool {
    config.family.model_type == "qwen3_5_text"
}

/// The name of the tensor that mlx-lm has for this parameter alone, where that differs from
/// Hugging Face's.
pub(crate) fn own_name(param: &str) -> Option<String> {
    GRANITE_MODULES
        .iter()
        .find_map(|[ours, theirs]| Some(format!("{}{theirs}", param.strip_suffix(ours)?)))
}

/// Whether mlx-lm keeps this tensor with 1 added. It does so with the gains of Qwen3.5, and goes by
/// the convolutions' axes to tell whether a file has that already.
pub(crate) fn has_one_added(name: &str, config: &Config) -> bool {
    let has_convolutions =
        config.specs.iter().any(|spec| matches!(spec.mixer, Mixer::DeltaNet { .. }));
    is_qwen3_5(config)
        && has_convolutions
        && name.ends_with("norm.weight")
        && !name.contains("linear_attn")
}

/// Gives the tensors of a file that mlx-lm converted the names, shapes and values that they had before.
pub(crate) fn undo_conversion(tensors: &mut Tensors, config: &Config) {
    let mut is_converted = false;
    for tensor in tensors.values_mut() {
        // A convolution's two last axes have changed places. One has length 1, so no value has moved.
        if matches!(tensor.shape[..], [_, taps, 1] if taps > 1) {
            tensor.shape.swap(1, 2);
            is_converted = true;
        }
    }
    let gains = tensors.iter_mut().filter(|(name, _)| is_converted && has_one_added(name, config));
    gains.for_each(|(_, gain)| gain.addend = -1.0);
    if config.family.model_type == "granitemoehybrid" {
        let ours = |name: &str| {
            GRANITE_MODULES.iter().find_map(|[ours, theirs]| {
                Some(format!("{}.{ours}", name.strip_suffix(theirs)?.strip_suffix('.')?))
            })
        };
        *tensors = std::mem::take(tensors)
            .into_iter()
            .map(|(name, it)| (ours(&name).unwrap_or(name), it))
            .collect();
    }
}
