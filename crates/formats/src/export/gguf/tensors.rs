//! A model's tensors as llama.cpp names, shapes and orders them.

use anetrain_ir::DeltaHeads;
use anetrain_models::{Config, Mixer};

use crate::export::pair_neighbours;

/// Parts of Hugging Face's names, and llama.cpp's for them. Each comes before those that it contains.
const NAMES: &[(&str, &str)] = &[
    ("model.embed_tokens_per_layer", "per_layer_token_embd"),
    ("model.per_layer_model_projection", "per_layer_model_proj"),
    ("model.per_layer_projection_norm", "per_layer_proj_norm"),
    ("model.embed_tokens", "token_embd"),
    ("model.embedding_norm", "token_embd_norm"),
    ("model.norm", "output_norm"),
    ("lm_head", "output"),
    ("model.layers", "blk"),
    ("input_layernorm", "attn_norm"),
    ("operator_norm", "attn_norm"),
    ("pre_feedforward_layernorm", "ffn_norm"),
    ("post_feedforward_layernorm", "post_ffw_norm"),
    ("self_attn.qkv_proj", "attn_qkv"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.out_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("self_attn.q_layernorm", "attn_q_norm"),
    ("self_attn.k_layernorm", "attn_k_norm"),
    ("mlp.gate_up_proj", "ffn_up"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
    ("shared_mlp.input_linear.weight:gate", "ffn_gate.weight"),
    ("shared_mlp.input_linear.weight:up", "ffn_up.weight"),
    ("shared_mlp.output_linear", "ffn_down"),
    ("feed_forward.w1", "ffn_gate"),
    ("feed_forward.w3", "ffn_up"),
    ("feed_forward.w2", "ffn_down"),
    (".conv.", ".shortconv."),
    ("linear_attn.in_proj_qkv", "attn_qkv"),
    ("linear_attn.in_proj_z", "attn_gate"),
    ("linear_attn.in_proj_a", "ssm_alpha"),
    ("linear_attn.in_proj_b", "ssm_beta"),
    ("linear_attn.conv1d", "ssm_conv1d"),
    ("linear_attn.dt_bias", "ssm_dt.bias"),
    ("linear_attn.A_log", "ssm_a"),
    ("linear_attn.norm", "ssm_norm"),
    ("linear_attn.out_proj", "ssm_out"),
    ("per_layer_input_gate", "inp_gate"),
    ("per_layer_projection", "proj"),
    ("post_per_layer_input_norm", "post_norm"),
    ("layer_scalar", "layer_output_scale.weight"),
];

/// The architectures whose RoPE pairs neighbours. The others' pairs halves, as ours does.
const PAIRS_NEIGHBOURS: [&str; 4] = ["llama", "mistral3", "smollm3", "granite"];

/// Whether llama.cpp wants each part of this tensor as one of its own.
pub(super) fn is_taken_apart(tensor: &str) -> bool {
    tensor.contains("shared_mlp.input_linear")
}

pub(super) fn name(ours: &str, config: &Config) -> String {
    let keeps_name = config.features.output_norms || config.family.gguf == "qwen35";
    let after_attention =
        ("post_attention_layernorm", if keeps_name { "post_attention_norm" } else { "ffn_norm" });
    NAMES
        .iter()
        .chain([&after_attention])
        .fold(ours.into(), |name, (ours, theirs)| name.replacen(ours, theirs, 1))
}

/// The values of the tensor that llama.cpp calls `name`, which has so many rows.
pub(super) fn convert(name: &str, mut values: Vec<f32>, rows: usize, config: &Config) -> Vec<f32> {
    let (architecture, module) =
        (config.family.gguf, name.trim_end_matches(".weight").trim_end_matches(".bias"));
    let module = module.rsplit('.').next().unwrap_or(module);
    if config.features.gains_from_one && module.ends_with("norm") && module != "ssm_norm" {
        values.iter_mut().for_each(|gain| *gain += 1.0);
    }
    match module {
        "attn_q" | "attn_k" if PAIRS_NEIGHBOURS.contains(&architecture) => {
            return pair_neighbours(&values, rows, config.heads.size);
        }
        // llama.cpp has a scale of its own for the scores, so the queries' gain takes the difference.
        "attn_q_norm" if architecture == "gemma3" => {
            let theirs = if config.layers == 62 {
                config.width / config.heads.query
            } else {
                config.heads.size
            };
            let factor = config.features.score_scale.unwrap_or(1.0) * (theirs as f32).sqrt();
            values.iter_mut().for_each(|gain| *gain *= factor);
        }
        "ssm_a" => values.iter_mut().for_each(|log_rate| *log_rate = -log_rate.exp()),
        _ => {}
    }
    let delta = config.specs.iter().find_map(|spec| match spec.mixer {
        Mixer::DeltaNet { heads, .. } => Some(heads),
        _ => None,
    });
    if let Some(heads) = delta {
        let (row, [queries, keys, ..]) = (values.len() / rows, heads.widths());
        match module {
            "attn_qkv" | "ssm_conv1d" => {
                interleave_heads(&mut values[(queries + keys) * row..], heads)
            }
            "attn_gate" | "ssm_alpha" | "ssm_beta" | "ssm_dt" | "ssm_a" => {
                interleave_heads(&mut values, heads)
            }
            "ssm_out" => values.chunks_mut(row).for_each(|row| interleave_heads(row, heads)),
            _ => {}
        }
    }
    values
}

/// In llama.cpp, value head `h` reads key head `h % keys`. `values` has an equal run for each value head.
fn interleave_heads(values: &mut [f32], heads: DeltaHeads) {
    let (grouped, run) = (values.to_vec(), values.len() / heads.value);
    for (head, into) in values.chunks_mut(run).enumerate() {
        let source = head % heads.key * heads.group() + head / heads.key;
        into.copy_from_slice(&grouped[source * run..][..run]);
    }
}
