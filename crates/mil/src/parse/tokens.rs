//! A cursor over the text that yields words, strings and punctuation with their spans.

use crate::rules::SYNTAX;
use crate::{Diagnostic, Name, Span};

pub(super) type Result<T> = std::result::Result<T, Diagnostic>;

pub(super) fn error(span: Span, message: impl Into<String>) -> Diagnostic {
    Diagnostic::error(&SYNTAX, span, message)
}

/// Between calls it stands on the first byte of a token, or at the end.
pub(super) struct Tokens<'a> {
    text: &'a str,
    at: usize,
    /// One past the last token taken.
    taken: usize,
    pub first_comment: Span,
}

impl<'a> Tokens<'a> {
    pub fn new(text: &'a str) -> Self {
        let mut tokens = Self { text, at: 0, taken: 0, first_comment: Span::default() };
        tokens.advance(if text.starts_with('\u{feff}') { '\u{feff}'.len_utf8() } else { 0 });
        tokens
    }

    pub fn rest(&self) -> &'a str {
        &self.text[self.at..]
    }

    pub fn position(&self) -> usize {
        self.at
    }

    /// From `start` to the end of the last token taken.
    pub fn since(&self, start: usize) -> Span {
        Span { start, end: self.taken }
    }

    /// Takes a token of `length` bytes, and any space and comments after it.
    fn advance(&mut self, length: usize) -> Span {
        let token = Span { start: self.at, end: self.at + length };
        (self.at, self.taken) = (token.end, token.end);
        loop {
            self.at = self.text.len() - self.rest().trim_ascii_start().len();
            if !self.rest().starts_with("//") {
                return token;
            }
            let end = self.at + self.rest().find('\n').unwrap_or(self.rest().len());
            if self.first_comment.range().is_empty() {
                self.first_comment = Span { start: self.at, end };
            }
            self.at = end;
        }
    }

    fn run_of(&self, belongs: fn(u8) -> bool) -> &'a str {
        &self.rest()[..self.rest().bytes().take_while(|&byte| belongs(byte)).count()]
    }

    /// The letters, digits and underscores that come next.
    pub fn peek_word(&self) -> &'a str {
        self.run_of(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
    }

    /// Says that `wanted` should come next.
    pub fn expected(&self, wanted: &str) -> Diagnostic {
        let Some(first) = self.rest().chars().next() else {
            return error(self.since(self.taken), format!("expected {wanted}, but the text ends"));
        };
        let (length, found) = match self.peek_word() {
            "" if first.is_ascii_graphic() => (1, format!("`{first}`")),
            "" => (first.len_utf8(), format!("the character U+{:04X}", u32::from(first))),
            word => (word.len(), format!("`{word:.40}`")),
        };
        let span = Span { start: self.at, end: self.at + length };
        error(span, format!("expected {wanted}, found {found}"))
    }

    /// Takes a keyword or a punctuation mark if it comes next.
    pub fn eat(&mut self, token: &str) -> bool {
        let is_word = token.starts_with(char::is_alphabetic);
        let there =
            if is_word { self.peek_word() == token } else { self.rest().starts_with(token) };
        if there {
            self.advance(token.len());
        }
        there
    }

    /// Takes these keywords and punctuation marks, in order.
    pub fn expect(&mut self, tokens: &[&str]) -> Result<()> {
        for &token in tokens {
            if !self.eat(token) {
                let mut missing = self.expected(&format!("`{token}`"));
                // The fault is on the line that lacks its end, not on the next one.
                if token == ";" {
                    missing.span = self.since(self.taken);
                }
                return Err(missing);
            }
        }
        Ok(())
    }

    pub fn name(&mut self, wanted: &str) -> Result<Name> {
        let word = self.peek_word();
        if !word.starts_with(|first: char| !first.is_ascii_digit()) {
            return Err(self.expected(wanted));
        }
        Ok(Name { text: word.into(), span: self.advance(word.len()) })
    }

    /// Takes everything that could belong to a number, and decodes it.
    pub fn number<T>(&mut self, wanted: &str, decode: impl FnOnce(&str) -> Option<T>) -> Result<T> {
        let text = self.run_of(|byte| byte.is_ascii_alphanumeric() || b"+-.".contains(&byte));
        if text.is_empty() {
            return Err(self.expected(wanted));
        }
        let span = self.advance(text.len());
        decode(text).ok_or_else(|| error(span, format!("expected {wanted}, found `{text:.40}`")))
    }

    /// A string in double quotes, in which a backslash makes the next character plain.
    pub fn string(&mut self) -> Result<String> {
        let body = self.rest().strip_prefix('"').ok_or_else(|| self.expected("a string"))?;
        let (mut string, mut escaped) = (String::new(), false);
        for (index, character) in body.char_indices() {
            match (std::mem::take(&mut escaped), character) {
                (_, '\n') => break,
                (false, '\\') => escaped = true,
                (false, '"') => {
                    self.advance(index + 2);
                    return Ok(string);
                }
                _ => string.push(character),
            }
        }
        let quote = Span { start: self.at, end: self.at + 1 };
        Err(error(quote, "this string does not end on its line"))
    }

    /// `open`, any number of items between commas, and `close`.
    pub fn list<T>(
        &mut self,
        [open, close]: [&str; 2],
        mut item: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        self.expect(&[open])?;
        let mut items = Vec::new();
        while !self.eat(close) {
            if !items.is_empty() && !self.eat(",") {
                return Err(self.expected(&format!("`,` or `{close}`")));
            }
            items.push(item(self)?);
        }
        Ok(items)
    }
}
