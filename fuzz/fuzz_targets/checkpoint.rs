//! Any bytes give a checkpoint or an error, and no allocation beyond their own size.
//!
//! `crates/anetrain/tests/training/run-v1/checkpoint` is a good seed.

#![no_main]

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    let _ = anetrain::diagnostics::Checkpoint::open(std::io::Cursor::new(file));
});
