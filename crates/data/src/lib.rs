//! Training data, from files to batches.
//!
//! A `source` gives the files of each split, a container gives a file's rows, a `layout` makes each
//! row a conversation or a text, and the `encoder` makes that tokens. [`Dataset::open`] does all of
//! this once. [`Dataset::split`] then lays the tokens out as [`Rows`], from which any micro-batch
//! of a run follows from its number alone. Large data stays on disk throughout.
//!
//! [`DataOptions`] and [`HoldOut`] are public through the `anetrain` crate. The rest is internal.

mod containers;
mod corpus;
mod dataset;
mod encoder;
mod error;
mod held_out;
mod judgement;
mod layout;
mod mismatched;
mod options;
mod packing;
mod plain_text;
mod questions;
mod reading;
mod rows;
mod shuffle;
mod source;
mod specimen;
mod split;
mod storage;
mod token_file;

pub use corpus::Corpus;
pub use dataset::Dataset;
pub use error::{Error, Result};
pub use judgement::Feedback;
pub use layout::{SAME_COMMAND, conversation};
pub use mismatched::Mismatched;
pub use options::{DataOptions, ReadOptions};
pub use questions::{Question, Questions};
pub use rows::{Rows, Sequence};
pub use source::{FetchDataset, Pick, check_outside};
pub use split::{HoldOut, Split, SplitOptions};
pub use token_file::check_replaceable;
