//! `train`, `eval`, `plan` and `bench train`, through the built binary.

mod bad_input;
mod commands;
mod engine;
#[cfg(feature = "hub")]
mod hub;
mod library;
mod project;
mod survival;
mod updates;
