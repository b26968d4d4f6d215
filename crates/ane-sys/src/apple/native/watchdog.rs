//! Makes calls into the framework on threads that can be abandoned, since a call on a stalled engine
//! may never return (R53). After one stall it makes no more.

use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::Duration;

use objc2::rc::autoreleasepool;

use crate::{DriverError, ErrorKind, Result, failed, stalled};

const SLICES: u32 = 60;

type Call = Box<dyn FnOnce() -> Result<()> + Send>;

/// A thread that makes one call at a time, until this is dropped.
struct Caller {
    calls: Sender<Call>,
    results: Receiver<Result<()>>,
}

impl Caller {
    fn start() -> Result<Self> {
        let ((calls, inbox), (outbox, results)) = (channel::<Call>(), channel());
        let serve =
            move || inbox.iter().try_for_each(|call| outbox.send(autoreleasepool(|_| call())));
        let thread = std::thread::Builder::new().name("neural engine".into()).spawn(serve);
        thread.map_err(|cause| failed(format!("could not start a thread: {cause}")))?;
        Ok(Self { calls, results })
    }
}

pub struct Watchdog {
    longest_call: Duration,
    idle: Mutex<Vec<Caller>>,
    stall: OnceLock<DriverError>,
}

impl Watchdog {
    pub fn new(longest_call: Duration) -> Self {
        Self { longest_call, idle: Mutex::default(), stall: OnceLock::new() }
    }

    /// Fails if the engine has stalled.
    pub fn check(&self) -> Result<()> {
        self.stall.get().cloned().map_or(Ok(()), Err)
    }

    /// Waits for `call`, which must own all that the engine uses, as it may outlive its caller.
    pub fn run(&self, call: impl FnOnce() -> Result<()> + Send + 'static) -> Result<()> {
        self.run_within(self.longest_call, Box::new(call))
    }

    /// The same for a compile, which has taken over two minutes on a sound engine (R31).
    pub fn run_compile(&self, call: impl FnOnce() -> Result<()> + Send + 'static) -> Result<()> {
        self.run_within(5 * self.longest_call, Box::new(call))
    }

    fn run_within(&self, limit: Duration, call: Call) -> Result<()> {
        self.check()?;
        let idle = || self.idle.lock().unwrap_or_else(PoisonError::into_inner);
        let free = idle().pop();
        let caller = free.map_or_else(Caller::start, Ok)?;
        let died = || failed("the thread that calls the Neural Engine has died");
        caller.calls.send(call).map_err(|_| died())?;
        // The wait is in slices, so that the time that a process is suspended counts for only one.
        let mut waits = (0..SLICES).map(|_| caller.results.recv_timeout(limit / SLICES));
        let answer = waits.find(|it| !matches!(it, Err(RecvTimeoutError::Timeout)));
        let result = match answer.unwrap_or(Err(RecvTimeoutError::Timeout)) {
            Ok(result) => {
                idle().push(caller);
                result
            }
            Err(RecvTimeoutError::Disconnected) => Err(died()),
            Err(RecvTimeoutError::Timeout) => {
                Err(stalled(&format!("a call has taken {} s", limit.as_secs_f64())))
            }
        };
        result.map_err(|error| self.note(error))
    }

    /// Remembers the error if it is a stall.
    pub fn note(&self, error: DriverError) -> DriverError {
        if error.kind == ErrorKind::Stalled {
            self.stall.get_or_init(|| error.clone());
        }
        error
    }
}
