//! Writes small programs briefly: a layer declares its parameters where it uses them.

use std::cell::RefCell;

use anetrain_ir::{Builder, Call, Function, Param, ParamId, Program, Rotation, Tensor, Type};

/// A function, and the parameters that each of its calls needs.
pub(crate) struct Layer {
    pub function: Function,
    pub params: Vec<Param>,
}

/// Declares the parameters of a layer under construction.
pub(crate) struct Params<'b> {
    builder: &'b Builder,
    declared: RefCell<Vec<Param>>,
}

pub(crate) fn param(name: &str, ty: Type) -> Param {
    Param { name: name.into(), ty, trainable: true }
}

impl<'b> Params<'b> {
    fn declare(&self, param: Param) -> Tensor<'b> {
        let tensor = self.builder.input(param.ty);
        self.declared.borrow_mut().push(param);
        tensor
    }

    pub fn matrix(&self, name: &str, rows: usize, columns: usize) -> Tensor<'b> {
        self.declare(param(name, Type::Matrix(rows, columns)))
    }

    pub fn vector(&self, name: &str, length: usize) -> Tensor<'b> {
        self.declare(param(name, Type::Vector(length)))
    }

    /// The scale of a `FakeQuant`, which never trains.
    pub fn scale(&self, name: &str) -> Tensor<'b> {
        self.declare(Param { trainable: false, ..param(name, Type::Vector(1)) })
    }

    pub fn linear(&self, name: &str, x: Tensor<'b>, outputs: usize) -> Tensor<'b> {
        x.linear(self.matrix(name, outputs, x.ty().width()))
    }
}

impl Layer {
    pub fn new(
        name: &str,
        width: usize,
        body: impl for<'b> FnOnce(Tensor<'b>, &Params<'b>) -> Tensor<'b>,
    ) -> Self {
        let builder = Builder::new(name);
        let params = Params { builder: &builder, declared: RefCell::default() };
        let output = body(builder.input(Type::Activation(width)), &params);
        let function = builder.finish(output).expect("a well-typed test layer");
        Self { function, params: params.declared.into_inner() }
    }
}

/// A program that makes `calls`, each a name and an index into `layers`, with fresh parameters.
pub(crate) fn assemble(
    vocabulary: usize,
    tied: bool,
    layers: Vec<Layer>,
    calls: impl IntoIterator<Item = (String, usize)>,
) -> Program {
    let first = &layers[0].function;
    let table = Type::Matrix(vocabulary, first.ty(first.inputs()[0]).width());
    let mut params = vec![param("embedding", table)];
    let call = |(name, function): (String, usize)| {
        let start = params.len();
        let own = |param: &Param| Param { name: format!("{name}.{}", param.name), ..param.clone() };
        params.extend(layers[function].params.iter().map(own));
        Call { name, function, params: (start..params.len()).map(ParamId).collect() }
    };
    let calls = calls.into_iter().map(call).collect();
    let classifier = ParamId(if tied { 0 } else { params.len() });
    if !tied {
        params.push(param("classifier", table));
    }
    let functions = layers.into_iter().map(|layer| layer.function).collect();
    Program { params, functions, embedding: ParamId(0), calls, classifier, token_rows: None }
}

/// RoPE with a small base, so that every pair turns visibly within a few positions.
pub(crate) fn rotation(head_size: usize) -> Rotation {
    let frequency = |pair: usize| 30f32.powf(-2.0 * pair as f32 / head_size as f32);
    Rotation { frequencies: (0..head_size / 2).map(frequency).collect() }
}
