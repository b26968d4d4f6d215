//! Chains a model's layers into a program.

use anetrain_ir::{Call, Function, Param, ParamId, Program, TokenRows, Type};

use crate::custom::Layer;
use crate::layers::Block;
use crate::{Config, CustomLayer, Error, Init, Lora, Result, Scales};

/// The name of the embedding.
pub const EMBEDDING: &str = "model.embed_tokens.weight";
/// The name of the classifier, where it is not the embedding.
pub const CLASSIFIER: &str = "lm_head.weight";
/// The name of the last norm's gain.
pub const FINAL_NORM: &str = "model.norm.weight";

/// Everything that decides what a model computes, but for the values of its weights.
#[derive(Clone, Debug)]
pub struct Architecture {
    /// The base model.
    pub config: Config,
    /// An adapter, which freezes the base.
    pub lora: Option<Lora>,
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
        Self { config, lora: None, token_rate_factor: 1.0, int8: None, custom: Vec::new() }
    }

    /// The program, and how each of its parameters starts where no file holds it.
    ///
    /// Its functions are `attention`, `ffn` and `norm`. Layers that differ in which sites are int8
    /// call variants, such as `ffn_2`.
    pub fn build(&self) -> Result<(Program, Vec<Init>)> {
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
            let ty = Type::Matrix(config.vocabulary, config.width);
            let param = Param::new(name, ty, self.lora.is_none());
            (param, Init::Random(config.deviation))
        };
        let mut chain = Chain::default();
        let embedding = chain.declare(table(EMBEDDING));
        let token_rows = self.declare_token_rows(&mut chain)?;
        for position in 0..=config.layers {
            let here = self.custom.iter().filter(|custom| custom.position == position);
            here.for_each(|custom| chain.call(custom.layer.clone()));
            self.layers_at(position)?.into_iter().for_each(|layer| chain.call(layer));
        }
        let classifier = if config.tied { embedding } else { chain.declare(table(CLASSIFIER)) };
        let Chain { params, inits, functions, calls, .. } = chain;
        let program = Program { params, functions, embedding, calls, classifier, token_rows };
        program.verify()?;
        Ok((program, inits))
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
            let (name, ty) = (Lora::token_rows_of(table), Type::Matrix(ids.len(), width));
            chain.declare((Param::new(name, ty, true), Init::Constant(0.0)))
        };
        let embedding = declare(EMBEDDING);
        let classifier = if tied { embedding } else { declare(CLASSIFIER) };
        Ok(Some(TokenRows { ids, embedding, classifier, adam_rate_factor: self.token_rate_factor }))
    }

    /// The halves of layer `index`, or the final norm after the last.
    fn layers_at(&self, index: usize) -> Result<Vec<Layer>> {
        let (model, width) = (self, self.config.width);
        if index == self.config.layers {
            return Ok(vec![Layer::new("model.norm".into(), "norm", width, |builder, x| {
                Block { model, builder, index }.norm(x, FINAL_NORM.into(), width)
            })?]);
        }
        let name = |module| format!("model.layers.{index}.{module}");
        Ok(vec![
            Layer::new(name("self_attn"), "attention", width, |builder, x| {
                Block { model, builder, index }.attention(x)
            })?,
            Layer::new(name("mlp"), "ffn", width, |builder, x| {
                Block { model, builder, index }.ffn(x)
            })?,
        ])
    }
}

#[derive(Default)]
struct Chain {
    params: Vec<Param>,
    inits: Vec<Init>,
    /// Each distinct function as it was written, before a variant got its number.
    written: Vec<Function>,
    functions: Vec<Function>,
    calls: Vec<Call>,
}

impl Chain {
    fn declare(&mut self, (param, init): (Param, Init)) -> ParamId {
        self.params.push(param);
        self.inits.push(init);
        ParamId(self.params.len() - 1)
    }

    fn call(&mut self, layer: Layer) {
        let params = layer.params.into_iter().map(|param| self.declare(param)).collect();
        let known = self.written.iter().position(|function| *function == layer.function);
        let function = known.unwrap_or_else(|| self.add(layer.function));
        self.calls.push(Call { name: layer.name, function, params, skips: Vec::new() });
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
