//! The syntax tree: exactly what the text says, whether or not it makes sense.

use std::ops::Range;

use half::f16;

use crate::{DType, Type};

/// A range of bytes in the parsed text, empty in a tree that was built.
///
/// All spans compare equal, so that trees compare by content.
#[derive(Clone, Copy, Debug, Default)]
pub struct Span {
    /// The first byte.
    pub start: usize,
    /// One past the last byte.
    pub end: usize,
}

impl Span {
    /// The span as a range.
    pub fn range(self) -> Range<usize> {
        self.start..self.end
    }
}

impl PartialEq for Span {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

/// A program of one function.
#[derive(Clone, Debug, PartialEq)]
pub struct Program {
    /// Everything before the parameters.
    pub header: Header,
    /// The input ports, as declared.
    pub inputs: Vec<Variable>,
    /// The body.
    pub statements: Vec<Statement>,
    /// The output ports, as returned.
    pub outputs: Vec<Name>,
    /// The first comment, if the span is not empty. Comments are not kept.
    pub comment: Span,
}

/// The version, the build information and the function's name and opset.
#[derive(Clone, Debug, PartialEq)]
pub struct Header {
    /// Such as `1.3`.
    pub version: Name,
    /// The entries of `buildInfo`; none if it is left out.
    pub build_info: Vec<(String, String)>,
    /// The first line break inside `buildInfo`, if the span is not empty.
    pub line_break: Span,
    /// The function's name, which should be `main`.
    pub function: Name,
    /// Such as `ios18`.
    pub opset: Name,
}

impl Header {
    /// The header with the longest hardware record.
    pub fn current() -> Self {
        let build_info = [
            ("coremlc-component-MIL", "3510.2.1"),
            ("coremlc-version", "3505.4.1"),
            ("coremltools-component-milinternal", ""),
            ("coremltools-version", "9.0"),
        ];
        Self {
            version: "1.3".into(),
            build_info: build_info.map(|(key, value)| (key.into(), value.into())).into(),
            line_break: Span::default(),
            function: "main".into(),
            opset: "ios18".into(),
        }
    }
}

/// A word of the text.
#[derive(Clone, Debug, PartialEq)]
pub struct Name {
    /// Its letters.
    pub text: String,
    /// Its place.
    pub span: Span,
}

impl From<&str> for Name {
    fn from(text: &str) -> Self {
        Self { text: text.into(), span: Span::default() }
    }
}

/// A parameter or a result, where it is defined.
#[derive(Clone, Debug, PartialEq)]
pub struct Variable {
    /// Its name.
    pub name: Name,
    /// Its declared type.
    pub ty: Type,
    /// The place of the type.
    pub type_span: Span,
}

impl Variable {
    /// A variable that has no place in a text.
    pub fn new(name: &str, ty: Type) -> Self {
        Self { name: name.into(), ty, type_span: Span::default() }
    }
}

/// `results = op(arguments)[attributes];`
#[derive(Clone, Debug, PartialEq)]
pub struct Statement {
    /// At least one.
    pub results: Vec<Variable>,
    /// The op's name.
    pub op: Name,
    /// What stands in the round brackets.
    pub arguments: Vec<Argument>,
    /// What stands in the square brackets.
    pub attributes: Vec<Attribute>,
}

impl Statement {
    /// The variables that the arguments name.
    pub(crate) fn uses_mut(&mut self) -> impl Iterator<Item = &mut Name> {
        self.arguments.iter_mut().flat_map(|argument| match &mut argument.value {
            Operand::Name(name) => std::slice::from_mut(name),
            Operand::Tuple(names) => names,
            Operand::Literal(_) => &mut [],
        })
    }
}

impl Program {
    /// Every literal that is written out or kept in a weight file.
    pub(crate) fn literals_mut(&mut self) -> impl Iterator<Item = &mut Literal> {
        self.statements.iter_mut().flat_map(|statement| {
            let operands = statement.arguments.iter_mut().map(|argument| &mut argument.value);
            let inline = operands.filter_map(|operand| match operand {
                Operand::Literal(literal) => Some(literal),
                _ => None,
            });
            inline.chain(statement.attributes.iter_mut().map(|attribute| &mut attribute.value))
        })
    }
}

/// `key = operand`
#[derive(Clone, Debug, PartialEq)]
pub struct Argument {
    /// The parameter that it binds.
    pub key: Name,
    /// What is passed.
    pub value: Operand,
}

/// What an argument passes.
#[derive(Clone, Debug, PartialEq)]
pub enum Operand {
    /// A variable.
    Name(Name),
    /// Variables in round brackets.
    Tuple(Vec<Name>),
    /// A value written in place.
    Literal(Literal),
}

/// `key = literal`
#[derive(Clone, Debug, PartialEq)]
pub struct Attribute {
    /// Such as `name` or `val`.
    pub key: Name,
    /// Its value.
    pub value: Literal,
}

/// A typed constant.
#[derive(Clone, Debug, PartialEq)]
pub struct Literal {
    /// Its type.
    pub ty: Type,
    /// Its elements, of the kind and number that the type gives.
    pub data: Data,
    /// Its place.
    pub span: Span,
}

/// A literal's elements, row-major.
#[derive(Clone, Debug, PartialEq)]
pub enum Data {
    /// Of type `bool`.
    Bools(Vec<bool>),
    /// Of any integer type.
    Ints(Vec<i64>),
    /// Already rounded to the literal's type, and never NaN.
    Floats(Vec<f32>),
    /// Of type `string`.
    Strings(Vec<String>),
    /// Kept in a weight file.
    Blob {
        /// Such as [`crate::blob::PATH`].
        path: String,
        /// The position of the tensor's record in that file.
        offset: u64,
    },
}

impl Literal {
    /// A literal that has no place in a text.
    pub fn new(ty: Type, data: Data) -> Self {
        Self { ty, data, span: Span::default() }
    }

    /// A `bool` scalar.
    pub fn bool(value: bool) -> Self {
        Self::new(Type::new(DType::Bool, []), Data::Bools(vec![value]))
    }

    /// An `int32` scalar.
    pub fn int(value: i64) -> Self {
        Self::new(Type::new(DType::Int32, []), Data::Ints(vec![value]))
    }

    /// A list of sizes or axes, as `int32`.
    pub fn sizes(values: &[usize]) -> Self {
        let ints = values.iter().map(|&value| value as i64).collect();
        Self::new(Type::new(DType::Int32, [values.len()]), Data::Ints(ints))
    }

    /// An `fp16` scalar, rounded to nearest.
    pub fn fp16(value: f32) -> Self {
        Self::new(Type::new(DType::Fp16, []), Data::Floats(vec![f16::from_f32(value).to_f32()]))
    }

    /// A `string` scalar.
    pub fn string(value: &str) -> Self {
        Self::new(Type::new(DType::String, []), Data::Strings(vec![value.into()]))
    }
}
