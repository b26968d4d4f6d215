//! A tokenizer in GGUF's keys.
//!
//! llama.cpp does not read how a tokenizer splits text before merging. It knows a fixed set of ways
//! by name, so a tokenizer that matches none of them is refused.

use anetrain_text::{Piece, PieceKind, Style, Tokenizer, Vocabulary};
use serde_json::Value;

use super::container::Header;
use super::prompting;
use crate::{Error, Result};

const LLAMA3_SPLIT: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN35_SPLIT: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
/// Mistral's Tekken and Phi-4-mini's GPT-4o split at changes of case, which these classes of letters give away.
const CASED_START: &str =
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+";

/// Adds the tokenizer for a model of `size` ids, and returns what the user should know.
pub(super) fn describe(
    header: &mut Header,
    tokenizer: Option<&Tokenizer>,
    size: usize,
) -> Result<Vec<String>> {
    let Some(tokenizer) = tokenizer else {
        header.key("tokenizer.ggml.model", "no_vocab");
        let notice = "The model has no tokenizer, so llama.cpp cannot give it text; add one with \
                      --tokenizer.";
        return Ok(vec![notice.into()]);
    };
    let Vocabulary { style, mut pieces, merges } = tokenizer.vocabulary().map_err(refuse)?;
    // Gemma 3's tokenizer has a token for images that its text models have no row for.
    let is_added =
        |piece: &Piece| matches!(piece.kind, PieceKind::Control | PieceKind::UserDefined);
    if !pieces.iter().skip(size).all(is_added) {
        return Err(refuse(format!("it has {} ids, and the model only {size}", pieces.len())));
    }
    let left_out: Vec<String> =
        pieces.drain(size.min(pieces.len())..).map(|piece| piece.text).collect();
    pieces.extend((pieces.len()..size).map(Piece::unused));
    let json: Value = serde_json::from_str(tokenizer.json()).map_err(refuse)?;
    if !is_normalized_alike(&json, style) {
        return Err(refuse("its `normalizer` changes text, and llama.cpp runs none"));
    }
    match style {
        Style::ByteLevel => describe_byte_level(header, &json, &merges)?,
        Style::SentencePiece => describe_sentence_piece(header, &json, &pieces)?,
    }
    let texts: Vec<&str> = pieces.iter().map(|piece| piece.text.as_str()).collect();
    let kinds: Vec<i32> = pieces.iter().map(|piece| piece.kind as i32).collect();
    header.key("tokenizer.ggml.tokens", texts);
    header.key("tokenizer.ggml.token_type", kinds);
    if let Some(id) = pieces.iter().position(|piece| piece.kind == PieceKind::Unknown) {
        header.key("tokenizer.ggml.unknown_token_id", id as u32);
    }
    let mut notices = prompting::describe(header, tokenizer);
    if !left_out.is_empty() {
        notices.push(format!(
            "The model has no rows for the added tokens {left_out:?}, so they are left out."
        ));
    }
    Ok(notices)
}

/// The model's name in a file with this stem. llama.cpp drops the spaces after special tokens exactly if
/// that names Phi-3, and then needs some tokens of Phi-3's.
pub(super) fn model_name(stem: &str, tokenizer: Option<&Tokenizer>) -> String {
    let json: Value =
        tokenizer.and_then(|it| serde_json::from_str(it.json()).ok()).unwrap_or_default();
    let added = json["added_tokens"].as_array().map_or(&[][..], Vec::as_slice);
    let has = |text: &&str| added.iter().any(|token| token["content"] == *text);
    let strips = added.iter().any(|token| token["rstrip"] == true)
        && ["</s>", "<unk>", "<s>", "<|endoftext|>"].iter().all(has);
    let lower = stem.to_lowercase();
    match (strips, lower.contains("phi3") || lower.contains("phi-3")) {
        (true, false) => format!("{stem} (phi3)"),
        (false, true) => lower.replace("phi3", "phi 3").replace("phi-3", "phi 3"),
        _ => stem.into(),
    }
}

fn describe_byte_level(header: &mut Header, json: &Value, merges: &[String]) -> Result<()> {
    // With no merges, every way of splitting gives the same ids.
    let splitting = if merges.is_empty() { Some("gpt-2") } else { splitting(json) };
    let splitting = splitting.ok_or_else(|| {
        refuse("its `pre_tokenizer` is not that of GPT-2, GPT-4o, SmolLM, Llama 3, Qwen or Tekken")
    })?;
    header.key("tokenizer.ggml.model", "gpt2");
    header.key("tokenizer.ggml.pre", splitting);
    header.key("tokenizer.ggml.merges", merges.iter().map(String::as_str).collect::<Vec<_>>());
    Ok(())
}

fn describe_sentence_piece(header: &mut Header, json: &Value, pieces: &[Piece]) -> Result<()> {
    // Gemma's splits at spaces after the normalizer has replaced them all.
    let is_plain = |stage: &Value| {
        stage["type"] == "Metaspace" || stage["type"] == "Split" && is_about_spaces(stage)
    };
    if !pre_tokenizers(json).iter().all(is_plain) {
        return Err(refuse("its `pre_tokenizer` splits text, and SentencePiece does not"));
    }
    let scores: Vec<f32> = pieces.iter().map(|piece| piece.score).collect();
    header.key("tokenizer.ggml.model", "llama");
    header.key("tokenizer.ggml.scores", scores);
    header.key("tokenizer.ggml.add_space_prefix", adds_space(json));
    Ok(())
}

fn refuse(cause: impl std::fmt::Display) -> Error {
    Error::Refused(format!(
        "GGUF cannot hold this tokenizer so that llama.cpp gives the same ids: {cause}; use \
         `--format hf`, or another --tokenizer"
    ))
}

fn normalizers(json: &Value) -> &[Value] {
    stages(&json["normalizer"], "normalizers")
}

fn pre_tokenizers(json: &Value) -> &[Value] {
    stages(&json["pre_tokenizer"], "pretokenizers")
}

/// A normalizer or pre-tokenizer as a list, whether it is absent, one stage or a sequence.
fn stages<'a>(stage: &'a Value, list: &str) -> &'a [Value] {
    match stage[list].as_array() {
        Some(sequence) => sequence,
        None if stage.is_null() => &[],
        None => std::slice::from_ref(stage),
    }
}

fn is_about_spaces(stage: &Value) -> bool {
    stage["pattern"]["String"] == " "
}

/// Whether the normalizer does no more than llama.cpp does. Qwen's NFC passes, since nearly all
/// text is in that form already.
fn is_normalized_alike(json: &Value, style: Style) -> bool {
    let spells_spaces = |stage: &Value| {
        stage["prepend"] == "▁" || is_about_spaces(stage) && stage["content"] == "▁"
    };
    normalizers(json).iter().all(|stage| {
        stage["type"] == "NFC" || style == Style::SentencePiece && spells_spaces(stage)
    })
}

/// llama.cpp's name for the way that a byte-level tokenizer splits text.
fn splitting(json: &Value) -> Option<&'static str> {
    let (last, before) = pre_tokenizers(json).split_last()?;
    if last["type"] != "ByteLevel" || last["add_prefix_space"] == true {
        return None;
    }
    match (before, last["use_regex"] != false) {
        ([], true) => Some("gpt-2"),
        ([digits], true) if digits["individual_digits"] == true => Some("smollm"),
        ([split], false) => match split["pattern"]["Regex"].as_str()? {
            // Under Llama 3's name, llama.cpp takes a word that is a token whole, with no merging.
            LLAMA3_SPLIT if json["model"]["ignore_merges"] == true => Some("llama-bpe"),
            LLAMA3_SPLIT => Some("dbrx"),
            pattern if pattern == LLAMA3_SPLIT.replace("{1,3}", "") => Some("qwen2"),
            QWEN35_SPLIT => Some("qwen35"),
            pattern => match pattern.strip_prefix(CASED_START)? {
                rest if rest.starts_with('|') => Some("tekken"),
                rest => (rest.starts_with("(?i:'s|") && rest.contains("{1,3}")).then_some("gpt-4o"),
            },
        },
        _ => None,
    }
}

fn adds_space(json: &Value) -> bool {
    let prepends = |stage: &Value| stage["type"] == "Prepend";
    let marks_start = |stage: &Value| {
        stage["type"] == "Metaspace"
            && stage["prepend_scheme"] != "never"
            && stage["add_prefix_space"] != false
    };
    normalizers(json).iter().any(prepends) || pre_tokenizers(json).iter().any(marks_start)
}
