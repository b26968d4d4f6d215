//! Arithmetic on the host, for the CPU device, the Neural Engine's host side and the simulator.
//!
//! [`simd`] has one vector type for each instruction set, so that a kernel is written once.
//! [`product`] multiplies matrices in the layout of [`Panels`] on a [`pool`] of threads, and
//! [`gemm()`] does the same for plain slices. A frozen [`Weight`] may be [`Packed`] in fewer bits, and
//! [`matrix_vector`] applies one to a few single tokens.
//! [`fixed_point_gemm`] sums as the Neural Engine does.
//!
//! Unless it says otherwise, every `unsafe fn` has one contract. Each [`Panels`] that it is given is
//! laid out for its vector type, has the shape that the function's comment gives, and lies in memory
//! that nothing else writes meanwhile. A result overlaps an operand only where the comment allows it.
//!
//! Internal to anetrain: nothing here is a stable interface.

#![expect(unsafe_op_in_unsafe_fn, clippy::missing_safety_doc, reason = "the contract is above")]
#![expect(missing_docs, reason = "an item has a comment where its name is not enough")]

#[cfg(target_os = "macos")]
mod accelerate;
#[cfg(target_arch = "x86_64")]
mod bf16;
mod blas;
mod cores;
mod fixed_point;
mod gemm;
pub mod matrix_vector;
pub mod memory;
mod muon;
pub mod optimizer;
mod packed;
pub mod panels;
pub mod peak;
pub mod pool;
mod precision;
pub mod product;
pub mod recurrent;
pub mod simd;
mod staged;
mod tile;
mod turns;
mod upcoming;
mod weight;

pub use cores::default_threads;
pub use fixed_point::fixed_point_gemm;
pub use gemm::{Matrix, gemm};
pub use muon::orthogonalize;
pub use optimizer::sum_of_squares;
pub use packed::{Packed, TokenRows};
pub use panels::{Layout, Panels};
pub use precision::{Bf16Unit, Precision};
pub use tile::TILE_PANELS;
pub use weight::Weight;
