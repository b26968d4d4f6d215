//! The blocks that stand in for attention, and carry a state of a fixed size.

use anetrain_ir::{DeltaHeads, Expr, Fused};

use super::Block;
use super::linears::Projection;
use crate::Init;
use crate::stored::Rows;

/// Added to the squared length of a query or key of the delta rule.
const LENGTH_EPSILON: f32 = 1e-6;

impl<'b> Block<'_, 'b> {
    pub fn short_conv(self, x: Expr<'b>, taps: usize, bias: bool) -> Expr<'b> {
        let (config, width) = (self.config(), self.config().width);
        let normed = self.layer_norm(x, config.family.names.mixer_norm, width);
        let parts = Rows::cut([("input_gate", width), ("output_gate", width), ("x", width)], 1);
        let [before, after, input] =
            self.project(normed, Projection::cut("conv.in_proj", parts, bias));
        let mut mixed = self.convolve(before * input, "conv.conv", &Rows::all(width), taps);
        if bias {
            mixed = mixed.add_bias(self.vector(
                self.path("conv.conv.bias"),
                &Rows::all(width),
                Init::Constant(0.0),
            ));
        }
        x + self.linear(after * mixed, Projection::to_residual("conv.out_proj", width, bias))
    }

    pub fn delta_net(self, x: Expr<'b>, heads: DeltaHeads, taps: usize) -> Expr<'b> {
        let (config, [keys, _, values, ..]) = (self.config(), heads.widths());
        let normed = self.layer_norm(x, config.family.names.mixer_norm, config.width);
        let parts = Rows::cut([("q", keys), ("k", keys), ("v", values)], 1);
        let projected =
            self.project(normed, Projection::cut("linear_attn.in_proj_qkv", parts.clone(), false));
        let [gate, strength, step] =
            [("z", values), ("b", heads.value), ("a", heads.value)].map(|(name, rows)| {
                self.linear(
                    normed,
                    Projection::whole(&format!("linear_attn.in_proj_{name}"), rows, false),
                )
            });
        let convolved = [0, 1, 2]
            .map(|at| self.convolve(projected[at], "linear_attn.conv1d", &parts[at], taps));
        let [q, k, v] = convolved.map(|x| Expr::fused(Fused::Silu, [x]));
        let epsilon = LENGTH_EPSILON / heads.key_size as f32;
        let [q, k] = [q, k].map(|x| x.rms_norm(self.ones(heads.key_size), epsilon));

        let vector = |name: &str, size, value| {
            self.vector(
                self.path(&format!("linear_attn.{name}")),
                &Rows::all(size),
                Init::Constant(value),
            )
        };
        // A random start remembers about twenty tokens.
        let log_rate = step.scale(0.0).add_bias(vector("A_log", heads.value, 0.0));
        let step = step.add_bias(vector("dt_bias", heads.value, -3.0));
        let recalled = Expr::delta_rule([q, k, v, step, log_rate, strength], heads);
        let recalled =
            recalled.rms_norm(vector("norm.weight", heads.value_size, 1.0), config.epsilon);
        x + self.linear(
            gate.swiglu(recalled),
            Projection::to_residual("linear_attn.out_proj", config.width, false),
        )
    }

    fn convolve(self, x: Expr<'b>, module: &str, rows: &Rows, taps: usize) -> Expr<'b> {
        let init = Init::Random((3.0 * taps as f32).sqrt().recip());
        x.conv(self.matrix(self.path(module) + ".weight", rows, &[1, taps], init))
    }
}
