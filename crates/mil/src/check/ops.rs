//! Rules about single ops and the ways in which they are joined.

use std::collections::HashMap;

use super::Checker;
use crate::graph::{Binary, Node, Op, Unary, Value};
use crate::rules::*;
use crate::{DType, Data, Span};

/// Whether the op runs on the engine's multiply-accumulate units.
fn is_product(op: &Op) -> bool {
    matches!(
        op,
        Op::Matmul { .. }
            | Op::Linear { .. }
            | Op::Conv { .. }
            | Op::Einsum { .. }
            | Op::Attention { .. }
    )
}

impl Checker<'_> {
    pub(super) fn ops(&mut self) {
        let graph = self.graph;
        graph.nodes().for_each(|(value, node)| self.op(value, node));
        if !self.well_typed {
            return;
        }
        self.dead_code();
        let function = self.program.header.function.span;
        let count = graph.nodes().filter(|(value, _)| !graph[*value].constant).count();
        if count > self.limits.ops {
            self.report(&R31, function, format!("the program has {count} ops"));
        }
        if !graph.nodes().any(|(_, node)| is_product(&node.op)) {
            self.report(&R28, function, "the program has no `conv` or `matmul`");
        }
    }

    fn op(&mut self, value: Value, node: &Node) {
        let (graph, span, name) = (self.graph, node.spelling.span, &node.spelling.text);
        match &node.op {
            Op::Unary { function: Unary::Sin | Unary::Cos, .. } => {
                self.report(&R24_TRIGONOMETRY, span, format!("{} has no `{name}`", self.chip));
            }
            Op::Unary { .. } if ["sigmoid", "silu", "tanh", "gelu"].contains(&name.as_str()) => {
                self.report(&R40, span, format!("`{name}` comes from a coarse table"));
            }
            &Op::Binary { function: Binary::Mul, x, y } => {
                self.factor(span, x, y);
                self.factor(span, y, x);
            }
            Op::Reduce { .. } if name == "reduce_mean" => {
                self.report(&R20, span, "`reduce_mean` fails on some systems");
            }
            &Op::Softmax { x, axis } if !graph.shape(x)[axis].is_power_of_two() => {
                let size = graph.shape(x)[axis];
                self.report(&R29, span, format!("`softmax` runs over {size} elements"));
            }
            Op::LayerNorm { gamma, beta, .. } => {
                let width = gamma.or(*beta).map_or(0, |learned| graph[learned].ty.elements());
                if width >= 1024 {
                    self.report(&R30, span, format!("`layer_norm` has a gain or bias of {width}"));
                }
            }
            &Op::Matmul { x, y, transpose_x, .. } => self.matmul(span, x, y, transpose_x),
            &Op::Linear { weight, .. } if !graph[weight].constant => {
                self.report(&R22_LINEAR, span, "this `linear` has a run-time weight");
            }
            &Op::Conv { x, weight, window, .. } => self.conv(span, x, weight, window.groups),
            &Op::Attention { mask: Some(mask), .. } if graph[mask].constant => {
                let mask = &graph[mask].name.text;
                self.report(&R19, span, format!("the engine ignores the constant mask `{mask}`"));
            }
            Op::Slice { runs, .. } => {
                if let Some(last) = runs.last().filter(|last| last.start > 0) {
                    let message = format!("`{name}` starts at {} on the last axis", last.start);
                    self.report(&R37, span, message);
                }
            }
            Op::Concat { values, .. } if name == "concat" => self.concat(span, values),
            Op::Gather { .. } => self.report(&R24, span, "the compiler refuses `gather`"),
            Op::Dequantize(affine) if graph[value].constant => {
                let scales = graph[affine.scale].ty.elements();
                if scales > 1 {
                    self.report(&R33_SCALES, span, format!("these weights have {scales} scales"));
                }
            }
            _ => {}
        }
    }

    /// `x` times `factor`, if that is a constant scalar.
    fn factor(&mut self, span: Span, x: Value, factor: Value) {
        let graph = self.graph;
        let (Some(Data::Floats(factor)), Some(source)) = (graph.data(factor), graph.node(x)) else {
            return;
        };
        match (&source.op, &factor[..]) {
            (Op::Reduce { .. }, [0.0]) => {
                self.report(&R25, span, "a reduction is multiplied by a constant that is zero");
            }
            (&Op::Conv { weight, .. } | &Op::Linear { weight, .. }, [factor])
                if graph[weight].constant && factor.abs() < 1.0 =>
            {
                let weight = &graph[weight].name.text;
                self.report(&R43, span, format!("the factor {factor} is folded into `{weight}`"));
            }
            _ => {}
        }
    }

    fn matmul(&mut self, span: Span, x: Value, y: Value, transpose_x: bool) {
        let shape = self.graph.shape(x);
        let length = shape[shape.len() - 1 - usize::from(transpose_x)];
        let message = format!("`matmul` contracts over {length} elements");
        if length > self.limits.contraction {
            self.report(&R12, span, format!("{message}, above {}", self.limits.contraction));
        } else if !length.is_multiple_of(32) {
            self.report(&R14, span, message);
        }
        if x == y {
            let name = &self.graph[x].name.text;
            self.report(&R26, span, format!("`{name}` is both operands of `matmul`"));
        }
    }

    fn conv(&mut self, span: Span, x: Value, weight: Value, groups: usize) {
        let (batch, channels) = (self.graph.shape(x)[0], self.graph.shape(x)[1]);
        if channels > self.limits.contraction {
            self.report(&R13, span, format!("`conv` has {channels} input channels"));
        }
        if !self.graph[weight].constant && (batch > 1 || groups > 1) {
            let fault =
                if batch > 1 { format!("a batch of {batch}") } else { format!("{groups} groups") };
            self.report(&R22, span, format!("`conv` has a run-time weight and {fault}"));
        }
    }

    fn concat(&mut self, span: Span, values: &[Value]) {
        let mut seen = HashMap::new();
        for &value in values {
            let Some(Op::Slice { x, runs }) = self.graph.node(value).map(|node| &node.op) else {
                continue;
            };
            let starts: Vec<_> = runs.iter().map(|run| run.start).collect();
            if *seen.entry((*x, starts)).or_insert(value) != value {
                let name = &self.graph[*x].name.text;
                return self.report(&R26, span, format!("two slices of `{name}` have one start"));
            }
        }
    }

    fn dead_code(&mut self) {
        let (graph, live) = (self.graph, self.graph.live());
        let unused = |(value, node): &(Value, &Node)| {
            !live[value.index()] && !graph[*value].constant && node.spelling.text != "split"
        };
        for (value, node) in graph.nodes().filter(unused) {
            let constant =
                |one: &Value| graph[*one].constant && graph[*one].ty.dtype == DType::Fp16;
            let narrows =
                matches!(&node.op, Op::Reduce { reduced, .. } if reduced.last() == Some(&true));
            let rule =
                if narrows || node.operands.iter().any(constant) { &R25 } else { &R25_OTHER };
            let name = &graph[value].name;
            self.report(rule, name.span, format!("no output needs `{}`", name.text));
        }
    }
}
