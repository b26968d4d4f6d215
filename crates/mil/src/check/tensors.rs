//! Rules about the sizes and types of tensors and ports.

use super::Checker;
use crate::DType;
use crate::graph::{Op, Origin, Value};
use crate::rules::{R4, R11, R11_PORT, R23, R23_PORT, R27, R27_IDENTITY};

impl Checker<'_> {
    pub(super) fn tensors(&mut self) {
        let graph = self.graph;
        // A layer's constant weights count as channels; other constants count as activations.
        let mut activation: Vec<_> = graph.values.iter().map(|value| !value.constant).collect();
        for (value, node) in graph.nodes() {
            if !graph[value].constant && !matches!(node.op, Op::Conv { .. } | Op::Linear { .. }) {
                node.operands.iter().for_each(|operand| activation[operand.index()] = true);
            }
        }
        for (value, _) in graph.definitions() {
            self.size(value, activation[value.index()]);
        }
        graph.inputs.iter().chain(&graph.outputs).for_each(|&port| self.port(port));
        if self.well_typed {
            self.outputs();
            self.precision();
        }
    }

    fn size(&mut self, value: Value, activation: bool) {
        let (definition, limits, chip) = (&self.graph[value], self.limits, self.chip);
        let (name, rank) = (&definition.name.text, definition.ty.rank());
        let is_table = definition.constant && rank == 6;
        if rank > limits.rank && (activation || !is_table) {
            let message = format!("`{name}` has rank {rank}, above the limit of {}", limits.rank);
            return self.report(&R11, definition.type_span, message);
        }
        for (axis, &size) in definition.ty.shape.iter().enumerate() {
            let (role, limit) = match rank - axis {
                1 if activation => ("width", limits.axis),
                2 if activation => ("height", limits.axis),
                _ => ("channel count", limits.channels),
            };
            if size > limit {
                let message = format!("`{name}` has a {role} of {size}, above {limit} on {chip}");
                return self.report(&R11, definition.type_span, message);
            }
        }
    }

    fn port(&mut self, port: Value) {
        let definition = &self.graph[port];
        let (name, ty, span) = (&definition.name.text, &definition.ty, definition.type_span);
        match ty.dtype {
            DType::Fp16 => {}
            DType::Fp32 => self.report(&R23_PORT, span, format!("the port `{name}` is fp32")),
            other => return self.report(&R23, span, format!("the port `{name}` is {other}")),
        }
        if ty.rank() == 5 {
            self.report(&R11_PORT, span, format!("the port `{name}` has rank 5"));
        }
        let row = ty.shape.last().unwrap_or(&1) * ty.dtype.bits() / 8;
        if row % 64 != 0 {
            let padded = row.next_multiple_of(64);
            let message =
                format!("the {row}-byte rows of the port `{name}` lie {padded} bytes apart");
            self.report(&R4, span, message);
        }
    }

    fn outputs(&mut self) {
        for (&output, name) in self.graph.outputs.iter().zip(&self.program.outputs) {
            let (rule, fault) = match &self.graph[output].origin {
                Origin::Input => (&R27, "an input"),
                _ if self.graph[output].constant => (&R27, "a constant"),
                Origin::Node(node) if node.spelling.text == "identity" => {
                    (&R27_IDENTITY, "made by `identity`")
                }
                _ => continue,
            };
            self.report(rule, name.span, format!("the output `{}` is {fault}", name.text));
        }
    }

    /// fp32 may stand only between a port and its cast.
    fn precision(&mut self) {
        let graph = self.graph;
        let mut returned = vec![false; graph.values.len()];
        graph.outputs.iter().for_each(|output| returned[output.index()] = true);
        for (value, node) in graph.nodes() {
            let (op, dtype) = (&node.spelling, graph[value].ty.dtype);
            let wide = |value: &Value| graph[*value].ty.dtype == DType::Fp32;
            if !matches!(node.op, Op::Cast { .. }) {
                if node.operands.iter().any(wide) {
                    self.report(&R23, op.span, format!("`{}` computes in fp32", op.text));
                }
            } else if matches!(dtype, DType::Fp32 | DType::Int32) && !returned[value.index()] {
                self.report(&R23, op.span, format!("this cast to {dtype} is not at an output"));
            }
        }
    }
}
