//! Tokenizers and chat templates.
//!
//! Internal to anetrain: nothing here is a stable interface.
