//! Fused ops. Each is defined by one formula in other ops, its decomposition.
//!
//! Its types, its meaning and its gradient all follow from that formula. A device that has a kernel
//! for a fused op uses it, and any other device runs the decomposition.

use crate::{Builder, Expr, Function, Op, Type, autodiff};

/// Which fused op a node is.
#[derive(Clone, Copy, Debug, PartialEq, strum::IntoStaticStr, strum::VariantNames)]
#[strum(serialize_all = "snake_case")]
#[expect(missing_docs, reason = "the fields are those of the ops that it is made of")]
pub enum Fused {
    /// `silu(gate) · up`.
    #[strum(serialize = "swiglu")]
    SwiGlu,
    /// `gelu(gate) · up`.
    #[strum(serialize = "geglu")]
    GeGlu,
    /// `x · sigmoid(x)`.
    Silu,
    /// GELU in its tanh form, `x/2 · (1 + tanh(√(2/π) · (x + 0.044715 · x³)))`.
    Gelu,
    /// `factor · a · b`, plus a third operand if there is one. Made by [`crate::passes::fuse`].
    Gemm { transpose_a: bool, transpose_b: bool, factor: f32 },
    /// `RmsNormInputGrad`, plus a fourth operand. Made by [`crate::passes::fuse`].
    RmsNormInputGradPlus { epsilon: f32 },
}

/// A function `x · sigmoid(u(x))`, for devices whose kernels serve several of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    /// `u` is `x`.
    Silu,
    /// `u` is `a · x + b · x³`, with the two [`Activation::GELU_TERMS`].
    Gelu,
}

impl Activation {
    /// `(1 + tanh(u)) / 2` is `sigmoid(2u)`, so these are twice those of GELU's tanh form.
    pub const GELU_TERMS: [f32; 2] = [1.595_769, 0.071_354_814];
}

impl Fused {
    /// The activation of the op's first operand, if it is one. A second operand multiplies the result.
    pub fn activation(self) -> Option<Activation> {
        match self {
            Fused::SwiGlu | Fused::Silu => Some(Activation::Silu),
            Fused::GeGlu | Fused::Gelu => Some(Activation::Gelu),
            Fused::Gemm { .. } | Fused::RmsNormInputGradPlus { .. } => None,
        }
    }

    /// The decomposition. `None` if there are too few operands or too many.
    fn formula<'b>(self, operands: &[Expr<'b>]) -> Option<Expr<'b>> {
        Some(match self {
            Fused::SwiGlu => {
                let [gate, up] = operands.try_into().ok()?;
                gate.glu(gate) * up
            }
            Fused::GeGlu => {
                let [gate, up] = operands.try_into().ok()?;
                Fused::Gelu.formula(&[gate])? * up
            }
            Fused::Silu => {
                let [x] = operands.try_into().ok()?;
                x.glu(x)
            }
            Fused::Gelu => {
                let ([x], [linear, cubic]) = (operands.try_into().ok()?, Activation::GELU_TERMS);
                x.glu(x.scale(linear) + (x * x * x).scale(cubic))
            }
            Fused::Gemm { transpose_a, transpose_b, factor } => {
                let (&[a, b], addend) =
                    operands.split_first_chunk().filter(|_| operands.len() <= 3)?;
                let product =
                    Expr::apply([a, b], |[a, b]| Op::MatMul { a, b, transpose_a, transpose_b });
                addend.iter().fold(product.scale(factor), |sum, &term| sum + term)
            }
            Fused::RmsNormInputGradPlus { epsilon } => {
                let [dy, x, gain, addend] = operands.try_into().ok()?;
                let op = |[dy, x, gain]: [_; 3]| Op::RmsNormInputGrad { dy, x, gain, epsilon };
                Expr::apply([dy, x, gain], op) + addend
            }
        })
    }

    fn decomposition(self, operands: &[Type]) -> Option<Function> {
        let builder = Builder::new(<&str>::from(self));
        let operands: Vec<Expr<'_>> = operands.iter().map(|&ty| builder.input(ty)).collect();
        builder.finish(self.formula(&operands)?).ok()
    }
}

impl Function {
    /// What a fused op on this function's values computes, as a function of its operands. `None`
    /// for a primitive, and for operands that the op cannot take.
    pub fn decomposition(&self, op: &Op) -> Option<Function> {
        match op {
            Op::Fused { kind, operands } => kind.decomposition(&self.types_of(operands)),
            Op::FusedGrad { kind, dy, operands } => {
                let forward = kind.decomposition(&self.types_of(operands))?;
                let fits = forward.types_of(forward.outputs()) == [self.ty(*dy)];
                fits.then(|| autodiff::gradient_function(&forward))
            }
            _ => None,
        }
    }
}
