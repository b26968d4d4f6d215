//! Each op's signature: which arguments it takes, and what it gives.

mod arithmetic;
mod call;
mod layout;
mod products;
mod quantized;

pub(crate) use call::{Binding, Call};

use crate::graph::{Op, Unary};
use crate::rules::{R24, UNKNOWN_OP};
use crate::{Diagnostic, Type};

type Result<T> = std::result::Result<T, Diagnostic>;
/// One result: how it is computed, and its type.
type Typed = (Op, Type);

impl Call<'_> {
    fn results(&mut self) -> Result<Vec<Typed>> {
        if self.op.text == "split" { self.split() } else { Ok(vec![self.result()?]) }
    }

    fn result(&mut self) -> Result<Typed> {
        match self.op.text.as_str() {
            "inverse" => self.with_epsilon(|epsilon| Unary::Inverse { epsilon }),
            "log" => self.with_epsilon(|epsilon| Unary::Log { epsilon }),
            "rsqrt" => self.with_epsilon(|epsilon| Unary::Rsqrt { epsilon }),
            "leaky_relu" => self.leaky_relu(),
            "l2_norm" => self.l2_norm(),
            "einsum" => self.einsum(),
            "max_pool" => self.max_pool(),
            "clip" => self.clip(),
            "gelu" => self.gelu(),
            "select" => self.select(),
            "cast" => self.cast(),
            "softmax" => self.softmax(),
            "layer_norm" => self.layer_norm(),
            "matmul" => self.matmul(),
            "linear" => self.linear(),
            "conv" => self.conv(),
            "scaled_dot_product_attention" => self.attention(),
            "identity" => self.identity(),
            "reshape" => self.reshape(),
            "expand_dims" => self.expand_dims(),
            "squeeze" => self.squeeze(),
            "transpose" => self.transpose(),
            "slice_by_size" => self.slice_by_size(),
            "slice_by_index" => self.slice_by_index(),
            "reverse" => self.reverse(),
            "tile" => self.tile(),
            "gather" => self.gather(),
            "concat" => self.concat(),
            "stack" => self.stack(),
            "quantize" => self.quantize(),
            "dequantize" => self.dequantize("input"),
            "constexpr_affine_dequantize" => self.dequantize("quantized_data"),
            "constexpr_blockwise_shift_scale" => self.blockwise_shift_scale(),
            "constexpr_lut_to_dense" => self.lut_to_dense(),
            "constexpr_sparse_to_dense" => self.sparse_to_dense(),
            op if is_known_to_be_refused(op) => {
                Err(Diagnostic::error(&R24, self.op.span, format!("the compiler refuses `{op}`")))
            }
            op => self.named_function(op),
        }
    }

    /// The ops that are named after a variant of `Unary`, `Binary` or `Reduction`.
    fn named_function(&mut self, op: &str) -> Result<Typed> {
        match (op.parse(), op.parse(), op.strip_prefix("reduce_").map(str::parse)) {
            // The approximations are modes of `gelu`, and not ops.
            (Ok(function), _, _) if !op.starts_with("gelu") => self.unary(function),
            (_, Ok(function), _) => self.binary(function),
            (_, _, Some(Ok(function))) => self.reduce(function),
            _ => Err(Diagnostic::error(&UNKNOWN_OP, self.op.span, format!("unknown op `{op}`"))),
        }
    }
}

/// Whether the compiler is reported to refuse an op of MIL that has no signature here (R24).
fn is_known_to_be_refused(op: &str) -> bool {
    match op {
        "one_hot" | "topk" | "reduce_argmax" | "reduce_argmin" | "reduce_prod" | "cumsum"
        | "band_part" | "mod" | "logical_or" | "logical_xor" | "tan" | "shape" => true,
        // These keep state.
        "rnn" | "gru" | "lstm" | "read_state" | "write_state" | "coreml_update_state" => true,
        _ => ["gather", "scatter", "random_"].iter().any(|family| op.starts_with(family)),
    }
}
