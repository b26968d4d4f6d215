//! Files of token ids: bare u16s, and our own format.
//!
//! Ours is little-endian, with no padding:
//!
//! | Part | Contents |
//! | --- | --- |
//! | Header | `ANETOKEN`, u32 version, u32 splits (1, or 2 with `valid`), u64 tokenizer fingerprint (0 if unknown) |
//! | Each split | u32 id width, u32 kind (0 a stream, 1 examples), u64 tokens, u64 examples; a u64 end for each example; the ids; for examples, a byte for each token, 1 if it trains |

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use anetrain_disk::{self as disk, Output};

use crate::storage::Storage;
use crate::{Corpus, Error, Result};

const MAGIC: &[u8; 8] = b"ANETOKEN";
const VERSION: u32 = 1;

pub struct TokenFile {
    /// The fingerprint of the tokenizer that made it.
    pub tokenizer: Option<u64>,
    pub train: Corpus,
    pub valid: Option<Corpus>,
}

/// Whether `path` is in our format, whatever its name.
pub fn is_ours(path: &Path) -> bool {
    first_bytes(path) == Some(*MAGIC)
}

/// The start of a regular file, if it is that long. A pipe is left unread.
pub fn first_bytes<const N: usize>(path: &Path) -> Option<[u8; N]> {
    let (file, _) = disk::open_regular(path).ok()?;
    let mut bytes = [0; N];
    file.read_exact_at(&mut bytes, 0).is_ok().then_some(bytes)
}

pub fn read_bare(path: &Path) -> Result<TokenFile> {
    let mut reader = Reader::open(path)?;
    let (bytes, tokens) = (reader.len, reader.len / 2);
    if bytes % 2 == 1 {
        let cause = format!(
            "its length is odd ({bytes} bytes), so the id at position {tokens} is cut short; a \
             .bin holds little-endian u16 token ids"
        );
        return Err(Error::file(path, cause));
    }
    let ids = reader.section(tokens, 2)?;
    let ends = if tokens > 0 { vec![tokens] } else { Vec::new() };
    let train =
        Corpus { path: path.to_owned(), width: 2, ids, marks: None, ends, judgements: Vec::new() };
    Ok(TokenFile { tokenizer: None, train, valid: None })
}

pub fn read(path: &Path) -> Result<TokenFile> {
    let mut reader = Reader::open(path)?;
    reader.section(MAGIC.len() as u64, 1)?;
    let version = reader.integer(4)?;
    if version > VERSION.into() {
        let cause = format!(
            "this token file has version {version}, and this anetrain reads up to version \
             {VERSION}; update anetrain, or run `anetrain tokenize` again"
        );
        return Err(Error::file(path, cause));
    }
    let (splits, tokenizer) = (reader.integer(4)?, reader.integer(8)?);
    if version == 0 || !(1..=2).contains(&splits) {
        return Err(reader.damaged("its header is invalid"));
    }
    let train = reader.corpus()?;
    let valid = (splits == 2).then(|| reader.corpus()).transpose()?;
    if reader.at < reader.len {
        return Err(reader.damaged("it goes on past its last token"));
    }
    Ok(TokenFile { tokenizer: (tokenizer != 0).then_some(tokenizer), train, valid })
}

/// Fails if writing a token file to `path` would destroy anything but an earlier token file.
pub fn check_replaceable(path: &Path) -> Result<()> {
    let in_use = path.metadata().is_ok_and(|found| !found.is_file() || found.len() > 0);
    if in_use && !is_ours(path) {
        return Err(Error::file(path, "this exists and is not a token file; choose another --out"));
    }
    Ok(())
}

/// Replaces `path` only once the new file is whole.
pub fn write(path: &Path, tokenizer: Option<u64>, splits: &[&Corpus]) -> Result<()> {
    disk::replace_file(path, |output| {
        output.put(MAGIC)?;
        output.put(&VERSION.to_le_bytes())?;
        output.put(&(splits.len() as u32).to_le_bytes())?;
        output.put(&tokenizer.unwrap_or(0).to_le_bytes())?;
        splits.iter().try_for_each(|corpus| write_split(corpus, output))
    })
}

fn write_split(corpus: &Corpus, output: &mut Output) -> Result<()> {
    output.put(&(corpus.width as u32).to_le_bytes())?;
    output.put(&u32::from(!corpus.is_stream()).to_le_bytes())?;
    for number in [corpus.tokens(), corpus.ends.len() as u64].iter().chain(&corpus.ends) {
        output.put(&number.to_le_bytes())?;
    }
    for block in corpus.ids.blocks().chain(corpus.marks.iter().flat_map(Storage::blocks)) {
        output.put(&block?)?;
    }
    Ok(())
}

struct Reader<'a> {
    path: &'a Path,
    file: Arc<File>,
    len: u64,
    at: u64,
}

impl<'a> Reader<'a> {
    fn open(path: &'a Path) -> Result<Self> {
        let (file, len) = disk::open_regular(path)?;
        Ok(Self { path, file: Arc::new(file), len, at: 0 })
    }

    /// The next `count` items of `width` bytes, if the file is long enough to hold them.
    fn section(&mut self, count: u64, width: u64) -> Result<Storage> {
        let bytes = count.checked_mul(width).filter(|&bytes| bytes <= self.len - self.at);
        let start = self.at;
        self.at += bytes.ok_or_else(|| self.damaged("it is cut short"))?;
        Ok(Storage::File(self.file.clone(), start..self.at))
    }

    fn integer(&mut self, width: u64) -> Result<u64> {
        let bytes = self.section(1, width)?.read(0..width)?;
        Ok(bytes.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    fn corpus(&mut self) -> Result<Corpus> {
        let (width, kind) = (self.integer(4)?, self.integer(4)?);
        let (tokens, examples) = (self.integer(8)?, self.integer(8)?);
        if ![1, 2, 4].contains(&width) || kind > 1 {
            return Err(self.damaged("the header of a split is invalid"));
        }
        let (stored_ends, ids) = (self.section(examples, 8)?, self.section(tokens, width)?);
        let marks = (kind == 1).then(|| self.section(tokens, 1)).transpose()?;
        let mut ends: Vec<u64> = Vec::new();
        for block in stored_ends.blocks() {
            for end in block?.as_chunks().0.iter().map(|&end| u64::from_le_bytes(end)) {
                if end <= *ends.last().unwrap_or(&0) {
                    return Err(self.damaged("its examples are out of order"));
                }
                ends.push(end);
            }
        }
        if *ends.last().unwrap_or(&0) != tokens {
            return Err(self.damaged("its examples do not cover its tokens"));
        }
        Ok(Corpus { path: self.path.to_owned(), width, ids, marks, ends, judgements: Vec::new() })
    }

    fn damaged(&self, how: &str) -> Error {
        let cause = format!("this token file is damaged: {how}; run `anetrain tokenize` again");
        Error::file(self.path, cause)
    }
}
