//! Where `train` sends its events: stdout, the terminal and TensorBoard.

use std::io::{self, IsTerminal};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use anetrain::events::Event;
use anetrain_views::dashboard::Dashboard;
use anetrain_views::{Progress, TensorBoard};
use indicatif::ProgressBar;

use super::output;

/// Dropping it gives the terminal back.
pub struct Observer {
    json: bool,
    /// Turns until the first event, on a terminal.
    waiting: Option<ProgressBar>,
    /// Gives an event to the dashboard or to the progress bar.
    view: Box<dyn FnMut(&Event)>,
    tensorboard: TensorBoard,
}

impl Observer {
    /// `dashboard` holds the flag that stops the run, if the user asked for a dashboard.
    pub fn new(out: &Path, json: bool, dashboard: Option<&Arc<AtomicBool>>) -> Self {
        let obstacle = dashboard.and(obstacle(json));
        if let Some(obstacle) = obstacle {
            let out = output::shell_word(out);
            output::warn(format_args!("{obstacle}; run `anetrain watch {out}` in another one"));
        }
        let view: Box<dyn FnMut(&Event)> = if let (Some(stop), None) = (dashboard, obstacle) {
            let mut dashboard = Dashboard::new(Arc::clone(stop));
            Box::new(move |event| dashboard.show(event))
        } else {
            let mut progress = Progress::new();
            Box::new(move |event| progress.show(event))
        };
        Self { json, waiting: None, view, tensorboard: TensorBoard::new(out) }
    }

    /// Shows that the run is being prepared.
    pub fn wait(&mut self) {
        let spinner =
            ProgressBar::new_spinner().with_message("reading the data, loading the model");
        spinner.enable_steady_tick(Duration::from_millis(100));
        self.waiting = Some(spinner);
    }

    pub fn show(&mut self, event: &Event) {
        self.waiting = None;
        // It is progress, and no part of the record.
        if self.json && !matches!(event, Event::Scoring(_)) {
            output::line(event.to_json());
        }
        (self.view)(event);
        if let Err(error) = self.tensorboard.write(event) {
            let message = format!(
                "TensorBoard's file stops here ({error}); `anetrain report` still shows the run"
            );
            (self.view)(&Event::Notice(anetrain::events::Notice::new(message)));
        }
    }
}

/// What keeps a dashboard off the terminal.
fn obstacle(json: bool) -> Option<&'static str> {
    if !io::stderr().is_terminal() {
        Some("--dashboard needs a terminal")
    } else if json && io::stdout().is_terminal() {
        Some("--dashboard and --json cannot share a terminal")
    } else {
        None
    }
}
