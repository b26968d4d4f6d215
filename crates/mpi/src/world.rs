//! The ranks of one job. Every rank must make the same calls in the same order.

use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use crate::library::{Channel, Loaded, Number, Started};
use crate::{Error, Result, launcher};

/// The sleep between looks at a barrier.
const POLL: Duration = Duration::from_micros(200);

/// Ranks that are in step meet within this time, which is too short to sleep through.
const SPIN: Duration = Duration::from_micros(500);

/// How long a rank that has failed waits to learn whether the others have too.
const PATIENCE: Duration = Duration::from_secs(3);

/// This process's place among the ranks. A clone lets another thread take a turn.
#[derive(Clone, Debug)]
pub struct World {
    rank: usize,
    size: usize,
    /// `None` after leaving.
    session: Arc<Mutex<Option<Started>>>,
}

impl World {
    /// Loads Open MPI and meets the other ranks. A process can do so only once.
    pub fn join() -> Result<Self> {
        let library = Loaded::open()?;
        let launched = launcher::launched_ranks()?;
        let session = library.start()?;
        let (rank, size) = (session.rank, session.size);
        if size != launched {
            let sign = format!("it started {launched} ranks, and the library sees {size}");
            return Err(Error::OtherLauncher(sign));
        }
        Ok(Self { rank, size, session: Arc::new(Mutex::new(Some(session))) })
    }

    /// This process, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of processes.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Replaces each value with its sum over all ranks.
    pub fn sum<T: Number>(&self, values: &mut [T]) -> Result<()> {
        self.meet(Channel::Work, None)?;
        self.with(|session| session.sum(values))
    }

    /// Gives every rank the bytes of rank 0. Their number must be the same on all.
    pub fn broadcast(&self, bytes: &mut [u8]) -> Result<()> {
        self.meet(Channel::Work, None)?;
        self.with(|session| session.broadcast(Channel::Work, 0, bytes))
    }

    /// The text of each rank, in order.
    pub fn gather(&self, mine: &str) -> Result<Vec<String>> {
        self.meet(Channel::Work, None)?;
        (0..self.size).map(|rank| self.text_of(Channel::Work, rank, mine)).collect()
    }

    /// The bytes of each rank, in order.
    pub fn gather_bytes(&self, mine: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.meet(Channel::Work, None)?;
        (0..self.size).map(|rank| self.bytes_of(Channel::Work, rank, mine)).collect()
    }

    /// Fails on every rank, naming the first fact whose value is not the same on all.
    pub fn agree(&self, facts: &[(String, String)]) -> Result<()> {
        // Escaping keeps each fact on a line of its own.
        let line =
            |(name, value): &(String, String)| format!("{name}={}\n", value.replace('\n', "\\n"));
        compare(&self.gather(&facts.iter().map(line).collect::<String>())?)
    }

    /// Ends this rank's part, with the message of its failure if it has one.
    ///
    /// `report` is called with a message that the user has yet to see: rank 0's, or one that
    /// adds to it. If the others do not leave too, a rank that has failed returns without
    /// them, and its exit makes the launcher end the job.
    pub fn leave(self, failure: Option<&str>, report: impl FnOnce(&str)) -> Result<()> {
        let together = self.meet(Channel::Farewell, failure.and(Some(PATIENCE)));
        let first = match together {
            Ok(true) => self.text_of(Channel::Farewell, 0, failure.unwrap_or_default()).ok(),
            _ => None,
        };
        match failure {
            Some(message) if self.rank == 0 => report(message),
            Some(message) if !first.is_some_and(|first| first.starts_with(message)) => {
                report(&format!("rank {}: {message}", self.rank));
            }
            _ => {}
        }
        if !together? {
            return Ok(());
        }
        let session = self.session.lock().unwrap_or_else(PoisonError::into_inner).take();
        session.map_or(Ok(()), Started::end)
    }

    /// Sleeps until every rank is here, or until `limit`. Open MPI's own calls spin as they wait,
    /// which would take a core from the backward pass.
    fn meet(&self, channel: Channel, limit: Option<Duration>) -> Result<bool> {
        let start = Instant::now();
        let mut barrier = self.with(|session| session.arrive(channel))?;
        while !self.with(|session| session.have_all_arrived(&mut barrier))? {
            if limit.is_some_and(|limit| start.elapsed() > limit) {
                return Ok(false);
            }
            if start.elapsed() > SPIN {
                thread::sleep(POLL);
            }
        }
        Ok(true)
    }

    /// What rank `from` passed as `mine`.
    fn text_of(&self, channel: Channel, from: usize, mine: &str) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.bytes_of(channel, from, mine.as_bytes())?).into_owned())
    }

    fn bytes_of(&self, channel: Channel, from: usize, mine: &[u8]) -> Result<Vec<u8>> {
        let (mut length, mut bytes) = ((mine.len() as u64).to_le_bytes(), mine.to_vec());
        self.with(|session| {
            session.broadcast(channel, from, &mut length)?;
            bytes.resize(u64::from_le_bytes(length) as usize, 0);
            session.broadcast(channel, from, &mut bytes)
        })?;
        Ok(bytes)
    }

    fn with<T>(&self, call: impl FnOnce(&mut Started) -> Result<T>) -> Result<T> {
        let mut session = self.session.lock().unwrap_or_else(PoisonError::into_inner);
        let left = || Error::Call { call: "MPI", cause: "this rank has left the job".into() };
        call(session.as_mut().ok_or_else(left)?)
    }
}

/// Each rank's text has a line `name=value` for each fact.
fn compare(ranks: &[String]) -> Result<()> {
    fn facts(text: &str) -> impl Iterator<Item = (&str, &str)> {
        text.lines().filter_map(|line| line.split_once('='))
    }
    let value = |text, name| facts(text).find(|fact| fact.0 == name).map_or("none", |fact| fact.1);
    for (rank, text) in ranks.iter().enumerate() {
        for (name, _) in facts(&ranks[0]).chain(facts(text)) {
            let (first, other) = (value(&ranks[0], name), value(text, name));
            if first != other {
                let [name, first, other] = [name, first, other].map(String::from);
                return Err(Error::Mismatch { name, first, rank, other });
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::compare;

    #[test]
    fn the_first_fact_that_differs_is_named_with_its_rank() {
        let verdict = |last: &str| {
            let ranks = ["seed=1\nlr=a=b\n", "seed=1\nlr=a=b\n", last].map(String::from);
            compare(&ranks).map_err(|error| error.to_string())
        };
        assert_eq!(verdict("lr=a=b\nseed=1\n"), Ok(()));
        let differs = verdict("seed=1\nlr=2\n").unwrap_err();
        assert!(differs.contains("in lr: rank 0 has a=b and rank 2 has 2;"), "{differs}");
        let extra = verdict("seed=1\nlr=a=b\nqat=int8\n").unwrap_err();
        assert!(extra.contains("in qat: rank 0 has none and rank 2 has int8;"), "{extra}");
    }
}
