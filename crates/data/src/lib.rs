//! Training data, from files to batches.
//!
//! [`Dataset::open`] reads and checks everything once. [`Dataset::split`] lays the tokens out as
//! [`Rows`], from which any micro-batch of a run follows from its number alone. Large data stays
//! on disk throughout.
//!
//! Internal to anetrain: nothing here is a stable interface.

mod corpus;
mod dataset;
mod error;
mod files;
mod json_lines;
mod packing;
mod plain_text;
mod reading;
mod rows;
mod shuffle;
mod split;
mod storage;
mod token_file;

pub use corpus::Corpus;
pub use dataset::Dataset;
pub use error::{Error, Result};
pub use files::check_outside;
pub use reading::ReadOptions;
pub use rows::Rows;
pub use split::{Layout, Split};
pub use token_file::check_replaceable;
