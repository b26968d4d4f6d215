//! Layers whose parameters have names: the way that every layer is written, a researcher's too.

use std::cell::RefCell;

use anetrain_ir::{Builder, Expr, Function, Param, Type};

use crate::{Init, Result};

/// Starts the name of every parameter of a [`CustomLayer`], in a program and in files.
pub const CUSTOM_PREFIX: &str = "custom.";

/// Declares the parameters of one layer while its formula is written.
#[derive(Debug)]
pub struct LayerBuilder {
    builder: Builder,
    prefix: String,
    params: RefCell<Vec<(Param, Init)>>,
}

impl LayerBuilder {
    /// Declares a trained matrix or vector. `name` need only be unique within the layer.
    pub fn parameter(&self, name: &str, ty: Type, init: Init) -> Expr<'_> {
        self.declare(format!("{}{name}", self.prefix), ty, init, true)
    }

    pub(crate) fn declare(&self, name: String, ty: Type, init: Init, trainable: bool) -> Expr<'_> {
        self.params.borrow_mut().push((Param::new(name, ty, trainable), init));
        self.builder.input(ty)
    }
}

/// A function from one hidden state to the next, with the parameters of one call to it.
#[derive(Clone, Debug)]
pub(crate) struct Layer {
    pub name: String,
    pub function: Function,
    pub params: Vec<(Param, Init)>,
}

impl Layer {
    pub fn new(
        name: String,
        function: &str,
        width: usize,
        body: impl for<'b> FnOnce(&'b LayerBuilder, Expr<'b>) -> Expr<'b>,
    ) -> Result<Self> {
        let layer = LayerBuilder {
            builder: Builder::new(function),
            prefix: format!("{name}."),
            params: RefCell::default(),
        };
        let output = body(&layer, layer.builder.input(Type::Activation(width)));
        let function = layer.builder.finish(output)?;
        Ok(Self { name, function, params: layer.params.into_inner() })
    }
}

/// A researcher's own layer. Its parameters always train, beside an adapter too.
#[derive(Clone, Debug)]
pub struct CustomLayer {
    /// How many of the model's own layers run before it.
    pub(crate) position: usize,
    pub(crate) layer: Layer,
}

impl CustomLayer {
    /// A layer that runs after the model's first `position` layers. `body` maps the hidden state,
    /// `width` channels a token, to the next one, and adds the residual itself if it wants one.
    pub fn new(
        name: &str,
        position: usize,
        width: usize,
        body: impl for<'b> FnOnce(&'b LayerBuilder, Expr<'b>) -> Expr<'b>,
    ) -> Result<Self> {
        // The name ends up in MIL programs and in the names of their files.
        let plain = |c: char| c.is_ascii_alphanumeric() || c == '_';
        if !name.starts_with(|c: char| c.is_ascii_alphabetic()) || !name.chars().all(plain) {
            return Err(crate::Error::Invalid(format!(
                "a layer cannot be named {name:?}; use a letter and then letters, digits or `_`"
            )));
        }
        let layer = Layer::new(format!("{CUSTOM_PREFIX}{position}.{name}"), name, width, body)?;
        Ok(Self { position, layer })
    }
}
