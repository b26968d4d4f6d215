//! A whole training run, with its data, its folder and its events.
//!
//! Start-up flows one way. `resume` opens an earlier run, `inputs` reads the data and chooses the
//! settings, `start` loads a [`crate::Session`], `scoring` has a reference or a teacher score the
//! data, and `training` takes the steps.

mod folder;
mod inputs;
mod job;
mod resume;
mod sample;
mod saved;
mod scoring;
mod start;
pub(crate) mod step;
mod teacher;
mod training;

pub(crate) use inputs::Prepared;
pub use saved::SavedRun;
pub(crate) use teacher::Teacher;
