//! The learning rate of each step.

use std::f64::consts::PI;

use serde::{Deserialize, Serialize};

use super::from_names;

/// Where the cosine ends, as a share of the peak.
const FLOOR: f64 = 0.1;

/// How the learning rate moves after the warm-up, which is a straight line up to the peak.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Schedule {
    /// Falls along half a cosine, to 10% of the peak at the last step.
    #[default]
    Cosine,
    /// Stays at the peak.
    Constant,
}

impl Schedule {
    /// The share of the peak that `step` uses. Steps count from 1, and any after `steps` stay where
    /// that one is.
    pub(crate) fn factor(self, step: u64, warmup: u64, steps: u64) -> f64 {
        let (step, peak) = (step.min(steps), warmup.max(1));
        if step <= peak {
            return step as f64 / peak as f64;
        }
        match self {
            Schedule::Constant => 1.0,
            Schedule::Cosine => {
                let progress = (step - peak) as f64 / (steps - peak) as f64;
                FLOOR + (1.0 - FLOOR) * (1.0 + (PI * progress).cos()) / 2.0
            }
        }
    }
}

from_names!(Schedule, "schedule", { "cosine" => Cosine, "constant" => Constant });

#[cfg(test)]
mod tests {
    use super::Schedule;

    fn factors(schedule: Schedule, warmup: u64, steps: u64) -> Vec<f64> {
        let rounded = |step| (schedule.factor(step, warmup, steps) * 1e9).round() / 1e9;
        (1..=steps).map(rounded).collect()
    }

    #[test]
    fn cosine_climbs_to_the_peak_and_ends_at_a_tenth_of_it() {
        assert_eq!(factors(Schedule::Cosine, 4, 6), [0.25, 0.5, 0.75, 1.0, 0.55, 0.1]);
        assert_eq!(factors(Schedule::Cosine, 0, 3), [1.0, 0.55, 0.1]);
        assert_eq!(factors(Schedule::Cosine, 0, 1), [1.0]);
    }

    #[test]
    fn constant_with_no_warm_up_is_the_peak_throughout() {
        assert_eq!(factors(Schedule::Constant, 0, 3), [1.0; 3]);
    }

    #[test]
    fn a_run_shorter_than_its_warm_up_stays_on_the_line() {
        assert_eq!(factors(Schedule::Cosine, 10, 2), [0.1, 0.2]);
    }
}
