//! Encoding a long text in chunks, with the ids that encoding it whole would give.
//!
//! A cut goes at the end of a word, and only where a trial shows that the tokens before it do not
//! depend on the text after it. The next chunk is then encoded behind a little of the text before
//! it, so that a tokenizer which treats the start of a text specially does not see one.

use crate::tokenizer::Model;
use crate::{Result, Tokenizer};

/// Bytes of text on each side of a cut in its trial. Far more than any piece or marker has.
const CONTEXT: usize = 256;
/// How many ends of words to try before asking for more text.
const TRIALS: usize = 64;

/// A place where a text can be cut.
#[derive(Clone, Debug, Default)]
pub struct Cut {
    /// The byte at which the next chunk starts.
    pub at: usize,
    context: String,
    context_tokens: usize,
}

impl Tokenizer {
    /// A cut near the end of `text`, which may go on, if there is one.
    pub fn find_cut(&self, text: &str) -> Result<Option<Cut>> {
        if matches!(self.model(), Model::Bytes) {
            return Ok(Some(Cut { at: text.len(), ..Cut::default() }));
        }
        let head = &text[..text.floor_char_boundary(text.len().saturating_sub(CONTEXT))];
        let pairs = head.char_indices().rev().zip(head.chars().rev().skip(1));
        let word_ends = pairs.filter(|&((at, next), last)| at >= CONTEXT && ends_word(last, next));
        for ((at, _), _) in word_ends.take(TRIALS) {
            let from = text.floor_char_boundary(at - CONTEXT);
            let before = self.encode_bare(&text[from..at])?;
            let across = self.encode_bare(&text[from..text.floor_char_boundary(at + CONTEXT)])?;
            if across.starts_with(&before) {
                let context = text[from..at].to_owned();
                return Ok(Some(Cut { at, context, context_tokens: before.len() }));
            }
        }
        Ok(None)
    }

    /// Encodes the chunk that follows `cut`.
    pub fn encode_after(&self, cut: &Cut, chunk: &str) -> Result<Vec<u32>> {
        let mut ids = self.encode_bare(&[&cut.context, chunk].concat())?;
        ids.drain(..cut.context_tokens.min(ids.len()));
        Ok(ids)
    }
}

fn ends_word(last: char, next: char) -> bool {
    let punctuation = [',', '.', ';', ':', '"', '、', '。', '，'];
    last.is_alphanumeric() && (next.is_whitespace() || punctuation.contains(&next))
}
