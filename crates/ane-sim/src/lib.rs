//! A Neural Engine driver that computes as the hardware is reported to, and one that fails.
//!
//! The [`Simulator`] gets the very text, blob and surfaces that Apple's driver would. Passing on
//! it proves our logic, not Apple's behaviour, and its times say nothing about the hardware.
//!
//! Internal to anetrain: nothing here is a stable interface.

mod chips;
mod faulty;
mod simulator;
mod tables;
mod wrapped;

pub use faulty::{Fault, Faulty};
pub use simulator::{Counters, Simulator};
