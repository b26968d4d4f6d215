//! Ctrl-C, a request to terminate, and a terminal that closes. Each ends a command at once, unless
//! the command has something to save.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::iterator::Signals;
use signal_hook::low_level;

use super::{Outcome, output};

/// `timeout` and some launchers deliver one signal twice, which must not count as insisting.
const ECHO: Duration = Duration::from_secs(2);

/// The flag to set, and whether to tell the user.
static STOP: OnceLock<(Arc<AtomicBool>, bool)> = OnceLock::new();

/// Starts to listen. It also turns a limit on file size into an error, as a full disk is.
pub fn listen() -> Outcome {
    // `nohup` has the process ignore a hang-up, so that it goes on. A handler would undo that.
    let hang_up = (!is_ignored(SIGHUP)).then_some(SIGHUP);
    let mut signals = Signals::new([SIGINT, SIGTERM, SIGXFSZ].into_iter().chain(hang_up))?;
    std::thread::Builder::new().name("signals".into()).spawn(move || {
        let mut first: Option<Instant> = None;
        for signal in signals.forever().filter(|&signal| signal != SIGXFSZ) {
            match (STOP.get(), first) {
                (Some((stop, aloud)), None) => {
                    first = Some(Instant::now());
                    stop.store(true, Ordering::Relaxed);
                    if *aloud {
                        output::note(
                            "Stopping and saving. Press Ctrl-C again to quit without saving.",
                        );
                    }
                }
                (Some(_), Some(first)) if signal == SIGHUP || first.elapsed() < ECHO => {}
                _ => low_level::exit(128 + signal),
            }
        }
    })?;
    Ok(())
}

fn is_ignored(signal: libc::c_int) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only fills it.
    unsafe {
        let mut present: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut present) == 0
            && present.sa_sigaction == libc::SIG_IGN
    }
}

/// From now on, the first of these signals only sets `stop`.
pub fn defer_to(stop: &Arc<AtomicBool>) {
    STOP.get_or_init(|| (stop.clone(), true));
}

/// The same, with no promise to the user of a save.
pub fn defer_quietly_to(stop: &Arc<AtomicBool>) {
    STOP.get_or_init(|| (stop.clone(), false));
}
