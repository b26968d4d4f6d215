//! Training data, from files to batches.
//!
//! Internal to anetrain: nothing here is a stable interface.
