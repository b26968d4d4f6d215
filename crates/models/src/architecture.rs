//! Chains a model's layers into a program.

use std::collections::HashMap;

use anetrain_ir::{Call, Function, Param, ParamId, Program, Skip, TokenRows, Type};

use crate::custom::{Layer, Source};
use crate::layers::Block;
use crate::stored::Rows;
use crate::{
    CUSTOM_PREFIX, Config, CustomLayer, Declared, Error, Init, Lora, Mixer, Result, Scales,
};

/// The name of the embedding.
pub const EMBEDDING: &str = "model.embed_tokens.weight";
/// The name of the classifier, where it is not the embedding.
pub const CLASSIFIER: &str = "lm_head.weight";
/// The name of the last norm's gain in most families.
pub const FINAL_NORM: &str = "model.norm.weight";

/// Everything that decides what a model computes, but for the values of its weights.
#[derive(Clone, Debug)]
pub struct Architecture {
    /// The base model.
    pub config: Config,
    /// An adapter, which freezes the base.
    pub lora: Option<Lora>,
    /// If this rate is above 0, each of the adapter's inputs has a dropout mask. Only training wants that.
    pub lora_dropout: f64,
    /// Multiplies AdamW's learning rate for the adapter's token rows.
    pub token_rate_factor: f32,
    /// Rounds the inputs and weights of linears to int8.
    pub int8: Option<Scales>,
    /// A researcher's layers. Those at one position run in this order.
    pub custom: Vec<CustomLayer>,
}

impl Architecture {
    /// The base model alone.
    pub fn new(config: Config) -> Self {
        Self {
            config,
            lora: None,
            lora_dropout: 0.0,
            token_rate_factor: 1.0,
            int8: None,
            custom: Vec::new(),
        }
    }

    /// The program, and how each of its parameters starts and is stored.
    ///
    /// A Llama's functions are `attention`, `ffn` and `norm`. Layers that differ, such as in their
    /// window or in which sites are int8, call variants such as `ffn_2`.
    pub fn build(&self) -> Result<(Program, Vec<Declared>)> {
        let config = &self.config;
        if let Some(scales) = &self.int8 {
            scales.check(config)?;
        }
        if let Some(late) = self.custom.iter().find(|custom| custom.position > config.layers) {
            return Err(Error::Invalid(format!(
                "{} would follow {} layers, but the model has {}; give a position up to that",
                late.layer.name, late.position, config.layers
            )));
        }
        let table = |name: &str| {
            let (name, place) =
                Rows::all(config.vocabulary).of_tensor(name.into(), &[config.width]);
            let param = Param::new(
                name,
                Type::Matrix(config.vocabulary, config.width),
                self.lora.is_none(),
            );
            Declared { param, init: Init::Random(config.deviation), place: Some(place) }
        };
        let mut chain = Chain::default();
        let embedding = chain.declare(table(EMBEDDING));
        let token_rows = self.declare_token_rows(&mut chain)?;
        if let Some(scale) = config.features.embedding_scale {
            let name = "model.embed_tokens".into();
            chain.call(Layer::new(name, "embedding_scale", config.width, |_, x| {
                vec![x.scale(scale)]
            })?);
        }
        for position in 0..=config.layers {
            let here = self.custom.iter().filter(|custom| custom.position == position);
            here.for_each(|custom| chain.call(custom.layer.clone()));
            chain.mixers.push(chain.calls.len());
            self.blocks_of(position)?.into_iter().for_each(|layer| chain.call(layer));
        }
        let classifier = if config.tied { embedding } else { chain.declare(table(CLASSIFIER)) };
        let Chain { declared, functions, calls, .. } = chain;
        let (params, logit_cap) =
            (declared.iter().map(|it| it.param.clone()).collect(), config.features.logit_cap);
        let program =
            Program { params, functions, embedding, calls, classifier, logit_cap, token_rows };
        program.verify()?;
        Ok((program, declared))
    }

    /// The names of the modules that an adapter can target, each once.
    pub(crate) fn linears(&self) -> Result<Vec<String>> {
        let mut names = Vec::new();
        for index in 0..self.config.layers {
            for name in self.blocks_of(index)?.into_iter().flat_map(|block| block.linears) {
                if !names.contains(&name) {
                    names.push(name);
                }
            }
        }
        Ok(names)
    }

    /// The rows that train beside the adapter, if any do. They start as those of their tables,
    /// which is up to whoever reads the weights.
    fn declare_token_rows(&self, chain: &mut Chain) -> Result<Option<TokenRows>> {
        let Config { vocabulary, width, tied, .. } = self.config;
        let ids = self.lora.as_ref().map(|lora| lora.tokens.clone()).unwrap_or_default();
        let Some(&last) = ids.last() else { return Ok(None) };
        if last as usize >= vocabulary {
            return Err(Error::Invalid(format!(
                "the adapter would train token id {last}, which is outside the vocabulary of \
                 {vocabulary}; use the tokenizer that it was trained with"
            )));
        }
        let mut declare = |table| {
            let param =
                Param::new(Lora::token_rows_of(table), Type::Matrix(ids.len(), width), true);
            chain.declare(Declared { param, init: Init::Constant(0.0), place: None })
        };
        let embedding = declare(EMBEDDING);
        let classifier = if tied { embedding } else { declare(CLASSIFIER) };
        Ok(Some(TokenRows { ids, embedding, classifier, adam_rate_factor: self.token_rate_factor }))
    }

    /// The blocks of layer `index`, its mixer first, or the final norm after the last.
    fn blocks_of(&self, index: usize) -> Result<Vec<Layer>> {
        let (model, Config { width, features, family, .. }) = (self, &self.config);
        macro_rules! block {
            ($name:expr, $function:literal, |$block:ident, $x:ident| $outputs:expr) => {
                Layer::new($name, $function, *width, |builder, $x| {
                    let $block = Block { model, builder, index };
                    $outputs.into()
                })?
            };
        }
        let Some(spec) = self.config.specs.get(index) else {
            return Ok(vec![block!("model.norm".into(), "norm", |block, x| [block.final_norm(x)])]);
        };
        let name = |module| format!("model.layers.{index}.{module}");
        let mixer = match spec.mixer {
            Mixer::Attention(ref it) => {
                block!(name("self_attn"), "attention", |block, x| block.attention(x, it))
            }
            Mixer::ShortConv { taps, bias } => {
                block!(name("conv"), "conv", |block, x| [block.short_conv(x, taps, bias)])
            }
            Mixer::DeltaNet { heads, taps } => {
                block!(name("linear_attn"), "delta_net", |block, x| [
                    block.delta_net(x, heads, taps)
                ])
            }
        };
        let mut blocks = vec![
            mixer,
            block!(name(family.names.ffn), "ffn", |block, x| [block.ffn(x, spec.hidden)]),
        ];
        if let Some(size) = features.layer_embedding {
            blocks.push(block!(name("per_layer_input"), "layer_embedding", |block, x| [
                block.layer_embedding(x, size)
            ]));
        }
        if features.layer_scalars {
            blocks.push(block!(name("layer_scalar"), "layer_scalar", |block, x| [
                block.layer_scalar(x)
            ]));
        }
        Ok(blocks)
    }
}

#[derive(Default)]
struct Chain {
    declared: Vec<Declared>,
    /// The model's own parameters by name, as several layers may read one.
    ids: HashMap<String, ParamId>,
    /// Each distinct function as it was written, before a variant got its number.
    written: Vec<Function>,
    functions: Vec<Function>,
    calls: Vec<Call>,
    /// By layer: the index of its mixer's call.
    mixers: Vec<usize>,
}

impl Chain {
    fn declare(&mut self, declared: Declared) -> ParamId {
        let (name, new) = (&declared.param.name, ParamId(self.declared.len()));
        let id = if name.starts_with(CUSTOM_PREFIX) {
            new
        } else {
            *self.ids.entry(name.clone()).or_insert(new)
        };
        self.declared.extend((id == new).then_some(declared));
        id
    }

    fn call(&mut self, layer: Layer) {
        let params = layer.params.into_iter().map(|param| self.declare(param)).collect();
        let skip = |source| match source {
            Source::Embedding => Skip::Embedding,
            Source::Mask { width } => Skip::Mask { width },
            Source::Table(table) => Skip::Lookup(self.declare(table)),
            Source::Mixer { layer, output } => Skip::Output { call: self.mixers[layer], output },
        };
        let skips = layer.skips.into_iter().map(skip).collect();
        let known = self.written.iter().position(|function| *function == layer.function);
        let function = known.unwrap_or_else(|| self.add(layer.function));
        self.calls.push(Call { name: layer.name, function, params, skips });
    }

    fn add(&mut self, function: Function) -> usize {
        let mut name = function.name().to_owned();
        let mut variant = 1;
        while self.functions.iter().any(|other| other.name() == name) {
            variant += 1;
            name = format!("{}_{variant}", function.name());
        }
        self.functions.push(function.extract(name, function.inputs(), function.outputs()));
        self.written.push(function);
        self.functions.len() - 1
    }
}
