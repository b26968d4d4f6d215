//! `anetrain completions`.

use clap::CommandFactory;

use super::{Cli, Common, Outcome, output};

/// Print a script that completes commands and options in your shell
#[derive(Debug, clap::Args)]
#[command(after_help = "Example:\n  anetrain completions zsh > ~/.zfunc/_anetrain")]
pub struct Args {
    /// The shell to write the script for
    shell: clap_complete::Shell,
}

pub fn run(args: Args, common: &Common) -> Outcome {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Cli::command(), "anetrain", &mut script);
    let script = String::from_utf8_lossy(&script);
    common.show(&serde_json::json!({ "script": script }), || output::text(&script));
    Ok(())
}
