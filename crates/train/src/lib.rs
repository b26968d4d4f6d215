//! The training loop, checkpoints, evaluation and generation.
//!
//! Internal to anetrain: nothing here is a stable interface.
