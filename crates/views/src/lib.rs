//! Views of a run's events: progress, dashboard, report and TensorBoard.
//!
//! Internal to anetrain: nothing here is a stable interface.
