//! Watts and joules per token on a Mac, without sudo, and keeping the Mac awake.
//!
//! The counters cover the whole machine, other programs included. One that is missing, or has
//! never left zero, is reported as unavailable rather than as 0 W.
//!
//! Internal to anetrain: nothing here is a stable interface.

mod awake;

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anetrain_events::Power;

pub use awake::KeepAwake;

/// The watts of the Neural Engine, the CPU and the GPU over one interval.
type Sample = [f64; 3];

const UNITS: [&str; 3] = ["ane", "cpu", "gpu"];

/// Five seconds, because some chips advance their counters in bursts.
#[cfg(any(test, all(target_os = "macos", target_arch = "aarch64")))]
const RECENT_SAMPLES: usize = 10;

#[derive(Debug, Default)]
struct Samples {
    recent: VecDeque<Sample>,
    sum: Sample,
    count: usize,
}

impl Samples {
    #[cfg(any(test, all(target_os = "macos", target_arch = "aarch64")))]
    fn push(&mut self, sample: Sample) {
        if !sample.iter().all(|watts| watts.is_finite() && *watts >= 0.0) {
            return;
        }
        self.recent.push_front(sample);
        self.recent.truncate(RECENT_SAMPLES);
        self.sum = add(self.sum, &sample);
        self.count += 1;
    }
}

fn add(sum: Sample, sample: &Sample) -> Sample {
    std::array::from_fn(|unit| sum[unit] + sample[unit])
}

fn lock(samples: &Mutex<Samples>) -> MutexGuard<'_, Samples> {
    samples.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Samples the machine's power on a thread of its own, until it is dropped.
#[derive(Debug)]
pub struct Meter {
    samples: Arc<Mutex<Samples>>,
    device: String,
}

impl Meter {
    /// Starts to measure work on the device of this name, such as `ane` or `cpu`.
    pub fn start(device: &str) -> Self {
        let samples = Arc::default();
        #[cfg(all(target_os = "macos", target_arch = "aarch64"))]
        mac::sample_into(Arc::downgrade(&samples));
        Self { samples, device: device.into() }
    }

    /// The mean of the last few seconds. `None` if it is unavailable, as it is at first.
    pub fn recent(&self, tokens_per_second: f64) -> Option<Power> {
        let samples = lock(&self.samples);
        let sum = samples.recent.iter().fold([0.0; 3], add);
        self.power(&samples, sum.map(|sum| sum / samples.recent.len() as f64), tokens_per_second)
    }

    /// The mean since the start. Work that has no tokens passes a rate of 0.
    pub fn mean(&self, tokens_per_second: f64) -> Option<Power> {
        let samples = lock(&self.samples);
        self.power(&samples, samples.sum.map(|sum| sum / samples.count as f64), tokens_per_second)
    }

    fn power(&self, samples: &Samples, watts: Sample, tokens_per_second: f64) -> Option<Power> {
        let moved = samples.sum.map(|sum| sum > 0.0);
        let mut power = Power::default();
        [power.ane_watts, power.cpu_watts, power.gpu_watts] =
            std::array::from_fn(|unit| moved[unit].then_some(watts[unit]));
        // A total that lacks a unit which did the work would flatter us.
        let works = |unit: &str| unit == "cpu" || unit == self.device;
        let is_whole = UNITS.into_iter().zip(moved).all(|(unit, moved)| moved || !works(unit));
        if is_whole && tokens_per_second > 0.0 {
            power.joules_per_token = Some(watts.iter().sum::<f64>() / tokens_per_second);
        }
        moved.contains(&true).then_some(power)
    }
}

#[cfg(all(target_os = "macos", target_arch = "aarch64"))]
mod mac {
    use std::sync::{Mutex, Weak};

    use super::{Samples, lock};

    const INTERVAL_MS: u32 = 500;

    /// Any failure leaves no samples, which reads as unavailable. Old ones must not linger.
    pub fn sample_into(samples: Weak<Mutex<Samples>>) {
        let _ = std::thread::Builder::new().name("power".into()).spawn(move || {
            let Ok(mut sampler) = macmon::Sampler::new() else { return };
            while let (metrics, Some(samples)) =
                (sampler.get_metrics(INTERVAL_MS), samples.upgrade())
            {
                let Ok(metrics) = metrics else {
                    *lock(&samples) = Samples::default();
                    return;
                };
                let watts = [metrics.ane_power, metrics.cpu_power, metrics.gpu_power];
                lock(&samples).push(watts.map(f64::from));
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn meter(device: &str, samples: &[Sample]) -> Meter {
        let meter = Meter { samples: Arc::default(), device: device.into() };
        samples.iter().for_each(|&sample| lock(&meter.samples).push(sample));
        meter
    }

    fn figures(power: Option<Power>) -> [Option<f64>; 4] {
        let power = power.unwrap();
        [power.ane_watts, power.cpu_watts, power.gpu_watts, power.joules_per_token]
    }

    #[test]
    fn no_samples_and_counters_stuck_at_zero_are_unavailable() {
        assert_eq!(meter("ane", &[]).recent(100.0), None);
        assert_eq!(meter("ane", &[[0.0; 3]; 4]).mean(100.0), None);
        let gpu_alone = meter("cpu", &[[0.0, 0.0, 0.5]]).mean(100.0);
        assert_eq!(figures(gpu_alone), [None, None, Some(0.5), None]);
    }

    #[test]
    fn energy_needs_the_counter_of_the_unit_that_does_the_work() {
        let joules =
            |device| meter(device, &[[0.0, 6.0, 2.0]]).mean(100.0).unwrap().joules_per_token;
        assert_eq!(["ane", "cpu", "sim:m4"].map(joules), [None, Some(0.08), Some(0.08)]);
    }

    #[test]
    fn recent_power_forgets_old_samples_and_invalid_ones_never_count() {
        let mut samples = vec![[4.0, 1.0, 1.0]; RECENT_SAMPLES];
        samples.extend([[f64::NAN, 1.0, 1.0], [2.0, -1.0, 1.0]]);
        samples.extend([[0.0, 3.0, 1.0]; RECENT_SAMPLES]);
        let meter = meter("ane", &samples);
        assert_eq!(figures(meter.recent(8.0)), [0.0, 3.0, 1.0, 0.5].map(Some));
        assert_eq!(figures(meter.mean(0.0)), [Some(2.0), Some(2.0), Some(1.0), None]);
    }
}
