//! Makes one corpus of the files of a split, whatever their kinds.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anetrain_disk as disk;
use anetrain_text::Tokenizer;

use crate::corpus::Builder;
use crate::files::{DataFile, Kind};
use crate::token_file::{self, TokenFile};
use crate::{Error, Result, json_lines, plain_text};

const SAMPLE: &str = include_str!("../../../samples/stories.txt");

/// How files become tokens.
#[derive(Clone, Copy, Debug)]
pub struct ReadOptions<'a> {
    /// Needed for all but token files.
    pub tokenizer: Option<&'a Tokenizer>,
    /// The model's number of ids.
    pub vocabulary: usize,
    /// The JSON field that holds each example's text.
    pub text_field: Option<&'a str>,
    /// Trains on prompts and users' turns too.
    pub train_on_prompts: bool,
}

/// Reads the splits of one data set.
pub struct Reader<'a> {
    options: &'a ReadOptions<'a>,
    /// The fingerprint that all tokens must share: the given tokenizer's, or else that of the
    /// first token file.
    tokenizer: Option<u64>,
    pub warnings: Vec<String>,
}

impl<'a> Reader<'a> {
    pub fn new(options: &'a ReadOptions<'a>, warnings: Vec<String>) -> Self {
        Self { options, tokenizer: options.tokenizer.map(Tokenizer::fingerprint), warnings }
    }

    /// Reads the files of one split, which `path` named.
    pub fn split(&mut self, path: &Path, files: &[DataFile]) -> Result<TokenFile> {
        let mut stored = files.iter().map(|file| self.tokens(file)).collect::<Result<Vec<_>>>()?;
        // One token file is used where it lies.
        if let [only] = &mut stored[..]
            && let Some(tokens) = only.take()
        {
            return Ok(tokens);
        }
        let stream = files.iter().all(|file| file.kind != Kind::JsonLines)
            && stored.iter().flatten().all(|file| file.train.is_stream());
        let mut builder = Builder::new(self.options.vocabulary, stream);
        for (index, (file, stored)) in files.iter().zip(stored).enumerate() {
            match stored {
                Some(TokenFile { valid: Some(_), .. }) => {
                    let cause = "this token file has splits of its own, so give it alone";
                    return Err(Error::file(&file.path, cause));
                }
                Some(stored) => builder.append(&stored.train)?,
                None => {
                    let is_last_of_stream = stream && index + 1 == files.len();
                    self.encode(file, is_last_of_stream, &mut builder)?;
                }
            }
        }
        let train = builder.finish(if let [only] = files { &only.path } else { path })?;
        let encoded = files.iter().any(|file| file.kind != Kind::BareTokens);
        Ok(TokenFile { tokenizer: self.tokenizer.filter(|_| encoded), train, valid: None })
    }

    /// Opens and checks a file that already holds ids.
    fn tokens(&mut self, file: &DataFile) -> Result<Option<TokenFile>> {
        let tokens = match file.kind {
            Kind::BareTokens => token_file::read_bare(&file.path)?,
            Kind::TokenFile => token_file::read(&file.path)?,
            Kind::Text | Kind::JsonLines | Kind::Sample => return Ok(None),
        };
        if let Some(made_by) = tokens.tokenizer
            && made_by != *self.tokenizer.get_or_insert(made_by)
        {
            let cause = if self.options.tokenizer.is_some() {
                "this token file was made with another tokenizer; give that one with --tokenizer, \
                 or run `anetrain tokenize` again for this model"
            } else {
                "this token file was made with another tokenizer than those beside it; run \
                 `anetrain tokenize` again with the same one for all"
            };
            return Err(Error::file(&file.path, cause));
        }
        if self.options.train_on_prompts && !tokens.train.is_stream() {
            let cause = "a token file has already settled which tokens train; give \
                         --train-on-prompts to `anetrain tokenize` instead";
            return Err(Error::file(&file.path, cause));
        }
        for corpus in [&tokens.train].into_iter().chain(&tokens.valid) {
            corpus.check_ids(self.options.vocabulary)?;
        }
        Ok(Some(tokens))
    }

    fn encode(&mut self, file: &DataFile, is_last_of_stream: bool, to: &mut Builder) -> Result<()> {
        let (path, vocabulary) = (&file.path, self.options.vocabulary);
        let tokenizer = self.options.tokenizer.ok_or_else(|| {
            let cause = "text needs a tokenizer, and the model has none; give --tokenizer a \
                         tokenizer.json, a llama2.c tokenizer or `bytes`";
            Error::file(path, cause)
        })?;
        if file.kind == Kind::JsonLines {
            if let empty @ 1.. = json_lines::read(path, tokenizer, self.options, to)? {
                let path = path.display();
                self.warnings.push(format!("{path}: skipped {empty} of the lines for empty text"));
            }
            return Ok(());
        }
        let source: &mut dyn Read = match file.kind {
            Kind::Sample => &mut SAMPLE.as_bytes(),
            _ => &mut File::open(path).map_err(disk::Error::reading(path))?,
        };
        plain_text::read(path, source, tokenizer, vocabulary, to, &mut self.warnings)?;
        // One marker stands between two files: the second's start token, or else an end token.
        let needs_end = !is_last_of_stream && !tokenizer.adds_start() && to.position() > 0;
        let fits = |&end: &u32| (end as usize) < vocabulary && to.last() != Some(end);
        if let Some(end) = tokenizer.end().filter(|_| needs_end).filter(fits) {
            to.extend(&[end], None)?;
        }
        to.end_example();
        Ok(())
    }
}
