//! The Neural Engine device.
//!
//! Internal to anetrain: nothing here is a stable interface.
