//! One example of a run's data, to show to the user and to start samples from.

use anetrain_text::{Detokenizer, Tokenizer};

use crate::{Result, Rows, Split};

/// About how much of a text, and at most how much of a question, a sample starts from.
const SAMPLE_TEXT_TOKENS: usize = 8;
const SAMPLE_PROMPT_TOKENS: usize = 512;
/// How many characters are shown from each end of a long stretch that trains, or that does not.
const SHOWN_CHARACTERS: usize = 160;
/// The most such stretches that are shown.
const SHOWN_STRETCHES: usize = 6;

impl Rows {
    /// The ids of one example, and whether each trains.
    fn marked_specimen(&self) -> Result<(Vec<u32>, Vec<bool>)> {
        Ok((self.corpus.ids(self.specimen())?, self.corpus.trained(self.specimen())?))
    }

    /// The text of one example, shortened, with what trains in `⟦brackets⟧`.
    pub fn show_example(&self, tokenizer: &Tokenizer) -> Result<String> {
        let (ids, trained) = self.marked_specimen()?;
        let mut detokenizer = Detokenizer::new(tokenizer);
        let pieces: Vec<_> = ids.iter().map(|&id| detokenizer.push(id)).zip(trained).collect();
        let mut stretches = pieces.chunk_by(|a, b| a.1 == b.1).map(|stretch| {
            let text = shortened(stretch.iter().map(|(piece, _)| piece.as_str()).collect());
            if stretch[0].1 { format!("⟦{text}⟧") } else { text }
        });
        let shown: String = stretches.by_ref().take(SHOWN_STRETCHES).collect();
        Ok(if stretches.next().is_some() { shown + " …" } else { shown })
    }
}

impl Split {
    /// Tokens for a sample to continue: a question, held out if any is, or a text's first words.
    pub fn sample_prompt(&self, tokenizer: &Tokenizer) -> Result<Vec<u32>> {
        let (mut ids, mut trained) =
            self.valid.as_ref().unwrap_or(&self.train).marked_specimen()?;
        trained.truncate(SAMPLE_PROMPT_TOKENS);
        let question = trained.iter().position(|&trains| trains).filter(|&tokens| tokens > 1);
        ids.truncate(question.unwrap_or_else(|| first_words(&ids, tokenizer)));
        while ids.len() > 1 && tokenizer.decode(&ids).ends_with(char::REPLACEMENT_CHARACTER) {
            ids.pop();
        }
        Ok(ids)
    }
}

/// How many of a text's `ids` to start from: a few, and on to the end of the word if that is near.
fn first_words(ids: &[u32], tokenizer: &Tokenizer) -> usize {
    let few = SAMPLE_TEXT_TOKENS.min(ids.len().div_ceil(2));
    let mut detokenizer = Detokenizer::new(tokenizer);
    let pieces: Vec<_> = ids.iter().take(2 * few).map(|&id| detokenizer.push(id)).collect();
    (few..pieces.len()).find(|&next| pieces[next].starts_with(char::is_whitespace)).unwrap_or(few)
}

fn shortened(text: String) -> String {
    let characters: Vec<char> = text.chars().collect();
    if characters.len() <= 2 * SHOWN_CHARACTERS {
        return text;
    }
    let start = &characters[..SHOWN_CHARACTERS];
    let end = &characters[characters.len() - SHOWN_CHARACTERS..];
    format!("{} … {}", String::from_iter(start), String::from_iter(end))
}
