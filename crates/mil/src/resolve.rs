//! From a syntax tree to a graph: looks names up and holds each declared type against its op's.

use std::collections::HashMap;

use crate::graph::{Definition, Graph, Node, Origin, Value};
use crate::infer::{Binding, Call};
use crate::rules::{NAMES, R33, TYPES};
use crate::{
    DType, Diagnostic, Literal, MAX_ELEMENTS, MAX_RANK, Name, Operand, Program, Statement, Type,
    Variable,
};

/// The type check stops after this many errors.
const MAX_ERRORS: usize = 100;

/// Type-checks a program. The errors, of which there is at least one, are in order of the text.
pub fn resolve(program: &Program) -> Result<Graph, Vec<Diagnostic>> {
    let (graph, errors) = resolve_all(program);
    if errors.is_empty() { Ok(graph) } else { Err(errors) }
}

/// The errors, and a graph in which the results of each faulty statement stand as inputs.
pub(crate) fn resolve_all(program: &Program) -> (Graph, Vec<Diagnostic>) {
    let mut scope = Scope::default();
    let mut errors = Vec::new();
    for input in &program.inputs {
        match scope.define(input, Origin::Input) {
            Ok(value) => scope.graph.inputs.push(value),
            Err(error) => errors.push(error),
        }
    }
    for statement in &program.statements {
        if errors.len() >= MAX_ERRORS {
            return (scope.graph, errors);
        }
        let inferred = scope.infer(statement).and_then(|results| agree(statement, results));
        let origins = inferred.unwrap_or_else(|error| {
            errors.push(error);
            vec![Origin::Input; statement.results.len()]
        });
        for (variable, origin) in statement.results.iter().zip(origins) {
            errors.extend(scope.define(variable, origin).err());
        }
    }
    let mut returned = vec![false; scope.graph.values.len()];
    for output in &program.outputs {
        match scope.find(output) {
            Ok(value) if std::mem::replace(&mut returned[value.0], true) => {
                let message = format!("`{}` is returned twice", output.text);
                errors.push(Diagnostic::error(&NAMES, output.span, message));
            }
            Ok(value) => scope.graph.outputs.push(value),
            Err(error) => errors.push(error),
        }
    }
    (scope.graph, errors)
}

/// The origins of a statement's results, if they are declared as its op gives them.
fn agree(statement: &Statement, inferred: Vec<(Origin, Type)>) -> Result<Vec<Origin>, Diagnostic> {
    let op = &statement.op;
    if inferred.len() != statement.results.len() {
        let (given, declared) = (inferred.len(), statement.results.len());
        let message = format!("`{}` gives {given} result(s), not {declared}", op.text);
        return Err(Diagnostic::error(&TYPES, op.span, message));
    }
    for (variable, (_, ty)) in statement.results.iter().zip(&inferred) {
        let (name, declared) = (&variable.name.text, &variable.ty);
        if ty != declared {
            let message = format!("`{name}` is declared {declared}, but `{}` gives {ty}", op.text);
            return Err(Diagnostic::error(&TYPES, variable.type_span, message));
        }
    }
    Ok(inferred.into_iter().map(|(origin, _)| origin).collect())
}

/// The values defined so far.
#[derive(Debug, Default)]
pub(crate) struct Scope {
    pub graph: Graph,
    names: HashMap<String, Value>,
}

impl Scope {
    pub fn define(&mut self, variable: &Variable, origin: Origin) -> Result<Value, Diagnostic> {
        const KEYWORDS: [&str; 7] = ["const", "func", "program", "tensor", "list", "dict", "state"];
        let Name { text, span } = &variable.name;
        if self.names.contains_key(text) {
            return Err(Diagnostic::error(&NAMES, *span, format!("`{text}` is defined twice")));
        }
        let value = self.push(variable, origin);
        self.names.insert(text.clone(), value);
        if KEYWORDS.contains(&text.as_str()) || text.parse::<DType>().is_ok() {
            return Err(Diagnostic::error(&NAMES, *span, format!("`{text}` is a reserved word")));
        }
        Ok(value)
    }

    fn push(&mut self, variable: &Variable, origin: Origin) -> Value {
        let constant = match &origin {
            Origin::Input => false,
            Origin::Literal(_) => true,
            Origin::Node(node) => node.spelling.text.starts_with("constexpr_"),
        };
        let Variable { name, ty, type_span } = variable.clone();
        self.graph.values.push(Definition { name, ty, type_span, origin, constant });
        Value(self.graph.values.len() - 1)
    }

    fn find(&self, name: &Name) -> Result<Value, Diagnostic> {
        self.names.get(&name.text).copied().ok_or_else(|| {
            let message = format!("`{}` is not defined before this use", name.text);
            Diagnostic::error(&NAMES, name.span, message)
        })
    }

    fn inline(&mut self, key: &Name, literal: &Literal) -> Value {
        let variable =
            Variable { name: key.clone(), ty: literal.ty.clone(), type_span: literal.span };
        self.push(&variable, Origin::Literal(literal.clone()))
    }

    /// The origin and type of each result, whatever the statement declares.
    pub fn infer(&mut self, statement: &Statement) -> Result<Vec<(Origin, Type)>, Diagnostic> {
        let op = &statement.op;
        if op.text == "const" {
            let val = statement.attributes.iter().find(|attribute| attribute.key.text == "val");
            let val = val.filter(|_| statement.arguments.is_empty()).ok_or_else(|| {
                let message = "`const` takes its value in the square brackets: const()[val = ...]";
                Diagnostic::error(&TYPES, op.span, message)
            })?;
            return Ok(vec![(Origin::Literal(val.value.clone()), val.value.ty.clone())]);
        }
        let bindings = self.bind(statement)?;
        let (results, operands) = Call::new(&self.graph, op, bindings).infer()?;
        let results = results.into_iter().map(|(computes, ty)| {
            if ty.rank() > MAX_RANK || ty.elements() > MAX_ELEMENTS {
                let message = format!("`{}` gives {ty}, which is too large to check", op.text);
                return Err(Diagnostic::error(&TYPES, op.span, message));
            }
            let node = Node { spelling: op.clone(), op: computes, operands: operands.clone() };
            Ok((Origin::Node(node), ty))
        });
        results.collect()
    }

    fn bind<'a>(&mut self, statement: &'a Statement) -> Result<Vec<Binding<'a>>, Diagnostic> {
        let mut bindings = Vec::new();
        if statement.op.text == "constexpr_affine_dequantize" {
            if let Some(argument) = statement.arguments.first() {
                let message = "`constexpr_affine_dequantize` has call arguments";
                return Err(Diagnostic::error(&R33, argument.key.span, message));
            }
            for attribute in statement.attributes.iter().filter(|one| one.key.text != "name") {
                let values = vec![self.inline(&attribute.key, &attribute.value)];
                bindings.push(Binding { key: &attribute.key, values, span: attribute.value.span });
            }
        }
        for argument in &statement.arguments {
            let key = &argument.key;
            let (values, span) = match &argument.value {
                Operand::Name(name) => (vec![self.find(name)?], name.span),
                Operand::Tuple(names) => {
                    (names.iter().map(|name| self.find(name)).collect::<Result<_, _>>()?, key.span)
                }
                Operand::Literal(literal) => (vec![self.inline(key, literal)], literal.span),
            };
            bindings.push(Binding { key, values, span });
        }
        Ok(bindings)
    }
}
