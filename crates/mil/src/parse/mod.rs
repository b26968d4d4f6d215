//! From text, in either dialect, to a syntax tree. Parsing stops at the first error.

mod literal;
mod tokens;

use tokens::{Result, Tokens, error};

use crate::{
    Argument, Attribute, Diagnostic, Header, Name, Operand, Program, Span, Statement, Variable,
};

/// The longest text that we read. A whole model's forward pass takes about one megabyte.
pub const MAX_TEXT_BYTES: usize = 16 << 20;

/// Reads a program. Only lists nest, so the limit on rank bounds the nesting.
pub fn parse(text: &str) -> std::result::Result<Program, Diagnostic> {
    if text.len() > MAX_TEXT_BYTES {
        let limit = MAX_TEXT_BYTES >> 20;
        let message = format!("the text is over the limit of {limit} MiB; keep weights in a file");
        return Err(error(Span::default(), message));
    }
    Tokens::new(text).program()
}

impl Tokens<'_> {
    fn program(mut self) -> Result<Program> {
        let header = self.header()?;
        let inputs = self.list(["(", ")"], Self::variable)?;
        self.expect(&["{"])?;
        let mut statements = Vec::new();
        while !self.eat("}") {
            if !self.at_type() {
                return Err(self.expected("a statement's result type, or `}`"));
            }
            statements.push(self.statement()?);
        }
        self.expect(&["->"])?;
        let start = self.position();
        let outputs = self.names()?;
        if outputs.is_empty() {
            return Err(error(self.since(start), "the function returns nothing"));
        }
        self.expect(&[";", "}"])?;
        if !self.rest().is_empty() {
            return Err(self.expected("the end of the text"));
        }
        Ok(Program { header, inputs, statements, outputs, comment: self.first_comment })
    }

    fn header(&mut self) -> Result<Header> {
        self.expect(&["program", "("])?;
        let start = self.position();
        let text = self.number("a version such as 1.3", |text| {
            let (major, minor) = text.split_once('.')?;
            major.parse::<u8>().and(minor.parse::<u8>()).ok().map(|_| text.to_string())
        })?;
        let version = Name { text, span: self.since(start) };
        self.expect(&[")"])?;

        let (start, rest) = (self.position(), self.rest());
        let build_info = if self.eat("[") { self.build_info()? } else { Vec::new() };
        let length = self.since(start).range().len();
        let line_break = rest[..length].find('\n').map(|at| Span { start, end: start + at });

        self.expect(&["{", "func"])?;
        let function = self.name("the function's name")?;
        self.expect(&["<"])?;
        let opset = self.name("an opset such as `ios18`")?;
        self.expect(&[">"])?;
        let line_break = line_break.unwrap_or_default();
        Ok(Header { version, build_info, line_break, function, opset })
    }

    fn build_info(&mut self) -> Result<Vec<(String, String)>> {
        self.expect(&["buildInfo", "=", "dict", "<"])?;
        self.ty()?;
        self.expect(&[","])?;
        self.ty()?;
        self.expect(&[">", "("])?;
        let entries = self.list(["{", "}"], |tokens| {
            tokens.expect(&["{"])?;
            let key = tokens.string()?;
            tokens.expect(&[","])?;
            let value = tokens.string()?;
            tokens.expect(&["}"])?;
            Ok((key, value))
        })?;
        self.expect(&[")", "]"])?;
        Ok(entries)
    }

    fn names(&mut self) -> Result<Vec<Name>> {
        self.list(["(", ")"], |tokens| tokens.name("a variable"))
    }

    fn variable(&mut self) -> Result<Variable> {
        let start = self.position();
        let ty = self.ty()?;
        let type_span = self.since(start);
        Ok(Variable { name: self.name("a variable's name")?, ty, type_span })
    }

    fn statement(&mut self) -> Result<Statement> {
        let mut results = vec![self.variable()?];
        while self.eat(",") {
            results.push(self.variable()?);
        }
        self.expect(&["="])?;
        let op = self.name("an op")?;
        let arguments = self.list(["(", ")"], Self::argument)?;
        let attribute =
            |tokens: &mut Self| Ok(Attribute { key: tokens.key()?, value: tokens.literal()? });
        let bracketed = self.rest().starts_with('[');
        let attributes = if bracketed { self.list(["[", "]"], attribute)? } else { Vec::new() };
        self.expect(&[";"])?;
        Ok(Statement { results, op, arguments, attributes })
    }

    fn key(&mut self) -> Result<Name> {
        let key = self.name("`key = value`")?;
        self.expect(&["="])?;
        Ok(key)
    }

    fn argument(&mut self) -> Result<Argument> {
        let key = self.key()?;
        let value = if self.at_type() {
            Operand::Literal(self.literal()?)
        } else if self.rest().starts_with('(') {
            Operand::Tuple(self.names()?)
        } else {
            Operand::Name(self.name("a variable (give each literal a `const` of its own)")?)
        };
        Ok(Argument { key, value })
    }
}
