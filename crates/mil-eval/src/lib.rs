//! Evaluates MIL on the CPU, in f32.
//!
//! One [`Evaluator`] serves two drivers, which differ in their [`Numerics`]: [`HostDriver`], which
//! is exact, and the simulator. Results do not depend on the number of threads.
//!
//! Internal to anetrain: nothing here is a stable interface.

mod driver;
mod kernels;
mod loops;
mod numerics;
mod plan;
mod pool;
mod ports;
mod steps;

pub use driver::{Evaluator, HostDriver, refusal};
pub use numerics::{Numerics, Products, Table, Ties};
pub use ports::{read_port, write_port};
pub use steps::scratch_bytes;
