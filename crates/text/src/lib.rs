//! Tokenizers and chat templates.
//!
//! One [`Tokenizer`] stands for a Hugging Face `tokenizer.json`, a llama2.c tokenizer or plain
//! bytes, with the start, end and stop tokens and the chat template that belong to it.
//!
//! Internal to anetrain: nothing here is a stable interface.

mod adapt;
mod byte_level;
mod chat;
mod chunks;
mod decode;
mod error;
mod hugging_face;
pub mod json;
mod llama2c;
mod open;
mod python;
mod settings;
mod template;
mod tokenizer;
mod train;
mod vocabulary;

pub use adapt::CHATML_END;
pub use chat::{CallSyntax, Caveat, Chat, Conversation, Lesson, Marked, Message, ToolCall};
pub use chunks::Cut;
pub use decode::Detokenizer;
pub use error::{Error, Result};
pub use tokenizer::Tokenizer;
pub use train::WordCounts;
pub use vocabulary::{Piece, PieceKind, Style, Vocabulary};
