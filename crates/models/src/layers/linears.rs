//! Linear layers, with their adapters and their rounding to int8.

use anetrain_ir::{Expr, Type};

use super::Block;
use crate::custom::Source;
use crate::stored::Rows;
use crate::{Init, Lora, Site};

/// A linear module of a layer, and how its result is cut.
pub(super) struct Projection<'m, const N: usize> {
    /// Its path within the layer, such as `self_attn.q_proj`.
    module: &'m str,
    parts: [Rows; N],
    bias: bool,
    writes_residual: bool,
}

impl<'m> Projection<'m, 1> {
    pub fn whole(module: &'m str, rows: usize, bias: bool) -> Self {
        Self::cut(module, [Rows::all(rows)], bias)
    }

    /// It starts smaller, so that the variance of the residual stream does not grow with depth.
    pub fn to_residual(module: &'m str, width: usize, bias: bool) -> Self {
        Self { writes_residual: true, ..Self::whole(module, width, bias) }
    }
}

impl<'m, const N: usize> Projection<'m, N> {
    pub fn cut(module: &'m str, parts: [Rows; N], bias: bool) -> Self {
        Self { module, parts, bias, writes_residual: false }
    }
}

impl<'b> Block<'_, 'b> {
    /// `x` as the linears of a site read it.
    pub(super) fn at_site(self, x: Expr<'b>, site: Site) -> Expr<'b> {
        self.int8_scale(site.input_scale(self.index)).map_or(x, |scale| x.fake_quant(scale))
    }

    pub(super) fn linear(self, x: Expr<'b>, projection: Projection<'_, 1>) -> Expr<'b> {
        self.project(x, projection)[0]
    }

    pub(super) fn project<const N: usize>(
        self,
        x: Expr<'b>,
        projection: Projection<'_, N>,
    ) -> [Expr<'b>; N] {
        let Projection { module, parts, bias, writes_residual } = projection;
        let (config, path, columns) = (self.config(), self.path(module), x.ty().width());
        let name = module.rsplit('.').next().unwrap_or(module);
        self.builder.note_linear(name);
        let lora = self.model.lora.as_ref().filter(|lora| lora.targets.iter().any(|it| it == name));
        let shrink = if writes_residual { (2.0 * config.layers as f32).sqrt() } else { 1.0 };
        // All parts share A, and what it makes of `x`.
        let mut narrow = None;
        parts.map(|rows| {
            let init = Init::Random(config.deviation / shrink);
            let weight = self.matrix(path.clone() + ".weight", &rows, &[columns], init);
            let adapter =
                lora.map(|lora| (self.factors(lora, &path, &rows, columns), lora.scaling()));
            let y = match (adapter, self.int8_scale(path.clone() + ".weight_scale")) {
                // Deployment rounds the merged weight, so training must too.
                (_, Some(scale)) => {
                    let merge = |([a, b], scaling): ([Expr<'b>; 2], f32)| {
                        weight + b.scale(scaling).matmul(a)
                    };
                    x.linear(adapter.map_or(weight, merge).fake_quant(scale))
                }
                (Some(([a, b], scaling)), None) => {
                    let narrowed = || self.dropped(x).linear(a).scale(scaling);
                    x.linear(weight) + narrow.get_or_insert_with(narrowed).linear(b)
                }
                (None, None) => x.linear(weight),
            };
            if bias {
                y.add_bias(self.vector(path.clone() + ".bias", &rows, Init::Constant(0.0)))
            } else {
                y
            }
        })
    }

    /// `x` as an adapter reads it. As in PEFT, each has a mask of its own.
    fn dropped(self, x: Expr<'b>) -> Expr<'b> {
        let width = x.ty().width();
        if self.model.lora_dropout > 0.0 {
            x * self.builder.skip(Source::Mask { width }, width)
        } else {
            x
        }
    }

    /// An adapter's A, and some rows of its B.
    fn factors(self, lora: &Lora, path: &str, rows: &Rows, columns: usize) -> [Expr<'b>; 2] {
        let ([a, b], rank) = (Lora::factors_of(path), lora.rank);
        // PEFT draws A uniformly within 1 / sqrt(columns), which has this deviation.
        let init = Init::Random((3.0 * columns as f32).sqrt().recip());
        let (a, b) = (Rows::all(rank).of_tensor(a, &[columns]), rows.of_tensor(b, &[rank]));
        [
            self.builder.stored(a, Type::Matrix(rank, columns), init, true),
            self.builder.stored(b, Type::Matrix(rows.count(), rank), Init::Constant(0.0), true),
        ]
    }

    fn int8_scale(self, name: String) -> Option<Expr<'b>> {
        let &value = self.model.int8.as_ref()?.0.get(&name)?;
        Some(self.builder.declare(name, Type::Vector(1), Init::Constant(value), false))
    }
}
