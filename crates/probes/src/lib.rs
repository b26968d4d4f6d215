//! Small checked programs that test and measure a Neural Engine.
//!
//! Internal to anetrain: nothing here is a stable interface.
