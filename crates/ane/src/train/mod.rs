//! Training and evaluation: which kernels a program needs, and running them in the schedule's order.

mod backward;
mod buffers;
mod classifier;
mod estimate;
mod first_batch;
mod forward;
mod group;
mod kernels;
mod plan;
mod rotation;
mod saving;
mod schedule;
mod state;
mod token_rows;
mod trainer;
mod trial;
mod tuning;

pub use plan::plan;
pub use trainer::Trainer;
