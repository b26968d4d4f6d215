//! Model architectures, under Hugging Face's parameter names.
//!
//! Internal to anetrain: nothing here is a stable interface.
