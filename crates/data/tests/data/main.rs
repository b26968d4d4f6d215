//! From files to batches.

mod batches;
mod containers;
mod fixtures;
mod layouts;
mod preferences;
mod reading;
mod splits;
