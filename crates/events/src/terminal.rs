//! Text that is safe to show.

use std::borrow::Cow;

/// Makes any text safe for a terminal. Line feeds and tabs stay. Every other control character,
/// and each mark that reorders the text around it, is spelled out, as in `\r` or `\u{1b}`.
///
/// It looks at one character at a time, so a stream may be passed through it in pieces.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(is_unsafe) {
        return Cow::Borrowed(text);
    }
    Cow::Owned(escape_unsafe(text, |character| character.escape_default().to_string()))
}

/// One line of JSON that is safe for a terminal and still means the same. JSON itself lets a
/// string hold some of the characters that [`printable`] would spell in a way that is not JSON.
pub fn printable_json(value: &impl serde::Serialize) -> String {
    let json = serde_json::to_string(value).expect("every key is a string");
    escape_unsafe(&json, |character| format!("\\u{:04x}", u32::from(character)))
}

fn escape_unsafe(text: &str, escape: fn(char) -> String) -> String {
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        if is_unsafe(character) {
            safe += &escape(character);
        } else {
            safe.push(character);
        }
    }
    safe
}

fn is_unsafe(character: char) -> bool {
    match character {
        '\n' | '\t' => false,
        // Line and paragraph separators, then bidirectional embeddings, overrides and isolates.
        '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => true,
        _ => character.is_control(),
    }
}
