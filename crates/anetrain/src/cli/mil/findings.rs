//! Draws findings as a compiler does, each with its line and a caret.

use std::path::Path;

use anetrain::mil::Diagnostic;
use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};

/// The most findings that are drawn. `mil check --json` gives all.
const MAX_SHOWN: usize = 100;

/// Errors come last, where a terminal leaves them in view.
pub fn draw(file: &Path, text: &str, found: &[Diagnostic]) -> Vec<String> {
    let (errors, warnings): (Vec<_>, Vec<_>) = found.iter().partition(|one| one.is_error);
    let errors = &errors[..errors.len().min(MAX_SHOWN)];
    let warnings = &warnings[..warnings.len().min(MAX_SHOWN - errors.len())];
    let mut drawn: Vec<_> =
        warnings.iter().chain(errors).map(|one| snippet(file, text, one)).collect();
    if let hidden @ 1.. = found.len() - drawn.len() {
        drawn
            .push(format!("{hidden} more are not shown; `anetrain mil check --json` lists them\n"));
    }
    drawn
}

fn snippet(file: &Path, text: &str, one: &Diagnostic) -> String {
    let start = text[..one.span.start].rfind(['\n', '\u{feff}']);
    let start = start.map_or(0, |at| text.ceil_char_boundary(at + 1));
    let line = text[start..].lines().next().unwrap_or_default();
    let [from, to] = [one.span.start, one.span.end].map(|at| (at - start).min(line.len()));
    let source = Snippet::source(line)
        .line_start(one.line)
        .path(file.to_string_lossy())
        .annotation(AnnotationKind::Primary.span(from..to));
    let level = if one.is_error { Level::ERROR } else { Level::WARNING };
    let mut group = level.primary_title(&one.message).id(one.rule).element(source);
    if one.rule.starts_with('R') {
        group = group.element(Level::NOTE.message(format!("{} ({})", one.condition, one.source)));
    }
    Renderer::plain().render(&[group.element(Level::HELP.message(one.remedy))]) + "\n"
}
