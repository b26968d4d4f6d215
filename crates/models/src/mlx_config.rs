//! A config as mlx-lm reads it. That knows only the keys of each family's published models, and has
//! defaults of its own, so whatever `transformers` would fill in or spell otherwise is written out.

use serde_json::{Map, Value, json};

use crate::{Attention, Config, Error, Features, LayerSpec, Mixer, Result, RopeScaling};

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
        self.check_for_mlx(text)?;
        if let RopeScaling::Yarn { factor, context, .. } = self.rope.scaling {
            for key in ["rope_scaling", "rope_parameters"] {
                if let Some(rope) = text.get_mut(key).and_then(Value::as_object_mut) {
                    rope.entry("factor").or_insert(factor.into());
                    rope.insert("original_max_position_embeddings".into(), context.into());
                }
            }
        }
        Ok(json)
    }

    /// Where mlx-lm's results differ by a sequence's length, as they do for the published model too.
    pub fn differences_in_mlx(&self) -> Vec<String> {
        let lists_its_layers = ["mistral", "ministral", "smollm3"]
            .contains(&self.family.model_type)
            && self.attentions().any(|it| it.heads.window.is_none());
        let window = self.window().filter(|_| !lists_its_layers && !self.family.has_two_ropes);
        let window = window.map(|window| {
            format!(
                "mlx-lm slides no window in this model, so its results differ past {window} tokens."
            )
        });
        let long_rope = match &self.rope.scaling {
            RopeScaling::Long { short, long, context } if short != long => Some(format!(
                "mlx-lm always takes LongRoPE's long factors, so its results differ within {context} tokens."
            )),
            _ => None,
        };
        window.into_iter().chain(long_rope).collect()
    }

    /// Refuses the options that `transformers` has for this family, and mlx-lm does not.
    fn check_for_mlx(&self, text: &Map<String, Value>) -> Result<()> {
        let is_one_of = |types: &[&str]| types.contains(&self.family.model_type);
        let Features { qkv_bias, output_bias, ffn_bias, .. } = self.features;
        let has_no_biases = is_one_of(&["qwen3", "ministral3", "gemma3_text", "gemma4_text"]);
        let splits_its_width = is_one_of(&["qwen2", "phi3", "granite", "granitemoehybrid", "lfm2"]);
        let own_head_size = self.heads.query * self.heads.size != self.width;
        let has_this_rope = match self.rope.scaling {
            RopeScaling::None => true,
            _ if is_one_of(&["lfm2", "granitemoehybrid"]) => false,
            RopeScaling::Long { .. } => !is_one_of(&["gemma4_text"]),
            _ if is_one_of(&["phi3"]) => false,
            RopeScaling::Yarn { rounds, .. } => rounds && !is_one_of(&["gemma4_text"]),
            _ => true,
        };
        let lacking = [
            (
                has_no_biases && (qkv_bias || output_bias || ffn_bias),
                "`attention_bias` in this family",
            ),
            (splits_its_width && own_head_size, "a `head_dim` of its own in this family"),
            (!has_this_rope, "this scaling of RoPE in this family"),
            (
                (self.rope_gain_in_mlx(text) - self.rope.gain).abs() > 1e-5,
                "this `attention_factor` or `mscale` of RoPE",
            ),
        ];
        lacking.into_iter().find(|(holds, _)| *holds).map_or(Ok(()), |(_, what)| Err(lacks(what)))
    }

    /// It reads no `attention_factor`.
    fn rope_gain_in_mlx(&self, text: &Map<String, Value>) -> f32 {
        match self.rope.scaling {
            RopeScaling::Yarn { factor, .. } => {
                let gain = |key: &str, default: f64| {
                    let slope = text.get("rope_parameters").and_then(|rope| rope[key].as_f64());
                    1.0 + 0.1 * slope.unwrap_or(default) as f32 * factor.max(1.0).ln()
                };
                gain("mscale", 1.0) / gain("mscale_all_dim", 0.0)
            }
            RopeScaling::Long { context, .. } => {
                let stretch = (self.context as f32 / context as f32).max(1.0);
                (1.0 + stretch.ln() / (context as f32).ln()).sqrt()
            }
            _ => 1.0,
        }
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
            ("smollm3", _) if self.specs.iter().any(slides) && !self.specs.iter().all(slides) => {
                json!({ "layer_types": layer_types(&slides, "sliding_attention") })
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
