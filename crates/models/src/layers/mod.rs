//! The blocks of a decoder layer, as every family computes them. None has a backward pass.

mod attention;
mod ffn;
mod linears;
mod recurrent;

use anetrain_ir::{Expr, Type};

use crate::stored::Rows;
use crate::{Architecture, Config, Init, LayerBuilder};

/// Writes layer `index` of a model.
#[derive(Clone, Copy)]
pub(crate) struct Block<'a, 'b> {
    pub model: &'a Architecture,
    pub builder: &'b LayerBuilder,
    pub index: usize,
}

impl<'a, 'b> Block<'a, 'b> {
    fn config(self) -> &'a Config {
        &self.model.config
    }

    fn path(self, module: &str) -> String {
        format!("model.layers.{}.{module}", self.index)
    }

    pub fn final_norm(self, x: Expr<'b>) -> Expr<'b> {
        let config = self.config();
        let normed = self.norm(x, config.final_norm().into(), config.width);
        config.features.logit_divisor.map_or(normed, |divisor| normed.scale(divisor.recip()))
    }

    /// Adds a block's result to the residual stream. `norm` is its own, if the family has such.
    fn residual(self, x: Expr<'b>, mut result: Expr<'b>, norm: &str) -> Expr<'b> {
        let config = self.config();
        if config.features.output_norms {
            result = self.layer_norm(result, norm, config.width);
        }
        x + config.features.residual_scale.map_or(result, |scale| result.scale(scale))
    }

    fn norm(self, x: Expr<'b>, name: String, size: usize) -> Expr<'b> {
        let gain = match self.config().features.gains_from_one {
            true => self.vector(name, &Rows::all(size), Init::Constant(0.0)) + self.ones(size),
            false => self.vector(name, &Rows::all(size), Init::Constant(1.0)),
        };
        x.rms_norm(gain, self.config().epsilon)
    }

    fn layer_norm(self, x: Expr<'b>, module: &str, size: usize) -> Expr<'b> {
        self.norm(x, self.path(module) + ".weight", size)
    }

    /// A constant, which no file holds.
    fn ones(self, size: usize) -> Expr<'b> {
        self.builder.declare(format!("ones.{size}"), Type::Vector(size), Init::Constant(1.0), false)
    }

    fn vector(self, tensor: String, rows: &Rows, init: Init) -> Expr<'b> {
        let ty = Type::Vector(rows.count());
        self.builder.stored(rows.of_tensor(tensor, &[]), ty, init, self.model.lora.is_none())
    }

    /// `axes` are the tensor's after its first.
    fn matrix(self, tensor: String, rows: &Rows, axes: &[usize], init: Init) -> Expr<'b> {
        let ty = Type::Matrix(rows.count(), axes.iter().product());
        self.builder.stored(rows.of_tensor(tensor, axes), ty, init, self.model.lora.is_none())
    }
}
