//! All that `--data` names: read once, checked, and split.

use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use anetrain_disk as disk;
use anetrain_text::Tokenizer;
use xxhash_rust::xxh3::Xxh3;

use crate::corpus::Builder;
use crate::files::{self, DataFile, Files, Kind};
use crate::packing::{Fitted, Packed};
use crate::rows::{Contents, Part};
use crate::token_file::{self, TokenFile};
use crate::{Corpus, Error, Result, Rows, json_lines, plain_text};

const SAMPLE: &str = include_str!("../../../samples/stories.txt");
/// The share that is held out by default.
const HELD_OUT_SHARE: f64 = 0.05;
/// The default holds out no more than about this, so that an evaluation stays quick.
const HELD_OUT_TOKENS: u64 = 8192;
/// With fewer windows or examples than this, the default trains on all of them.
const FEWEST_TO_HOLD_OUT: usize = 10;
/// How much of a text, and at most how much of a question, a sample starts from.
const SAMPLE_TEXT_TOKENS: usize = 8;
const SAMPLE_PROMPT_TOKENS: u64 = 512;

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

/// How tokens become rows.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// Tokens in a row.
    pub seq: usize,
    /// The share to hold out when there is no `valid` split. `None` chooses a small one.
    pub held_out: Option<f64>,
    /// The seed of the order. `None` keeps the order of the files.
    pub shuffle: Option<u64>,
}

/// The rows of a run.
#[derive(Debug)]
pub struct Split {
    /// What the run trains on.
    pub train: Rows,
    /// What is held out, in a fixed order.
    pub valid: Option<Rows>,
    /// What the user should be told, such as how many examples were skipped.
    pub warnings: Vec<String>,
}

/// Tokens that have been checked against a model's vocabulary.
#[derive(Debug)]
pub struct Dataset {
    train: Arc<Corpus>,
    valid: Option<Arc<Corpus>>,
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
        let mut warnings = files.warnings;
        let TokenFile { tokenizer, train, mut valid } =
            read_files(path, &files.train, options, &mut warnings)?;
        if !files.valid.is_empty() {
            valid = Some(read_files(path, &files.valid, options, &mut warnings)?.train);
        }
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

    /// Lays the data out for training.
    pub fn split(&self, layout: &Layout) -> Result<Split> {
        let (seq, shuffle) = (row_length(layout.seq)?, layout.shuffle);
        if let Some(share) = layout.held_out.filter(|share| !(0.0..1.0).contains(share)) {
            let cause = format!("--val-fraction must be at least 0 and less than 1, not {share}");
            return Err(Error::Setting(cause));
        }
        let all = units(&self.train, seq);
        let (corpus, held) = match &self.valid {
            Some(valid) => (valid, 0..units(valid, seq)),
            None => (&self.train, all - self.held_out(layout.held_out, seq)..all),
        };
        let kept = if self.valid.is_some() { all } else { held.start };

        let mut warnings = Vec::new();
        let train = match lay_out(&self.train, 0..kept, seq, shuffle, "", &mut warnings) {
            // The default share must not take the only examples that fit.
            Err(Error::File(_)) if layout.held_out.is_none() && kept < all => {
                let mut whole = self.split(&Layout { held_out: Some(0.0), ..*layout })?;
                whole.warnings.push("there will be no held-out loss: too few examples fit".into());
                return Ok(whole);
            }
            train => train?,
        };
        let mut valid = None;
        if self.valid.is_some() || !held.is_empty() {
            match lay_out(corpus, held, seq, Some(0), "held out: ", &mut warnings) {
                Ok(part) => valid = Some(Rows { parts: vec![part], seq, shuffle: None }),
                Err(unusable @ Error::File(_)) => {
                    warnings.push(format!("there will be no held-out loss: {unusable}"));
                }
                Err(other) => return Err(other),
            }
        } else if layout.held_out != Some(0.0) {
            warnings.push("there will be no held-out loss: the data is too small to split".into());
        }
        Ok(Split { train: Rows { parts: vec![train], seq, shuffle }, valid, warnings })
    }

    /// Lays out all of the data, both splits, for scoring. Also returns warnings.
    pub fn all_rows(&self, seq: usize) -> Result<(Rows, Vec<String>)> {
        let (seq, mut warnings) = (row_length(seq)?, Vec::new());
        let mut whole =
            |corpus| lay_out(corpus, 0..units(corpus, seq), seq, Some(0), "", &mut warnings);
        let mut parts = vec![whole(&self.train)?];
        match self.valid.as_ref().map(whole).transpose() {
            Ok(part) => parts.extend(part),
            Err(unusable @ Error::File(_)) => {
                warnings.push(format!("the valid split is left out: {unusable}"));
            }
            Err(other) => return Err(other),
        }
        Ok((Rows { parts, seq, shuffle: None }, warnings))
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
        ids.truncate(question.unwrap_or(SAMPLE_TEXT_TOKENS.min(ids.len().div_ceil(2))));
        while ids.len() > 1 && tokenizer.decode(&ids).ends_with(char::REPLACEMENT_CHARACTER) {
            ids.pop();
        }
        ids
    }

    /// How many windows or examples to take from the end. One always remains.
    fn held_out(&self, share: Option<f64>, seq: u32) -> usize {
        let all = units(&self.train, seq);
        let of_all = |share: f64| ((all as f64 * share).round() as usize).max(1);
        let count = match share {
            Some(share) if share > 0.0 => of_all(share),
            None if all >= FEWEST_TO_HOLD_OUT => {
                let affordable = HELD_OUT_TOKENS.div_ceil(self.train.tokens() / all as u64);
                of_all(HELD_OUT_SHARE).min(affordable as usize)
            }
            _ => 0,
        };
        count.min(all.saturating_sub(1))
    }
}

fn row_length(seq: usize) -> Result<u32> {
    let invalid = || Error::Setting(format!("--seq must be from 1 to {}, not {seq}", u32::MAX));
    u32::try_from(seq).ok().filter(|&seq| seq > 0).ok_or_else(invalid)
}

/// The number of whole windows in a stream, or of examples.
fn units(corpus: &Corpus, seq: u32) -> usize {
    if corpus.is_stream() {
        (corpus.tokens().saturating_sub(1) / u64::from(seq)) as usize
    } else {
        corpus.ends.len()
    }
}

/// Makes rows of these windows or examples. With a seed, examples are packed out of order.
fn lay_out(
    corpus: &Arc<Corpus>,
    units: Range<usize>,
    seq: u32,
    seed: Option<u64>,
    label: &str,
    warnings: &mut Vec<String>,
) -> Result<Part> {
    let unusable = |cause: String| Err(Error::file(&corpus.path, cause));
    if corpus.is_stream() {
        if units.is_empty() {
            let (needed, found) = (u64::from(seq) + 1, corpus.tokens());
            return unusable(format!(
                "one window at --seq {seq} needs {needed} tokens, and the data has {found}; give \
                 more data or a smaller --seq"
            ));
        }
        let trained_tokens = units.len() as u64 * u64::from(seq);
        return Ok(Part {
            corpus: corpus.clone(),
            contents: Contents::Windows(units),
            trained_tokens,
        });
    }
    if units.is_empty() {
        return unusable("at least 1 example is needed, and the data has 0".into());
    }
    let fitted = Fitted::new(corpus, units, seq)?;
    let losses = fitted.losses(seq);
    if fitted.spans.is_empty() {
        return unusable(format!("no example is left: {}", losses.join("; ")));
    }
    let path = corpus.path.display();
    warnings.extend(losses.iter().map(|loss| format!("{label}{path}: {loss}")));
    let contents = Contents::Examples(match seed {
        Some(seed) => Packed::tightly(fitted.spans, seq, seed),
        None => Packed::in_order(fitted.spans, seq),
    });
    Ok(Part { corpus: corpus.clone(), contents, trained_tokens: fitted.trained_tokens })
}

/// Reads the files of one split, which `path` named.
fn read_files(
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
