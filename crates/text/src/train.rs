//! Trains a byte-level BPE, which splits text into words as GPT-2 does.

use std::collections::HashMap;

use serde_json::{Value, json};
use tokenizers::models::bpe::{BPE, BpeTrainer};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::{
    AddedToken, Model as _, OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer,
};

use crate::hugging_face::HuggingFace;
use crate::settings::Settings;
use crate::tokenizer::Model;
use crate::{Error, Result, Tokenizer, byte_level};

/// The end of a text, and ChatML's two, so that a model can later be tuned on chats as it is.
const MARKERS: [&str; 3] = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"];
/// A longer word counts as several. Training takes time in the square of a word's length.
const LONGEST_WORD: usize = 64;

impl Tokenizer {
    /// Has the markers of a trained one after the 256 bytes, and no merges. Data is read with it.
    pub fn untrained() -> Self {
        let pieces = byte_level::pieces().chain(MARKERS.map(String::from));
        let vocab: serde_json::Map<_, _> = pieces.zip((0..).map(Value::from)).collect();
        with_model(json!({ "type": "BPE", "vocab": vocab, "merges": [] }), false)
            .expect("it is a valid tokenizer")
    }
}

/// How often each word occurs, in GPT-2's spelling of bytes.
#[derive(Default)]
pub struct WordCounts(HashMap<String, u64>);

impl WordCounts {
    /// Counts the words in tokens of [`Tokenizer::untrained`].
    pub fn of_untrained(ids: &[u32]) -> Result<Self> {
        let mut counts = Self::default();
        for between_markers in ids.split(|&id| id > 255) {
            let bytes: Vec<u8> = between_markers.iter().map(|&id| id as u8).collect();
            // A character that the ends of `ids` cut in two is left out.
            for text in bytes.utf8_chunks() {
                let mut words = PreTokenizedString::from(text.valid());
                ByteLevel::new(false, false, true).pre_tokenize(&mut words).map_err(failure)?;
                for (word, ..) in words.get_splits(OffsetReferential::Normalized, OffsetType::None)
                {
                    for part in word.chars().collect::<Vec<_>>().chunks(LONGEST_WORD) {
                        *counts.0.entry(part.iter().collect()).or_default() += 1;
                    }
                }
            }
        }
        Ok(counts)
    }

    /// The counts of both texts.
    pub fn joined(mut self, mut other: Self) -> Self {
        if self.0.len() < other.0.len() {
            std::mem::swap(&mut self, &mut other);
        }
        other.0.into_iter().for_each(|(word, count)| *self.0.entry(word).or_default() += count);
        self
    }

    /// A tokenizer of at most `vocabulary` ids, and the mean bytes in a token of the counted text.
    pub fn train(&self, vocabulary: usize) -> Result<(Tokenizer, f64)> {
        let trainer = BpeTrainer::builder()
            .vocab_size(vocabulary)
            .min_frequency(2)
            .show_progress(false)
            .special_tokens(MARKERS.map(|marker| AddedToken::from(marker, true)).into())
            .initial_alphabet(ByteLevel::alphabet().into_iter().collect())
            .build();
        let mut model = BPE::default();
        let words = self.0.iter().map(|(word, &count)| (word.into(), count)).collect();
        trainer.do_train(&words, &mut model).map_err(failure)?;
        let (mut bytes, mut tokens) = (0, 0);
        for (word, count) in &self.0 {
            bytes += count * word.chars().count() as u64;
            tokens += count * model.tokenize(word).map_err(failure)?.len() as u64;
        }
        Ok((with_model(json!(model), true)?, bytes as f64 / tokens.max(1) as f64))
    }
}

/// `model` is that part of a `tokenizer.json`, with the markers among its pieces.
fn with_model(model: Value, splits_words: bool) -> Result<Tokenizer> {
    let added = MARKERS.map(|marker| {
        json!({
            "id": model["vocab"][marker], "content": marker, "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    });
    let byte_level = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": splits_words });
    let json = json!({
        "version": "1.0", "truncation": null, "padding": null, "added_tokens": added, "normalizer": null,
        "pre_tokenizer": byte_level, "post_processor": null, "decoder": byte_level, "model": model,
    })
    .to_string();
    let mut settings = Settings::default();
    for name in ["bos_token", "eos_token"] {
        settings.named_tokens.insert(name.into(), MARKERS[0].into());
    }
    let model = HuggingFace::parse(&json, &[]).map_err(Error::Tokenizer)?;
    Ok(Tokenizer::assemble(Model::HuggingFace(Box::new(model)), settings, json.into()))
}

fn failure(cause: tokenizers::Error) -> Error {
    Error::Tokenizer(format!("cannot train a tokenizer on this text: {cause}"))
}
