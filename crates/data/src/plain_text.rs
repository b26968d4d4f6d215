//! Text files of any size, read and encoded in chunks.

use std::io::Read;
use std::path::Path;

use anetrain_disk::BYTE_ORDER_MARK;
use anetrain_text::{Cut, Tokenizer};
use rayon::prelude::*;

use crate::containers::unreadable;
use crate::corpus::Builder;
use crate::{Error, ReadOptions, Result};

/// Encoding takes about a hundred times its text's size in memory, so chunks are small.
const CHUNK_BYTES: u64 = 64 << 10;
/// The longest stretch with no place to cut it.
const MAX_UNCUT_BYTES: usize = 16 << 20;
pub const NOT_UTF8: &str = "this is not UTF-8 text; save the file as UTF-8";

/// Adds the file's text to the open example, with what the tokenizer puts around a text.
pub fn read(
    path: &Path,
    file: &mut dyn Read,
    tokenizer: &Tokenizer,
    options: &ReadOptions,
    to: &mut Builder,
    warnings: &mut Vec<String>,
) -> Result<()> {
    let mut chunks = Chunks::new(path, tokenizer, file);
    let check = |ids: &[u32], first| {
        options.check_ids(ids, first, Some(tokenizer)).map_err(|cause| Error::file(path, cause))
    };
    let encode = |(cut, text): &(Option<Cut>, String)| match cut {
        Some(cut) => tokenizer.encode_after(cut, text),
        None => tokenizer.encode(text),
    };
    loop {
        let round = std::iter::from_fn(|| chunks.next().transpose());
        let round: Vec<_> = round.take(4 * rayon::current_num_threads()).collect::<Result<_>>()?;
        if round.is_empty() {
            break;
        }
        if let (None, start) = &round[0]
            && let Some((extension, kind)) = likely_container(start)
        {
            let advice = format!("name it *.{extension} if it is {kind}");
            warnings.push(format!("{} is read as plain text; {advice}", path.display()));
        }
        for ids in round.par_iter().map(encode).collect::<Vec<_>>() {
            let ids = ids.map_err(|cause| Error::file(path, cause))?;
            check(&ids, to.position())?;
            to.extend(&ids, None)?;
        }
    }
    let after = tokenizer.around()[1];
    if to.position() > 0 && to.last() != after.last().copied() {
        check(after, to.position())?;
        to.extend(after, None)?;
    }
    Ok(())
}

/// The extension and name of the container that a text's first lines look like.
fn likely_container(text: &str) -> Option<(&'static str, &'static str)> {
    let mut lines = text.lines();
    let (first, second) = (lines.next()?, lines.next().unwrap_or_default());
    if serde_json::from_str(first).is_ok_and(|value: serde_json::Value| value.is_object()) {
        return Some(("jsonl", "JSON Lines"));
    }
    let is_header = first.contains('\t') && !first.starts_with('\t');
    (is_header && first.matches('\t').count() == second.matches('\t').count())
        .then_some(("tsv", "a table"))
}

struct Chunks<'a> {
    path: &'a Path,
    tokenizer: &'a Tokenizer,
    file: &'a mut dyn Read,
    /// Bytes that what follows may change the meaning of: half a character, or a carriage return.
    undecided: Vec<u8>,
    text: String,
    /// The cut before `text`, unless it starts the file.
    cut: Option<Cut>,
    at_start: bool,
    line: u64,
}

impl<'a> Chunks<'a> {
    fn new(path: &'a Path, tokenizer: &'a Tokenizer, file: &'a mut dyn Read) -> Self {
        let (undecided, text) = (Vec::new(), String::new());
        Self { path, tokenizer, file, undecided, text, cut: None, at_start: true, line: 1 }
    }

    /// The next chunk, with the cut before it.
    fn next(&mut self) -> Result<Option<(Option<Cut>, String)>> {
        while self.read_more()? {
            let cut = self.tokenizer.find_cut(&self.text);
            if let Some(cut) = cut.map_err(|cause| Error::file(self.path, cause))? {
                let rest = self.text.split_off(cut.at);
                return Ok(Some((self.cut.replace(cut), std::mem::replace(&mut self.text, rest))));
            }
            if self.text.len() > MAX_UNCUT_BYTES {
                let limit = MAX_UNCUT_BYTES >> 20;
                let cause = format!(
                    "the text runs for over {limit} MiB without the end of a word; split it into \
                     smaller files"
                );
                return Err(Error::line(self.path, self.line, cause));
            }
        }
        Ok((!self.text.is_empty()).then(|| (self.cut.take(), std::mem::take(&mut self.text))))
    }

    /// Appends to `text`, with Unix line ends. Returns whether the file may go on.
    fn read_more(&mut self) -> Result<bool> {
        // Text with no cut doubles, so that the search for one stays linear.
        let wanted = CHUNK_BYTES.max(self.text.len() as u64);
        let mut bytes = std::mem::take(&mut self.undecided);
        let read = (&mut self.file).take(wanted).read_to_end(&mut bytes);
        let goes_on = read.map_err(|cause| unreadable(self.path, cause))? as u64 == wanted;
        if goes_on {
            let starts_character = |byte: &u8| byte & 0xC0 != 0x80;
            let last = bytes.iter().rposition(starts_character).unwrap_or(bytes.len());
            let split_line_end = bytes[..last].ends_with(b"\r") && bytes.get(last) == Some(&b'\n');
            self.undecided = bytes.split_off(last - usize::from(split_line_end));
        }
        let at = |offset: usize, cause: &str| {
            let lines = bytes[..offset].iter().filter(|&&byte| byte == b'\n').count();
            Error::line(self.path, self.line + lines as u64, cause)
        };
        let mut text = str::from_utf8(&bytes).map_err(|error| at(error.valid_up_to(), NOT_UTF8))?;
        if let Some(offset) = text.find('\0') {
            let cause = "a NUL byte shows that this is binary or UTF-16; save text as UTF-8, and \
                         name a file of u16 token ids *.bin";
            return Err(at(offset, cause));
        }
        if std::mem::take(&mut self.at_start) {
            text = text.trim_start_matches(BYTE_ORDER_MARK);
        }
        let before = self.text.len();
        if text.contains('\r') {
            self.text.push_str(&text.replace("\r\n", "\n").replace('\r', "\n"));
        } else {
            self.text.push_str(text);
        }
        self.line += self.text[before..].matches('\n').count() as u64;
        Ok(goes_on)
    }
}
