//! Hugging Face's `config.json`, checked on the way in and kept whole for the way out.

use anetrain_ir::Heads;
use serde_json::{Map, Value, json};

use crate::fields::{Fields, required};
use crate::{
    Attention, Error, Family, Features, FileTypes, LayerSpec, Linear, Mixer, Result, Rope,
    RopeScaling,
};

const TEXT_CONFIG: &str = "text_config";
const TIED: &str = "tie_word_embeddings";

// Each limit is several times that of the largest published model.
const MAX_VOCABULARY: usize = 1 << 22;
pub(crate) const MAX_WIDTH: usize = 1 << 16;
pub(crate) const MAX_HIDDEN: usize = 1 << 18;
pub(crate) const MAX_LAYERS: usize = 1024;
pub(crate) const MAX_HEADS: usize = 1024;
pub(crate) const MAX_TAPS: usize = 16;
pub(crate) const MAX_HEAD_SIZE: usize = 4096;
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
    /// The channels inside the feed-forward block, unless a layer's spec has others.
    pub hidden: usize,
    /// The number of layers.
    pub layers: usize,
    /// The attention heads, unless a layer's spec has others.
    pub heads: Heads,
    /// The longest sequence that the model was made for. Longer ones run too.
    pub context: usize,
    /// Added to the mean square in each norm.
    pub epsilon: f32,
    /// The rotary position embedding, unless a layer's spec has another.
    pub rope: Rope,
    /// Whether the classifier is the embedding.
    pub tied: bool,
    /// What the family adds to a plain Llama layer.
    pub features: Features,
    /// Each layer.
    pub specs: Vec<LayerSpec>,
    /// The longest sequence that it is to run on. LongRoPE's frequencies depend on that.
    pub longest: usize,
    /// The standard deviation of a random start.
    pub deviation: f32,
    /// The types of the weights that it came with.
    pub file_types: FileTypes,
    json: Map<String, Value>,
    /// The config of a vision-language model that this is the text model of.
    outer: Option<Map<String, Value>>,
}

impl Config {
    /// Checks a parsed `config.json`.
    pub fn from_json(json: Value) -> Result<Self> {
        let Value::Object(mut json) = json else {
            return Err(Error::Invalid("a model's config must be a JSON object".into()));
        };
        let file_types = FileTypes::take(&mut json)?;
        let whole = Fields(&json);
        let named = Family::named(required("model_type", whole.text("model_type")?)?)?;
        let Some((text, outer)) = whole.object(TEXT_CONFIG)?.zip(named.outer) else {
            return Self::of_text_model(named, json, file_types);
        };
        let family = text.text("model_type")?.map_or(Ok(named), Family::named)?;
        let mut config = Self::of_text_model(family, text.0.clone(), file_types)?;
        config.tied = if whole.get(TIED).is_some() { whole.flag(TIED)? } else { outer.tied };
        if outer.model_type == "gemma3" {
            // `transformers` applies the cap only in Gemma 3's own text model.
            config.features.logit_cap = None;
        }
        config.outer = Some(json);
        Ok(config)
    }

    fn of_text_model(
        family: &'static Family,
        json: Map<String, Value>,
        file_types: FileTypes,
    ) -> Result<Self> {
        let complete = with_defaults(family, &json);
        let fields = Fields(&complete);
        refuse_other_mathematics(fields, family)?;
        let size = |key, limit| fields.required_size(key, limit);
        let (width, layers) =
            (size("hidden_size", MAX_WIDTH)?, size("num_hidden_layers", MAX_LAYERS)?);
        let (heads, hidden) = (heads(fields, width)?, size("intermediate_size", MAX_HIDDEN)?);
        let rope = Rope::from_config(fields)?;
        let attention = Attention { heads, rope: Some(rope.clone()), shares_with: None };
        let mut config = Self {
            family,
            vocabulary: size("vocab_size", MAX_VOCABULARY)?,
            width,
            hidden,
            layers,
            heads,
            context: size("max_position_embeddings", MAX_CONTEXT)?,
            epsilon: fields.positive("rms_norm_eps")?.unwrap_or(1e-6),
            rope,
            tied: fields.flag(TIED)?,
            features: Features::default(),
            specs: vec![LayerSpec { mixer: Mixer::Attention(attention), hidden }; layers],
            longest: 0,
            deviation: fields.positive("initializer_range")?.unwrap_or(0.02),
            file_types,
            json,
            outer: None,
        };
        (family.describe)(fields, &mut config)?;
        for Attention { heads, rope, .. } in config.attentions() {
            rope.iter().try_for_each(|rope| rope.check(heads.size))?;
            if rope.as_ref().is_some_and(|rope| rope.share < 1.0)
                && !family.reads.contains(&"partial_rotary_factor")
            {
                let rule =
                    format!("`partial_rotary_factor` must be 1 in a {} model", family.model_type);
                return Err(Error::Unsupported(rule));
            }
        }
        Ok(config)
    }

    /// The config to write beside weights of type `dtype`, such as `float32`.
    ///
    /// Every key that came in goes out. Defaults that a reader might fill in otherwise are spelled out.
    pub fn to_json(&self, dtype: &str) -> Value {
        // Version 4 of `transformers` reads the first, and version 5 the second.
        let of_weights =
            [(TIED, json!(self.tied)), ("torch_dtype", json!(dtype)), ("dtype", json!(dtype))];
        let mut explicit = vec![
            ("architectures", json!([self.family.class])),
            ("num_key_value_heads", json!(self.heads.key_value)),
            ("head_dim", json!(self.heads.size)),
            ("max_position_embeddings", json!(self.context)),
        ];
        explicit.extend(of_weights.clone());
        let complete = with_defaults(self.family, &self.json);
        // Two RoPEs go out as they came in. So does LongRoPE, to which version 4 allows no further key.
        if !self.family.has_two_ropes && !matches!(self.rope.scaling, RopeScaling::Long { .. }) {
            explicit.extend(self.rope.to_json(Fields(&complete)));
        }
        let extended = |json: &Map<String, Value>, keys: Vec<(&str, Value)>| {
            let mut json = json.clone();
            json.extend(keys.into_iter().map(|(key, value)| (key.to_owned(), value)));
            Value::Object(json)
        };
        let text = extended(&self.json, explicit);
        match &self.outer {
            Some(outer) => {
                extended(outer, [(TEXT_CONFIG, text)].into_iter().chain(of_weights).collect())
            }
            None => text,
        }
    }

    /// The same model with other tables.
    pub fn resized(&self, vocabulary: usize, tied: bool) -> Result<Self> {
        if (vocabulary, tied) == (self.vocabulary, self.tied) {
            return Ok(self.clone());
        }
        let mut json = self.to_json("float32");
        json[TIED] = tied.into();
        let text = if self.outer.is_some() { &mut json[TEXT_CONFIG] } else { &mut json };
        text["vocab_size"] = vocabulary.into();
        if self.features.layer_embedding.is_some() {
            text["vocab_size_per_layer_input"] = vocabulary.into();
        }
        if let Some(alias) = text.get_mut("tie_embedding") {
            *alias = tied.into();
        }
        Ok(Self {
            longest: self.longest,
            file_types: self.file_types.clone(),
            ..Self::from_json(json)?
        })
    }

    /// The `model_type` of the vision-language model that this is the text model of.
    pub fn outer_type(&self) -> Option<&str> {
        self.outer.as_ref()?.get("model_type")?.as_str()
    }

    /// The name of the last norm's gain.
    pub fn final_norm(&self) -> &'static str {
        self.family.names.final_norm
    }

    /// The attention of each layer that has one.
    pub fn attentions(&self) -> impl Iterator<Item = &Attention> + Clone {
        self.specs.iter().filter_map(LayerSpec::attention)
    }

    /// Likewise, each with its layer's index.
    pub(crate) fn attentions_mut(&mut self) -> impl Iterator<Item = (usize, &mut Attention)> {
        self.specs.iter_mut().enumerate().filter_map(|(layer, spec)| match &mut spec.mixer {
            Mixer::Attention(attention) => Some((layer, attention)),
            Mixer::ShortConv { .. } | Mixer::DeltaNet { .. } => None,
        })
    }

    /// The longest sequence that has the same RoPE as one of so many tokens.
    pub fn context_for(&self, tokens: usize) -> usize {
        match self.rope.scaling {
            RopeScaling::Long { context, .. } if tokens <= context => context.min(self.context),
            _ => self.context,
        }
    }

    /// The sliding window, if any layer has one that is shorter than the context.
    pub fn window(&self) -> Option<usize> {
        self.attentions().find_map(|it| it.heads.window).filter(|&window| window < self.context)
    }

    /// Whether every layer has Llama's seven linears under their names, and no others.
    pub fn has_llama_linears(&self) -> bool {
        let Features { fused_qkv, output_gate, layer_embedding, .. } = self.features;
        let has_own_keys =
            |spec: &LayerSpec| spec.attention().is_some_and(|it| it.shares_with.is_none());
        self.specs.iter().all(has_own_keys)
            && !(fused_qkv || output_gate || layer_embedding.is_some())
            && self.family.names.ffn == "mlp"
    }

    /// The rows and columns of a linear's weight, in a plain Llama layer.
    pub fn shape(&self, linear: Linear) -> (usize, usize) {
        let Heads { query, key_value, size, .. } = self.heads;
        match linear {
            Linear::Query => (query * size, self.width),
            Linear::Key | Linear::Value => (key_value * size, self.width),
            Linear::Output => (self.width, query * size),
            Linear::Gate | Linear::Up => (self.hidden, self.width),
            Linear::Down => (self.width, self.hidden),
        }
    }
}

/// A null counts as a value for the keys that may be null in `transformers`.
fn with_defaults(family: &Family, json: &Map<String, Value>) -> Map<String, Value> {
    let mut complete: Map<String, Value> =
        serde_json::from_str(family.defaults).expect("valid JSON");
    let may_be_null = ["sliding_window", "num_key_value_heads", "block_ffn_dim_multiplier"];
    let given =
        json.iter().filter(|(key, value)| !value.is_null() || may_be_null.contains(&key.as_str()));
    complete.extend(given.map(|(key, value)| (key.clone(), value.clone())));
    complete
}

fn heads(fields: Fields<'_>, width: usize) -> Result<Heads> {
    let query = required("num_attention_heads", fields.size("num_attention_heads", MAX_HEADS)?)?;
    let key_value = fields.size("num_key_value_heads", MAX_HEADS)?.unwrap_or(query);
    if !query.is_multiple_of(key_value) {
        return Err(Error::Invalid(format!(
            "`num_attention_heads` is {query}; it must be a multiple of `num_key_value_heads`, \
             which is {key_value}"
        )));
    }
    let size = fields.size("head_dim", MAX_HEAD_SIZE)?.unwrap_or(width / query);
    if !(2..=MAX_HEAD_SIZE).contains(&size) || !size.is_multiple_of(2) {
        return Err(Error::Invalid(format!(
            "each attention head has {size} channels (`head_dim`, or else `hidden_size` / \
             `num_attention_heads`); RoPE needs an even number from 2 to {MAX_HEAD_SIZE}"
        )));
    }
    Ok(Heads::new(query, key_value, size))
}

/// Options of other families and of near relatives, which share a `model_type` at times.
fn refuse_other_mathematics(fields: Fields<'_>, family: &Family) -> Result<()> {
    let silu = if fields.text("hidden_act")? == Some("swish") { "swish" } else { "silu" };
    let off = [
        ("attention_dropout", json!(0)),
        ("hidden_act", json!(silu)),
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
    let mut unread = off.iter().filter(|(key, _)| !family.reads.contains(key));
    unread.try_for_each(|(key, off)| fields.refuse_unless(key, off))
}
