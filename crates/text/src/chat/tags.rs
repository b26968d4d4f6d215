//! Follows what a user wrote through a template.
//!
//! Templates trim, rewrite, move and drop text, so searching their output for it proves nothing.
//! Instead, each piece of a chat gets a tag: a few private-use characters that templates pass on
//! untouched. The tags in a rendering show which pieces are there, and where.

use std::collections::BTreeMap;

use super::Conversation;
use super::dialect::functions;

const OPEN: char = '\u{F8F0}';
const CLOSE: char = '\u{F8F1}';
pub const END_OF_REASONING: &str = "</think>";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Text,
    Reasoning,
    ToolCall,
}

/// Something that the user wrote. Its tag has its index.
#[derive(Clone, Copy, Debug)]
pub struct Piece {
    pub message: usize,
    pub kind: Kind,
}

/// The conversation with a tag in each piece that is not blank, and those pieces.
pub fn tag(conversation: &Conversation) -> (Conversation, Vec<Piece>) {
    let (mut tagged, mut pieces) = (conversation.clone(), Vec::new());
    for (index, message) in tagged.messages.iter_mut().enumerate() {
        let mut with_tag = |text: &str, at: Option<usize>, kind| {
            let Some(at) = at else { return text.to_owned() };
            pieces.push(Piece { message: index, kind });
            format!("{}{OPEN}{}{CLOSE}{}", &text[..at], pieces.len() - 1, &text[at..])
        };
        if let Some(text) = message.text("reasoning_content") {
            let text = with_tag(text, quiet_place(text), Kind::Reasoning);
            for key in ["reasoning_content", "reasoning"] {
                message.fields.entry(key).and_modify(|value| *value = text.as_str().into());
            }
        }
        if let Some(text) = message.text("content") {
            let is_answer = message.role() == "assistant";
            let (reasoning, rest) = if is_answer { split_reasoning(text) } else { ("", text) };
            let text = with_tag(reasoning, first_word(reasoning), Kind::Reasoning)
                + &with_tag(rest, quiet_place(rest), Kind::Text);
            message.fields.insert("content".into(), text.into());
        }
        for name in functions(message).filter_map(|function| function.get_mut("name")) {
            let text = name.as_str().unwrap_or_default();
            *name = with_tag(text, Some(text.len()), Kind::ToolCall).into();
        }
    }
    (tagged, pieces)
}

/// An answer's opening reasoning, through its closing tag, and the rest.
pub fn split_reasoning(answer: &str) -> (&str, &str) {
    answer.split_at(answer.find(END_OF_REASONING).map_or(0, |at| at + END_OF_REASONING.len()))
}

/// Where a tag least disturbs a template, unless `text` is blank.
fn quiet_place(text: &str) -> Option<usize> {
    first_word(text).or_else(|| text.find(|c: char| !c.is_whitespace()))
}

/// The place after the first letter or digit that is not in a marker such as `<think>` or a
/// switch such as `/nothink`, which templates look for.
fn first_word(text: &str) -> Option<usize> {
    let mut in_marker = false;
    for (at, character) in text.char_indices() {
        match character {
            '<' | '/' => in_marker = true,
            '>' | ' ' | '\n' => in_marker = false,
            _ if character.is_alphanumeric() && !in_marker => {
                return Some(at + character.len_utf8());
            }
            _ => {}
        }
    }
    None
}

/// A template's output with its tags taken out.
#[derive(Clone, Debug, Default)]
pub struct Rendering {
    pub text: String,
    /// For each piece that is there, the byte of `text` at which its tag first stood.
    pub places: BTreeMap<usize, usize>,
}

impl Rendering {
    pub fn new(tagged: &str) -> Self {
        let mut parts = tagged.split(OPEN);
        let text = parts.next().unwrap_or_default().to_owned();
        let mut rendering = Self { text, places: BTreeMap::new() };
        for part in parts {
            let tag = part.split_once(CLOSE);
            match tag.and_then(|(piece, rest)| Some((piece.parse().ok()?, rest))) {
                Some((piece, rest)) => {
                    rendering.places.entry(piece).or_insert(rendering.text.len());
                    rendering.text.push_str(rest);
                }
                None => rendering.text.extend([OPEN].into_iter().chain(part.chars())),
            }
        }
        rendering
    }

    /// Adds the part of `other` from byte `start` on.
    pub fn append(&mut self, other: &Self, start: usize) {
        for (&piece, &at) in other.places.iter().filter(|(_, at)| **at >= start) {
            self.places.entry(piece).or_insert(self.text.len() + at - start);
        }
        self.text.push_str(&other.text[start..]);
    }

    /// Where `other`, a rendering of fewer messages, ends in this one, and whether the two agree
    /// up to there. If they do not, the place is where they part.
    ///
    /// They are compared from the last piece that both have, since a template may write earlier
    /// turns differently once more follow.
    pub fn end_of(&self, other: &Self) -> (usize, bool) {
        let shared = other.places.iter().filter(|(_, at)| **at <= other.text.len());
        let shared = shared.filter_map(|(piece, &at)| Some((at, *self.places.get(piece)?)));
        let (theirs, ours) = shared.max().unwrap_or_default();
        let rest = &other.text[theirs..];
        let same = rest.bytes().zip(self.text[ours..].bytes()).take_while(|(a, b)| a == b).count();
        (self.text.floor_char_boundary(ours + same), same == rest.len())
    }
}
