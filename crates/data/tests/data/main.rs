//! From files to batches.

mod batches;
mod examples;
mod fixtures;
mod reading;
