//! Layers of your own, written as a formula. Their backward pass is derived, and every device
//! compiles them.

use std::ops::{Add, Mul};

use anetrain_ir::{Heads, Rotation, Type};
use anetrain_models::{CustomLayer, LayerBuilder};

use crate::{Model, Result};

impl Model {
    /// Adds a layer after the first `position` layers of the model.
    ///
    /// `formula` maps the hidden state, `[tokens, width]`, to the next one, and adds the residual
    /// itself if it wants one. Shapes that do not fit are reported here. The layer's parameters
    /// always train, beside an adapter too, and are saved with the model. No file holds the
    /// formula, so add the layer again after loading a model that was trained with it.
    ///
    /// ```
    /// use anetrain::{Init, Model};
    ///
    /// let model = Model::load("tiny")?;
    /// let width = model.width();
    /// let model = model.with_layer("mixer", 2, |layer, x| {
    ///     let weight = layer.matrix("weight", width, width, Init::Constant(0.0));
    ///     x + x.linear(weight)
    /// })?;
    /// # Ok::<(), anetrain::Error>(())
    /// ```
    pub fn with_layer(
        mut self,
        name: &str,
        position: usize,
        formula: impl for<'a> FnOnce(Layer<'a>, Tensor<'a>) -> Tensor<'a>,
    ) -> Result<Self> {
        let layer = CustomLayer::new(name, position, self.width(), |builder, x| {
            formula(Layer(builder), Tensor(x)).0
        });
        self.stored = self.stored.with_layer(layer?);
        self.stored.architecture().build()?;
        Ok(self)
    }
}

/// How a parameter starts, where the model's files do not hold it.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Init {
    /// Every element has this value.
    Constant(f32),
    /// Random, with mean zero and this standard deviation.
    Random(f32),
}

/// Declares the parameters of the layer that [`Model::with_layer`] is building.
#[derive(Clone, Copy, Debug)]
pub struct Layer<'a>(&'a LayerBuilder);

impl<'a> Layer<'a> {
    /// A weight for [`Tensor::linear`], `[outputs, inputs]`. Weight decay applies to it.
    pub fn matrix(self, name: &str, outputs: usize, inputs: usize, init: Init) -> Tensor<'a> {
        self.parameter(name, Type::Matrix(outputs, inputs), init)
    }

    /// A gain or a bias.
    pub fn vector(self, name: &str, length: usize, init: Init) -> Tensor<'a> {
        self.parameter(name, Type::Vector(length), init)
    }

    fn parameter(self, name: &str, ty: Type, init: Init) -> Tensor<'a> {
        let init = match init {
            Init::Constant(value) => anetrain_models::Init::Constant(value),
            Init::Random(deviation) => anetrain_models::Init::Random(deviation),
        };
        Tensor(self.0.parameter(name, ty, init))
    }
}

/// A value in a layer's formula: activations with a row for each token, or a parameter.
/// `+` and `*` work element by element, on equal shapes.
#[derive(Clone, Copy, Debug)]
pub struct Tensor<'a>(anetrain_ir::Expr<'a>);

impl Tensor<'_> {
    /// `self · weightᵀ`, taking `[tokens, inputs]` to `[tokens, outputs]`.
    pub fn linear(self, weight: Self) -> Self {
        Self(self.0.linear(weight.0))
    }

    /// Adds a vector to every token.
    pub fn add_bias(self, bias: Self) -> Self {
        Self(self.0.add_bias(bias.0))
    }

    /// Multiplies by a constant.
    pub fn scale(self, factor: f32) -> Self {
        Self(self.0.scale(factor))
    }

    /// `self / sqrt(mean(self²) + epsilon) · gain`, over each run of channels as long as `gain`.
    pub fn rms_norm(self, gain: Self, epsilon: f32) -> Self {
        Self(self.0.rms_norm(gain.0, epsilon))
    }

    /// `silu(self) · up`.
    pub fn swiglu(self, up: Self) -> Self {
        Self(self.0.swiglu(up.0))
    }

    /// GELU in its tanh form. On the Neural Engine, an input beyond ±75 is an error.
    pub fn gelu(self) -> Self {
        Self(anetrain_ir::Expr::fused(anetrain_ir::Fused::Gelu, [self.0]))
    }

    /// Rotary position embedding on heads of `head_size` channels, an even number. Channels `i`
    /// and `i + head_size / 2` turn together, by `base^(-2i / head_size)` radians a position.
    pub fn rope(self, head_size: usize, base: f32) -> Self {
        // With no frequencies the op is refused by name, as an odd size must be.
        let pairs = if head_size.is_multiple_of(2) { head_size / 2 } else { 0 };
        let frequency = |pair| base.powf(-(pair as f32) / pairs as f32);
        Self(self.0.rope(&Rotation::new((0..pairs).map(frequency).collect())))
    }

    /// Causal attention within each example, with `self` as the queries and heads of `head_size`
    /// channels. `keys` and `values` may have fewer heads, each shared by a group of queries.
    pub fn attention(self, keys: Self, values: Self, head_size: usize) -> Self {
        let count = |tensor: Self| tensor.0.ty().width().checked_div(head_size).unwrap_or(0);
        let heads = Heads::new(count(self), count(keys), head_size);
        Self(self.0.attention(keys.0, values.0, heads))
    }
}

impl Add for Tensor<'_> {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0 + other.0)
    }
}

impl Mul for Tensor<'_> {
    type Output = Self;

    fn mul(self, other: Self) -> Self {
        Self(self.0 * other.0)
    }
}
