//! The processes that share a run: one alone, or the ranks of an Open MPI job.
//!
//! Every rank makes the same calls in the same order. Only rank 0 touches the run folder.

use std::{fmt, thread};

use anetrain_ir::GradientSum;
use anetrain_mpi::{Buckets, World};

use crate::{Error, Result};

/// The processes of one run, for [`crate::Model::train_on`].
pub struct Ranks {
    world: Option<World>,
    /// `None` with one rank, which has nothing to sum.
    buckets: Option<Buckets>,
}

impl Ranks {
    /// This process by itself.
    pub fn alone() -> Self {
        Self { world: None, buckets: None }
    }

    /// Joins the job that `mpirun` started. Call [`Ranks::check_alike`] next, and [`Ranks::leave`] last.
    pub fn join() -> Result<Self> {
        let world = World::join()?;
        let summing = world.clone();
        let buckets = (world.size() > 1).then(|| Buckets::new(move |values| summing.sum(values)));
        Ok(Self { world: Some(world), buckets })
    }

    /// Fails on every rank unless all are the same release, and all or none will resume. These
    /// decide which calls follow, so they cannot wait until the run compares the rest.
    pub fn check_alike(&mut self, resumes: bool) -> Result<()> {
        self.agree(&[
            ("the version of anetrain".into(), env!("CARGO_PKG_VERSION").into()),
            ("the format of the gradients".into(), Buckets::REVISION.to_string()),
            ("--resume".into(), resumes.to_string()),
        ])
    }

    /// Leaves the job. A `failure` goes to `print`: once if all ranks share it.
    pub fn leave(self, failure: Option<&str>, print: impl FnOnce(&str)) -> Result<()> {
        match self.world {
            Some(world) => world.leave(failure, print)?,
            None => failure.map_or((), print),
        }
        Ok(())
    }

    /// This process, from 0.
    pub fn rank(&self) -> usize {
        self.world.as_ref().map_or(0, World::rank)
    }

    /// The number of processes.
    pub fn size(&self) -> usize {
        self.world.as_ref().map_or(1, World::size)
    }

    /// A warning if the ranks leave cores idle. On Linux, `mpirun` ties each to one core or one
    /// socket unless it is told not to.
    pub fn notice(&self) -> Option<String> {
        let usable = thread::available_parallelism().map_or(1, usize::from);
        let cores = sysinfo::System::physical_core_count().unwrap_or(1);
        let leaves_cores =
            self.world.is_some() && usable * anetrain_mpi::ranks_on_this_machine() < cores;
        (leaves_cores && self.is_first()).then(|| {
            format!(
                "rank 0 may use only {usable} of this machine's {cores} cores; give mpirun \
                 `--bind-to none`, or set --threads if that is what you want"
            )
        })
    }

    pub(crate) fn is_first(&self) -> bool {
        self.rank() == 0
    }

    /// This rank's part of `count` pieces of work.
    pub(crate) fn share(&self, count: usize) -> impl ExactSizeIterator<Item = usize> + use<> {
        (self.rank()..count).step_by(self.size())
    }

    /// Replaces each value with its sum over all ranks.
    pub(crate) fn sum(&mut self, values: &mut [f64]) -> Result<()> {
        Ok(self.world.as_ref().map_or(Ok(()), |world| world.sum(values))?)
    }

    /// Gives every rank the bytes of rank 0. Their number is the same on all ranks.
    pub(crate) fn broadcast(&mut self, bytes: &mut [u8]) -> Result<()> {
        Ok(self.world.as_ref().map_or(Ok(()), |world| world.broadcast(bytes))?)
    }

    /// The text of each rank, in order.
    pub(crate) fn gather(&mut self, mine: &str) -> Result<Vec<String>> {
        Ok(self.world.as_ref().map_or(Ok(vec![mine.into()]), |world| world.gather(mine))?)
    }

    /// The bytes of each rank, in order.
    pub(crate) fn gather_bytes(&mut self, mine: &[u8]) -> Result<Vec<Vec<u8>>> {
        Ok(self
            .world
            .as_ref()
            .map_or_else(|| Ok(vec![mine.into()]), |world| world.gather_bytes(mine))?)
    }

    /// Fails on every rank, naming the first fact that is not the same on all.
    pub(crate) fn agree(&mut self, facts: &[(String, String)]) -> Result<()> {
        Ok(self.world.as_ref().map_or(Ok(()), |world| world.agree(facts))?)
    }

    /// Sums the gradients during a step's last micro-batch.
    pub(crate) fn gradient_sum(&mut self) -> Option<&mut dyn GradientSum> {
        self.buckets.as_mut().map(|buckets| buckets as _)
    }

    /// Gives every rank the `value` of rank 0.
    pub(crate) fn broadcast_value<T>(&mut self, value: Option<T>) -> Result<Option<T>>
    where
        T: serde::Serialize + serde::de::DeserializeOwned,
    {
        let mut bytes = serde_json::to_vec(&value).map_err(Error::run)?;
        let mut length = (bytes.len() as u64).to_le_bytes();
        self.broadcast(&mut length)?;
        bytes.resize(u64::from_le_bytes(length) as usize, 0);
        self.broadcast(&mut bytes)?;
        serde_json::from_slice(&bytes).map_err(Error::run)
    }
}

impl fmt::Debug for Ranks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Ranks({} of {})", self.rank(), self.size())
    }
}
