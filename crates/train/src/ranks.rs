//! The seam between the training loop and the processes that share a run.
//!
//! Every rank makes the same calls in the same order. Only rank 0 touches the run folder.

use anetrain_ir::GradientSum;

use crate::{Result, Settings};

/// The processes of one run.
pub trait Ranks {
    /// This process, from 0.
    fn rank(&self) -> usize;

    /// The number of processes.
    fn size(&self) -> usize;

    /// Replaces each value with its sum over all ranks.
    fn sum(&mut self, values: &mut [f64]) -> Result<()>;

    /// Gives every rank the bytes of rank 0. Their number is the same on all ranks.
    fn broadcast(&mut self, bytes: &mut [u8]) -> Result<()>;

    /// The text of each rank, in order.
    fn gather(&mut self, mine: &str) -> Result<Vec<String>>;

    /// Fails on every rank, naming the first fact that is not the same on all.
    fn agree(&mut self, facts: &[(String, String)]) -> Result<()>;

    /// Sums the gradients during a step's last micro-batch. `None` if there is one rank.
    fn gradient_sum(&mut self) -> Option<&mut dyn GradientSum>;
}

impl dyn Ranks + '_ {
    pub(crate) fn is_first(&self) -> bool {
        self.rank() == 0
    }

    /// This rank's part of `count` pieces of work.
    pub(crate) fn share(&self, count: usize) -> impl ExactSizeIterator<Item = usize> + use<> {
        (self.rank()..count).step_by(self.size())
    }

    /// Settings decide which calls a rank makes, so this comes before anything acts on them.
    pub(crate) fn agree_on_settings(&mut self, settings: &Settings) -> Result<()> {
        // A template's path may differ between machines, and the hash of the tokens covers it.
        let facts = settings.by_name().into_iter().filter(|(name, _)| name != "chat_template");
        let facts =
            facts.map(|(name, value)| (format!("--{}", name.replace('_', "-")), value.to_string()));
        self.agree(&facts.collect::<Vec<_>>())
    }

    /// Gives every rank what rank 0 holds, of whatever length.
    pub(crate) fn broadcast_vec(&mut self, bytes: &mut Vec<u8>) -> Result<()> {
        let mut length = (bytes.len() as u64).to_le_bytes();
        self.broadcast(&mut length)?;
        bytes.resize(u64::from_le_bytes(length) as usize, 0);
        self.broadcast(bytes)
    }

    /// Gives every rank the `value` of rank 0.
    pub(crate) fn broadcast_value<T>(&mut self, value: Option<T>) -> Result<Option<T>>
    where
        T: serde::Serialize + serde::de::DeserializeOwned,
    {
        let mut bytes = serde_json::to_vec(&value).map_err(crate::Error::new)?;
        self.broadcast_vec(&mut bytes)?;
        serde_json::from_slice(&bytes).map_err(crate::Error::new)
    }
}

/// A run of one process.
#[derive(Clone, Copy, Debug)]
pub struct Alone;

impl Ranks for Alone {
    fn rank(&self) -> usize {
        0
    }

    fn size(&self) -> usize {
        1
    }

    fn sum(&mut self, _values: &mut [f64]) -> Result<()> {
        Ok(())
    }

    fn broadcast(&mut self, _bytes: &mut [u8]) -> Result<()> {
        Ok(())
    }

    fn gather(&mut self, mine: &str) -> Result<Vec<String>> {
        Ok(vec![mine.into()])
    }

    fn agree(&mut self, _facts: &[(String, String)]) -> Result<()> {
        Ok(())
    }

    fn gradient_sum(&mut self) -> Option<&mut dyn GradientSum> {
        None
    }
}
