//! The attention block.

use anetrain_ir::{Expr, Heads, Rotation};

use super::Block;
use super::linears::Projection;
use crate::custom::Source;
use crate::stored::Rows;
use crate::{Attention, Site};

/// The projections of attention's input.
struct Projected<'b> {
    queries: Expr<'b>,
    gate: Option<Expr<'b>>,
    /// `None` in a layer that reads those of another.
    keys_and_values: Option<[Expr<'b>; 2]>,
}

impl<'b> Block<'_, 'b> {
    /// The next hidden state, and then the keys and values if a later layer reads them.
    pub fn attention(self, x: Expr<'b>, attention: &Attention) -> Vec<Expr<'b>> {
        let (config, heads) = (self.config(), attention.heads);
        let (features, names) = (config.features, &config.family.names);
        let normed =
            self.at_site(self.layer_norm(x, names.mixer_norm, config.width), Site::AttentionInput);
        let Projected { queries, gate, keys_and_values } = self.project_heads(normed, attention);
        let head_norm = |x, which: usize| match features.head_norms {
            true => {
                self.layer_norm(x, &format!("self_attn.{}", names.head_norms[which]), heads.size)
            }
            false => x,
        };
        let (queries, keys) =
            (head_norm(queries, 0), keys_and_values.map(|[k, _]| head_norm(k, 1)));

        let rotation =
            attention.rope.as_ref().map(|rope| rope.rotation(heads.size, config.longest));
        let queries = self.scaled_queries(queries, attention, rotation.clone());
        let [keys, values] = match (keys, keys_and_values) {
            (Some(keys), Some([_, values])) => [
                rotation.map_or(keys, |rotation| keys.rope(&rotation)),
                if features.value_norm {
                    values.rms_norm(self.ones(heads.size), config.epsilon)
                } else {
                    values
                },
            ],
            _ => [1, 2].map(|output| {
                let layer = attention.shares_with.expect("it has no keys of its own");
                self.builder.skip(Source::Mixer { layer, output }, heads.key_value * heads.size)
            }),
        };
        let attended = queries.attention(keys, values, heads);
        let attended =
            self.at_site(gate.map_or(attended, |gate| attended.glu(gate)), Site::AttentionOutput);
        let module = format!("self_attn.{}", names.attention_output);
        let result = self
            .linear(attended, Projection::to_residual(&module, config.width, features.output_bias));
        let mut outputs = vec![self.residual(x, result, "post_attention_layernorm")];
        if config.attentions().any(|later| later.shares_with == Some(self.index)) {
            outputs.extend([keys, values]);
        }
        outputs
    }

    fn project_heads(self, x: Expr<'b>, attention: &Attention) -> Projected<'b> {
        let Heads { query, key_value, size, .. } = attention.heads;
        let (features, narrow) = (self.config().features, key_value * size);
        let bias = features.qkv_bias;
        if features.fused_qkv {
            let parts = Rows::cut([("q", query * size), ("k", narrow), ("v", narrow)], 1);
            let [queries, k, v] =
                self.project(x, Projection::cut("self_attn.qkv_proj", parts, bias));
            return Projected { queries, gate: None, keys_and_values: Some([k, v]) };
        }
        let (queries, gate) = if features.output_gate {
            let parts = Rows::cut([("q", size), ("gate", size)], query);
            let [queries, gate] = self.project(x, Projection::cut("self_attn.q_proj", parts, bias));
            (queries, Some(gate))
        } else {
            (self.linear(x, Projection::whole("self_attn.q_proj", query * size, bias)), None)
        };
        let own = || {
            ["self_attn.k_proj", "self_attn.v_proj"]
                .map(|it| self.linear(x, Projection::whole(it, narrow, bias)))
        };
        Projected { queries, gate, keys_and_values: attention.shares_with.is_none().then(own) }
    }

    /// Turns the queries, and gives them any scale of the scores' own. RoPE's gain takes that for free.
    fn scaled_queries(
        self,
        queries: Expr<'b>,
        attention: &Attention,
        rotation: Option<Rotation>,
    ) -> Expr<'b> {
        let (size, rope) = (attention.heads.size, attention.rope.as_ref());
        let scale =
            self.config().features.score_scale.map_or(1.0, |scale| scale * (size as f32).sqrt());
        let (far_gain, turns_all) = (
            rope.and_then(|it| it.far_queries),
            rotation.as_ref().is_some_and(|it| 2 * it.pairs() == size),
        );
        let queries = if scale == 1.0 || turns_all { queries } else { queries.scale(scale) };
        let Some(rotation) = rotation else { return queries };
        let gain = rotation.gain * if turns_all { scale } else { 1.0 };
        queries.rope(&Rotation { gain, far_gain, ..rotation })
    }
}
