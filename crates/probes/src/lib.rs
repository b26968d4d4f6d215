//! Small checked programs that test and measure a Neural Engine.
//!
//! Each program comes with the numbers that it should give, worked out here by plain arithmetic,
//! so a driver is never judged by another driver.
//!
//! Internal to anetrain: nothing here is a stable interface.

pub mod bench;
mod buffers;
mod catalog;
mod examine;
mod tensor;
pub mod training;
mod trial;

pub use bench::{measure_cost_model, peak_gflops};
pub use examine::{Finding, Observation, Verdict, examine};
pub use tensor::relative_error;
