//! Model files and tokenizers.
//!
//! Internal to anetrain: nothing here is a stable interface.
