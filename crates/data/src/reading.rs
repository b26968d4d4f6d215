//! Makes one corpus of the files of a split, whatever their kinds.

use std::collections::BTreeSet;
use std::io::Read;
use std::ops::ControlFlow;
use std::path::Path;

use anetrain_text::{Chat, Marked, Tokenizer};

use crate::containers::open_text;
use crate::corpus::Builder;
use crate::encoder::{Encoder, Tally};
use crate::source::{DataFile, Kind};
use crate::token_file::{self, TokenFile};
use crate::{Error, Feedback, ReadOptions, Result, plain_text};

const SAMPLE: &str = include_str!("../../../samples/stories.txt");

/// Reads the splits of one data set.
pub struct Reader<'a> {
    options: &'a ReadOptions<'a>,
    /// `None` without a tokenizer.
    pub encoder: Option<Encoder<'a>>,
    /// Without a tokenizer, the fingerprint of the first token file's, which all must share.
    first_fingerprint: Option<u64>,
    /// In words, each kind of row or file that was read.
    pub layouts: BTreeSet<&'static str>,
    pub has_rows: bool,
    pub warnings: Vec<String>,
}

impl<'a> Reader<'a> {
    pub fn new(options: &'a ReadOptions<'a>) -> Self {
        Self {
            options,
            encoder: options.tokenizer.map(|tokenizer| Encoder::new(options, tokenizer, true)),
            first_fingerprint: None,
            layouts: BTreeSet::new(),
            has_rows: false,
            warnings: Vec::new(),
        }
    }

    /// The tokenizer, with any markers that chats have added to it.
    pub fn tokenizer(&self) -> Option<&Tokenizer> {
        self.encoder.as_ref().and_then(Encoder::chat_tokenizer).or(self.options.tokenizer)
    }

    /// Reads the files of one split, which `path` named.
    pub fn split(&mut self, path: &Path, files: &[DataFile]) -> Result<TokenFile> {
        let wanted = self.options.feedback;
        let has_no_rows = |file: &&DataFile| !matches!(file.kind, Kind::Rows(_));
        if let Some(file) = files.iter().find(has_no_rows).filter(|_| wanted != Feedback::None) {
            return Err(Error::file(
                &file.path,
                Feedback::None.mismatch("this is text or tokens", wanted),
            ));
        }
        // A single token file is read in place, with no copy.
        if let [only] = files
            && let Some(tokens) = self.tokens(only)?
        {
            return Ok(tokens);
        }
        // One file is open at a time, as a Mac allows a process only 256.
        let mut stream = true;
        for file in files {
            stream &= match file.kind {
                Kind::TokenFile => token_file::read(&file.path)?.train.is_stream(),
                Kind::Rows(_) => false,
                Kind::BareTokens | Kind::Text | Kind::Sample => true,
            };
        }
        let mut builder = Builder::new(self.options.id_bound(), stream);
        let mut tally = Tally::default();
        for (index, file) in files.iter().enumerate() {
            match (self.tokens(file)?, file.kind) {
                (Some(TokenFile { valid: Some(_), .. }), _) => {
                    let cause = "this token file has splits of its own, so give it alone";
                    return Err(Error::file(&file.path, cause));
                }
                (Some(stored), _) => builder.append(&stored.train)?,
                (None, Kind::Rows(container)) => {
                    self.has_rows = true;
                    let encoder = self.encoder.as_ref().ok_or_else(|| no_tokenizer(&file.path))?;
                    let encode = |example| encoder.judged(example);
                    let keep = |_, (marked, judgement): (Marked, _)| -> Result<_> {
                        builder.judgements.extend(judgement);
                        builder.extend(&marked.ids, Some(&marked.trained))?;
                        builder.end_example();
                        Ok(ControlFlow::Continue(()))
                    };
                    let _all_read =
                        encoder.each_row((&file.path, container), &mut tally, encode, keep)?;
                }
                (None, _) => {
                    let is_last_of_stream = stream && index + 1 == files.len();
                    self.encode_text(file, is_last_of_stream, &mut builder)?;
                }
            }
        }
        let path = if let [only] = files { &only.path } else { path };
        self.layouts.extend(tally.layouts.iter().map(|layout| layout.name()));
        tally.check_some_kept(path)?;
        self.warnings.extend(tally.into_warnings(path));
        let encoded = files.iter().any(|file| file.kind != Kind::BareTokens);
        let made_by = self.tokenizer().map(Tokenizer::fingerprint).or(self.first_fingerprint);
        let tokenizer = made_by.filter(|_| encoded);
        Ok(TokenFile { tokenizer, train: builder.finish(path)?, valid: None })
    }

    /// Opens and checks a file that already holds ids.
    fn tokens(&mut self, file: &DataFile) -> Result<Option<TokenFile>> {
        let tokens = match file.kind {
            Kind::BareTokens => token_file::read_bare(&file.path)?,
            Kind::TokenFile => token_file::read(&file.path)?,
            Kind::Text | Kind::Rows(_) | Kind::Sample => return Ok(None),
        };
        self.layouts.insert("token ids");
        if let Some(made_by) = tokens.tokenizer {
            self.check_tokenizer(&file.path, made_by)?;
        }
        if self.options.train_on_prompts && !tokens.train.is_stream() {
            let cause = "a token file has already settled which tokens train; give \
                         --train-on-prompts to `anetrain tokenize` instead";
            return Err(Error::file(&file.path, cause));
        }
        for corpus in [&tokens.train].into_iter().chain(&tokens.valid) {
            corpus.check_ids(self.options, self.tokenizer())?;
        }
        Ok(Some(tokens))
    }

    fn check_tokenizer(&mut self, path: &Path, made_by: u64) -> Result<()> {
        let fits = |tokenizer: &Tokenizer| tokenizer.fingerprint() == made_by;
        let cause = match &self.encoder {
            Some(encoder) if fits(encoder.interpreter.tokenizer) => return Ok(()),
            // Chats may have added ChatML's markers when the file was written.
            Some(encoder) if encoder.chat().map(Chat::tokenizer).is_ok_and(fits) => return Ok(()),
            Some(_) => {
                "this token file was made with another tokenizer; give that one with --tokenizer, \
                 or run `anetrain tokenize` again for this model"
            }
            None if *self.first_fingerprint.get_or_insert(made_by) == made_by => return Ok(()),
            None => {
                "this token file was made with another tokenizer than those beside it; run \
                 `anetrain tokenize` again with the same one for all"
            }
        };
        Err(Error::file(path, cause))
    }

    fn encode_text(
        &mut self,
        file: &DataFile,
        is_last_of_stream: bool,
        to: &mut Builder,
    ) -> Result<()> {
        let (path, options) = (&file.path, self.options);
        let tokenizer = options.tokenizer.ok_or_else(|| no_tokenizer(path))?;
        if options.data.prompt_field.is_some() {
            let cause = "this is read as plain text, which has no fields; name it *.csv, *.tsv or \
                         *.jsonl, or leave out --prompt-field";
            return Err(Error::file(path, cause));
        }
        self.layouts.insert("plain text");
        let source: &mut dyn Read = match file.kind {
            Kind::Sample => &mut SAMPLE.as_bytes(),
            _ => &mut open_text(path)?,
        };
        plain_text::read(path, source, tokenizer, options, to, &mut self.warnings)?;
        // One marker stands between two files: the second's start token, or else an end token.
        let needs_end = !is_last_of_stream && !tokenizer.adds_start() && to.position() > 0;
        let fits = |&end: &u32| (end as usize) < options.vocabulary && to.last() != Some(end);
        if let Some(end) = tokenizer.end().filter(|_| needs_end).filter(fits) {
            to.extend(&[end], None)?;
        }
        to.end_example();
        Ok(())
    }
}

pub fn no_tokenizer(path: &Path) -> Error {
    let cause = "text needs a tokenizer, and the model has none; give --tokenizer a \
                 tokenizer.json, a llama2.c tokenizer or `bytes`";
    Error::file(path, cause)
}
