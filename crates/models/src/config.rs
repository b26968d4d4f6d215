//! Hugging Face's `config.json`, checked on the way in and kept whole for the way out.

use anetrain_ir::Heads;
use serde_json::{Map, Value, json};

use crate::fields::{Fields, required};
use crate::{Error, Family, Features, Linear, Result, Rope};

// Each limit is several times that of the largest published model.
const MAX_VOCABULARY: usize = 1 << 22;
const MAX_WIDTH: usize = 1 << 16;
const MAX_HIDDEN: usize = 1 << 18;
const MAX_LAYERS: usize = 1024;
const MAX_HEADS: usize = 1024;
const MAX_HEAD_SIZE: usize = 4096;
pub(crate) const MAX_CONTEXT: usize = 1 << 30;

/// The shape and mathematics of a decoder-only transformer.
#[derive(Clone, Debug)]
pub struct Config {
    /// Its `model_type`.
    pub family: &'static Family,
    /// The number of token ids.
    pub vocabulary: usize,
    /// The channels of the residual stream.
    pub width: usize,
    /// The channels inside the feed-forward block.
    pub hidden: usize,
    /// The number of layers.
    pub layers: usize,
    /// The attention heads.
    pub heads: Heads,
    /// The longest sequence that the model was made for. Longer ones run too.
    pub context: usize,
    /// Added to the mean square in each norm.
    pub epsilon: f32,
    /// The rotary position embedding.
    pub rope: Rope,
    /// Whether the classifier is the embedding.
    pub tied: bool,
    /// What the family adds to a plain Llama layer.
    pub features: Features,
    /// The standard deviation of a random start.
    pub deviation: f32,
    json: Map<String, Value>,
}

impl Config {
    /// Checks a parsed `config.json`.
    pub fn from_json(json: Value) -> Result<Self> {
        let Value::Object(json) = json else {
            return Err(Error::Invalid("a model's config must be a JSON object".into()));
        };
        let fields = Fields(&json);
        let family = Family::named(required("model_type", fields.text("model_type")?)?)?;
        refuse_other_mathematics(fields)?;
        let size = |key, limit| required(key, fields.size(key, limit)?);
        let width = size("hidden_size", MAX_WIDTH)?;
        let layers = size("num_hidden_layers", MAX_LAYERS)?;
        Ok(Self {
            family,
            vocabulary: size("vocab_size", MAX_VOCABULARY)?,
            width,
            hidden: size("intermediate_size", MAX_HIDDEN)?,
            layers,
            heads: heads(fields, family, width)?,
            context: fields.size("max_position_embeddings", MAX_CONTEXT)?.unwrap_or(family.context),
            epsilon: fields.positive("rms_norm_eps")?.unwrap_or(1e-6),
            rope: Rope::from_config(fields)?,
            tied: fields.flag("tie_word_embeddings")?,
            features: (family.features)(fields, layers)?,
            deviation: fields.positive("initializer_range")?.unwrap_or(0.02),
            json,
        })
    }

    /// The config to write beside weights of type `dtype`, such as `float32`.
    ///
    /// Every key that came in goes out. Defaults that a reader might fill in otherwise are spelled out.
    pub fn to_json(&self, dtype: &str) -> Value {
        let mut json = self.json.clone();
        let explicit = [
            ("architectures", json!([self.family.class])),
            ("num_key_value_heads", json!(self.heads.key_value)),
            ("head_dim", json!(self.heads.size)),
            ("max_position_embeddings", json!(self.context)),
            ("tie_word_embeddings", json!(self.tied)),
            // Version 4 of `transformers` reads the first, and version 5 the second.
            ("torch_dtype", json!(dtype)),
            ("dtype", json!(dtype)),
        ];
        let rope = self.rope.to_json(Fields(&self.json));
        json.extend(explicit.into_iter().chain(rope).map(|(key, value)| (key.to_owned(), value)));
        Value::Object(json)
    }

    /// Refuses a sequence that the model would not attend to in full.
    pub fn check_length(&self, tokens: usize) -> Result<()> {
        match self.features.sliding_window {
            Some(window) if window < tokens => Err(Error::Unsupported(format!(
                "this model has a `sliding_window` of {window} tokens, which is shorter than the \
                 sequence of {tokens}, and anetrain does not support sliding-window attention; \
                 use a sequence of at most {window}"
            ))),
            _ => Ok(()),
        }
    }

    /// The rows and columns of a linear's weight.
    pub fn shape(&self, linear: Linear) -> (usize, usize) {
        let Heads { query, key_value, size } = self.heads;
        match linear {
            Linear::Query => (query * size, self.width),
            Linear::Key | Linear::Value => (key_value * size, self.width),
            Linear::Output => (self.width, query * size),
            Linear::Gate | Linear::Up => (self.hidden, self.width),
            Linear::Down => (self.width, self.hidden),
        }
    }

    /// Whether a linear adds a bias.
    pub(crate) fn has_bias(&self, linear: Linear) -> bool {
        match linear {
            Linear::Query | Linear::Key | Linear::Value => self.features.qkv_bias,
            Linear::Output => self.features.output_bias,
            Linear::Gate | Linear::Up | Linear::Down => self.features.ffn_bias,
        }
    }
}

fn heads(fields: Fields<'_>, family: &Family, width: usize) -> Result<Heads> {
    let query = required("num_attention_heads", fields.size("num_attention_heads", MAX_HEADS)?)?;
    let key_value = fields.size("num_key_value_heads", MAX_HEADS)?.unwrap_or(query);
    if !query.is_multiple_of(key_value) {
        return Err(Error::Invalid(format!(
            "`num_attention_heads` is {query}; it must be a multiple of `num_key_value_heads`, \
             which is {key_value}"
        )));
    }
    let size =
        fields.size("head_dim", MAX_HEAD_SIZE)?.or(family.head_size).unwrap_or(width / query);
    if !(2..=MAX_HEAD_SIZE).contains(&size) || !size.is_multiple_of(2) {
        return Err(Error::Invalid(format!(
            "each attention head has {size} channels (`head_dim`, or else `hidden_size` / \
             `num_attention_heads`); RoPE needs an even number from 2 to {MAX_HEAD_SIZE}"
        )));
    }
    Ok(Heads { query, key_value, size })
}

/// Options of these families and of their near relatives, which share a `model_type` at times.
fn refuse_other_mathematics(fields: Fields<'_>) -> Result<()> {
    if fields.get("quantization_config").is_some() {
        let rule = "the model has a `quantization_config`, and anetrain reads only f32, f16 and \
                    bf16 weights; use the model that it was quantised from";
        return Err(Error::Unsupported(rule.into()));
    }
    if fields.text("hidden_act")? != Some("swish") {
        fields.refuse_unless("hidden_act", &json!("silu"))?;
    }
    let off = [
        ("attention_dropout", json!(0)),
        ("partial_rotary_factor", json!(1)),
        ("rope_interleaved", json!(false)),
        ("is_causal", json!(true)),
        ("attn_logit_softcapping", Value::Null),
        ("final_logit_softcapping", Value::Null),
        ("clip_qkv", Value::Null),
        ("no_rope_layers", Value::Null),
        ("attention_multiplier", Value::Null),
        ("embedding_multiplier", json!(1)),
        ("residual_multiplier", json!(1)),
        ("logits_scaling", json!(1)),
        ("num_local_experts", json!(0)),
        ("num_experts", json!(0)),
    ];
    off.iter().try_for_each(|(key, off)| fields.refuse_unless(key, off))
}
