//! The probes: one for each thing that our programs rely on, and for each disputed rule.
//!
//! A probe says only what exact arithmetic gives. What a chip does in its place is the
//! simulator's business. Programs that are reported to crash the compiler (R22, R27) have none.

mod binding;
mod disputed;
mod numerics;
mod ops;
mod patterns;

use crate::trial::Draft;

#[derive(Clone, Copy)]
pub struct Probe {
    pub rule: &'static str,
    pub name: &'static str,
    pub write: fn(&mut Draft),
}

const fn probe(rule: &'static str, name: &'static str, write: fn(&mut Draft)) -> Probe {
    Probe { rule, name, write }
}

/// Every probe, with whether we rely on it.
pub fn probes() -> impl Iterator<Item = (Probe, bool)> {
    let relied_on =
        [binding::RELIED_ON, ops::RELIED_ON, numerics::RELIED_ON, binding::EXHAUSTING].concat();
    let avoided = [numerics::TRAPS, disputed::AVOIDED].concat();
    let with = |probes: Vec<Probe>, flag| probes.into_iter().map(move |probe| (probe, flag));
    with(relied_on, true).chain(with(avoided, false))
}
