//! Tokenizers and chat templates, on small tokenizers that the tests write.

mod calls;
mod chat;
mod fixtures;
mod tokenizers;
