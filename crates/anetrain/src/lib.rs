//! Train and fine-tune transformers on Apple's Neural Engine, or on any CPU.
//!
//! Internal to anetrain: nothing here is a stable interface.
