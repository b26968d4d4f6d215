//! Evaluates MIL programs on the CPU.
//!
//! Internal to anetrain: nothing here is a stable interface.
