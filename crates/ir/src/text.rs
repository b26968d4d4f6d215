//! The readable text form of types, ops, functions and programs.

use std::fmt::{self, Display, Formatter};

use crate::{Function, Op, Program, Rotation, Skip, Type, Value};

fn list<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    let items: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    items.join(", ")
}

impl Display for Value {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "%{}", self.index())
    }
}

impl Display for Type {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Type::Activation(width) => write!(f, "[tokens, {width}]"),
            Type::Matrix(rows, columns) => write!(f, "[{rows}, {columns}]"),
            Type::Vector(length) => write!(f, "[{length}]"),
        }
    }
}

impl Display for Op {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.name(), list(self.operands()))?;
        match self {
            Op::Scale { factor, .. } => write!(f, " by {factor}"),
            Op::MatMul { .. } if self.as_linear().is_some() => Ok(()),
            Op::MatMul { transpose_a, transpose_b, .. } => {
                write!(f, " transposed={transpose_a},{transpose_b}")
            }
            Op::RmsNorm { epsilon, .. }
            | Op::RmsNormInputGrad { epsilon, .. }
            | Op::RmsNormGainGrad { epsilon, .. } => write!(f, " epsilon={epsilon:e}"),
            Op::Rope { rotation, inverse, .. } => {
                let direction = if *inverse { " inverse" } else { "" };
                write!(f, " size={}{direction}", rotation.head_size)?;
                if *rotation != Rotation::new(rotation.frequencies.clone()) {
                    write!(f, " pairs={} gain={}", rotation.pairs(), rotation.gain)?;
                }
                Ok(())
            }
            Op::Attention { heads, .. } | Op::AttentionGrad { heads, .. } => {
                write!(f, " heads={}/{} size={}", heads.query, heads.key_value, heads.size)?;
                heads.window.iter().try_for_each(|window| write!(f, " window={window}"))
            }
            Op::DeltaRule { heads, .. } | Op::DeltaRuleGrad { heads, .. } => {
                write!(
                    f,
                    " heads={}/{} sizes={}/{}",
                    heads.value, heads.key, heads.value_size, heads.key_size
                )
            }
            Op::Conv { reversed, .. } => f.write_str(if *reversed { " reversed" } else { "" }),
            Op::ScaleBy { .. } | Op::ConvWeightGrad { .. } => Ok(()),
            Op::Add(..) | Op::Mul(..) | Op::AddBias { .. } | Op::Glu { .. } | Op::SumTokens(..) => {
                Ok(())
            }
            Op::FakeQuant { .. } | Op::Fused { .. } | Op::FusedGrad { .. } => Ok(()),
        }
    }
}

impl Display for Function {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let typed = |values: &[Value]| {
            list(values.iter().map(|&value| format!("{value}: {}", self.ty(value))))
        };
        writeln!(f, "fn {}({}) {{", self.name(), typed(self.inputs()))?;
        for node in self.nodes() {
            writeln!(f, "    {} = {}", typed(&node.results), node.op)?;
        }
        writeln!(f, "    return {}\n}}", list(self.outputs()))
    }
}

impl Display for Program {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for function in &self.functions {
            writeln!(f, "{function}")?;
        }
        for (table, rows) in self.tables_with_rows() {
            let (table, rows) = (&self.param(table).name, &self.param(rows).name);
            writeln!(f, "{table}[{}] = {rows}", list(self.token_row_ids()))?;
        }
        writeln!(f, "x = embed {}", self.param(self.embedding).name)?;
        for call in &self.calls {
            let params = call.params.iter().map(|&id| self.param(id).name.clone());
            let skips = call.skips.iter().map(|skip| match *skip {
                Skip::Embedding => "embedded".into(),
                Skip::Lookup(table) => format!("embed {}", self.param(table).name),
                Skip::Mask { .. } => "mask".into(),
                Skip::Output { call, output } => format!("{}[{output}]", self.calls[call].name),
            });
            let function = self.functions[call.function].name();
            writeln!(f, "x = {function}(x, {})", list(params.chain(skips)))?;
        }
        let cap = self.logit_cap.map_or(String::new(), |cap| format!(" cap={cap}"));
        writeln!(f, "loss = classify x, {}{cap}", self.param(self.classifier).name)
    }
}
