//! The text form. Parsing what is printed gives the same tree.

use std::fmt::{self, Formatter, Write};

use crate::{
    Argument, Attribute, DType, Data, Header, Literal, Name, Operand, Program, Statement, Type,
    Variable,
};

impl fmt::Display for Program {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        Printer { f, scalars_as_tensors: self.header.version.text == "1.0" }.program(self)
    }
}

struct Printer<'a, 'b> {
    f: &'a mut Formatter<'b>,
    /// The older dialect writes `int32` as `tensor<int32, []>`.
    scalars_as_tensors: bool,
}

impl Printer<'_, '_> {
    fn program(&mut self, program: &Program) -> fmt::Result {
        self.header(&program.header)?;
        self.list("(", &program.inputs, Self::variable, ") {\n")?;
        for statement in &program.statements {
            self.statement(statement)?;
        }
        self.list("    } -> (", &program.outputs, Self::name, ");\n}\n")
    }

    fn header(&mut self, header: &Header) -> fmt::Result {
        writeln!(self.f, "program({})", header.version.text)?;
        if !header.build_info.is_empty() {
            let string = Literal::string("").ty;
            self.list("[buildInfo = dict<", [&string, &string], Self::ty, ">")?;
            let entry = |this: &mut Self, (key, value): &(String, String)| {
                this.list("{", [key.as_str(), value], Self::quoted, "}")
            };
            self.list("({", &header.build_info, entry, "})]\n")?;
        }
        write!(self.f, "{{\n    func {}<{}>", header.function.text, header.opset.text)
    }

    fn statement(&mut self, statement: &Statement) -> fmt::Result {
        self.list("        ", &statement.results, Self::variable, " = ")?;
        self.name(&statement.op)?;
        let argument = |this: &mut Self, argument: &Argument| {
            write!(this.f, "{} = ", argument.key.text)?;
            match &argument.value {
                Operand::Name(name) => this.name(name),
                Operand::Tuple(names) => this.list("(", names, Self::name, ")"),
                Operand::Literal(literal) => this.literal(literal),
            }
        };
        self.list("(", &statement.arguments, argument, ")")?;
        let attribute = |this: &mut Self, attribute: &Attribute| {
            write!(this.f, "{} = ", attribute.key.text)?;
            this.literal(&attribute.value)
        };
        self.list("[", &statement.attributes, attribute, "];\n")
    }

    fn variable(&mut self, variable: &Variable) -> fmt::Result {
        self.ty(&variable.ty)?;
        write!(self.f, " {}", variable.name.text)
    }

    fn name(&mut self, name: &Name) -> fmt::Result {
        self.f.write_str(&name.text)
    }

    fn ty(&mut self, ty: &Type) -> fmt::Result {
        if self.scalars_as_tensors {
            write!(self.f, "tensor<{}, {:?}>", ty.dtype, ty.shape)
        } else {
            write!(self.f, "{ty}")
        }
    }

    fn literal(&mut self, literal: &Literal) -> fmt::Result {
        self.ty(&literal.ty)?;
        self.f.write_char('(')?;
        let shape = &literal.ty.shape;
        match &literal.data {
            Data::Bools(all) => self.nested(shape, all, |this, one| write!(this.f, "{one}")),
            Data::Ints(all) => self.nested(shape, all, |this, one| write!(this.f, "{one}")),
            Data::Floats(all) => self.nested(shape, all, |this, one| this.float(*one)),
            Data::Strings(all) => self.nested(shape, all, |this, one| this.quoted(one)),
            Data::Blob { path, offset } => {
                self.f.write_str("BLOBFILE(path = ")?;
                self.literal(&Literal::string(path))?;
                self.f.write_str(", offset = ")?;
                self.ty(&Type::new(DType::Uint64, []))?;
                write!(self.f, "({offset}))")
            }
        }?;
        self.f.write_char(')')
    }

    /// One pair of brackets for each axis.
    fn nested<T>(
        &mut self,
        shape: &[usize],
        elements: &[T],
        element: fn(&mut Self, &T) -> fmt::Result,
    ) -> fmt::Result {
        let Some((_, inner)) = shape.split_first() else {
            return elements.iter().try_for_each(|one| element(self, one));
        };
        let rows = elements.chunks(inner.iter().product::<usize>().max(1));
        self.list("[", rows, |this, row| this.nested(inner, row, element), "]")
    }

    /// A hexadecimal float, which is exact where a short decimal is not.
    fn float(&mut self, value: f32) -> fmt::Result {
        let sign = if value.is_sign_negative() { "-" } else { "" };
        if value.is_infinite() {
            return write!(self.f, "{sign}inf");
        }
        if value == 0.0 {
            return write!(self.f, "{sign}0x0p+0");
        }
        // Every f32 is a normal f64.
        let bits = f64::from(value.abs()).to_bits();
        let fraction = format!(".{:013x}", bits & ((1 << 52) - 1));
        let fraction = fraction.trim_end_matches('0').trim_end_matches('.');
        write!(self.f, "{sign}0x1{fraction}p{:+}", (bits >> 52) as i32 - 1023)
    }

    fn quoted(&mut self, text: &str) -> fmt::Result {
        write!(self.f, "\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""))
    }

    fn list<T>(
        &mut self,
        open: &str,
        items: impl IntoIterator<Item = T>,
        mut item: impl FnMut(&mut Self, T) -> fmt::Result,
        close: &str,
    ) -> fmt::Result {
        self.f.write_str(open)?;
        for (index, one) in items.into_iter().enumerate() {
            if index > 0 {
                self.f.write_str(", ")?;
            }
            item(self, one)?;
        }
        self.f.write_str(close)
    }
}
