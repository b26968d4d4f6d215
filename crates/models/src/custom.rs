//! Layers whose parameters have names: the way that every layer is written, a researcher's too.

use std::cell::RefCell;

use anetrain_ir::{Builder, Expr, Function, Param, Type};

use crate::stored::Rows;
use crate::{Init, Place, Result};

/// Starts the name of every parameter of a [`CustomLayer`], in a program and in files.
pub const CUSTOM_PREFIX: &str = "custom.";

/// A parameter, how it starts where no file holds it, and its place in a file if it has one.
#[derive(Clone, Debug)]
pub struct Declared {
    /// The parameter.
    pub param: Param,
    /// Its random or constant start.
    pub init: Init,
    /// `None` for a constant or an int8 scale.
    pub place: Option<Place>,
}

/// Where an activation comes from that a layer reads beside the hidden state.
#[derive(Clone, Debug)]
pub(crate) enum Source {
    /// The embedded tokens, before any scale.
    Embedding,
    /// The tokens' rows in a table of the layer's own.
    Table(Declared),
    /// An output of an earlier layer's mixer.
    Mixer { layer: usize, output: usize },
    /// A dropout mask of so many channels.
    Mask { width: usize },
}

/// Declares the parameters of one layer while its formula is written.
#[derive(Debug)]
pub struct LayerBuilder {
    builder: Builder,
    prefix: String,
    params: RefCell<Vec<Declared>>,
    skips: RefCell<Vec<Source>>,
    linears: RefCell<Vec<String>>,
}

impl LayerBuilder {
    /// Declares a trained matrix or vector. `name` need only be unique within the layer.
    pub fn parameter(&self, name: &str, ty: Type, init: Init) -> Expr<'_> {
        let (rows, columns) = ty.dims(0);
        let (rows, axes) =
            if let Type::Matrix(..) = ty { (rows, &[columns][..]) } else { (columns, &[][..]) };
        self.stored(
            Rows::all(rows).of_tensor(format!("{}{name}", self.prefix), axes),
            ty,
            init,
            true,
        )
    }

    /// Declares a parameter that a file of weights holds.
    pub(crate) fn stored(
        &self,
        (name, place): (String, Place),
        ty: Type,
        init: Init,
        trainable: bool,
    ) -> Expr<'_> {
        self.input(Declared { param: Param::new(name, ty, trainable), init, place: Some(place) })
    }

    /// Declares one that no file of weights holds.
    pub(crate) fn declare(&self, name: String, ty: Type, init: Init, trainable: bool) -> Expr<'_> {
        self.input(Declared { param: Param::new(name, ty, trainable), init, place: None })
    }

    /// A parameter of the model's own that is declared again is the same input.
    fn input(&self, declared: Declared) -> Expr<'_> {
        let (mut params, Param { name, ty, .. }) = (self.params.borrow_mut(), &declared.param);
        let known =
            params.iter().position(|it| it.param.name == *name && !name.starts_with(CUSTOM_PREFIX));
        known.map(|index| self.builder.weight(index)).unwrap_or_else(|| {
            let input = self.builder.input(*ty);
            params.push(declared.clone());
            input
        })
    }

    pub(crate) fn skip(&self, source: Source, width: usize) -> Expr<'_> {
        self.skips.borrow_mut().push(source);
        self.builder.input(Type::Activation(width))
    }

    /// Notes a module that an adapter could target.
    pub(crate) fn note_linear(&self, name: &str) {
        self.linears.borrow_mut().push(name.into());
    }
}

/// A function from one hidden state to the next, with the inputs of one call to it.
#[derive(Clone, Debug)]
pub(crate) struct Layer {
    pub name: String,
    pub function: Function,
    pub params: Vec<Declared>,
    pub skips: Vec<Source>,
    pub linears: Vec<String>,
}

impl Layer {
    /// `body` gives the next hidden state, and then any activations for later layers.
    pub fn new(
        name: String,
        function: &str,
        width: usize,
        body: impl for<'b> FnOnce(&'b LayerBuilder, Expr<'b>) -> Vec<Expr<'b>>,
    ) -> Result<Self> {
        let layer = LayerBuilder {
            builder: Builder::new(function),
            prefix: format!("{name}."),
            params: RefCell::default(),
            skips: RefCell::default(),
            linears: RefCell::default(),
        };
        let outputs = body(&layer, layer.builder.input(Type::Activation(width)));
        let written = layer.builder.finish_all(&outputs)?;
        // A call gives its parameters before its skips.
        let mut inputs = written.inputs().to_vec();
        inputs[1..].sort_by_key(|&input| written.ty(input).is_activation());
        let function = written.extract(function, &inputs, written.outputs());
        let LayerBuilder { params, skips, linears, .. } = layer;
        Ok(Self {
            name,
            function,
            params: params.into_inner(),
            skips: skips.into_inner(),
            linears: linears.into_inner(),
        })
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
        let layer =
            Layer::new(format!("{CUSTOM_PREFIX}{position}.{name}"), name, width, |layer, x| {
                vec![body(layer, x)]
            })?;
        Ok(Self { position, layer })
    }
}
