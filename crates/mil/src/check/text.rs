//! Rules about how the text and its weight files are laid out.

use super::Checker;
use crate::graph::Origin;
use crate::rules::{FORM, HEADER, R1, R2, R5, R16, R39};
use crate::{Data, Name, Operand, Statement};

/// The first opset that has an op.
fn first_opset(op: &str) -> u32 {
    match op {
        "constexpr_blockwise_shift_scale" | "scaled_dot_product_attention" => 18,
        "quantize" | "dequantize" => 17,
        _ => 0,
    }
}

impl Checker<'_> {
    pub(super) fn text(&mut self) {
        let program = self.program;
        self.header();
        program.statements.iter().for_each(|statement| self.form(statement));
        self.port_order("input", program.inputs.iter().map(|input| &input.name).collect());
        self.port_order("output", program.outputs.iter().collect());
        self.literals();
    }

    fn header(&mut self) {
        let header = &self.program.header;
        let (version, opset) = (&header.version, &header.opset);
        if header.function.text != "main" {
            self.report(&HEADER, header.function.span, "the function is not called `main`");
        }
        let pair = (version.text.as_str(), opset.text.as_str());
        if !matches!(pair, ("1.3", "ios17" | "ios18") | ("1.0", "ios16")) {
            let message =
                format!("version {} with `{}` has no record; 1.3 with `ios18` has", pair.0, pair.1);
            self.report(&FORM, version.span, message);
        }
        if header.build_info.is_empty() {
            self.report(&FORM, version.span, "there is no `buildInfo` after the version");
        }
        if !header.line_break.range().is_empty() {
            self.report(&FORM, header.line_break, "`buildInfo` runs over more than one line");
        }
        if !self.program.comment.range().is_empty() {
            self.report(&FORM, self.program.comment, "no program known to compile has a comment");
        }
    }

    fn form(&mut self, statement: &Statement) {
        let (op, opset) = (&statement.op, &self.program.header.opset.text);
        let level = opset.strip_prefix("ios").and_then(|level| level.parse::<u32>().ok());
        if level.is_some_and(|level| level < first_opset(&op.text)) {
            self.report(&HEADER, op.span, format!("`{}` is newer than `{opset}`", op.text));
        }
        if !statement.attributes.iter().any(|attribute| attribute.key.text == "name") {
            self.report(&FORM, op.span, format!("this `{}` has no `name` attribute", op.text));
        }
        for argument in &statement.arguments {
            if let Operand::Literal(literal) = &argument.value
                && !op.text.starts_with("constexpr_")
            {
                let message = format!("`{}` is a literal written in place", argument.key.text);
                self.report(&FORM, literal.span, message);
            }
        }
    }

    fn port_order(&mut self, kind: &str, ports: Vec<&Name>) {
        if let Some([before, after]) = ports.array_windows().find(|[a, b]| a.text > b.text) {
            let message =
                format!("the {kind} `{}` binds before `{}`, not after it", after.text, before.text);
            self.report(&R5, after.span, message);
        }
    }

    fn literals(&mut self) {
        let mut stored = Vec::new();
        for definition in &self.graph.values {
            let Origin::Literal(literal) = &definition.origin else { continue };
            match &literal.data {
                Data::Blob { path, offset } => stored.push((path, *offset, literal)),
                Data::Floats(all) if all.iter().any(|one| one.is_infinite()) => {
                    let message = format!("this value is infinite in {}", literal.ty.dtype);
                    self.report(&R39, literal.span, message);
                }
                _ => {}
            }
        }
        let first = stored.first().map(|(path, ..)| *path);
        let second = stored.iter().find(|(path, ..)| Some(*path) != first).copied();

        stored.sort_by_key(|&(path, offset, _)| (path, offset));
        stored.dedup_by_key(|&mut (path, offset, _)| (path, offset));
        let files: Vec<_> = stored.chunk_by(|a, b| a.0 == b.0).collect();
        if let Some((_, _, literal)) = second {
            self.report(&R1, literal.span, format!("the program has {} weight files", files.len()));
        }
        for file in files {
            let mut end = 64;
            for &(_, offset, literal) in file {
                // 128 is where the first tensor's data lies.
                if offset < end || offset % 64 != 0 || offset == 128 {
                    self.report(&R2, literal.span, format!("no record can start at {offset}"));
                }
                let was_small = end < 1 << 32;
                end = offset.saturating_add(64 + literal.ty.bytes() as u64);
                if was_small && end >= 1 << 32 {
                    self.report(&R16, literal.span, "this tensor takes its file to 4 GiB or more");
                }
            }
        }
    }
}
