//! The commands that run a model, through the built binary.

mod bad_input;
mod commands;
mod deployment;
mod engine;
mod generation;
#[cfg(feature = "hub")]
mod hub;
mod library;
mod project;
mod survival;
mod updates;
