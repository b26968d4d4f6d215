//! `anetrain report`.

use std::fs;
use std::io::{IsTerminal, Read};
use std::path::{Path, PathBuf};

use anetrain_events::Reader;
use anetrain_views::report::{self, Run};

use super::{Common, Failure, Outcome, output};

/// Compare runs in a table, and write one HTML page of their plots, settings and samples
#[derive(Debug, clap::Args)]
#[command(after_help = "Example:\n  anetrain report run\n  \
                        anetrain report runs/lora runs/full --out compared.html")]
pub struct Args {
    /// The runs' folders
    #[arg(value_name = "DIR", required = true)]
    runs: Vec<PathBuf>,
    /// The page to write
    #[arg(long, value_name = "FILE", default_value = "report.html")]
    out: PathBuf,
}

pub fn run(args: Args, common: &Common) -> Outcome {
    let out = args.out.display();
    let mut runs = Vec::new();
    for folder in &args.runs {
        let reader = Reader::open(folder)?;
        // A run that has just begun has an empty record, which would pass the check below.
        if fs::canonicalize(&args.out).ok() == fs::canonicalize(reader.path()).ok() {
            return Err(Failure::new(format!("{out} is a run's record; give another --out")));
        }
        runs.push(Run { name: folder.display().to_string(), history: reader.into_history() });
    }
    if !is_replaceable(&args.out) {
        let message = format!("{out} exists and is not an HTML page; give another --out");
        return Err(Failure::new(message));
    }
    let unwritable =
        |error| Failure::new(format!("cannot write {out}: {error}; give another file as --out"));
    args.out.parent().map_or(Ok(()), fs::create_dir_all).map_err(unwritable)?;
    fs::write(&args.out, report::render(&runs)).map_err(unwritable)?;
    let results: Vec<_> = runs.iter().map(Run::summary).collect();
    common.show(
        &serde_json::json!({ "path": out.to_string(), "runs": runs.len(), "results": results }),
        || {
            // A script that reports on one run takes the output for the page's path.
            if runs.len() > 1 || std::io::stdout().is_terminal() {
                output::line(report::table(&runs));
            }
            output::line(out)
        },
    );
    Ok(())
}

/// Whether `path` holds nothing but, at most, an HTML page.
fn is_replaceable(path: &Path) -> bool {
    if !path.metadata().is_ok_and(|found| found.is_file() && found.len() > 0) {
        return true;
    }
    let mut start = Vec::new();
    let read = fs::File::open(path).and_then(|file| file.take(1024).read_to_end(&mut start));
    read.is_ok() && start.trim_ascii_start().to_ascii_lowercase().starts_with(b"<!doctype html")
}
