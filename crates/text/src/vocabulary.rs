//! A tokenizer's pieces, for formats that store them in a form of their own.

use std::collections::HashMap;

use serde_json::Value;

use crate::hugging_face::fallback_byte;
use crate::tokenizer::Model;
use crate::{Error, Result, Tokenizer};

/// Every piece of a byte-pair tokenizer.
#[derive(Clone, Debug)]
pub struct Vocabulary {
    /// How the pieces are spelt and merged.
    pub style: Style,
    /// One for each id.
    pub pieces: Vec<Piece>,
    /// Each merge as its two halves with a space between, best first.
    pub merges: Vec<String>,
}

/// The two families of byte-pair tokenizer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Style {
    /// GPT-2's: each byte is spelt as one printable character, and the merges are listed.
    ByteLevel,
    /// A space is spelt `▁`, scores order the merges, and unknown characters become bytes.
    SentencePiece,
}

/// What one id stands for.
#[derive(Clone, Debug, PartialEq)]
pub struct Piece {
    /// As a `tokenizer.json` spells it.
    pub text: String,
    /// A higher score merges first.
    pub score: f32,
    /// Its role.
    pub kind: PieceKind,
}

impl Piece {
    /// Holds the place of an id that has no piece.
    pub fn unused(id: usize) -> Self {
        Self { text: format!("[PAD{id}]"), score: 0.0, kind: PieceKind::Unused }
    }
}

/// The role of a piece, numbered as in SentencePiece and GGUF.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PieceKind {
    /// Text.
    Normal = 1,
    /// Stands for text that has no piece.
    Unknown = 2,
    /// A special token.
    Control = 3,
    /// Text that is matched whole.
    UserDefined = 4,
    /// An id with no piece.
    Unused = 5,
    /// One byte, spelt like `<0x0A>`.
    Byte = 6,
}

impl Tokenizer {
    /// The pieces and merges. Only a byte-pair tokenizer that can spell any byte has them.
    pub fn vocabulary(&self) -> Result<Vocabulary> {
        let json: Value = serde_json::from_str(self.json()).unwrap_or_default();
        let is_bpe = json["model"]["merges"].is_array();
        let style = match self.model() {
            Model::Bytes => Style::ByteLevel,
            Model::Llama2c(_) => Style::SentencePiece,
            Model::HuggingFace(model) if is_bpe && model.byte_level => Style::ByteLevel,
            Model::HuggingFace(model) if is_bpe && model.byte_fallback => Style::SentencePiece,
            Model::HuggingFace(_) => {
                let cause = "the tokenizer is neither byte-level BPE nor BPE with byte fallback";
                return Err(Error::Tokenizer(cause.into()));
            }
        };
        let merges = json["model"]["merges"].as_array().into_iter().flatten();
        let merges: Vec<String> = merges.filter_map(merge_text).collect();
        // Reversed, so that the best merge for a piece is the one that stays.
        let ranked = merges.iter().enumerate().rev();
        let ranks: HashMap<_, _> = ranked.map(|(at, m)| (m.replacen(' ', "", 1), at)).collect();

        let piece = |(id, text): (u32, Option<String>)| {
            let Some(text) = text else { return Piece::unused(id as usize) };
            let score = match self.model() {
                Model::Llama2c(model) => model.scores[id as usize],
                _ => -(*ranks.get(&text).unwrap_or(&merges.len()) as f32),
            };
            let is_byte = style == Style::SentencePiece && fallback_byte(&text).is_some();
            let kind = match id {
                _ if json["model"]["unk_token"] == *text => PieceKind::Unknown,
                id if self.is_special(id) => PieceKind::Control,
                _ if is_byte => PieceKind::Byte,
                id if self.is_added(id) => PieceKind::UserDefined,
                _ => PieceKind::Normal,
            };
            Piece { text, score, kind }
        };
        let pieces = (0..).zip(self.spelt_pieces()).map(piece).collect();
        Ok(Vocabulary { style, pieces, merges })
    }
}

/// Older files write a merge as one string, newer ones as a pair.
fn merge_text(merge: &Value) -> Option<String> {
    match merge {
        Value::String(both) => Some(both.clone()),
        pair => Some(format!("{} {}", pair[0].as_str()?, pair[1].as_str()?)),
    }
}
