//! What the environment says of whoever started this process.
//!
//! Under another MPI's launcher, Open MPI reports no error: each process is rank 0 of 1.

use std::env;

use crate::{Error, Result};

/// Set by the launchers of MPICH, Intel MPI and MVAPICH, and by Slurm's PMI-2 plug-in.
const OTHER_LAUNCHERS: [&str; 4] = ["PMI_SIZE", "PMI_RANK", "PMI_PORT", "MV2_COMM_WORLD_SIZE"];

/// The number of processes that a launcher which Open MPI understands has started.
pub(crate) fn launched_ranks() -> Result<usize> {
    if let Some(name) = OTHER_LAUNCHERS.into_iter().find(|name| env::var_os(name).is_some())
        && env::var_os("PMIX_RANK").is_none()
    {
        return Err(Error::OtherLauncher(format!("{name} is set")));
    }
    let under_slurm = || env::var_os("PMIX_RANK").and(number("SLURM_STEP_NUM_TASKS"));
    number("OMPI_COMM_WORLD_SIZE").or_else(under_slurm).ok_or(Error::NoLauncher)
}

/// How many ranks `mpirun` has put on this machine.
pub fn ranks_on_this_machine() -> usize {
    number("OMPI_COMM_WORLD_LOCAL_SIZE").unwrap_or(1)
}

fn number(variable: &str) -> Option<usize> {
    env::var(variable).ok()?.parse().ok()
}
