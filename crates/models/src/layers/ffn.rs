//! The feed-forward block, and the block in which a layer reads an embedding of its own.

use anetrain_ir::{Expr, Fused, Param, Type};

use super::Block;
use super::linears::Projection;
use crate::custom::{Declared, Source};
use crate::stored::{Part, Place, Rows};
use crate::{Init, Site};

impl<'b> Block<'_, 'b> {
    pub fn ffn(self, x: Expr<'b>, hidden: usize) -> Expr<'b> {
        let config = self.config();
        let (names, bias) = (&config.family.names, config.features.ffn_bias);
        let [gate, up, down] = names.ffn_linears.map(|linear| format!("{}.{linear}", names.ffn));
        let normed = self.at_site(self.layer_norm(x, names.ffn_norm, config.width), Site::FfnInput);
        let operands = if gate == up {
            let parts = Rows::cut([("gate", hidden), ("up", hidden)], 1);
            self.project(normed, Projection::cut(&gate, parts, bias))
        } else {
            [gate, up].map(|module| self.linear(normed, Projection::whole(&module, hidden, bias)))
        };
        let gated = self.at_site(self.gated(operands), Site::FfnHidden);
        let result = self.linear(gated, Projection::to_residual(&down, config.width, bias));
        self.residual(x, result, "post_feedforward_layernorm")
    }

    fn gated(self, gate_and_up: [Expr<'b>; 2]) -> Expr<'b> {
        Expr::fused(
            if self.config().features.gelu { Fused::GeGlu } else { Fused::SwiGlu },
            gate_and_up,
        )
    }

    /// The hidden state gates the sum of a row of the layer's own table and a projection of the embedding.
    pub fn layer_embedding(self, x: Expr<'b>, size: usize) -> Expr<'b> {
        let (config, init) = (self.config(), Init::Random(self.config().deviation));
        // One tensor holds the projections of all layers, and one their tables side by side.
        let all = config.layers * size;
        let part = Part { period: all, taken: self.index * size..(self.index + 1) * size };
        let rows = Rows { word: self.index.to_string(), part: part.clone(), of: all };
        let projection = self.matrix(
            "model.per_layer_model_projection.weight".into(),
            &rows,
            &[config.width],
            init,
        );
        let tensor = "model.embed_tokens_per_layer.weight".to_owned();
        let ty = Type::Matrix(config.vocabulary, size);
        let param = Param::new(format!("{tensor}:{}", self.index), ty, self.model.lora.is_none());
        let place = Some(Place { tensor, shape: vec![config.vocabulary, all], part });

        // The projection's scale undoes the embedding's.
        let projected = self.builder.skip(Source::Embedding, config.width).linear(projection);
        let projected = self.norm(projected, "model.per_layer_projection_norm.weight".into(), size);
        let looked_up = self.builder.skip(Source::Table(Declared { param, init, place }), size);
        let input = (projected + looked_up.scale((size as f32).sqrt())).scale(0.5f32.sqrt());
        let gate = self.linear(x, Projection::whole("per_layer_input_gate", size, false));
        let projection = Projection::to_residual("per_layer_projection", config.width, false);
        self.residual(
            x,
            self.linear(self.gated([gate, input]), projection),
            "post_per_layer_input_norm",
        )
    }

    /// The number is a buffer in `transformers`, so it never trains.
    pub fn layer_scalar(self, x: Expr<'b>) -> Expr<'b> {
        let place = Rows::all(1).of_tensor(self.path("layer_scalar"), &[]);
        x.scale_by(self.builder.stored(place, Type::Vector(1), Init::Constant(1.0), false))
    }
}
