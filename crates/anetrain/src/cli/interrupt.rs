//! Ctrl-C. It ends a command at once with status 130, unless the command has something to save.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use signal_hook::consts::{SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::iterator::Signals;
use signal_hook::low_level;

use super::{Outcome, output};

/// `timeout` and some launchers deliver one signal twice, which must not count as insisting.
const ECHO: Duration = Duration::from_secs(2);

/// The flag to set, and whether to tell the user.
static STOP: OnceLock<(Arc<AtomicBool>, bool)> = OnceLock::new();

/// Starts to listen. It also turns a limit on file size into an error, as a full disk is.
pub fn listen() -> Outcome {
    let mut signals = Signals::new([SIGINT, SIGTERM, SIGXFSZ])?;
    std::thread::Builder::new().name("signals".into()).spawn(move || {
        let mut first: Option<Instant> = None;
        for signal in signals.forever().filter(|&signal| signal != SIGXFSZ) {
            match (STOP.get(), first) {
                (Some((stop, aloud)), None) => {
                    first = Some(Instant::now());
                    stop.store(true, Ordering::Relaxed);
                    if *aloud {
                        output::note(
                            "Saving after this step. Press Ctrl-C again to quit without saving.",
                        );
                    }
                }
                (Some(_), Some(first)) if first.elapsed() < ECHO => {}
                _ => low_level::exit(128 + signal),
            }
        }
    })?;
    Ok(())
}

/// From now on, the first Ctrl-C or request to terminate only sets `stop`.
pub fn defer_to(stop: &Arc<AtomicBool>) {
    STOP.get_or_init(|| (stop.clone(), true));
}

/// The same, with no promise to the user of a save.
pub fn defer_quietly_to(stop: &Arc<AtomicBool>) {
    STOP.get_or_init(|| (stop.clone(), false));
}
