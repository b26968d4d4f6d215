//! Data-parallel training over Open MPI, which is loaded at run time so that no build needs it.
//!
//! Internal to anetrain: nothing here is a stable interface.

mod buckets;
mod launcher;
mod library;
mod world;

pub use buckets::Buckets;
pub use launcher::ranks_on_this_machine;
pub use world::World;

const HOW_TO_INSTALL: &str =
    "`brew install open-mpi` on a Mac, or `apt install openmpi-bin` on Debian and Ubuntu";

/// Why the ranks cannot work together.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message says what its variant means")]
pub enum Error {
    #[error(
        "--distributed needs Open MPI, whose library did not load ({0}); install it with \
         {HOW_TO_INSTALL}, or set ANETRAIN_MPI_LIBRARY to the path of its libmpi"
    )]
    Missing(String),
    #[error(
        "--distributed needs Open MPI's launcher, as in `mpirun -n 2 anetrain train --distributed \
         ...`; it comes with {HOW_TO_INSTALL}"
    )]
    NoLauncher,
    #[error(
        "this process was started by the launcher of another MPI ({0}), under which each process \
         would train alone as rank 0 of 1; use the `mpirun` of the Open MPI that is installed, \
         which Debian calls `mpirun.openmpi`"
    )]
    OtherLauncher(String),
    #[error(
        "the ranks differ in {name}: rank 0 has {first} and rank {rank} has {other}; give \
         every rank the same release of anetrain, the same files and the same options"
    )]
    Mismatch { name: String, first: String, rank: usize, other: String },
    #[error(
        "{call} failed: {cause}; check the other ranks and the network, then continue with --resume"
    )]
    Call { call: &'static str, cause: String },
}

/// The result of anything in this crate that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;
