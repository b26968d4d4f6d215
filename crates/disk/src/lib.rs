//! Small text and JSON files, and replacing a file or folder atomically.
//!
//! Every failure is an [`Error`] that names the path, the cause and a next step.
//!
//! Internal to anetrain: nothing here is a stable interface.

mod atomic;
mod error;
mod read;
mod sync;
mod write;

pub use atomic::{replace, replace_file, replace_file_or_link, replace_folder};
pub use error::{Error, Result};
pub use read::{
    BYTE_ORDER_MARK, into_text, is_plain_name, open_regular, parse_json, read, read_file_or_pipe,
    read_json, read_text,
};
pub use sync::sync_file;
pub use write::{Output, write, write_json};
