//! A config as mlx-lm reads it. That knows only the keys of each family's published models, and has
//! defaults of its own, so whatever `transformers` would fill in or spell otherwise is written out.

use serde_json::{Map, Value, json};

use crate::{Attention, Config, Error, LayerSpec, Mixer, Result, RopeScaling};

impl Config {
    /// Like [`Config::to_json`]. It refuses a model that mlx-lm would run as another.
    pub fn to_mlx_json(&self, dtype: &str) -> Result<Value> {
        let mut json = self.to_json(dtype);
        let text = if self.outer_type().is_some() { &mut json["text_config"] } else { &mut json };
        let text = text.as_object_mut().expect("a config is an object");
        let defaults: Map<String, Value> =
            serde_json::from_str(self.family.defaults).expect("valid JSON");
        let shared =
            json!({ "rms_norm_eps": self.epsilon, "attention_bias": false, "mlp_bias": false });
        for (key, value) in defaults.into_iter().chain(entries(shared)) {
            text.entry(key).or_insert(value);
        }
        text.extend(entries(self.keys_of_family(text)?));
        Ok(json)
    }

    /// The sliding window, if mlx-lm would run the model without it.
    pub fn window_that_mlx_ignores(&self) -> Option<usize> {
        let is_everywhere = self.attentions().all(|it| it.heads.window.is_some());
        self.window().filter(|_| is_everywhere && !self.family.has_two_ropes)
    }

    fn keys_of_family(&self, text: &Map<String, Value>) -> Result<Value> {
        let slides =
            |spec: &LayerSpec| spec.attention().is_some_and(|it| it.heads.window.is_some());
        let layer_types = |is_other: &dyn Fn(&LayerSpec) -> bool, other: &str| -> Value {
            self.specs
                .iter()
                .map(|spec| if is_other(spec) { other } else { "full_attention" })
                .collect()
        };
        let of_kind =
            |sliding: bool| self.attentions().find(|it| it.heads.window.is_some() == sliding);
        let base_of = |attention: Option<&Attention>| {
            attention.and_then(|it| Some(it.rope.as_ref()?.base)).unwrap_or(self.rope.base)
        };
        let is_recurrent = |spec: &LayerSpec| spec.attention().is_none();
        Ok(match (self.family.model_type, &self.rope.scaling) {
            // It runs both as a Llama, whose layers slide only if they are listed, and some other one does not.
            ("mistral" | "ministral", _) if self.specs.iter().all(slides) => {
                json!({ "model_type": "mistral", "layer_types": null })
            }
            ("mistral" | "ministral", _) if self.specs.iter().any(slides) => {
                json!({ "model_type": "mistral", "layer_types": layer_types(&slides, "sliding_attention") })
            }
            ("ministral", _) => json!({ "model_type": "mistral", "sliding_window": null }),
            ("gemma3_text", _) if self.features.logit_cap.is_some() => {
                return Err(lacks("a cap on Gemma 3's logits"));
            }
            ("gemma3_text", scaling) => json!({
                "sliding_window_pattern": self.period_of_full_attention(&slides)?,
                "rope_theta": self.rope.base,
                "rope_local_base_freq": base_of(of_kind(true)),
                "rope_scaling": match scaling {
                    RopeScaling::None => Value::Null,
                    RopeScaling::Linear(factor) => json!({ "rope_type": "linear", "factor": factor }),
                    _ => return Err(lacks("this scaling of Gemma 3's RoPE")),
                },
            }),
            ("gemma4_text", _) => json!({
                "layer_types": layer_types(&slides, "sliding_attention"),
                "global_head_dim": of_kind(false).map_or(self.heads, |it| it.heads).size,
                "num_kv_shared_layers": self.attentions().filter(|it| it.shares_with.is_some()).count(),
                "use_double_wide_mlp": self.specs.iter().any(|spec| spec.hidden != self.hidden),
                "final_logit_softcapping": self.features.logit_cap,
            }),
            ("granitemoehybrid", _) => json!({
                "layer_types": vec!["attention"; self.layers],
                "intermediate_size": self.hidden,
                "position_embedding_type": if self.attentions().all(|it| it.rope.is_some()) { "rope" } else { "nope" },
            }),
            ("lfm2", _) if !self.tied => {
                return Err(lacks("an LFM2 whose classifier is not its embedding"));
            }
            ("lfm2", _) => json!({
                "layer_types": layer_types(&is_recurrent, "conv"),
                "full_attn_idxs": null,
                "block_dim": self.width,
                "conv_bias": self.specs.iter().any(|spec| matches!(spec.mixer, Mixer::ShortConv { bias: true, .. })),
            }),
            ("phi3", RopeScaling::Long { short, long, context }) => json!({
                "rope_theta": self.rope.base,
                "rope_scaling": { "type": "longrope", "short_factor": short, "long_factor": long },
                "rope_parameters": null,
                "original_max_position_embeddings": context,
                "partial_rotary_factor": self.rope.share,
            }),
            ("phi3", _) => json!({ "partial_rotary_factor": self.rope.share }),
            ("qwen3_5_text", _) => {
                let mut rope = text["rope_parameters"].clone();
                rope["partial_rotary_factor"] = self.rope.share.into();
                // It knows the family only by the name of the model that this is published inside.
                let model_type =
                    if self.outer_type().is_some() { "qwen3_5_text" } else { "qwen3_5" };
                let interval = self.period_of_full_attention(&is_recurrent)?;
                json!({ "model_type": model_type, "full_attention_interval": interval, "rope_parameters": rope })
            }
            _ => json!({}),
        })
    }

    /// Every so many layers end with one that is not `is_other`.
    fn period_of_full_attention(&self, is_other: &dyn Fn(&LayerSpec) -> bool) -> Result<usize> {
        let period = self.specs.iter().position(|spec| !is_other(spec)).unwrap_or(self.layers) + 1;
        let mut layers = (1usize..).zip(&self.specs);
        let is_regular = layers.all(|(count, spec)| is_other(spec) != count.is_multiple_of(period));
        is_regular.then_some(period).ok_or_else(|| lacks("this order of `layer_types`"))
    }
}

fn entries(object: Value) -> Map<String, Value> {
    if let Value::Object(entries) = object { entries } else { Map::new() }
}

fn lacks(what: &str) -> Error {
    Error::Unsupported(format!("mlx-lm cannot run {what}; export to `hf`"))
}
