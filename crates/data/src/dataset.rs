//! All that `--data` names, read once and checked.

use std::path::Path;
use std::sync::Arc;

use anetrain_text::{Detokenizer, Tokenizer};
use xxhash_rust::xxh3::Xxh3;

use crate::files::{self, Files, Kind};
use crate::reading::Reader;
use crate::token_file::{self, TokenFile};
use crate::{Corpus, ReadOptions, Result};

/// About how much of a text, and at most how much of a question, a sample starts from.
const SAMPLE_TEXT_TOKENS: usize = 8;
const SAMPLE_PROMPT_TOKENS: u64 = 512;

/// Tokens that have been checked against a model's vocabulary.
#[derive(Debug)]
pub struct Dataset {
    pub(crate) train: Arc<Corpus>,
    pub(crate) valid: Option<Arc<Corpus>>,
    /// The fingerprint of the tokenizer that made the tokens.
    tokenizer: Option<u64>,
    fingerprint: u64,
    warnings: Vec<String>,
}

impl Dataset {
    /// Reads a file or a folder.
    pub fn open(path: &Path, options: &ReadOptions) -> Result<Self> {
        Self::read(path, files::find(path)?, options)
    }

    /// Reads the built-in sample, even if a path has its name.
    pub fn sample(options: &ReadOptions) -> Result<Self> {
        Self::read(Path::new("sample"), files::sample(), options)
    }

    fn read(path: &Path, files: Files, options: &ReadOptions) -> Result<Self> {
        let mut reader = Reader::new(options, files.warnings);
        let TokenFile { tokenizer, train, mut valid } = reader.split(path, &files.train)?;
        if !files.valid.is_empty() {
            let named = reader.split(path, &files.valid)?;
            for hidden in valid.replace(named.train).into_iter().chain(named.valid) {
                reader.warnings.push(format!(
                    "the valid split inside {} is not used; give that token file alone to use it",
                    hidden.path.display()
                ));
            }
        }
        let mut warnings = reader.warnings;
        let has_rows = files.train.iter().any(|file| file.kind == Kind::JsonLines);
        if options.text_field.is_some() && !has_rows {
            warnings.push("--text-field has no effect: the data is not in a .jsonl file".into());
        }
        let mut hash = Xxh3::new();
        [&train].into_iter().chain(&valid).try_for_each(|corpus| corpus.hash(&mut hash))?;
        let (train, valid) = (Arc::new(train), valid.map(Arc::new));
        Ok(Self { train, valid, tokenizer, fingerprint: hash.digest(), warnings })
    }

    /// A hash of the tokens, their marks and their splits. Paths and file formats do not count.
    pub fn fingerprint(&self) -> u64 {
        self.fingerprint
    }

    /// What the user should be told about the files.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// The training split, then `valid` if there is one.
    pub fn corpora(&self) -> Vec<&Corpus> {
        [&self.train].into_iter().chain(&self.valid).map(Arc::as_ref).collect()
    }

    /// Writes a token file, from which [`Dataset::open`] gives the same data.
    pub fn write(&self, path: &Path) -> Result<()> {
        token_file::write(path, self.tokenizer, &self.corpora())
    }

    /// Tokens for a sample to continue: the last example's question, or the first words of a text.
    pub fn sample_prompt(&self, tokenizer: &Tokenizer) -> Vec<u32> {
        let corpus = self.valid.as_ref().unwrap_or(&self.train);
        let example = corpus.examples().next_back().unwrap_or_default();
        let head = example.start..example.end.min(example.start + SAMPLE_PROMPT_TOKENS);
        // A sample is an extra. Data that cannot be read fails the next batch instead.
        let mut ids = corpus.ids(head.clone()).unwrap_or_default();
        let trained = corpus.trained(head).unwrap_or_default();
        let question = trained.iter().position(|&trains| trains).filter(|&tokens| tokens > 1);
        ids.truncate(question.unwrap_or_else(|| first_words(&ids, tokenizer)));
        while ids.len() > 1 && tokenizer.decode(&ids).ends_with(char::REPLACEMENT_CHARACTER) {
            ids.pop();
        }
        ids
    }
}

/// How many of a text's `ids` to start from: a few, and on to the end of the word if that is near.
fn first_words(ids: &[u32], tokenizer: &Tokenizer) -> usize {
    let few = SAMPLE_TEXT_TOKENS.min(ids.len().div_ceil(2));
    let mut detokenizer = Detokenizer::new(tokenizer);
    let pieces: Vec<_> = ids.iter().take(2 * few).map(|&id| detokenizer.push(id)).collect();
    (few..pieces.len()).find(|&next| pieces[next].starts_with(char::is_whitespace)).unwrap_or(few)
}
