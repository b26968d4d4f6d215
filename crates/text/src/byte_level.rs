//! GPT-2's spelling of bytes as printable characters, and the `bytes` tokenizer in that spelling.

use std::sync::LazyLock;

use serde_json::{Map, Value, json};

/// A printable Latin-1 byte stands for itself. The others take U+0100 onwards, in order.
static CHARACTERS: LazyLock<[char; 256]> = LazyLock::new(|| {
    let mut spare = '\u{100}'..;
    std::array::from_fn(|byte| match byte as u8 {
        printable @ (b'!'..=b'~' | 0xA1..=0xAC | 0xAE..=0xFF) => char::from(printable),
        _ => spare.next().expect("68 characters follow U+0100"),
    })
});

/// The bytes that `piece` spells, unless it has a character from outside the alphabet.
pub fn bytes_of(piece: &str) -> Option<Vec<u8>> {
    let byte = |spelt| CHARACTERS.iter().position(|&known| known == spelt).map(|at| at as u8);
    piece.chars().map(byte).collect()
}

/// The piece of each byte, in order.
pub fn pieces() -> impl Iterator<Item = String> {
    CHARACTERS.iter().map(char::to_string)
}

/// A `tokenizer.json` whose ids are the 256 byte values.
pub fn tokenizer_json() -> String {
    let vocab: Map<String, Value> = pieces().zip((0..256).map(Value::from)).collect();
    let byte_level = json!({
        "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false,
    });
    json!({
        "version": "1.0", "truncation": null, "padding": null, "added_tokens": [],
        "normalizer": null, "pre_tokenizer": byte_level, "post_processor": null,
        "decoder": byte_level,
        "model": { "type": "BPE", "vocab": vocab, "merges": [] },
    })
    .to_string()
}
