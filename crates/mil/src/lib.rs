//! MIL, the language of Apple's Neural Engine compiler, as a typed syntax tree.
//!
//! A [`Program`] is what the text says. It comes from a [`Builder`] or from [`parse`], and prints
//! with `Display`. A [`graph::Graph`] is what a well-typed program means. [`check()`] holds a
//! program against one chip's [`RULES`].
//!
//! Internal to anetrain: nothing here is a stable interface.

pub mod blob;
mod builder;
mod check;
pub mod coreml;
mod diagnostic;
pub mod graph;
mod infer;
mod parse;
mod print;
mod resolve;
mod rules;
mod tree;
mod types;
mod weight_files;

pub use builder::{Arg, Builder, Module, input_name, output_name};
pub use check::{Limits, check};
pub use diagnostic::Diagnostic;
pub use graph::Value;
pub use parse::{MAX_TEXT_BYTES, parse};
pub use resolve::resolve;
pub use rules::{RULES, Rule, Severity};
pub use tree::{
    Argument, Attribute, Data, Header, Literal, Name, Operand, Program, Span, Statement, Variable,
};
pub use types::{DType, Type};
use types::{MAX_ELEMENTS, MAX_RANK};
pub use weight_files::{join_weight_files, weight_files};
