//! The full-screen view of a run: beside the trainer, or from another terminal.

mod charts;
mod layout;
mod panels;
mod screen;

use std::fs;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anetrain_events::{Event, History, Notice, Reader};

pub use layout::Picture;
pub use screen::Exit;
use screen::{Screen, Stream};

use crate::{Progress, figures};

/// How soon a key, a signal or a new size is answered.
const TICK: Duration = Duration::from_millis(50);

/// The least time from one picture of new events to the next. Drawing takes time from training.
const REFRESH: Duration = Duration::from_millis(250);

/// Why `watch` stopped early.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The run's events cannot be read.
    #[error(transparent)]
    Events(#[from] anetrain_events::Error),
    /// The terminal cannot be used.
    #[error("cannot use the terminal: {0}; pipe the output to `cat` for one plain picture")]
    Terminal(#[from] io::Error),
}

/// Follows a run on the terminal at stdout until the user leaves or `stop` is set. It only reads
/// the run.
pub fn watch(mut reader: Reader, stop: &Arc<AtomicBool>) -> Result<Exit, Error> {
    let mut screen = Screen::open(Stream::Stdout, stop)?;
    let mut refreshed = None::<Instant>;
    loop {
        if refreshed.is_none_or(|at| at.elapsed() >= REFRESH) || screen.was_resized() {
            refreshed = Some(Instant::now());
            reader.refresh()?;
            let is_live = reader.history().end.is_none();
            let keys = if is_live { "q quits; the run goes on" } else { "q quits" };
            screen.draw(Picture { keys, ..Picture::of_file(&reader) })?;
        }
        if let Some(exit) = screen.wait(TICK) {
            return Ok(exit);
        }
    }
}

impl<'a> Picture<'a> {
    /// A run as its file has it, with the time since the file last grew.
    pub fn of_file(reader: &'a Reader) -> Self {
        let written = fs::metadata(reader.path()).and_then(|file| file.modified());
        let silence = written.ok().and_then(|time| time.elapsed().ok()).unwrap_or_default();
        Self { history: reader.history(), silence, keys: "" }
    }
}

/// The dashboard of a run in this process, on the terminal at stderr.
///
/// It is up from the run's start to its end, or until the user closes it. Before and after that,
/// [`Progress`] shows the events. Dropping it restores the terminal.
#[derive(Debug)]
pub struct Dashboard {
    events: Option<mpsc::Sender<Event>>,
    thread: Option<JoinHandle<()>>,
}

impl Dashboard {
    /// Ctrl-C or a signal to end sets `stop`, and the dashboard closes once it is set.
    pub fn new(stop: Arc<AtomicBool>) -> Self {
        let (events, receiver) = mpsc::channel();
        let thread = thread::spawn(move || follow(&receiver, &stop));
        Self { events: Some(events), thread: Some(thread) }
    }

    /// Takes in the next event. It never waits for the terminal.
    pub fn show(&mut self, event: &Event) {
        if let Some(events) = &self.events {
            // The run matters more than its picture, so it outlives a dashboard that has died.
            _ = events.send(event.clone());
        }
    }
}

impl Drop for Dashboard {
    fn drop(&mut self) {
        self.events = None;
        _ = self.thread.take().map(JoinHandle::join);
    }
}

fn follow(events: &mpsc::Receiver<Event>, stop: &Arc<AtomicBool>) {
    let mut progress = Progress::new();
    for event in events {
        if !matches!(event, Event::Start(_) | Event::Resume(_)) {
            progress.show(&event);
            continue;
        }
        let mut history = History::default();
        history.record(event.clone());
        let parting = match take_over(events, &mut history, stop) {
            Ok(None | Some(Exit::Quit)) => None,
            Ok(Some(Exit::Interrupt)) => {
                stop.store(true, Ordering::SeqCst);
                Some("Saving after this step.".into())
            }
            Err(error) => Some(format!("the dashboard cannot use the terminal: {error}")),
        };
        // The screen is gone, so what should stay in the scrollback is said again.
        progress.show(&event);
        history.notices.extend(parting.map(Notice::new));
        latest_events(history).for_each(|event| progress.show(&event));
    }
}

/// The steps that give the present speed, the last evaluation and sample, every notice, and the end.
fn latest_events(mut history: History) -> impl Iterator<Item = Event> {
    let steps = figures::recent(&history.steps).to_vec();
    (steps.into_iter().map(Event::Step))
        .chain(history.evaluations.pop().map(Event::Evaluation))
        .chain(history.samples.pop().map(Event::Sample))
        .chain(history.notices.into_iter().map(Event::Notice))
        .chain(history.end.map(Event::End))
}

/// Holds the terminal until the user leaves, or until the run ends, which gives `None`.
fn take_over(
    events: &mpsc::Receiver<Event>,
    history: &mut History,
    stop: &Arc<AtomicBool>,
) -> io::Result<Option<Exit>> {
    let mut screen = Screen::open(Stream::Stderr, stop)?;
    let (mut drawn, mut stale) = (None::<Instant>, true);
    loop {
        match events.try_recv() {
            Ok(event) => {
                history.record(event);
                stale = true;
                continue;
            }
            Err(mpsc::TryRecvError::Empty) if history.end.is_none() => {}
            Err(_) => return Ok(None),
        }
        if stale && drawn.is_none_or(|at| at.elapsed() >= REFRESH) || screen.was_resized() {
            (drawn, stale) = (Some(Instant::now()), false);
            let keys = "Ctrl-C saves and stops · q hides this";
            screen.draw(Picture { history, silence: Duration::ZERO, keys })?;
        }
        if let Some(exit) = screen.wait(TICK) {
            return Ok(Some(exit));
        }
    }
}
