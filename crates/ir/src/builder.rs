//! Writes a layer the way that one would in PyTorch.

use std::cell::RefCell;
use std::ops::{Add, Mul};

use crate::{DeltaHeads, Error, Function, Fused, Heads, Op, Result, Rotation, Type, Value};

/// Collects the nodes of one function.
///
/// An ill-typed op does not fail on the spot, so that formulas stay readable. The first such
/// error is kept, and [`Builder::finish`] returns it.
#[derive(Debug)]
pub struct Builder {
    name: String,
    state: RefCell<State>,
}

#[derive(Debug, Default)]
struct State {
    /// By handle. Inputs may be declared between nodes, so values are numbered only at the end.
    definitions: Vec<Definition>,
    error: Option<Error>,
}

#[derive(Debug)]
struct Definition {
    ty: Type,
    /// The op, on inputs numbered from 0, and the handles that those stand for. An input has none.
    op: Option<(Op, Vec<usize>)>,
}

/// A value under construction. It is cheap to copy, and `+` and `*` work elementwise.
#[derive(Clone, Copy, Debug)]
pub struct Expr<'b> {
    builder: &'b Builder,
    handle: usize,
}

impl Builder {
    /// Starts an empty function.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), state: RefCell::default() }
    }

    /// Declares the next input.
    pub fn input(&self, ty: Type) -> Expr<'_> {
        self.define(Definition { ty, op: None })
    }

    /// The input that was declared as the matrix or vector with this index.
    ///
    /// # Panics
    /// If there are not that many.
    pub fn weight(&self, index: usize) -> Expr<'_> {
        let state = self.state.borrow();
        let inputs = state.definitions.iter().enumerate().filter(|(_, it)| it.op.is_none());
        let mut weights = inputs.filter(|(_, input)| !input.ty.is_activation());
        Expr { builder: self, handle: weights.nth(index).expect("a declared weight").0 }
    }

    /// The function that returns `output`, or the first error met in building it.
    pub fn finish(&self, output: Expr<'_>) -> Result<Function> {
        self.finish_all(&[output])
    }

    /// Likewise for several outputs.
    pub fn finish_all(&self, outputs: &[Expr<'_>]) -> Result<Function> {
        outputs.iter().for_each(|&output| _ = self.check_owner(output));
        let mut state = self.state.borrow_mut();
        if let Some(error) = state.error.take() {
            return Err(error);
        }
        let inputs = state.definitions.iter().filter(|definition| definition.op.is_none());
        let types: Vec<Type> = inputs.map(|definition| definition.ty).collect();
        let mut function = Function::new(&self.name, &types);
        let mut unclaimed = function.inputs().to_vec().into_iter();
        let mut values: Vec<Value> = Vec::new();
        for definition in &state.definitions {
            values.push(match &definition.op {
                None => unclaimed.next().expect("one value for each input"),
                Some((op, handles)) => {
                    function.push(op.map_operands(|operand| values[handles[operand.index()]]))?[0]
                }
            });
        }
        let outputs: Vec<Value> = outputs.iter().map(|output| values[output.handle]).collect();
        Ok(function.extract(&self.name, function.inputs(), &outputs))
    }

    fn check_owner(&self, tensor: Expr<'_>) -> bool {
        let owned = std::ptr::eq(tensor.builder, self);
        if !owned {
            let (own, other) = (&self.name, &tensor.builder.name);
            self.fail(Error::Invalid(format!("{own} uses a tensor of {other}")));
        }
        owned
    }

    fn fail(&self, error: Error) {
        self.state.borrow_mut().error.get_or_insert(error);
    }

    fn define(&self, definition: Definition) -> Expr<'_> {
        let definitions = &mut self.state.borrow_mut().definitions;
        definitions.push(definition);
        Expr { builder: self, handle: definitions.len() - 1 }
    }
}

impl Expr<'_> {
    /// Appends `op` on `operands`. After an error, the first operand stands in for the result.
    pub fn apply<const N: usize>(operands: [Self; N], op: impl FnOnce([Value; N]) -> Op) -> Self {
        let builder = operands[0].builder;
        if !operands.iter().all(|&operand| builder.check_owner(operand)) {
            return operands[0];
        }
        let mut alone = Function::new(&builder.name, &operands.map(Self::ty));
        let op = op(std::array::from_fn(|i| alone.inputs()[i]));
        match alone.push(op.clone()) {
            Ok(results) => {
                let handles = operands.iter().map(|operand| operand.handle).collect();
                builder.define(Definition { ty: alone.ty(results[0]), op: Some((op, handles)) })
            }
            Err(error) => {
                builder.fail(error);
                operands[0]
            }
        }
    }

    /// The tensor's shape.
    pub fn ty(self) -> Type {
        self.builder.state.borrow().definitions[self.handle].ty
    }

    /// See [`Op::Scale`].
    pub fn scale(self, factor: f32) -> Self {
        Self::apply([self], |[x]| Op::Scale { x, factor })
    }

    /// See [`Op::ScaleBy`].
    pub fn scale_by(self, factor: Self) -> Self {
        Self::apply([self, factor], |[x, factor]| Op::ScaleBy { x, factor })
    }

    /// See [`Op::Conv`].
    pub fn conv(self, weight: Self) -> Self {
        Self::apply([self, weight], |[x, weight]| Op::Conv { x, weight, reversed: false })
    }

    /// See [`Op::DeltaRule`].
    pub fn delta_rule(operands: [Self; 6], heads: DeltaHeads) -> Self {
        Self::apply(operands, |operands| Op::DeltaRule { operands, heads })
    }

    /// See [`Op::AddBias`].
    pub fn add_bias(self, bias: Self) -> Self {
        Self::apply([self, bias], |[x, bias]| Op::AddBias { x, bias })
    }

    /// See [`Op::linear`].
    pub fn linear(self, weight: Self) -> Self {
        Self::apply([self, weight], |[x, w]| Op::linear(x, w))
    }

    /// See [`Op::MatMul`].
    pub fn matmul(self, other: Self) -> Self {
        Self::apply([self, other], |[a, b]| Op::matmul(a, b, [false; 2]))
    }

    /// See [`Op::RmsNorm`].
    pub fn rms_norm(self, gain: Self, epsilon: f32) -> Self {
        Self::apply([self, gain], |[x, gain]| Op::RmsNorm { x, gain, epsilon })
    }

    /// See [`Op::Rope`].
    pub fn rope(self, rotation: &Rotation) -> Self {
        Self::apply([self], |[x]| Op::Rope { x, rotation: rotation.clone(), inverse: false })
    }

    /// See [`Op::Attention`]. This tensor holds the queries.
    pub fn attention(self, keys: Self, values: Self, heads: Heads) -> Self {
        Self::apply([self, keys, values], |[q, k, v]| Op::Attention { q, k, v, heads })
    }

    /// See [`Op::Glu`].
    pub fn glu(self, gate: Self) -> Self {
        Self::apply([self, gate], |[x, gate]| Op::Glu { x, gate })
    }

    /// See [`Fused::SwiGlu`]. This tensor is the gate.
    pub fn swiglu(self, up: Self) -> Self {
        Self::fused(Fused::SwiGlu, [self, up])
    }

    /// A fused op on these operands.
    pub fn fused<const N: usize>(kind: Fused, operands: [Self; N]) -> Self {
        Self::apply(operands, |operands| Op::Fused { kind, operands: operands.into() })
    }

    /// See [`Op::FakeQuant`].
    pub fn fake_quant(self, scale: Self) -> Self {
        Self::apply([self, scale], |[x, scale]| Op::FakeQuant { x, scale })
    }
}

impl Add for Expr<'_> {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self::apply([self, other], |[a, b]| Op::Add(a, b))
    }
}

impl Mul for Expr<'_> {
    type Output = Self;

    fn mul(self, other: Self) -> Self {
        Self::apply([self, other], |[a, b]| Op::Mul(a, b))
    }
}
