//! Writes small programs briefly: a layer declares its parameters where it uses them.

use std::cell::RefCell;

use anetrain_ir::{Builder, Call, Expr, Function, Param, ParamId, Program, Rotation, Type};

/// A function, and the parameters that each of its calls needs.
pub struct Layer {
    /// What the layer computes.
    pub function: Function,
    /// In the order of the function's inputs, after the first.
    pub params: Vec<Param>,
}

/// Declares the parameters of a layer under construction.
pub struct Params<'b> {
    builder: &'b Builder,
    declared: RefCell<Vec<Param>>,
}

impl<'b> Params<'b> {
    fn declare(&self, param: Param) -> Expr<'b> {
        let tensor = self.builder.input(param.ty);
        self.declared.borrow_mut().push(param);
        tensor
    }

    pub(crate) fn matrix(&self, name: &str, rows: usize, columns: usize) -> Expr<'b> {
        self.declare(Param::new(name, Type::Matrix(rows, columns), true))
    }

    /// A trained vector.
    pub fn vector(&self, name: &str, length: usize) -> Expr<'b> {
        self.declare(Param::new(name, Type::Vector(length), true))
    }

    /// The scale of a `FakeQuant`, which never trains.
    pub(crate) fn scale(&self, name: &str) -> Expr<'b> {
        self.declare(Param::new(name, Type::Vector(1), false))
    }

    /// An activation from an earlier layer. It must be declared after every parameter.
    pub(crate) fn skipped(&self, width: usize) -> Expr<'b> {
        self.builder.input(Type::Activation(width))
    }

    pub(crate) fn linear(&self, name: &str, x: Expr<'b>, outputs: usize) -> Expr<'b> {
        x.linear(self.matrix(name, outputs, x.ty().width()))
    }
}

impl Layer {
    /// The layer that `body` makes of a hidden state of this width.
    pub fn new(
        name: &str,
        width: usize,
        body: impl for<'b> FnOnce(Expr<'b>, &Params<'b>) -> Expr<'b>,
    ) -> Self {
        Self::with_outputs(name, width, |x, params| vec![body(x, params)])
    }

    pub(crate) fn with_outputs(
        name: &str,
        width: usize,
        body: impl for<'b> FnOnce(Expr<'b>, &Params<'b>) -> Vec<Expr<'b>>,
    ) -> Self {
        let builder = Builder::new(name);
        let params = Params { builder: &builder, declared: RefCell::default() };
        let outputs = body(builder.input(Type::Activation(width)), &params);
        let function = builder.finish_all(&outputs).expect("a well-typed test layer");
        Self { function, params: params.declared.into_inner() }
    }
}

/// A program that makes `calls`, each a name and an index into `layers`, with fresh parameters.
pub fn assemble(
    vocabulary: usize,
    tied: bool,
    layers: Vec<Layer>,
    calls: impl IntoIterator<Item = (String, usize)>,
) -> Program {
    let first = &layers[0].function;
    let table = Type::Matrix(vocabulary, first.ty(first.inputs()[0]).width());
    let mut params = vec![Param::new("embedding", table, true)];
    let call = |(name, function): (String, usize)| {
        let start = params.len();
        let own = |param: &Param| Param { name: format!("{name}.{}", param.name), ..param.clone() };
        params.extend(layers[function].params.iter().map(own));
        let params = (start..params.len()).map(ParamId).collect();
        Call { name, function, params, skips: Vec::new() }
    };
    let calls = calls.into_iter().map(call).collect();
    let classifier = ParamId(if tied { 0 } else { params.len() });
    if !tied {
        params.push(Param::new("classifier", table, true));
    }
    let functions = layers.into_iter().map(|layer| layer.function).collect();
    Program {
        params,
        functions,
        embedding: ParamId(0),
        calls,
        classifier,
        logit_cap: None,
        token_rows: None,
    }
}

/// RoPE with a small base, so that every pair turns visibly within a few positions.
pub(crate) fn rotation(head_size: usize) -> Rotation {
    let frequency = |pair: usize| 30f32.powf(-2.0 * pair as f32 / head_size as f32);
    Rotation::new((0..head_size / 2).map(frequency).collect())
}
