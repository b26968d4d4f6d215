//! How a worker shares its core with another program.
//!
//! If the system takes a worker off its core in the middle of a task, every other thread waits a whole
//! time slice for that task. So a worker offers its core between tasks, before its slice can end. If
//! somebody keeps taking it, the worker goes on to sleep for over half of the time. The system then
//! owes it time, and lets it finish each turn. Meanwhile the other threads take its tasks.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

/// Under the shortest time slice of Linux and macOS.
const TURN: Duration = Duration::from_micros(1500);
const NAP: Duration = Duration::from_millis(2);

/// An offer that takes this long was taken up.
const TAKEN: Duration = Duration::from_micros(500);

/// The most naps before the next offer, which shows whether the other program is still busy.
const MOST_NAPS: u32 = 32;

/// What to do at the end of a turn.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Sharing {
    /// The naps that will follow the next offer, if it is taken.
    next_naps: u32,
    naps_left: u32,
}

impl Sharing {
    /// Naps grow while offers keep being taken, so a short burst of other work costs only a few.
    fn after_offer(self, is_taken: bool) -> Self {
        if is_taken {
            Self { next_naps: (2 * self.next_naps).clamp(1, MOST_NAPS), naps_left: self.next_naps }
        } else {
            Self { next_naps: self.next_naps / 2, naps_left: 0 }
        }
    }
}

pub(crate) struct Turns {
    began: Instant,
    sharing: Sharing,
}

impl Turns {
    pub(crate) fn new() -> Self {
        Self { began: Instant::now(), sharing: Sharing::default() }
    }

    /// The worker has just been off its core, or offered it.
    pub(crate) fn begin(&mut self) {
        self.began = Instant::now();
    }

    /// Gives way if the turn is over. The worker must hold no task. `napping` counts it while it sleeps.
    pub(crate) fn give_way(&mut self, napping: &AtomicUsize) {
        let now = Instant::now();
        if now - self.began < TURN {
            return;
        }
        if self.sharing.naps_left > 0 {
            self.sharing.naps_left -= 1;
            napping.fetch_add(1, Relaxed);
            thread::sleep(NAP);
            napping.fetch_sub(1, Relaxed);
        } else {
            thread::yield_now();
            self.sharing = self.sharing.after_offer(now.elapsed() > TAKEN);
        }
        self.begin();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_worker_naps_only_while_its_offers_keep_being_taken() {
        let naps = |offers: &[bool]| {
            offers
                .iter()
                .fold(Sharing::default(), |it, &is_taken| it.after_offer(is_taken))
                .naps_left
        };
        assert_eq!(naps(&[true, false, true]), 0);
        assert_eq!(naps(&[false, true, true]), 1);
        assert_eq!(naps(&[true; 40]), MOST_NAPS);
        assert_eq!(naps(&[true, true, true, false]), 0);
    }
}
