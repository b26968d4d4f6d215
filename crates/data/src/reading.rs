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

/// Reads the files of one split, which `path` named.
pub fn read_files(
    path: &Path,
    files: &[DataFile],
    options: &ReadOptions,
    warnings: &mut Vec<String>,
) -> Result<TokenFile> {
    let mut stored = Vec::new();
    for file in files {
        stored.push(read_tokens(file, options)?);
    }
    // One token file is used where it lies.
    if let [only @ Some(_)] = &mut stored[..] {
        return Ok(only.take().expect("the pattern matched"));
    }
    let stream = files.iter().all(|file| file.kind != Kind::JsonLines)
        && stored.iter().flatten().all(|file| file.train.is_stream());
    let mut builder = Builder::new(options.vocabulary, stream);
    for (index, (file, stored)) in files.iter().zip(stored).enumerate() {
        match stored {
            Some(TokenFile { valid: Some(_), .. }) => {
                let cause = "this token file has splits of its own, so give it alone";
                return Err(Error::file(&file.path, cause));
            }
            Some(stored) => builder.append(&stored.train)?,
            None => {
                let is_last_of_stream = stream && index + 1 == files.len();
                encode(file, options, is_last_of_stream, &mut builder, warnings)?;
            }
        }
    }
    let train = builder.finish(if let [only] = files { &only.path } else { path })?;
    let encoded = files.iter().any(|file| file.kind != Kind::BareTokens);
    let tokenizer = options.tokenizer.filter(|_| encoded).map(Tokenizer::fingerprint);
    Ok(TokenFile { tokenizer, train, valid: None })
}

/// Opens and checks a file that already holds ids.
fn read_tokens(file: &DataFile, options: &ReadOptions) -> Result<Option<TokenFile>> {
    let tokens = match file.kind {
        Kind::BareTokens => token_file::read_bare(&file.path)?,
        Kind::TokenFile => token_file::read(&file.path)?,
        Kind::Text | Kind::JsonLines | Kind::Sample => return Ok(None),
    };
    if let (Some(made_by), Some(given)) = (tokens.tokenizer, options.tokenizer)
        && made_by != given.fingerprint()
    {
        let cause = "this token file was made with another tokenizer; give that one with \
                     --tokenizer, or run `anetrain tokenize` again for this model";
        return Err(Error::file(&file.path, cause));
    }
    if options.train_on_prompts && !tokens.train.is_stream() {
        let cause = "a token file has already settled which tokens train; give \
                     --train-on-prompts to `anetrain tokenize` instead";
        return Err(Error::file(&file.path, cause));
    }
    for corpus in [&tokens.train].into_iter().chain(&tokens.valid) {
        corpus.check_ids(options.vocabulary)?;
    }
    Ok(Some(tokens))
}

fn encode(
    file: &DataFile,
    options: &ReadOptions,
    is_last_of_stream: bool,
    to: &mut Builder,
    warnings: &mut Vec<String>,
) -> Result<()> {
    let path = &file.path;
    let tokenizer = options.tokenizer.ok_or_else(|| {
        let cause = "text needs a tokenizer, and the model has none; give --tokenizer a \
                     tokenizer.json, a llama2.c tokenizer or `bytes`";
        Error::file(path, cause)
    })?;
    if file.kind == Kind::JsonLines {
        if let empty @ 1.. = json_lines::read(path, tokenizer, options, to)? {
            warnings
                .push(format!("{}: skipped {empty} of the lines for empty text", path.display()));
        }
        return Ok(());
    }
    let source: &mut dyn Read = match file.kind {
        Kind::Sample => &mut SAMPLE.as_bytes(),
        _ => &mut File::open(path).map_err(disk::Error::reading(path))?,
    };
    plain_text::read(path, source, tokenizer, options.vocabulary, to, warnings)?;
    // One marker stands between two files: the second's start token, or else an end token.
    let needs_end = !is_last_of_stream && !tokenizer.adds_start() && to.position() > 0;
    let fits = |&end: &u32| (end as usize) < options.vocabulary && to.last() != Some(end);
    if let Some(end) = tokenizer.end().filter(|_| needs_end).filter(fits) {
        to.extend(&[end], None)?;
    }
    to.end_example();
    Ok(())
}
