//! Holds a program against what one chip's compiler is reported to take.

mod ops;
mod tensors;
mod text;

use anetrain_chip::Chip;

use crate::graph::Graph;
use crate::resolve::resolve_all;
use crate::{Diagnostic, Program, Rule, Span};

/// The sizes that a chip is reported to take. For a chip that we do not know, use the newest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// The largest height or width of any tensor, which are its last two axes (R11).
    pub axis: usize,
    /// The largest size of any other axis (R11).
    pub channels: usize,
    /// The highest rank (R11).
    pub rank: usize,
    /// The longest contraction of a `matmul` (R12), and the most input channels of a `conv` (R13).
    pub contraction: usize,
    /// The most ops in a program that is known to have compiled (R31).
    pub ops: usize,
    /// The most programs loaded at once (R10).
    pub loaded_programs: usize,
}

impl Limits {
    /// The limits of one chip.
    pub fn of(chip: Chip) -> Self {
        Self {
            axis: if chip >= Chip::M4 { 65536 } else { 16384 },
            channels: 65536,
            rank: 5,
            contraction: 16384,
            ops: 2208,
            loaded_programs: if chip == Chip::M2 { 112 } else { 119 },
        }
    }
}

/// Type-checks a program and applies a chip's rules. The findings are in order of the text.
pub fn check(program: &Program, chip: Chip) -> Vec<Diagnostic> {
    let (graph, found) = resolve_all(program);
    let (well_typed, limits) = (found.is_empty(), Limits::of(chip));
    let mut checker = Checker { program, graph: &graph, well_typed, chip, limits, found };
    checker.text();
    checker.tensors();
    checker.ops();
    checker.found.sort_by_key(|diagnostic| diagnostic.span.start);
    checker.found
}

struct Checker<'a> {
    program: &'a Program,
    graph: &'a Graph,
    /// If not, the graph has gaps, and rules about what is missing or unused would mislead.
    well_typed: bool,
    chip: Chip,
    limits: Limits,
    found: Vec<Diagnostic>,
}

impl Checker<'_> {
    fn report(&mut self, rule: &'static Rule, span: Span, message: impl Into<String>) {
        if let Some(severity) = rule.severity(self.chip) {
            self.found.push(Diagnostic { severity, rule, message: message.into(), span });
        }
    }
}
