//! One suite that holds every device to the f64 interpreter.
//!
//! Internal to anetrain: nothing here is a stable interface.
