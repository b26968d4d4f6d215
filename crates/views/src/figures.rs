//! Figures that take several events to work out.

use std::collections::BTreeMap;

use anetrain_events::{Placement, Step};

/// How many steps the present speed is averaged over.
pub const RECENT_STEPS: usize = 20;

/// The last of `steps`, which give the present speed.
pub fn recent(steps: &[Step]) -> &[Step] {
    &steps[steps.len().saturating_sub(RECENT_STEPS)..]
}

/// The mean speed of some steps.
#[derive(Clone, Copy, Debug)]
pub struct Pace {
    pub step_ms: f64,
    /// Of all tokens that the model read, and of those that trained.
    pub tokens_per_s: f64,
    pub trained_per_s: f64,
}

impl Pace {
    /// `None` until a step has taken time.
    pub fn of(steps: &[Step]) -> Option<Self> {
        let ms: f64 = steps.iter().map(|step| step.ms).sum();
        (ms > 0.0).then(|| Self {
            step_ms: ms / steps.len() as f64,
            tokens_per_s: steps.iter().map(input_tokens).sum::<f64>() * 1e3 / ms,
            trained_per_s: tokens(steps) * 1e3 / ms,
        })
    }

    /// The rate of the tokens that train, unless all do.
    pub fn trained_if_fewer(self) -> Option<f64> {
        (self.trained_per_s < self.tokens_per_s).then_some(self.trained_per_s)
    }

    pub fn seconds_left(self, step: u64, total_steps: u64) -> f64 {
        total_steps.saturating_sub(step) as f64 * self.step_ms / 1e3
    }
}

/// The tokens that a step read. A step that did not record them gives those that trained.
pub fn input_tokens(step: &Step) -> f64 {
    step.input_tokens.unwrap_or(step.tokens) as f64
}

/// The tokens that `steps` trained on.
pub fn tokens(steps: &[Step]) -> f64 {
    steps.iter().map(|step| step.tokens as f64).sum()
}

/// One phase's part of a mean step.
#[derive(Clone, Copy, Debug)]
pub struct Phase<'a> {
    pub name: &'a str,
    pub ms: f64,
    /// From 0 to 1.
    pub share: f64,
}

/// Where a step's time goes, longest first, in at most `limit` phases. The last is `other`, for
/// the time that the rest do not cover. Empty if the device reports no phases.
pub fn phases(steps: &[Step], limit: usize) -> Vec<Phase<'_>> {
    let mut sums = BTreeMap::<&str, f64>::new();
    for (name, ms) in steps.iter().flat_map(|step| &step.phase_ms) {
        *sums.entry(name).or_default() += ms.max(0.0) / steps.len() as f64;
    }
    let Some(pace) = Pace::of(steps).filter(|_| !sums.is_empty()) else { return Vec::new() };
    let whole = pace.step_ms.max(sums.values().sum());
    let phase = |(name, ms)| Phase { name, ms, share: ms / whole };
    let other = |named: &[Phase<'_>]| whole - named.iter().map(|phase| phase.ms).sum::<f64>();

    let mut phases: Vec<_> = sums.into_iter().filter(|sum| sum.0 != "other").map(phase).collect();
    phases.sort_by(|a, b| b.ms.total_cmp(&a.ms));
    if phases.len() > limit || other(&phases) >= whole / 200.0 {
        phases.truncate(limit.saturating_sub(1));
        phases.push(phase(("other", other(&phases))));
    }
    phases
}

/// The work that one unit of the machine does.
#[derive(Clone, Debug)]
pub struct Unit<'a> {
    pub name: &'a str,
    /// Its share of the multiplies and adds, from 0 to 1.
    pub share: f64,
    pub parts: Vec<&'a str>,
}

/// Groups the parts of a micro-batch by unit, the busiest first.
pub fn units(placement: &[Placement]) -> Vec<Unit<'_>> {
    let whole = placement.iter().map(|part| part.flops as f64).sum::<f64>().max(1.0);
    let mut units = BTreeMap::new();
    for part in placement {
        let name = part.unit.as_str();
        let unit = units.entry(name).or_insert(Unit { name, share: 0.0, parts: Vec::new() });
        unit.share += part.flops as f64 / whole;
        unit.parts.push(&part.name);
    }
    let mut units: Vec<_> = units.into_values().collect();
    units.sort_by(|a, b| b.share.total_cmp(&a.share));
    units
}
