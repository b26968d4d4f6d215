//! How well each op is known to work on the hardware.

/// The strength of an op's public record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Grade {
    /// It is part of a trainer that ran on every chip from M1 to M5.
    A,
    /// It was checked against a reference on an M3 Pro or an M4.
    B,
    /// The compiler refuses it.
    Refused,
}

/// The grade of an op, if it has a record.
pub fn grade(op: &str) -> Option<Grade> {
    const REFUSED_FAMILIES: [&str; 3] = ["gather", "scatter", "random_"];
    Some(match op {
        "const" | "add" | "sub" | "mul" | "pow" | "sigmoid" | "softmax" | "reduce_sum"
        | "matmul" | "conv" | "reshape" | "transpose" | "slice_by_size" | "concat" => Grade::A,

        "real_div" | "maximum" | "minimum" | "exp" | "exp2" | "sqrt" | "square" | "abs"
        | "tanh" | "erf" | "relu" | "silu" | "sign" | "floor" | "ceil" | "round" | "rsqrt"
        | "log" | "inverse" | "gelu" | "clip" | "sin" | "cos" | "equal" | "not_equal" | "less"
        | "less_equal" | "greater" | "greater_equal" | "select" | "cast" | "identity" => Grade::B,
        "reduce_mean" | "reduce_max" | "reduce_min" | "reduce_sum_square" | "reduce_l2_norm"
        | "reduce_log_sum_exp" | "tile" | "split" | "stack" | "expand_dims" | "squeeze"
        | "reverse" | "slice_by_index" | "linear" | "layer_norm" | "quantize" | "dequantize" => {
            Grade::B
        }
        "scaled_dot_product_attention"
        | "constexpr_affine_dequantize"
        | "constexpr_blockwise_shift_scale"
        | "constexpr_lut_to_dense"
        | "constexpr_sparse_to_dense" => Grade::B,

        "one_hot"
        | "topk"
        | "reduce_argmax"
        | "reduce_argmin"
        | "reduce_prod"
        | "cumsum"
        | "band_part"
        | "mod"
        | "logical_or"
        | "logical_xor"
        | "tan"
        | "shape"
        | "rnn"
        | "gru"
        | "lstm"
        | "read_state"
        | "write_state"
        | "coreml_update_state" => Grade::Refused,
        _ if REFUSED_FAMILIES.iter().any(|family| op.starts_with(family)) => Grade::Refused,
        _ => return None,
    })
}
