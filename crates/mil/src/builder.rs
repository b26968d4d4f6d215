//! Writes programs in the form with the best hardware record: each literal in a named `const`,
//! every argument passed, no dead statement, and at most one weight file.

use std::collections::{HashMap, HashSet};

use half::f16;

use crate::graph::{Origin, Value};
use crate::resolve::Scope;
use crate::{
    Argument, Attribute, DType, Data, Header, Literal, Name, Operand, Program, Span, Statement,
    Type, Variable, blob,
};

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

macro_rules! elementwise {
    ($operands:tt: $($op:ident),*) => { $(elementwise!(@one $op $operands);)* };
    (@one $op:ident ($($operand:ident),*)) => {
        #[doc = concat!("The elementwise op `", stringify!($op), "`.")]
        pub fn $op(&mut self, $($operand: Value),*) -> Value {
            self.op(stringify!($op), [$((stringify!($operand), $operand.into())),*])
        }
    };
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

    /// Constant weights `scale · code`. `scales` holds one number, or one for each index of the
    /// first axis, a form that is disputed (R33).
    pub fn constexpr_affine_dequantize(
        &mut self,
        shape: &[usize],
        codes: &[i8],
        scales: &[f32],
    ) -> Value {
        let data = self.stored(Type::new(DType::Int8, shape), bytemuck::cast_slice(codes));
        let attributes = vec![
            ("axis", Literal::int(0)),
            ("quantized_data", data),
            ("scale", self.scales(scales)),
            ("zero_point", Literal::new(Type::new(DType::Int8, []), Data::Ints(vec![0]))),
        ];
        self.push("constexpr_affine_dequantize", Vec::new(), attributes)
    }

    fn scales(&mut self, scales: &[f32]) -> Literal {
        if let [scale] = scales {
            return Literal::fp16(*scale);
        }
        let halves: Vec<_> = scales.iter().map(|&scale| f16::from_f32(scale)).collect();
        self.stored(Type::new(DType::Fp16, [halves.len()]), bytemuck::cast_slice(&halves))
    }

    /// `x` after a trip through int8, with one scale or one for each channel.
    pub fn through_int8(&mut self, x: Value, scales: &[f32]) -> Value {
        let scale = self.scales(scales);
        let mut shared = vec![("scale", Arg::from(self.literal(scale)))];
        shared.extend((scales.len() > 1).then(|| ("axis", Literal::int(1).into())));
        let own = [("input", x.into()), ("output_dtype", Literal::string("int8").into())];
        let codes = self.op("quantize", shared.iter().cloned().chain(own));
        self.op("dequantize", shared.into_iter().chain([("input", codes.into())]))
    }

    elementwise!((x, y): add, sub, mul, real_div, pow, minimum, maximum);
    elementwise!((x): abs, exp, sigmoid, sqrt);

    /// Normalises along one axis.
    pub fn softmax(&mut self, x: Value, axis: usize) -> Value {
        // The last axis has its hardware record as -1.
        let axis = if axis + 1 == self.shape(x).len() { -1 } else { axis as i64 };
        self.op("softmax", [("x", x.into()), ("axis", Literal::int(axis).into())])
    }

    /// Sums over `axes`, which stay with size 1.
    pub fn reduce_sum(&mut self, x: Value, axes: &[usize]) -> Value {
        self.reduce("reduce_sum", x, axes)
    }

    /// The largest element over `axes`, which stay with size 1.
    pub fn reduce_max(&mut self, x: Value, axes: &[usize]) -> Value {
        self.reduce("reduce_max", x, axes)
    }

    /// Any `reduce_` op over `axes`, which stay with size 1.
    pub fn reduce(&mut self, op: &str, x: Value, axes: &[usize]) -> Value {
        let (axes, keep) = (Literal::sizes(axes).into(), Literal::bool(true).into());
        self.op(op, [("x", x.into()), ("axes", axes), ("keep_dims", keep)])
    }

    /// A product over the last two axes. The others broadcast.
    pub fn matmul(&mut self, x: Value, y: Value, transpose_x: bool, transpose_y: bool) -> Value {
        let arguments = [
            ("x", x.into()),
            ("y", y.into()),
            ("transpose_x", Literal::bool(transpose_x).into()),
            ("transpose_y", Literal::bool(transpose_y).into()),
        ];
        self.op("matmul", arguments)
    }

    /// A linear layer over channels: `[N, I, H, W]` and `[O, I, 1, 1]` give `[N, O, H, W]`.
    pub fn conv(&mut self, x: Value, weight: Value) -> Value {
        let arguments = [
            ("x", x.into()),
            ("weight", weight.into()),
            ("strides", Literal::sizes(&[1, 1]).into()),
            ("pad_type", Literal::string("valid").into()),
            ("pad", Literal::sizes(&[0; 4]).into()),
            ("dilations", Literal::sizes(&[1, 1]).into()),
            ("groups", Literal::int(1).into()),
        ];
        self.op("conv", arguments)
    }

    /// The same elements in another shape. It is `x` itself if that has the shape already.
    pub fn reshape(&mut self, x: Value, shape: &[usize]) -> Value {
        if self.shape(x) == shape {
            return x;
        }
        self.op("reshape", [("x", x.into()), ("shape", Literal::sizes(shape).into())])
    }

    /// Axis `i` of the result is axis `perm[i]` of `x`.
    pub fn transpose(&mut self, x: Value, perm: &[usize]) -> Value {
        self.op("transpose", [("x", x.into()), ("perm", Literal::sizes(perm).into())])
    }

    /// `size[i]` elements from `begin[i]` on each axis.
    pub fn slice_by_size(&mut self, x: Value, begin: &[usize], size: &[usize]) -> Value {
        let (begin, size) = (Literal::sizes(begin).into(), Literal::sizes(size).into());
        self.op("slice_by_size", [("x", x.into()), ("begin", begin), ("size", size)])
    }

    /// The slices of `x` along `axis` that the int32 `indices` name. Only Core ML can run it.
    pub fn gather(&mut self, x: Value, indices: Value, axis: usize) -> Value {
        let arguments = [
            ("x", x.into()),
            ("indices", indices.into()),
            ("axis", Literal::int(axis as i64).into()),
            ("batch_dims", Literal::int(0).into()),
            ("validate_indices", Literal::bool(false).into()),
        ];
        self.op("gather", arguments)
    }

    /// Joins values along an axis. One value is returned as it is.
    pub fn concat(&mut self, values: &[Value], axis: usize) -> Value {
        if let [only] = values {
            return *only;
        }
        let arguments = [
            ("values", Arg::Tuple(values.to_vec())),
            ("axis", Literal::int(axis as i64).into()),
            ("interleave", Literal::bool(false).into()),
        ];
        self.op("concat", arguments)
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
        let attributes = attributes
            .into_iter()
            .map(|(key, value)| Attribute { key: key.into(), value })
            .collect();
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
        for statement in self.statements.into_iter().rev() {
            if statement.results.iter().any(|result| needed.contains(&result.name.text)) {
                needed.extend(statement.uses().map(|name| name.text.clone()));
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
    for argument in &mut statement.arguments {
        match &mut argument.value {
            Operand::Name(name) => rename(name),
            Operand::Tuple(names) => names.iter_mut().for_each(rename),
            Operand::Literal(_) => {}
        }
    }
    let value = Literal::string(&statement.results[0].name.text);
    statement.attributes.push(Attribute { key: "name".into(), value });
    statement.attributes.sort_by(|a, b| a.key.text.cmp(&b.key.text));
    statement
}
