//! MIL as a typed syntax tree, with its text form, weight blob and chip rules.
//!
//! Internal to anetrain: nothing here is a stable interface.
