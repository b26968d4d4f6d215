//! A model as llama.cpp names and orders it.

mod container;
mod go_template;
mod modelfile;
mod prompting;
mod vocabulary;

use std::path::Path;

use anetrain_disk::Output;
use anetrain_ir::Param;
use anetrain_models::{Config, RopeScaling};
use anetrain_text::Tokenizer;
pub use container::GgufType;
use container::{BLOCK, Header};

use super::destination::export_file;
use super::{pair_neighbours, refuse_custom_layers};
use crate::source::Source;
use crate::tensors::shape;
use crate::{Error, Float, Result, StoredModel};

/// The first key of every file that we write.
const MARK: &str = "anetrain.export_version";
/// The magic, the version, two counts, and the length of the first key.
const MARK_OFFSET: u64 = 32;
const F32: GgufType = GgufType::Float(Float::F32);
const ROPE_DIVISORS: &str = "rope_freqs.weight";

/// Parts of Hugging Face's names, and llama.cpp's for them.
const NAMES: [(&str, &str); 15] = [
    ("model.embed_tokens", "token_embd"),
    ("model.norm", "output_norm"),
    ("lm_head", "output"),
    ("model.layers", "blk"),
    ("input_layernorm", "attn_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
];

/// Writes a GGUF file with its matrices in `ty`, and for a chat model Ollama's Modelfile beside it.
/// Returns what the user should know about them.
pub fn gguf(
    model: &StoredModel,
    tokenizer: Option<&Tokenizer>,
    out: &Path,
    ty: GgufType,
) -> Result<Vec<String>> {
    refuse_custom_layers(model, "GGUF")?;
    let model = model.clone().merged();
    let (config, program) = (model.config(), model.program()?);
    refuse_what_llama_cpp_ignores(config)?;
    let (mut header, mut notices) = (Header::default(), Vec::new());
    header.key(MARK, 1u32);
    header.key("general.architecture", config.family.gguf);
    header.key("general.name", &*out.file_stem().unwrap_or_default().to_string_lossy());
    header.key("general.file_type", ty.file_code());
    header.key("general.quantization_version", 2u32);
    notices.extend(describe_model(&mut header, config));
    notices.extend(vocabulary::describe(&mut header, tokenizer, config.vocabulary)?);

    let rename = |name: String, (ours, theirs): &(&str, &str)| name.replace(ours, theirs);
    for param in &program.params {
        let name = NAMES.iter().fold(param.name.clone(), rename);
        header.tensor(&name, &shape(param.ty), type_of(param, ty));
    }
    let unfit = program.params.iter().filter(|param| ![F32, ty].contains(&type_of(param, ty)));
    if let count @ 1.. = unfit.count() {
        let reason = format!("Q8_0 needs rows of a multiple of {BLOCK}");
        notices.push(format!("{count} matrices stay in f16: {reason}."));
    }
    let stretched = matches!(config.rope.scaling, RopeScaling::Llama3 { .. });
    let divisors = stretched.then(|| config.rope.divisors(config.heads.size));
    if let Some(divisors) = &divisors {
        header.tensor(ROPE_DIVISORS, &[divisors.len()], F32);
    }

    export_file(&model, out, is_marked, |path| {
        let (mut output, weights) = (Output::create(path, out)?, model.weights(&program));
        output.put(&header.into_bytes())?;
        for param in &program.params {
            let mut values = weights.named(&param.name)?;
            // llama.cpp's RoPE pairs neighbours for Llama, and halves for Qwen.
            let is_rotated = ["q_proj", "k_proj"].iter().any(|part| param.name.contains(part));
            if is_rotated && config.family.gguf == "llama" {
                values = pair_neighbours(&values, shape(param.ty)[0], config.heads.size);
            }
            type_of(param, ty).write(&param.name, &values, &mut output)?;
        }
        if let Some(divisors) = &divisors {
            F32.write(ROPE_DIVISORS, divisors, &mut output)?;
        }
        Ok(output.finish()?)
    })?;
    notices.extend(modelfile::write(out, tokenizer)?);
    Ok(notices)
}

fn is_marked(path: &Path) -> bool {
    let first_key = Source::open(path).and_then(|source| source.bytes(MARK_OFFSET, MARK.len()));
    first_key.is_ok_and(|key| key == MARK.as_bytes())
}

/// llama.cpp takes vectors in f32 only.
fn type_of(param: &Param, wanted: GgufType) -> GgufType {
    match shape(param.ty)[..] {
        [_] => F32,
        [_, columns] if wanted == GgufType::Q8_0 && !columns.is_multiple_of(BLOCK) => {
            GgufType::Float(Float::F16)
        }
        _ => wanted,
    }
}

fn refuse_what_llama_cpp_ignores(config: &Config) -> Result<()> {
    let architecture = config.family.gguf;
    let cause = if architecture == "llama" {
        return Ok(());
    } else if matches!(config.rope.scaling, RopeScaling::Llama3 { .. }) {
        "`llama3` RoPE scaling"
    } else if config.features.output_bias {
        "`attention_bias`"
    } else if architecture == "qwen2" && config.heads.query * config.heads.size != config.width {
        "a `head_dim` other than width / heads"
    } else {
        return Ok(());
    };
    Err(Error::Refused(format!(
        "llama.cpp does not run a {architecture} model with {cause}; use `--format hf`"
    )))
}

fn describe_model(header: &mut Header, config: &Config) -> Option<String> {
    let key = |key: &str| format!("{}.{key}", config.family.gguf);
    // These architectures have no window in llama.cpp, so they are right only within one.
    let window = config.features.sliding_window.filter(|&window| window < config.context);
    let sizes = [
        ("context_length", window.unwrap_or(config.context)),
        ("vocab_size", config.vocabulary),
        ("embedding_length", config.width),
        ("feed_forward_length", config.hidden),
        ("block_count", config.layers),
        ("attention.head_count", config.heads.query),
        ("attention.head_count_kv", config.heads.key_value),
        ("attention.key_length", config.heads.size),
        ("attention.value_length", config.heads.size),
        ("rope.dimension_count", config.heads.size),
    ];
    sizes.into_iter().for_each(|(name, size)| header.key(&key(name), size as u32));
    header.key(&key("attention.layer_norm_rms_epsilon"), config.epsilon);
    header.key(&key("rope.freq_base"), config.rope.base);
    if let RopeScaling::Linear(factor) = config.rope.scaling {
        header.key(&key("rope.scaling.type"), "linear");
        header.key(&key("rope.scaling.factor"), factor);
    }
    window.map(|size| format!("The file's context is the model's sliding window, {size} tokens."))
}
