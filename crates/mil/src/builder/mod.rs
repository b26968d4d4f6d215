//! Writes programs in the form with the best hardware record: each literal in a named `const`,
//! every argument passed, no dead statement, and at most one weight file.

mod ops;

use std::collections::{HashMap, HashSet};

use half::f16;

use crate::graph::{Origin, Value};
use crate::resolve::Scope;
use crate::{
    Argument, Attribute, DType, Data, Header, Literal, Name, Operand, Program, Span, Statement,
    Type, Variable, blob,
};

/// The name of an input port. Ports bind in order of name (R5), so the number has a fixed width.
pub fn input_name(index: usize) -> String {
    format!("in{index:03}")
}

/// The name of an output port, likewise.
pub fn output_name(index: usize) -> String {
    format!("out{index:03}")
}

/// A program with its weight file.
#[derive(Clone, Debug, PartialEq)]
pub struct Module {
    /// The syntax tree. `to_string` gives the text.
    pub program: Program,
    /// The whole of [`blob::PATH`], if the program has constant tensors.
    pub blob: Option<Vec<u8>>,
}

/// An argument of [`Builder::op`].
#[derive(Clone, Debug)]
pub enum Arg {
    /// A tensor.
    Value(Value),
    /// A tuple of tensors.
    Tuple(Vec<Value>),
    /// A literal, which gets a `const` of its own.
    Literal(Literal),
}

impl From<Value> for Arg {
    fn from(value: Value) -> Self {
        Self::Value(value)
    }
}

impl From<Literal> for Arg {
    fn from(literal: Literal) -> Self {
        Self::Literal(literal)
    }
}

/// Builds one program, inferring the type of each result.
///
/// # Panics
/// Every method panics on operands that do not fit its op, which is a bug in the caller.
#[derive(Debug, Default)]
pub struct Builder {
    scope: Scope,
    inputs: Vec<Variable>,
    statements: Vec<Statement>,
    outputs: Vec<(Value, String)>,
    blob: blob::Writer,
}

impl Builder {
    /// An empty program.
    pub fn new() -> Self {
        Self::default()
    }

    /// The sizes of a value's axes.
    pub fn shape(&self, value: Value) -> &[usize] {
        self.scope.graph.shape(value)
    }

    /// An fp16 input port. It stays a port even if nothing reads it.
    pub fn input(&mut self, name: &str, shape: &[usize]) -> Value {
        self.typed_input(name, Type::new(DType::Fp16, shape))
    }

    /// An input port of any type.
    pub fn typed_input(&mut self, name: &str, ty: Type) -> Value {
        let variable = Variable::new(name, ty);
        let value = self.define(&variable, Origin::Input);
        self.inputs.push(variable);
        value
    }

    /// Makes a value the output port `name`. A port must be an op's own result (R27), so an
    /// input, a constant or a value that is already a port is multiplied by one first.
    pub fn output(&mut self, name: &str, mut value: Value) {
        let graph = &self.scope.graph;
        let taken = self.outputs.iter().any(|(output, _)| *output == value);
        if taken || graph.node(value).is_none() || graph[value].constant {
            let one = self.scalar(1.0);
            value = self.mul(value, one);
        }
        self.outputs.push((value, name.into()));
    }

    /// A `const` of any literal.
    fn literal(&mut self, literal: Literal) -> Value {
        self.push("const", Vec::new(), vec![("val", literal)])
    }

    /// An fp16 scalar, which must be finite after rounding.
    pub fn scalar(&mut self, value: f32) -> Value {
        assert!(f16::from_f32(value).is_finite(), "{value} is not finite in fp16");
        self.literal(Literal::fp16(value))
    }

    /// An fp16 tensor in the weight file.
    pub fn constant(&mut self, shape: &[usize], elements: &[f16]) -> Value {
        let literal = self.stored(Type::new(DType::Fp16, shape), bytemuck::cast_slice(elements));
        self.literal(literal)
    }

    /// Puts packed elements in the weight file.
    fn stored(&mut self, ty: Type, bytes: &[u8]) -> Literal {
        let offset = self.blob.push(&ty, bytes);
        Literal::new(ty, Data::Blob { path: blob::PATH.into(), offset })
    }

    /// Any op with one result.
    pub fn op<'k>(&mut self, op: &str, args: impl IntoIterator<Item = (&'k str, Arg)>) -> Value {
        let mut arguments = Vec::new();
        for (key, arg) in args {
            let value = match arg {
                Arg::Value(value) => Operand::Name(self.name(value)),
                Arg::Tuple(all) => Operand::Tuple(all.iter().map(|&one| self.name(one)).collect()),
                Arg::Literal(literal) => {
                    let value = self.literal(literal);
                    Operand::Name(self.name(value))
                }
            };
            arguments.push(Argument { key: key.into(), value });
        }
        // Apple's own tools write arguments in this order.
        arguments.sort_by(|a, b| a.key.text.cmp(&b.key.text));
        self.push(op, arguments, Vec::new())
    }

    fn name(&self, value: Value) -> Name {
        self.scope.graph[value].name.clone()
    }

    fn define(&mut self, variable: &Variable, origin: Origin) -> Value {
        self.scope.define(variable, origin).unwrap_or_else(|error| panic!("{}", error.message))
    }

    fn push(
        &mut self,
        op: &str,
        arguments: Vec<Argument>,
        attributes: Vec<(&str, Literal)>,
    ) -> Value {
        let attribute = |(key, value): (&str, Literal)| Attribute { key: key.into(), value };
        let attributes = attributes.into_iter().map(attribute).collect();
        let mut statement = Statement { results: Vec::new(), op: op.into(), arguments, attributes };
        let results =
            self.scope.infer(&statement).unwrap_or_else(|error| panic!("{}", error.message));
        let [(origin, ty)] = results.try_into().expect("an op with one result");
        let variable = Variable::new(&format!("v{}", self.scope.graph.values.len()), ty);
        let value = self.define(&variable, origin);
        statement.results.push(variable);
        self.statements.push(statement);
        value
    }

    /// The program, without the statements that no output needs (R25).
    pub fn finish(self) -> Module {
        let graph = &self.scope.graph;
        let ports = self.outputs.iter();
        let ports: HashMap<_, _> =
            ports.map(|(value, port)| (graph[*value].name.text.clone(), port.clone())).collect();
        let mut needed: HashSet<_> = ports.keys().cloned().collect();
        let mut statements = Vec::new();
        for mut statement in self.statements.into_iter().rev() {
            if statement.results.iter().any(|result| needed.contains(&result.name.text)) {
                needed.extend(statement.uses_mut().map(|name| name.text.clone()));
                statements.push(named(statement, &ports));
            }
        }
        statements.reverse();
        let mut program = Program {
            header: Header::current(),
            inputs: self.inputs,
            statements,
            outputs: self.outputs.iter().map(|(_, port)| port.as_str().into()).collect(),
            comment: Span::default(),
        };
        let stored =
            program.literals_mut().any(|literal| matches!(literal.data, Data::Blob { .. }));
        Module { program, blob: self.blob.finish().filter(|_| stored) }
    }
}

/// The statement with output ports under their own names, and with its `name` attribute.
fn named(mut statement: Statement, ports: &HashMap<String, String>) -> Statement {
    let rename = |name: &mut Name| {
        if let Some(port) = ports.get(&name.text) {
            name.text.clone_from(port);
        }
    };
    statement.results.iter_mut().for_each(|result| rename(&mut result.name));
    statement.uses_mut().for_each(rename);
    let value = Literal::string(&statement.results[0].name.text);
    statement.attributes.push(Attribute { key: "name".into(), value });
    statement.attributes.sort_by(|a, b| a.key.text.cmp(&b.key.text));
    statement
}
