//! Files of token ids: bare u16s, and our own format.
//!
//! Ours is little-endian, with no padding:
//!
//! | Part | Contents |
//! | --- | --- |
//! | Header | `ANETOKEN`, u32 version, u32 splits (1, or 2 with `valid`), u64 tokenizer fingerprint (0 if unknown) |
//! | Each split | u32 id width, u32 kind (0 a stream, 1 examples), u64 tokens, u64 examples; a u64 end for each example; the ids; for examples, a byte for each token, 1 if it trains |

use std::fs::{File, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;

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

/// Whether `path` is in our format, whatever its name. A pipe is left unread.
pub fn is_ours(path: &Path) -> bool {
    let mut magic = [0; MAGIC.len()];
    path.is_file()
        && File::open(path).and_then(|file| file.read_exact_at(&mut magic, 0)).is_ok()
        && magic == *MAGIC
}

pub fn read_bare(path: &Path) -> Result<TokenFile> {
    let mut reader = Reader::open(path)?;
    let bytes = reader.len;
    if bytes % 2 == 1 {
        return Err(Error::file(
            path,
            format!(
                "its length is odd ({bytes} bytes), so the id at position {} is cut short; a .bin \
                 holds little-endian u16 token ids",
                bytes / 2
            ),
        ));
    }
    let (ids, ends) = (reader.section(bytes, 1)?, (bytes > 0).then_some(bytes / 2));
    let ends = ends.into_iter().collect();
    let train = Corpus { path: path.to_owned(), width: 2, ids, marks: None, ends };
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
    let failed = |cause: io::Error| Error::file(path, format!("cannot write this file: {cause}"));
    let folder = path.parent().filter(|parent| !parent.as_os_str().is_empty());
    let folder = folder.unwrap_or(Path::new("."));
    std::fs::create_dir_all(folder).map_err(failed)?;
    let mut temporary = tempfile::Builder::new();
    let temporary = temporary.permissions(Permissions::from_mode(0o666)).tempfile_in(folder);
    let temporary = temporary.map_err(failed)?;

    let mut output = BufWriter::new(temporary.as_file());
    let mut put = |bytes: &[u8]| output.write_all(bytes).map_err(failed);
    put(MAGIC)?;
    put(&VERSION.to_le_bytes())?;
    put(&(splits.len() as u32).to_le_bytes())?;
    put(&tokenizer.unwrap_or(0).to_le_bytes())?;
    for corpus in splits {
        put(&(corpus.width as u32).to_le_bytes())?;
        put(&u32::from(!corpus.is_stream()).to_le_bytes())?;
        for number in [corpus.tokens(), corpus.ends.len() as u64].iter().chain(&corpus.ends) {
            put(&number.to_le_bytes())?;
        }
        for block in corpus.ids.blocks().chain(corpus.marks.iter().flat_map(Storage::blocks)) {
            put(&block?)?;
        }
    }
    output.into_inner().map_err(|error| failed(error.into_error()))?.sync_all().map_err(failed)?;
    temporary.persist(path).map(drop).map_err(|error| failed(error.error))
}

struct Reader<'a> {
    path: &'a Path,
    file: Arc<File>,
    len: u64,
    at: u64,
}

impl<'a> Reader<'a> {
    fn open(path: &'a Path) -> Result<Self> {
        let metadata = path.metadata().map_err(|cause| Error::file(path, cause))?;
        if !metadata.is_file() {
            return Err(Error::file(path, "token ids must be in a regular file, not a pipe"));
        }
        let file = File::open(path).map_err(|cause| Error::file(path, cause))?;
        Ok(Self { path, file: Arc::new(file), len: metadata.len(), at: 0 })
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
        Ok(Corpus { path: self.path.to_owned(), width, ids, marks, ends })
    }

    fn damaged(&self, how: &str) -> Error {
        let cause = format!("this token file is damaged: {how}; run `anetrain tokenize` again");
        Error::file(self.path, cause)
    }
}
