//! The files behind a hub id, or the reason why this build cannot get them.

use std::path::{Path, PathBuf};

use crate::Result;
#[cfg(feature = "hub")]
pub use crate::hub::{cache_notice, fetch, fetch_dataset, fetch_tokenizer};

/// The folder with a hub model's tokenizer and chat templates, and no weights. Any name that is
/// not a hub id comes back as it is.
pub fn tokenizer_folder(name: &Path) -> Result<PathBuf> {
    match name.to_str().filter(|id| !name.exists() && anetrain_formats::is_hub_id(id)) {
        Some(id) => fetch_tokenizer(id),
        None => Ok(name.into()),
    }
}

#[cfg(not(feature = "hub"))]
pub fn cache_notice(_folder: &Path) -> Option<String> {
    None
}

#[cfg(not(feature = "hub"))]
pub fn fetch_tokenizer(id: &str) -> Result<PathBuf> {
    fetch(id, false)
}

#[cfg(not(feature = "hub"))]
pub fn fetch_dataset(id: &str, _pick: anetrain_data::Pick) -> Result<PathBuf> {
    fetch(id, false)
}

#[cfg(not(feature = "hub"))]
pub fn fetch(id: &str, _weights: bool) -> Result<PathBuf> {
    Err(crate::Error::download(format!(
        "there is no path {id}, and this build cannot download from the hub; give a local folder, \
         or build with the feature `hub`"
    )))
}
