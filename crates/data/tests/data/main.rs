//! From files to batches.

mod batches;
mod containers;
mod fixtures;
mod layouts;
mod reading;
mod splits;
