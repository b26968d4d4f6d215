//! The two halves of a decoder layer, as every family computes them.

use anetrain_ir::{Expr, Type};

use crate::{Architecture, Init, LayerBuilder, Linear, Lora, Site};

/// Writes layer `index` of a model.
#[derive(Clone, Copy)]
pub(crate) struct Block<'a, 'b> {
    pub model: &'a Architecture,
    pub builder: &'b LayerBuilder,
    pub index: usize,
}

impl<'b> Block<'_, 'b> {
    pub fn attention(self, x: Expr<'b>) -> Expr<'b> {
        let config = &self.model.config;
        let rotation = config.rope.rotation(config.heads.size);
        let normed = self.layer_norm(x, "input_layernorm", config.width);
        let [mut q, mut k, v] = self.project(normed, Site::AttentionInput);
        if config.features.head_norms {
            q = self.layer_norm(q, "self_attn.q_norm", config.heads.size);
            k = self.layer_norm(k, "self_attn.k_norm", config.heads.size);
        }
        let heads = q.rope(&rotation).attention(k.rope(&rotation), v, config.heads);
        let [output] = self.project(heads, Site::AttentionOutput);
        x + output
    }

    pub fn ffn(self, x: Expr<'b>) -> Expr<'b> {
        let normed = self.layer_norm(x, "post_attention_layernorm", self.model.config.width);
        let [gate, up] = self.project(normed, Site::FfnInput);
        let [down] = self.project(gate.swiglu(up), Site::FfnHidden);
        x + down
    }

    pub fn norm(self, x: Expr<'b>, gain: String, size: usize) -> Expr<'b> {
        let gain = self.base_parameter(gain, Type::Vector(size), Init::Constant(1.0));
        x.rms_norm(gain, self.model.config.epsilon)
    }

    fn layer_norm(self, x: Expr<'b>, module: &str, size: usize) -> Expr<'b> {
        self.norm(x, format!("model.layers.{}.{module}.weight", self.index), size)
    }

    /// Applies each linear that reads a site.
    fn project<const N: usize>(self, x: Expr<'b>, site: Site) -> [Expr<'b>; N] {
        let rounded = self.rounded(x, site.input_scale(self.index));
        let (input, int8) = (rounded.unwrap_or(x), rounded.is_some());
        std::array::from_fn(|i| self.linear(input, site.linears()[i], int8))
    }

    fn linear(self, x: Expr<'b>, linear: Linear, int8: bool) -> Expr<'b> {
        let config = &self.model.config;
        let (rows, columns) = config.shape(linear);
        // The projections that write to the residual stream start smaller, so that its variance
        // does not grow with depth.
        let writes_residual = matches!(linear, Linear::Output | Linear::Down);
        let shrink = if writes_residual { (2.0 * config.layers as f32).sqrt() } else { 1.0 };
        let init = Init::Random(config.deviation / shrink);
        let weight =
            self.base_parameter(linear.weight(self.index), Type::Matrix(rows, columns), init);
        let y = match self.adapter(linear) {
            // Deployment rounds the merged weight, so training must too.
            adapter if int8 => {
                let merged =
                    adapter.map_or(weight, |(a, b, scaling)| weight + b.scale(scaling).matmul(a));
                x.linear(self.rounded(merged, linear.weight_scale(self.index)).unwrap_or(merged))
            }
            Some((a, b, scaling)) => x.linear(weight) + x.linear(a).scale(scaling).linear(b),
            None => x.linear(weight),
        };
        if !config.has_bias(linear) {
            return y;
        }
        let bias = linear.path(self.index) + ".bias";
        y.add_bias(self.base_parameter(bias, Type::Vector(rows), Init::Constant(0.0)))
    }

    /// A, B and the factor on their product, if the linear is a target.
    fn adapter(self, linear: Linear) -> Option<(Expr<'b>, Expr<'b>, f32)> {
        let lora = self.model.lora.as_ref().filter(|lora| lora.targets.contains(&linear))?;
        let (rows, columns) = self.model.config.shape(linear);
        let [a, b] = Lora::factors(linear, self.index);
        // PEFT draws A uniformly within 1 / sqrt(columns), which has this deviation.
        let init = Init::Random((3.0 * columns as f32).sqrt().recip());
        let a = self.builder.declare(a, Type::Matrix(lora.rank, columns), init, true);
        let b = self.builder.declare(b, Type::Matrix(rows, lora.rank), Init::Constant(0.0), true);
        Some((a, b, lora.scaling()))
    }

    /// `x` on the int8 grid, if the model has a scale of this name.
    fn rounded(self, x: Expr<'b>, scale: String) -> Option<Expr<'b>> {
        let &value = self.model.int8.as_ref()?.0.get(&scale)?;
        let scale = self.builder.declare(scale, Type::Vector(1), Init::Constant(value), false);
        Some(x.fake_quant(scale))
    }

    fn base_parameter(self, name: String, ty: Type, init: Init) -> Expr<'b> {
        self.builder.declare(name, ty, init, self.model.lora.is_none())
    }
}
