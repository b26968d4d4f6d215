//! Models and data sets from the Hugging Face hub, through the cache that its other clients use.
//!
//! What is known to be whole in the cache is used as it is, with no request. A file enters the
//! cache only once its size and hash are right.

mod cache;
mod client;
mod datasets;
mod download;
mod environment;
mod failure;
mod http;
mod models;
mod proxy;
mod repository;

pub use datasets::fetch_dataset;
pub use models::{cache_notice, fetch, fetch_tokenizer};
