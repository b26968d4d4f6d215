//! Elementwise ops, reductions and norms.

use super::call::marked;
use super::{Call, Result, Typed};
use crate::graph::{Binary, Op, Reduction, Unary};
use crate::{DType, Type};

impl Call<'_> {
    pub(super) fn unary(&mut self, function: Unary) -> Result<Typed> {
        let (x, ty) = self.floats("x")?;
        Ok((Op::Unary { function, x }, ty.clone()))
    }

    pub(super) fn with_epsilon(&mut self, function: fn(f32) -> Unary) -> Result<Typed> {
        let epsilon = self.float("epsilon")?;
        self.unary(function(epsilon))
    }

    pub(super) fn leaky_relu(&mut self) -> Result<Typed> {
        let alpha = self.float("alpha")?;
        self.unary(Unary::LeakyRelu { alpha })
    }

    pub(super) fn l2_norm(&mut self) -> Result<Typed> {
        let (x, ty) = self.floats("x")?;
        self.require(ty.rank() >= 3, "x", || format!("needs a rank of at least 3, but is {ty}"))?;
        Ok((Op::L2Norm { x, epsilon: self.float("epsilon")? }, ty.clone()))
    }

    pub(super) fn clip(&mut self) -> Result<Typed> {
        let (low, high) = (self.float("alpha")?, self.float("beta")?);
        self.require(low <= high, "alpha", || format!("is {low}, above `beta`, {high}"))?;
        self.unary(Unary::Clip { low, high })
    }

    pub(super) fn gelu(&mut self) -> Result<Typed> {
        let modes = [
            (Unary::Gelu, "EXACT"),
            (Unary::GeluTanh, "TANH_APPROXIMATION"),
            (Unary::GeluSigmoid, "SIGMOID_APPROXIMATION"),
        ];
        let function = self.choice("mode", &modes)?;
        self.unary(function)
    }

    pub(super) fn binary(&mut self, function: Binary) -> Result<Typed> {
        use Binary::{Equal, Greater, GreaterEqual, Less, LessEqual, NotEqual};
        let (x, left) = self.floats("x")?;
        let (y, right) = self.tensor_of("y", left.dtype)?;
        let shape = self.broadcast("y", &right.shape, &left.shape)?;
        let dtype = match function {
            Equal | NotEqual | Less | LessEqual | Greater | GreaterEqual => DType::Bool,
            _ => left.dtype,
        };
        Ok((Op::Binary { function, x, y }, Type::new(dtype, shape)))
    }

    pub(super) fn select(&mut self) -> Result<Typed> {
        let (cond, condition) = self.tensor_of("cond", DType::Bool)?;
        let (a, left) = self.tensor("a")?;
        let (b, right) = self.tensor_of("b", left.dtype)?;
        let shape = self.broadcast("b", &right.shape, &left.shape)?;
        let shape = self.broadcast("cond", &condition.shape, &shape)?;
        Ok((Op::Select { cond, a, b }, Type::new(left.dtype, shape)))
    }

    pub(super) fn cast(&mut self) -> Result<Typed> {
        use DType::{Bool, Fp16, Fp32, Int8, Int16, Int32, Uint8};
        let (x, ty) = self.tensor("x")?;
        let targets = [Fp16, Fp32, Bool, Int8, Uint8, Int16, Int32];
        let dtype = self.choice("dtype", &targets.map(|dtype| (dtype, dtype.into())))?;
        Ok((Op::Cast { x }, Type::new(dtype, ty.shape.clone())))
    }

    pub(super) fn reduce(&mut self, function: Reduction) -> Result<Typed> {
        let (x, ty) = self.floats("x")?;
        let reduced = self.marks("axes", ty.rank())?;
        let keep_dims = self.flag("keep_dims")?;
        let size = |(&size, &gone)| if gone { keep_dims.then_some(1) } else { Some(size) };
        let shape: Vec<_> = ty.shape.iter().zip(&reduced).filter_map(size).collect();
        Ok((Op::Reduce { function, x, reduced }, Type::new(ty.dtype, shape)))
    }

    pub(super) fn softmax(&mut self) -> Result<Typed> {
        let (x, ty) = self.floats("x")?;
        Ok((Op::Softmax { x, axis: self.axis("axis", ty.rank())? }, ty.clone()))
    }

    pub(super) fn layer_norm(&mut self) -> Result<Typed> {
        let (x, ty) = self.floats("x")?;
        let reduced = self.marks("axes", ty.rank())?;
        let learned = Type::new(ty.dtype, marked(&ty.shape, &reduced, true));
        let gamma = self.optional_exactly("gamma", &learned)?;
        let beta = self.optional_exactly("beta", &learned)?;
        let epsilon = self.float("epsilon")?;
        Ok((Op::LayerNorm { x, reduced, gamma, beta, epsilon }, ty.clone()))
    }
}
