//! From ids back to text, a token at a time.

use crate::Tokenizer;

/// Decodes a growing sequence, and holds back a character until all of its bytes have come.
#[derive(Clone, Debug)]
pub struct Detokenizer {
    tokenizer: Tokenizer,
    /// The first bytes of an unfinished character.
    pending: Vec<u8>,
    at_start: bool,
}

impl Detokenizer {
    /// Starts a text.
    pub fn new(tokenizer: &Tokenizer) -> Self {
        Self { tokenizer: tokenizer.clone(), pending: Vec::new(), at_start: true }
    }

    /// The text that `id` completes. Bytes that cannot be UTF-8 become U+FFFD, a special token is
    /// its marker, and an id with no piece is nothing.
    pub fn push(&mut self, id: u32) -> String {
        let special = self.tokenizer.is_special(id);
        self.pending.extend(self.tokenizer.bytes_of(id, self.at_start || special));
        self.at_start = self.tokenizer.around()[0].contains(&id);
        let unfinished = self.pending.utf8_chunks().last().map_or(0, |chunk| {
            let may_go_on = str::from_utf8(chunk.invalid()).is_err_and(|e| e.error_len().is_none());
            if may_go_on { chunk.invalid().len() } else { 0 }
        });
        let rest = self.pending.split_off(self.pending.len() - unfinished);
        String::from_utf8_lossy(&std::mem::replace(&mut self.pending, rest)).into_owned()
    }

    /// Ends the text: U+FFFD if a character was left unfinished, else nothing.
    pub fn finish(&mut self) -> String {
        String::from_utf8_lossy(&std::mem::take(&mut self.pending)).into_owned()
    }
}

impl Tokenizer {
    /// The text of `ids`, special tokens included.
    pub fn decode(&self, ids: &[u32]) -> String {
        let mut detokenizer = Detokenizer::new(self);
        let text: String = ids.iter().map(|&id| detokenizer.push(id)).collect();
        text + &detokenizer.finish()
    }
}
