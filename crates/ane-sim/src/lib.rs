//! A Neural Engine driver that computes as the hardware is reported to.
//!
//! Internal to anetrain: nothing here is a stable interface.
