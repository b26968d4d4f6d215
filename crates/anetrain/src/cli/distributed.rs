//! `train --distributed`: the trainer's ranks as the processes of an Open MPI job.

use std::thread;

use anetrain_ir::GradientSum;
use anetrain_mpi::{Buckets, World};
use anetrain_train::{Error, Ranks, Result};

use super::{Common, Failure, Outcome, output};

/// Runs `train` as one rank of a job. A failure that all ranks share is printed once.
pub fn run(
    resume: bool,
    common: &Common,
    train: impl FnOnce(&mut dyn Ranks) -> Outcome,
) -> Outcome {
    let world = World::join()?;
    if world.rank() == 0 && common.threads.is_none() {
        warn_of_idle_cores();
    }
    // These decide which calls follow, so they cannot wait for the trainer's own comparison.
    let first_facts = [
        ("the version of anetrain".into(), env!("CARGO_PKG_VERSION").into()),
        ("the format of the gradients".into(), Buckets::REVISION.to_string()),
        ("--resume".into(), resume.to_string()),
    ];
    let agreed = world.agree(&first_facts).map_err(Failure::from);
    let outcome = agreed.and_then(|()| train(&mut Job::new(&world)));

    let message = match &outcome {
        Err(Failure::Error(message) | Failure::Usage(message)) => Some(message.as_str()),
        Ok(()) | Err(Failure::Reported | Failure::Interrupted) => None,
    };
    let failed = message.is_some();
    let left = world.leave(message, |message| output::note(format_args!("error: {message}")));
    if failed { Err(Failure::Reported) } else { left.map_err(Failure::from).and(outcome) }
}

/// On Linux, `mpirun` ties each rank to one core or one socket unless it is told not to.
fn warn_of_idle_cores() {
    let usable = thread::available_parallelism().map_or(1, usize::from);
    let cores = sysinfo::System::physical_core_count().unwrap_or(1);
    if usable * anetrain_mpi::ranks_on_this_machine() < cores {
        output::warn(format_args!(
            "rank 0 may use only {usable} of this machine's {cores} cores; give mpirun \
             `--bind-to none`, or set --threads if that is what you want"
        ));
    }
}

struct Job {
    world: World,
    /// `None` in a job of one rank, which has nothing to sum.
    buckets: Option<Buckets>,
}

impl Job {
    fn new(world: &World) -> Self {
        let summing = world.clone();
        let buckets = (world.size() > 1).then(|| Buckets::new(move |values| summing.sum(values)));
        Self { world: world.clone(), buckets }
    }
}

impl Ranks for Job {
    fn rank(&self) -> usize {
        self.world.rank()
    }

    fn size(&self) -> usize {
        self.world.size()
    }

    fn sum(&mut self, values: &mut [f64]) -> Result<()> {
        self.world.sum(values).map_err(Error::new)
    }

    fn broadcast(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.world.broadcast(bytes).map_err(Error::new)
    }

    fn gather(&mut self, mine: &str) -> Result<Vec<String>> {
        self.world.gather(mine).map_err(Error::new)
    }

    fn agree(&mut self, facts: &[(String, String)]) -> Result<()> {
        self.world.agree(facts).map_err(Error::new)
    }

    fn gradient_sum(&mut self) -> Option<&mut dyn GradientSum> {
        self.buckets.as_mut().map(|buckets| buckets as _)
    }
}
