//! What a run keeps in its folder. `docs/run-folder.md` gives each format.

pub mod layout;
pub mod record;
pub mod scores;
