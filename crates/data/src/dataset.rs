//! All that `--data` names, read once and checked.

use std::path::Path;
use std::sync::Arc;

use anetrain_text::{CHATML_END, Conversation, Message, Tokenizer};
use xxhash_rust::xxh3::Xxh3;

use crate::encoder::Encoder;
use crate::reading::Reader;
use crate::source::{Kind, Source, TEST, TRAIN, VALID, canonical};
use crate::token_file::{self, TokenFile};
use crate::{Corpus, Error, ReadOptions, Result};

/// Tokens that have been checked against a model's vocabulary.
#[derive(Debug)]
pub struct Dataset {
    /// The split that trains, or the one that is scored.
    pub(crate) train: Arc<Corpus>,
    pub(crate) valid: Option<Arc<Corpus>>,
    /// The name of the first, unless it is all of one file.
    pub split_name: Option<String>,
    /// In words, how its rows or files were read.
    pub layout: String,
    /// If it has chats, the tokenizer with the template that they were written in.
    pub chat_tokenizer: Option<Tokenizer>,
    /// The tokens in it that were added to the tokenizer's vocabulary, such as chat markers.
    pub added_tokens: Vec<u32>,
    /// The fingerprint of the tokenizer that made the tokens.
    tokenizer: Option<u64>,
    fingerprint: u64,
    warnings: Vec<String>,
}

impl Dataset {
    /// Reads what trains and what is held out, which is `valid` if that is given.
    pub fn open(path: &Path, valid: Option<&Path>, options: &ReadOptions) -> Result<Self> {
        options.check(true)?;
        let source = Source::find(path, options)?;
        let valid = valid.map(|path| Source::find(path, options)).transpose()?;
        Self::read_for_training(source, valid, options)
    }

    /// Reads the built-in sample, even if a path has its name.
    pub fn sample(options: &ReadOptions) -> Result<Self> {
        Self::read_for_training(Source::sample(), None, options)
    }

    /// Reads one split: the one that is named, or else the one that is furthest from training.
    pub fn open_split(path: &Path, options: &ReadOptions) -> Result<Self> {
        options.check(true)?;
        let (source, mut reader) = (Source::find(path, options)?, Reader::new(options));
        let mut name = source.split_to_judge(options);
        let is_token_file = source.is_file() && Kind::of(path) == Some(Kind::TokenFile);
        let wants_valid = options.data.split.is_none() || name == VALID;
        // A token file may hold a valid split of its own, which only reading it shows.
        let files = source.files(if is_token_file && wants_valid { TRAIN } else { &name })?;
        let mut tokens = reader.split(path, &files)?;
        let has_splits = !source.is_file() || tokens.valid.is_some();
        match tokens.valid.take().filter(|_| wants_valid) {
            Some(valid) => (tokens.train, name) = (valid, VALID.into()),
            None if is_token_file && name == VALID => {
                let cause = "this token file has no valid split; leave out --split";
                return Err(Error::file(path, cause));
            }
            None => {}
        }
        reader.warnings.splice(..0, source.warnings);
        Self::new(reader, tokens, has_splits.then_some(name), options)
    }

    fn read_for_training(
        source: Source,
        given: Option<Source>,
        options: &ReadOptions,
    ) -> Result<Self> {
        let mut reader = Reader::new(options);
        let name = options.data.split.as_deref().map_or(TRAIN.into(), canonical);
        let mut tokens = reader.split(&source.name, &source.files(&name)?)?;
        let held_out = match &given {
            Some(given) => Some((given, given.first_of(&[VALID, TEST, TRAIN]))),
            None => (source.has(VALID) && name != VALID).then(|| (&source, VALID.into())),
        };
        if let Some((source, split)) = held_out {
            let read = reader.split(&source.name, &source.files(&split)?)?;
            for hidden in tokens.valid.replace(read.train).into_iter().chain(read.valid) {
                reader.warnings.push(format!(
                    "the valid split inside {} is not used; give that token file alone to use it",
                    hidden.path.display()
                ));
            }
        }
        let held_back = [VALID, TEST].into_iter().filter(|split| *split != name);
        let held_back = held_back.filter_map(|split| source.describe_if_surprising(split));
        reader.warnings.splice(..0, source.warnings.iter().cloned().chain(held_back));
        Self::new(reader, tokens, (!source.is_file()).then_some(name), options)
    }

    fn new(
        reader: Reader,
        TokenFile { tokenizer, train, valid }: TokenFile,
        split_name: Option<String>,
        options: &ReadOptions,
    ) -> Result<Self> {
        let (mut hash, mut added_tokens) = (Xxh3::new(), Vec::new());
        let growing = reader.tokenizer().filter(|text| text.is_hugging_face() && options.may_grow);
        for corpus in [&train].into_iter().chain(&valid) {
            corpus.hash(&mut hash)?;
            if let Some(tokenizer) = growing {
                let ids = corpus.distinct_ids(options.id_bound())?;
                added_tokens.extend(ids.into_iter().filter(|&id| tokenizer.is_added(id)));
            }
        }
        added_tokens.sort_unstable();
        added_tokens.dedup();
        let chat_tokenizer = match reader.encoder.as_ref() {
            Some(encoder) if !reader.has_rows && !train.is_stream() => {
                stored_chats(encoder, &added_tokens)
            }
            encoder => encoder.and_then(Encoder::chat_tokenizer).cloned(),
        };

        let mut warnings = reader.warnings;
        if options.text_field.is_some() && !reader.has_rows {
            warnings.push("--text-field has no effect: the data has no fields".into());
        }
        let data = options.data;
        let shapes_chats = data.system.is_some() || data.chat_template_kwargs.is_some();
        if shapes_chats && chat_tokenizer.is_none() {
            warnings.push("the options for chats have no effect: the data has none".into());
        }
        Ok(Self {
            train: Arc::new(train),
            valid: valid.map(Arc::new),
            split_name,
            layout: Vec::from_iter(reader.layouts).join(", "),
            chat_tokenizer,
            added_tokens,
            tokenizer,
            fingerprint: hash.digest(),
            warnings,
        })
    }

    /// A hash of the tokens, their marks and their splits. Paths and file formats do not count.
    pub fn fingerprint(&self) -> u64 {
        self.fingerprint
    }

    /// What the user should be told about the files.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// The first split, then the held-out one if there is one.
    pub fn corpora(&self) -> Vec<&Corpus> {
        [&self.train].into_iter().chain(&self.valid).map(Arc::as_ref).collect()
    }

    /// Writes a token file, from which [`Dataset::open`] gives the same data.
    pub fn write(&self, path: &Path) -> Result<()> {
        token_file::write(path, self.tokenizer, &self.corpora())
    }
}

/// A token file does not say that it holds chats, but the token that ends their turns does.
fn stored_chats(encoder: &Encoder, added_tokens: &[u32]) -> Option<Tokenizer> {
    let own = encoder.interpreter.tokenizer;
    let may_be_chatml = encoder.chat_tokenizer().is_some()
        || added_tokens.iter().any(|&id| own.decode(&[id]) == CHATML_END);
    if own.chat_template().is_none() && !may_be_chatml {
        return None;
    }
    let chat = encoder.chat().ok()?;
    // The end of a plain text may be the same token, so the prompt's own markers must be there too.
    let messages = vec![Message::new("user", "?")];
    let prompt = chat.prompt(&Conversation { messages, ..Conversation::default() });
    let markers = prompt.ok()?.into_iter().chain(chat.end_of_turn());
    let mut markers = markers.filter(|&id| chat.tokenizer().is_special(id));
    markers.all(|id| added_tokens.contains(&id)).then(|| chat.tokenizer().clone())
}
