//! The file of events in a run folder.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::{Event, FORMAT_VERSION, History};

/// The file's name in a run folder.
pub const FILE_NAME: &str = "events.jsonl";

/// The longest line that is read. Real events take a few kilobytes at most.
pub const MAX_LINE_BYTES: u64 = 16 << 20;

/// Why a file of events cannot be read.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message says what its variant means")]
pub enum Error {
    #[error("cannot read {path}: {cause}; give the folder that `anetrain train --out` wrote")]
    Unreadable { path: PathBuf, cause: io::Error },
    #[error(
        "{path} has version {version} of the event format, and this release reads up to version \
         {FORMAT_VERSION}; update anetrain"
    )]
    Newer { path: PathBuf, version: u64 },
    #[error("{path}, line {line}: not an event ({cause}); mend or delete that line")]
    Malformed { path: PathBuf, line: u64, cause: String },
}

/// Appends events to a run's file.
#[derive(Debug)]
pub struct Writer {
    file: File,
    /// The length of the file's whole lines.
    length: u64,
}

impl Writer {
    /// Opens or creates the file in `folder`, and drops a last line that a kill cut short.
    pub fn open(folder: &Path) -> io::Result<Self> {
        let path = folder.join(FILE_NAME);
        let file = File::options().read(true).append(true).create(true).open(path)?;
        let length = end_of_last_line(&file)?;
        file.set_len(length)?;
        Ok(Self { file, length })
    }

    /// Writes one line, unbuffered. On a full disk it leaves no part of the line behind.
    pub fn write(&mut self, event: &Event) -> io::Result<()> {
        let line = event.to_json() + "\n";
        if let Err(error) = self.file.write_all(line.as_bytes()) {
            self.file.set_len(self.length)?;
            return Err(error);
        }
        self.length += line.len() as u64;
        Ok(())
    }
}

fn end_of_last_line(file: &File) -> io::Result<u64> {
    let mut block = [0; 4096];
    let mut end = file.metadata()?.len();
    while end > 0 {
        let start = end.saturating_sub(block.len() as u64);
        let block = &mut block[..(end - start) as usize];
        file.read_exact_at(block, start)?;
        if let Some(last) = block.iter().rposition(|&byte| byte == b'\n') {
            return Ok(start + last as u64 + 1);
        }
        end = start;
    }
    Ok(0)
}

/// Follows a file of events that may still be growing. It never writes to the file or locks it.
#[derive(Debug)]
pub struct Reader {
    path: PathBuf,
    /// The place and bytes of the latest event. They are gone if a resume has taken the file back
    /// to its checkpoint, or a new run has taken the folder.
    latest: (u64, Vec<u8>),
    /// The bytes and lines read so far. An unfinished line is read afresh each time.
    offset: u64,
    lines: u64,
    history: History,
}

impl Reader {
    /// Reads all that a run has recorded so far. `run` is its folder, or the file itself.
    pub fn open(run: &Path) -> Result<Self, Error> {
        let path = if run.is_file() { run.to_owned() } else { run.join(FILE_NAME) };
        let mut reader = Self::unread(path);
        reader.refresh()?;
        Ok(reader)
    }

    fn unread(path: PathBuf) -> Self {
        Self { path, latest: (0, Vec::new()), offset: 0, lines: 0, history: History::default() }
    }

    /// The file's path.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// What has been read.
    pub fn history(&self) -> &History {
        &self.history
    }

    /// Gives up the file and keeps what has been read.
    pub fn into_history(self) -> History {
        self.history
    }

    /// Reads the lines added since the last call.
    pub fn refresh(&mut self) -> Result<(), Error> {
        let path = self.path.clone();
        let unreadable = |cause| Error::Unreadable { path: path.clone(), cause };
        let mut file = BufReader::new(File::open(&path).map_err(unreadable)?);
        self.start_over_if_rewritten(file.get_ref());
        file.seek(SeekFrom::Start(self.offset)).map_err(unreadable)?;

        let mut line = Vec::new();
        loop {
            line.clear();
            let mut limited = file.by_ref().take(MAX_LINE_BYTES);
            let length = limited.read_until(b'\n', &mut line).map_err(unreadable)? as u64;
            if length == MAX_LINE_BYTES {
                return Err(self.malformed("it is longer than 16 MiB".into()));
            }
            let whole = line.ends_with(b"\n");
            match self.parse(&line)? {
                Some(event) => {
                    self.history.record(event);
                    self.latest = (self.offset, line.clone());
                }
                None if whole => {}
                None => break,
            }
            self.offset += length;
            self.lines += u64::from(whole);
        }
        Ok(())
    }

    fn start_over_if_rewritten(&mut self, file: &File) {
        let (offset, expected) = &self.latest;
        let mut found = vec![0; expected.len()];
        if file.read_exact_at(&mut found, *offset).is_err() || found != *expected {
            *self = Self::unread(self.path.clone());
        }
    }

    /// `None` for a blank line, or one that is still being written.
    fn parse(&self, line: &[u8]) -> Result<Option<Event>, Error> {
        #[derive(Deserialize)]
        struct Header {
            event: String,
            version: u64,
        }

        let whole = line.ends_with(b"\n");
        let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line).trim_ascii();
        let event = serde_json::from_slice(line);
        if line.is_empty() || !whole && event.as_ref().is_err_and(serde_json::Error::is_eof) {
            return Ok(None);
        }
        // A later version's first event need not parse as ours, so its number is read apart.
        if matches!(event, Ok(Event::Start(_) | Event::Resume(_)) | Err(_))
            && let Ok(Header { event, version }) = serde_json::from_slice(line)
            && matches!(event.as_str(), "start" | "resume")
            && version > u64::from(FORMAT_VERSION)
        {
            return Err(Error::Newer { path: self.path.clone(), version });
        }
        event.map(Some).map_err(|error| {
            self.malformed(error.to_string().replace(" at line 1 column", " at column"))
        })
    }

    fn malformed(&self, cause: String) -> Error {
        Error::Malformed { path: self.path.clone(), line: self.lines + 1, cause }
    }
}
