//! Runs named checks against one device, and reports all that fail.

use std::panic::{AssertUnwindSafe, catch_unwind};

use anetrain_ir::{Device, Executable, Reference, Workload};

use crate::compare::Outcome;
use crate::{Case, cases};

/// A device, and how far it may stray from [`Reference`].
#[derive(Clone, Copy)]
pub struct Suite<'a> {
    pub(crate) device: &'a dyn Device,
    pub(crate) tolerance: f64,
    filter: &'a str,
}

pub(crate) type Check<'a> = fn(&Suite<'a>) -> Outcome;

impl<'a> Suite<'a> {
    /// `tolerance` bounds the norm of an error, relative to the norm of the right answer.
    pub fn new(device: &'a dyn Device, tolerance: f64) -> Self {
        Self { device, tolerance, filter: "" }
    }

    /// Keeps only the cases and checks whose names contain `filter`, to chase one failure.
    pub fn only(self, filter: &'a str) -> Self {
        Self { filter, ..self }
    }

    /// The case on the device, then on the reference.
    pub(crate) fn load_both(
        &self,
        case: &Case,
        workload: &Workload,
    ) -> Outcome<[Box<dyn Executable>; 2]> {
        Ok([
            self.device.load(&case.program, workload, &case.weights)?,
            Reference.load(&case.program, workload, &case.weights)?,
        ])
    }

    pub(crate) fn each_case(&self, group: &str, check: impl Fn(&Case) -> Outcome) {
        self.run(group, &cases(), |case| &case.name, check);
    }

    pub(crate) fn each_check(&self, group: &str, checks: &[(&str, Check<'a>)]) {
        self.run(group, checks, |(name, _)| name, |(_, check)| check(self));
    }

    fn run<T>(
        &self,
        group: &str,
        items: &[T],
        name: impl Fn(&T) -> &str,
        check: impl Fn(&T) -> Outcome,
    ) {
        let chosen: Vec<&T> =
            items.iter().filter(|item| name(item).contains(self.filter)).collect();
        assert!(!chosen.is_empty(), "nothing in `{group}` is named like `{}`", self.filter);
        let failure = |item: &&T| match catch_unwind(AssertUnwindSafe(|| check(item))) {
            Ok(outcome) => outcome.err().map(|error| format!("  {}: {error}", name(item))),
            Err(_) => Some(format!("  {}: panicked, as printed above", name(item))),
        };
        let failures: Vec<String> = chosen.iter().filter_map(failure).collect();
        let (name, failed, all) = (self.device.name(), failures.len(), chosen.len());
        let failures = failures.join("\n");
        assert!(failed == 0, "{name} fails {failed} of {all} in `{group}`:\n{failures}");
    }
}
