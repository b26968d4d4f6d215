//! `mil check`.

use std::path::{Path, PathBuf};

use anetrain::DeviceKind;
use anetrain::mil::{self, Diagnostic};
use serde_json::json;

use super::findings::draw;
use crate::cli::{Common, Failure, Outcome, output};

/// Parse programs, check their types and apply a chip's rules
///
/// It needs no weight file. The exit status is 1 on an error, and 0 on warnings alone.
#[derive(Debug, clap::Args)]
#[command(after_help = "Example:\n  anetrain mil check kernel.mil --chip m1")]
pub struct Args {
    /// One or more files of MIL text
    #[arg(required = true)]
    files: Vec<PathBuf>,
    /// m1 to m6 [default: this Mac's chip, and else m4]
    #[arg(long, value_parser = chip)]
    chip: Option<String>,
}

pub fn run(args: &Args, common: &Common) -> Outcome {
    let chip = args.chip.clone().or_else(|| DeviceKind::ANE.chip()).unwrap_or("m4".into());
    let mut outcome = Ok(());
    for path in &args.files {
        // One file that fails, or cannot be read, does not stop the others.
        if let Err(failure) = check(path, &chip, common) {
            let _status = failure.report();
            outcome = Err(Failure::Reported);
        }
    }
    outcome
}

fn check(path: &Path, chip: &str, common: &Common) -> Outcome {
    let text = super::read_text(path)?;
    let found = mil::check(&text, chip)?;
    let errors = found.iter().filter(|one| one.is_error).count();
    let (file, warnings) = (path.display().to_string(), found.len() - errors);
    if common.json {
        let diagnostics: Vec<_> = found.iter().map(to_json).collect();
        output::json(&json!({
            "file": file, "chip": chip, "errors": errors, "warnings": warnings,
            "diagnostics": diagnostics,
        }));
    } else {
        draw(path, &text, &found).into_iter().for_each(output::line);
        let verdict = if errors == 0 { "passes" } else { "fails" };
        let count = |n: usize, what: &str| format!("{n} {what}{}", if n == 1 { "" } else { "s" });
        let counts = [(errors, "error"), (warnings, "warning")].into_iter().filter(|(n, _)| *n > 0);
        let counts: String = counts.map(|(n, what)| format!(", {}", count(n, what))).collect();
        output::line(format_args!("{file} {verdict} on {chip}{counts}"));
    }
    if errors == 0 { Ok(()) } else { Err(Failure::Reported) }
}

fn to_json(one: &Diagnostic) -> serde_json::Value {
    json!({
        "severity": if one.is_error { "error" } else { "warning" },
        "rule": one.rule, "line": one.line, "column": one.column, "message": one.message,
        "remedy": one.remedy, "condition": one.condition, "source": one.source,
    })
}

fn chip(name: &str) -> anetrain::Result<String> {
    Ok(format!("sim:{name}").parse::<DeviceKind>()?.chip().unwrap_or_default())
}
