//! The record of a training run.
//!
//! Internal to anetrain: nothing here is a stable interface.
