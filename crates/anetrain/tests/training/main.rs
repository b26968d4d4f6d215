//! The commands that run a model, through the built binary.

mod bad_input;
mod commands;
mod config;
mod deployment;
mod engine;
mod first_release;
mod generation;
#[cfg(feature = "hub")]
mod hub;
mod library;
#[cfg(feature = "hub")]
mod mock_hub;
mod objectives;
mod project;
mod publishing;
mod quantized;
mod serving;
mod session;
mod survival;
mod tokenizer;
mod updates;
mod whole_job;
