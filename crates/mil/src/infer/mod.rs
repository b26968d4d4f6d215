//! Each op's signature: which arguments it takes, and what it gives.

mod arithmetic;
mod call;
mod layout;
mod products;
mod quantized;

pub(crate) use call::{Binding, Call};

use crate::graph::{Binary, Op, Reduction, Unary};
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
            "abs" => self.unary(Unary::Abs),
            "ceil" => self.unary(Unary::Ceil),
            "cos" => self.unary(Unary::Cos),
            "erf" => self.unary(Unary::Erf),
            "exp" => self.unary(Unary::Exp),
            "exp2" => self.unary(Unary::Exp2),
            "floor" => self.unary(Unary::Floor),
            "relu" => self.unary(Unary::Relu),
            "round" => self.unary(Unary::Round),
            "sigmoid" => self.unary(Unary::Sigmoid),
            "sign" => self.unary(Unary::Sign),
            "silu" => self.unary(Unary::Silu),
            "sin" => self.unary(Unary::Sin),
            "sqrt" => self.unary(Unary::Sqrt),
            "square" => self.unary(Unary::Square),
            "tanh" => self.unary(Unary::Tanh),
            "inverse" => self.with_epsilon(|epsilon| Unary::Inverse { epsilon }),
            "log" => self.with_epsilon(|epsilon| Unary::Log { epsilon }),
            "rsqrt" => self.with_epsilon(|epsilon| Unary::Rsqrt { epsilon }),
            "clip" => self.clip(),
            "gelu" => self.gelu(),
            "add" => self.binary(Binary::Add),
            "sub" => self.binary(Binary::Sub),
            "mul" => self.binary(Binary::Mul),
            "real_div" => self.binary(Binary::RealDiv),
            "pow" => self.binary(Binary::Pow),
            "maximum" => self.binary(Binary::Maximum),
            "minimum" => self.binary(Binary::Minimum),
            "equal" => self.compare(Binary::Equal),
            "not_equal" => self.compare(Binary::NotEqual),
            "less" => self.compare(Binary::Less),
            "less_equal" => self.compare(Binary::LessEqual),
            "greater" => self.compare(Binary::Greater),
            "greater_equal" => self.compare(Binary::GreaterEqual),
            "select" => self.select(),
            "cast" => self.cast(),
            "reduce_sum" => self.reduce(Reduction::Sum),
            "reduce_mean" => self.reduce(Reduction::Mean),
            "reduce_max" => self.reduce(Reduction::Max),
            "reduce_min" => self.reduce(Reduction::Min),
            "reduce_sum_square" => self.reduce(Reduction::SumSquare),
            "reduce_l2_norm" => self.reduce(Reduction::L2Norm),
            "reduce_log_sum_exp" => self.reduce(Reduction::LogSumExp),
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
            op => Err(Diagnostic::error(&UNKNOWN_OP, self.op.span, format!("unknown op `{op}`"))),
        }
    }
}

/// Whether the compiler is reported to refuse an op of MIL that has no signature here (R24).
fn is_known_to_be_refused(op: &str) -> bool {
    const FAMILIES: [&str; 3] = ["gather", "scatter", "random_"];
    const OPS: [&str; 18] = [
        "one_hot",
        "topk",
        "reduce_argmax",
        "reduce_argmin",
        "reduce_prod",
        "cumsum",
        "band_part",
        "mod",
        "logical_or",
        "logical_xor",
        "tan",
        "shape",
        "rnn",
        "gru",
        "lstm",
        "read_state",
        "write_state",
        "coreml_update_state",
    ];
    OPS.contains(&op) || FAMILIES.iter().any(|family| op.starts_with(family))
}
