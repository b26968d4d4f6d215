//! A `tokenizer.json`, run by the `tokenizers` crate.

use std::collections::HashSet;
use std::panic::{AssertUnwindSafe, catch_unwind};

use tokenizers::{
    AddedToken, DecoderWrapper, Encoding, ModelWrapper, Offsets, PostProcessorWrapper,
};

use crate::{Error, Result, byte_level};

/// The largest real vocabularies have about 260,000 ids.
const MAX_IDS: usize = 1 << 22;

pub struct HuggingFace {
    /// Has no truncation, padding, dropout or post-processor.
    inner: tokenizers::Tokenizer,
    /// What the post-processor puts before a text, and after it.
    pub around: [Vec<u32>; 2],
    /// One more than the largest id.
    pub len: usize,
    pub special: HashSet<u32>,
    pub byte_level: bool,
    pub byte_fallback: bool,
}

impl HuggingFace {
    /// Reads a file, or says what is wrong with it. `markers` are the special tokens that the
    /// files beside it name, which `transformers` also keeps whole.
    pub fn parse(json: &str, markers: &[String]) -> Result<Self, String> {
        // The crate panics on some inconsistent files.
        let load = AssertUnwindSafe(|| Self::load(json, markers).map_err(|e| e.to_string()));
        catch_unwind(load).unwrap_or_else(|_| Err("its parts do not fit together".into()))
    }

    fn load(json: &str, markers: &[String]) -> tokenizers::Result<Self> {
        let mut inner = tokenizers::Tokenizer::from_bytes(json)?;
        inner.with_truncation(None)?.with_padding(None);
        let mut byte_fallback = false;
        if let ModelWrapper::BPE(bpe) = inner.get_model() {
            byte_fallback = bpe.byte_fallback;
            if bpe.dropout.is_some() {
                let mut steady = bpe.clone();
                steady.dropout = None;
                inner.with_model(steady);
            }
        }
        let added = inner.get_added_vocabulary().get_vocab();
        let missing = markers.iter().filter(|marker| !added.contains_key(*marker));
        let known = missing.filter(|marker| inner.token_to_id(marker).is_some());
        let tokens: Vec<_> = known.map(|marker| AddedToken::from(marker.as_str(), true)).collect();
        inner.add_special_tokens(tokens)?;

        let around = tokens_around(&inner)?;
        inner.with_post_processor(None::<PostProcessorWrapper>);
        let len = inner.get_vocab(true).into_values().max().map_or(0, |id| id as usize + 1);
        if !(1..=MAX_IDS).contains(&len) {
            return Err(format!("it has {len} ids; 1 to {MAX_IDS} are supported").into());
        }
        let added = inner.get_added_tokens_decoder().into_iter();
        let special = added.filter(|(_, token)| token.special).map(|(id, _)| id).collect();
        let byte_level = inner.get_decoder().is_some_and(is_byte_level);
        Ok(Self { inner, around, len, special, byte_level, byte_fallback })
    }

    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.inner.encode_fast(text, false).map_err(cannot_encode)?.get_ids().to_vec())
    }

    /// The ids, and the bytes of `text` that each covers.
    pub fn encode_with_offsets(&self, text: &str) -> Result<(Vec<u32>, Vec<Offsets>)> {
        let encoding = self.inner.encode(text, false).map_err(cannot_encode)?;
        Ok((encoding.get_ids().to_vec(), encoding.get_offsets().to_vec()))
    }

    pub fn id(&self, piece: &str) -> Option<u32> {
        self.inner.token_to_id(piece)
    }

    pub fn piece(&self, id: u32) -> Option<String> {
        self.inner.id_to_token(id)
    }

    /// Whether `id` is matched whole, before the text is split.
    pub fn is_added(&self, id: u32) -> bool {
        self.inner.get_added_vocabulary().get_added_tokens_decoder().contains_key(&id)
    }

    /// The bytes that `id` stands for, as the first token of a text or as a later one.
    pub fn bytes_of(&self, id: u32, first: bool) -> Vec<u8> {
        let Some(piece) = self.piece(id) else { return Vec::new() };
        if self.byte_level {
            let spelt = byte_level::bytes_of(&piece).filter(|_| !self.is_added(id));
            return spelt.unwrap_or_else(|| piece.into());
        }
        if let Some(byte) = fallback_byte(&piece).filter(|_| self.byte_fallback) {
            return vec![byte];
        }
        // Decoders treat a first token differently, so a later one is what a repeat adds.
        let decode = |ids: &[u32]| self.inner.decode(ids, false).unwrap_or_default();
        let once = decode(&[id]);
        if first {
            return once.into();
        }
        decode(&[id, id]).strip_prefix(&once).unwrap_or(&once).into()
    }
}

/// The byte that a piece such as `<0x0A>` stands for.
pub fn fallback_byte(piece: &str) -> Option<u8> {
    let digits = piece.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}

fn tokens_around(tokenizer: &tokenizers::Tokenizer) -> tokenizers::Result<[Vec<u32>; 2]> {
    const TEXT: u32 = u32::MAX;
    let text = Encoding::from_tokens(vec![tokenizers::Token::new(TEXT, "x".into(), (0, 1))], 0);
    let processed = tokenizer.post_process(text, None, true)?;
    let mut parts = processed.get_ids().split(|&id| id == TEXT);
    Ok([(); 2].map(|()| parts.next().unwrap_or_default().to_vec()))
}

fn is_byte_level(decoder: &DecoderWrapper) -> bool {
    match decoder {
        DecoderWrapper::ByteLevel(_) => true,
        DecoderWrapper::Sequence(sequence) => sequence.get_decoders().iter().any(is_byte_level),
        _ => false,
    }
}

fn cannot_encode(cause: tokenizers::Error) -> Error {
    Error::Tokenizer(format!("the tokenizer cannot encode this text: {cause}"))
}
