//! Runs work on a thread of its own. The calling thread waits without the interpreter's lock, and wakes to
//! run Python's signal handlers and callbacks.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use pyo3::exceptions::PyKeyboardInterrupt;
use pyo3::prelude::*;
use serde_json::{Value, json};

use crate::{exception, raised};

const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);
/// That of a main thread.
const STACK_BYTES: usize = 8 << 20;

/// What happens after Ctrl-C, or after a callback raises. The exception is raised in the end either way.
#[derive(Clone, Copy, PartialEq)]
pub enum OnInterrupt {
    /// The work has something to save or to leave whole. Only a second Ctrl-C returns before it has.
    Wait,
    /// The call returns at once, and the work ends by itself.
    Leave,
}

enum Message<T> {
    /// Dropping the sender lets the work go on.
    Report(Value, Sender<()>),
    Done(std::thread::Result<anetrain::Result<T>>),
}

/// How work reaches its caller.
pub struct Caller<'a> {
    /// Set once the caller wants the work to end.
    pub stop: &'a Arc<AtomicBool>,
    send: &'a dyn Fn(Value),
}

impl Caller<'_> {
    pub fn is_stopped(&self) -> bool {
        self.stop.load(Ordering::Relaxed)
    }

    /// Returns when the callback has, so that a run can be stopped at the very step that it reported.
    pub fn report(&self, event: Value) {
        (self.send)(event)
    }

    pub fn notify(&self, notices: impl IntoIterator<Item = impl AsRef<str>>) {
        notices
            .into_iter()
            .for_each(|it| self.report(json!({ "event": "notice", "message": it.as_ref() })));
    }

    /// Tells the progress of work that has nothing to save, and ends it if nobody waits for it any more.
    pub fn advance(&self, done: usize, total: usize) {
        self.report(json!({ "event": "progress", "done": done, "total": total }));
        if self.is_stopped() {
            resume_unwind(Box::new(()));
        }
    }
}

/// `work` has so many `threads`. `listener` is called with each report, as JSON.
pub fn run<T: Send + 'static>(
    listener: &Bound<'_, PyAny>,
    threads: Option<usize>,
    on_interrupt: OnInterrupt,
    work: impl FnOnce(&Caller<'_>) -> anetrain::Result<T> + Send + 'static,
) -> PyResult<T> {
    let (py, threads) = (listener.py(), threads.unwrap_or_else(anetrain::default_threads));
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).stack_size(STACK_BYTES).build();
    let pool = pool.map_err(|cause| {
        exception("Device", &format!("cannot start {threads} threads: {cause}; lower --threads"))
    })?;
    let (stop, (sender, mut messages)) = (Arc::new(AtomicBool::new(false)), mpsc::channel());
    let flag = stop.clone();
    pool.spawn(move || {
        let send = |event| {
            let (heard, wait) = mpsc::channel();
            drop(sender.send(Message::Report(event, heard)));
            let _ = wait.recv();
        };
        let result = catch_unwind(AssertUnwindSafe(|| work(&Caller { stop: &flag, send: &send })));
        drop(sender.send(Message::Done(result)));
    });

    let mut interruption: Option<PyErr> = None;
    loop {
        let waiting = &mut messages;
        let (outcome, _heard) = match py.detach(move || waiting.recv_timeout(SIGNAL_INTERVAL)) {
            Ok(Message::Done(result)) => {
                // A failure to save matters more than the interruption that led to it.
                let value = result.unwrap_or_else(|panic| resume_unwind(panic)).map_err(raised)?;
                return interruption.map_or(Ok(value), Err);
            }
            Ok(Message::Report(event, heard)) => {
                (listener.call1((event.to_string(),)).map(drop), Some(heard))
            }
            Err(_) => (Ok(()), None),
        };
        if let Err(error) = outcome.and_then(|()| py.check_signals()) {
            stop.store(true, Ordering::Relaxed);
            let insists = interruption.is_some() && error.is_instance_of::<PyKeyboardInterrupt>(py);
            if on_interrupt == OnInterrupt::Leave || insists {
                return Err(error);
            }
            interruption.get_or_insert(error);
        }
    }
}
