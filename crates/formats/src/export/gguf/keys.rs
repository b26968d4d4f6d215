//! A model's settings in llama.cpp's keys, and what llama.cpp cannot be told.

use anetrain_models::{Attention, Config, LayerSpec, Mixer, Rope, RopeScaling};

use super::container::{Header, Item};
use crate::{Error, Result};

/// llama.cpp's way to stop a pair from turning.
const HUGE_DIVISOR: f32 = 1e30;

/// Writes keys under the name of the model's architecture.
struct Keys<'a> {
    header: &'a mut Header,
    config: &'a Config,
}

impl Keys<'_> {
    fn put(&mut self, key: &str, value: impl Item) {
        self.header.key(&format!("{}.{key}", self.config.family.gguf), value);
    }

    fn sizes<const N: usize>(&mut self, sizes: [(&str, usize); N]) {
        sizes.into_iter().for_each(|(key, size)| self.put(key, size as u32));
    }

    /// One number if all layers agree, and else a list.
    fn by_layer(&mut self, key: &str, of: impl Fn(&LayerSpec) -> usize) {
        let all: Vec<i32> = self.config.specs.iter().map(|spec| of(spec) as i32).collect();
        if all.iter().all(|&it| it == all[0]) {
            self.put(key, all[0] as u32)
        } else {
            self.put(key, all)
        }
    }
}

fn has_windows(config: &Config) -> bool {
    matches!(config.family.gguf, "gemma3" | "gemma4")
}

/// The period at which layers are the exception, if they are so regularly.
fn period(config: &Config, is_exception: impl Fn(&LayerSpec) -> bool) -> Option<usize> {
    let first = config.specs.iter().position(&is_exception).unwrap_or(config.layers) + 1;
    let mut numbered = (1usize..).zip(&config.specs);
    numbered
        .all(|(number, spec)| is_exception(spec) == number.is_multiple_of(first))
        .then_some(first)
}

fn is_global(spec: &LayerSpec) -> bool {
    spec.attention().is_some_and(|it| it.heads.window.is_none())
}

fn local(config: &Config) -> Option<&Attention> {
    config.attentions().find(|it| it.heads.window.is_some())
}

pub(super) fn refuse_what_llama_cpp_ignores(config: &Config) -> Result<()> {
    let (architecture, features) = (config.family.gguf, config.features);
    let takes_scaling = match config.rope.scaling {
        RopeScaling::None | RopeScaling::Linear(_) | RopeScaling::Yarn { rounds: true, .. } => true,
        RopeScaling::Yarn { .. } | RopeScaling::Llama3 { .. } => {
            architecture == "llama" && config.rope.gain == 1.0
        }
        RopeScaling::Long { .. } => architecture == "phi3",
        RopeScaling::Proportional { .. } => architecture == "gemma4",
    };
    let is_scaled =
        |it: &Attention| it.rope.as_ref().is_some_and(|rope| rope.scaling != RopeScaling::None);
    let has_no_rope = |spec: &LayerSpec| spec.attention().is_some_and(|it| it.rope.is_none());
    let has_conv_bias =
        config.specs.iter().any(|it| matches!(it.mixer, Mixer::ShortConv { bias: true, .. }));
    let is_irregular = match architecture {
        "gemma3" | "qwen35" => period(config, is_global).is_none(),
        "smollm3" => (1usize..)
            .zip(&config.specs)
            .any(|(number, spec)| has_no_rope(spec) != number.is_multiple_of(4)),
        _ => config.specs.iter().any(has_no_rope),
    };
    let causes = [
        (
            !takes_scaling || has_windows(config) && local(config).is_some_and(is_scaled),
            "this RoPE scaling",
        ),
        (
            (features.output_bias || features.ffn_bias)
                && !matches!(architecture, "llama" | "granite")
                || has_conv_bias,
            "biases such as `attention_bias`",
        ),
        (
            matches!(architecture, "qwen2" | "phi3" | "lfm2")
                && config.heads.query * config.heads.size != config.width,
            "a `head_dim` other than width / heads",
        ),
        (is_irregular, "this order of layers"),
    ];
    let Some((_, cause)) = causes.into_iter().find(|(holds, _)| *holds) else { return Ok(()) };
    Err(Error::Refused(format!(
        "llama.cpp does not run a {architecture} model with {cause}; use `--format hf`"
    )))
}

/// Returns what the user should know.
pub(super) fn describe_model(header: &mut Header, config: &Config) -> Option<String> {
    let keys = &mut Keys { header, config };
    // The other architectures have no window in llama.cpp, so they are right only within one.
    let window = config.window().filter(|_| !has_windows(config));
    let size = config
        .specs
        .iter()
        .filter(|it| is_global(it))
        .find_map(LayerSpec::attention)
        .map_or(config.heads.size, |it| it.heads.size);
    keys.sizes([
        ("context_length", window.unwrap_or(config.context)),
        ("vocab_size", config.vocabulary),
        ("embedding_length", config.width),
        ("block_count", config.layers),
        ("attention.head_count", config.heads.query),
        ("attention.key_length", size),
        ("attention.value_length", size),
        ("rope.dimension_count", config.rope.channels(size)),
    ]);
    keys.by_layer("feed_forward_length", |spec| spec.hidden);
    // llama.cpp knows a convolution by its having no key heads.
    keys.by_layer("attention.head_count_kv", |spec| {
        if let Mixer::ShortConv { .. } = spec.mixer { 0 } else { config.heads.key_value }
    });
    keys.put("attention.layer_norm_rms_epsilon", config.epsilon);
    describe_rope(keys, &config.rope);
    describe_recurrence(keys);
    match config.family.gguf {
        "gemma3" | "gemma4" => describe_gemma(keys),
        "granite" => describe_granite(keys),
        "phi3" => keys.sizes([("attention.sliding_window", 0)]),
        _ => {}
    }
    window.map(|size| format!("The file's context is the model's sliding window, {size} tokens."))
}

fn describe_rope(keys: &mut Keys<'_>, rope: &Rope) {
    keys.put("rope.freq_base", rope.base);
    match rope.scaling {
        RopeScaling::Linear(factor) => {
            keys.put("rope.scaling.type", "linear");
            keys.put("rope.scaling.factor", factor);
        }
        RopeScaling::Yarn { factor, low, high, context, rounds: true } => {
            keys.put("rope.scaling.type", "yarn");
            keys.put("rope.scaling.factor", factor);
            keys.put("rope.scaling.yarn_beta_slow", low);
            keys.put("rope.scaling.yarn_beta_fast", high);
            keys.sizes([("rope.scaling.original_context_length", context)]);
            // llama.cpp multiplies this by YaRN's usual gain.
            keys.put("rope.scaling.attn_factor", rope.gain / (1.0 + 0.1 * factor.max(1.0).ln()));
        }
        RopeScaling::Long { context, .. } => {
            keys.sizes([("rope.scaling.original_context_length", context)]);
            keys.put("rope.scaling.attn_factor", rope.gain);
        }
        _ => {}
    }
    if let Some((slope, _)) = rope.far_queries {
        keys.put("attention.temperature_scale", slope);
    }
}

/// The tensors of divisors for RoPE's frequencies, where no key gives the scaling.
pub(super) fn rope_divisors(config: &Config) -> Vec<(&'static str, Vec<f32>)> {
    let size = config.attentions().map(|it| it.heads.size).last().unwrap_or(config.heads.size);
    let divisors =
        |longest| config.rope.divisors(size, longest).iter().map(|x| x.min(HUGE_DIVISOR)).collect();
    match config.rope.scaling {
        RopeScaling::Long { .. } => {
            vec![
                ("rope_factors_long.weight", divisors(usize::MAX)),
                ("rope_factors_short.weight", divisors(0)),
            ]
        }
        RopeScaling::Llama3 { .. }
        | RopeScaling::Yarn { rounds: false, .. }
        | RopeScaling::Proportional { .. } => {
            vec![("rope_freqs.weight", divisors(0))]
        }
        RopeScaling::None | RopeScaling::Linear(_) | RopeScaling::Yarn { .. } => Vec::new(),
    }
}

fn describe_recurrence(keys: &mut Keys<'_>) {
    let config = keys.config;
    match config.specs.iter().find(|spec| spec.attention().is_none()).map(|spec| &spec.mixer) {
        Some(&Mixer::ShortConv { taps, .. }) => keys.sizes([("shortconv.l_cache", taps)]),
        Some(&Mixer::DeltaNet { heads, taps }) => {
            keys.sizes([
                ("ssm.conv_kernel", taps),
                ("ssm.state_size", heads.key_size),
                ("ssm.group_count", heads.key),
                ("ssm.time_step_rank", heads.value),
                ("ssm.inner_size", heads.value * heads.value_size),
                ("full_attention_interval", period(config, is_global).unwrap_or(1)),
            ]);
            // Images give RoPE three axes, which share the pairs. Text has one position for all three.
            let pairs = config.rope.channels(config.heads.size) as i32 / 2;
            keys.put(
                "rope.dimension_sections",
                vec![(pairs + 2) / 3, (pairs + 1) / 3, pairs / 3, 0],
            );
        }
        Some(Mixer::Attention(_)) | None => {}
    }
}

fn describe_gemma(keys: &mut Keys<'_>) {
    let (config, local) = (keys.config, local(keys.config));
    keys.sizes([("attention.sliding_window", local.and_then(|it| it.heads.window).unwrap_or(0))]);
    if let Some(rope) = local.and_then(|it| it.rope.as_ref()) {
        keys.put("rope.freq_base_swa", rope.base);
    }
    config.features.logit_cap.iter().for_each(|&cap| keys.put("final_logit_softcapping", cap));
    if config.family.gguf == "gemma3" {
        return keys
            .sizes([("attention.sliding_window_pattern", period(config, is_global).unwrap_or(1))]);
    }
    let size = local.map_or(config.heads.size, |it| it.heads.size);
    keys.put(
        "attention.sliding_window_pattern",
        config.specs.iter().map(|it| !is_global(it)).collect::<Vec<_>>(),
    );
    keys.sizes([
        ("attention.key_length_swa", size),
        ("attention.value_length_swa", size),
        ("rope.dimension_count_swa", size),
        (
            "attention.shared_kv_layers",
            config.attentions().filter(|it| it.shares_with.is_some()).count(),
        ),
        ("embedding_length_per_layer_input", config.features.layer_embedding.unwrap_or(0)),
    ]);
}

fn describe_granite(keys: &mut Keys<'_>) {
    let features = keys.config.features;
    let factors = [
        ("embedding_scale", features.embedding_scale),
        ("residual_scale", features.residual_scale),
        ("logit_scale", features.logit_divisor),
        ("attention.scale", features.score_scale),
    ];
    factors.into_iter().for_each(|(key, factor)| keys.put(key, factor.unwrap_or(1.0)));
}
