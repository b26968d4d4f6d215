//! `anetrain watch`.

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::sync::Arc;

use anetrain_events::Reader;
use anetrain_views::dashboard::{self, Exit, Picture};

use super::{Common, Failure, Outcome, interrupt, output};

/// Show the dashboard of a live or a finished run
///
/// It only reads the run's events, so closing it leaves the run alone. Without a terminal it prints
/// the dashboard once, as plain text.
#[derive(Debug, clap::Args)]
#[command(after_help = "Example:\n  anetrain watch run")]
pub struct Args {
    /// The run's folder
    #[arg(value_name = "DIR")]
    run: PathBuf,
}

pub fn run(args: Args, common: &Common) -> Outcome {
    let reader = Reader::open(&args.run)?;
    if common.json {
        let history = reader.history();
        output::json(&serde_json::json!({
            "state": anetrain_views::state(history),
            "step": history.step(),
            "total_steps": history.start.as_ref().map(|start| start.total_steps),
            "loss": history.steps.last().map(|step| step.loss),
            "val_loss": history.evaluations.last().map(|evaluation| evaluation.loss),
        }));
    } else if !io::stdout().is_terminal() {
        output::text(&Picture::of_file(&reader).to_text(80, 24));
    } else {
        // The terminal must be restored before the process ends.
        let stop = Arc::default();
        interrupt::defer_quietly_to(&stop);
        if dashboard::watch(reader, &stop)? == Exit::Interrupt {
            return Err(Failure::Interrupted);
        }
    }
    Ok(())
}
