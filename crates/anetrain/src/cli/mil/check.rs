//! `mil check`, and the way in which findings are shown.

use std::path::{Path, PathBuf};

use anetrain::DeviceKind;
use anetrain::mil::{self, Diagnostic};
use anetrain_ane_sys::Chip;
use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};
use serde_json::json;

use crate::cli::{Common, Failure, Outcome, output};

/// The most findings that are drawn. `--json` gives all.
const MAX_SHOWN: usize = 100;

/// Parse a program, check its types and apply a chip's rules
///
/// It needs no weight file. The exit status is 1 on an error, and 0 on warnings alone.
#[derive(Debug, clap::Args)]
#[command(after_help = "Example:\n  anetrain mil check kernel.mil --chip m1")]
pub struct Args {
    /// The MIL text
    file: PathBuf,
    /// m1 to m5 [default: this Mac's chip, and else m4]
    #[arg(long)]
    chip: Option<Chip>,
}

pub fn run(args: &Args, common: &Common) -> Outcome {
    let text = super::read_text(&args.file)?;
    let chip = args.chip.or_else(|| chip_of(DeviceKind::ANE)).unwrap_or(Chip::M4).to_string();
    let found = mil::check(&text, &chip)?;
    let errors = found.iter().filter(|one| one.is_error).count();
    let (file, warnings) = (args.file.display().to_string(), found.len() - errors);
    if common.json {
        let diagnostics: Vec<_> = found.iter().map(to_json).collect();
        output::json(&json!({
            "file": file, "chip": chip, "errors": errors, "warnings": warnings,
            "diagnostics": diagnostics,
        }));
    } else {
        draw(&args.file, &text, &found).into_iter().for_each(output::line);
        let verdict = if errors == 0 { "passes" } else { "fails" };
        let count = |n: usize, what: &str| format!("{n} {what}{}", if n == 1 { "" } else { "s" });
        let counts = [(errors, "error"), (warnings, "warning")].into_iter().filter(|(n, _)| *n > 0);
        let counts: String = counts.map(|(n, what)| format!(", {}", count(n, what))).collect();
        output::line(format_args!("{file} {verdict} on {chip}{counts}"));
    }
    if errors == 0 { Ok(()) } else { Err(Failure::Reported) }
}

/// The chip whose rules apply on a device, if any do.
pub(super) fn chip_of(device: DeviceKind) -> Option<Chip> {
    anetrain::internal::driver(device).ok().map(|driver| driver.info().chip)
}

fn to_json(one: &Diagnostic) -> serde_json::Value {
    json!({
        "severity": if one.is_error { "error" } else { "warning" },
        "rule": one.rule, "line": one.line, "column": one.column, "message": one.message,
        "remedy": one.remedy, "condition": one.condition, "source": one.source,
    })
}

/// Each finding with its line and a caret. Errors come last, where a terminal leaves them in view.
pub(super) fn draw(file: &Path, text: &str, found: &[Diagnostic]) -> Vec<String> {
    let (errors, warnings): (Vec<_>, Vec<_>) = found.iter().partition(|one| one.is_error);
    let errors = &errors[..errors.len().min(MAX_SHOWN)];
    let warnings = &warnings[..warnings.len().min(MAX_SHOWN - errors.len())];
    let mut drawn: Vec<_> =
        warnings.iter().chain(errors).map(|one| snippet(file, text, one)).collect();
    if found.len() > drawn.len() {
        drawn
            .push(format!("{} more are not shown; --json lists them\n", found.len() - drawn.len()));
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
