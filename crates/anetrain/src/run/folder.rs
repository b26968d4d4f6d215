//! The run folder: who may write in it, and in what order, so that a kill loses no save.

use std::fs::{self, File, TryLockError};
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use anetrain_disk as disk;
use anetrain_events::{End, Event, FILE_NAME as EVENTS, MAX_LINE_BYTES, Outcome, Reader, Writer};

use crate::checkpoint::{self, Checkpoint, Header};
use crate::options::Settings;
use crate::store::layout::{ADAPTER, BEST, CHECKPOINT, MODEL, SCORES, has_saved};
use crate::store::record::{self, Record};
use crate::{Error, Result, Session};

const LOCK: &str = ".lock";

/// A folder that no other run can take while this lives. The system lifts the lock on any exit.
#[derive(Debug)]
pub(crate) struct Folder {
    path: PathBuf,
    _lock: Lock,
}

/// A lock file that is unlocked when dropped. Closing it is not enough: a process that another
/// thread is starting holds a copy of it for a moment.
#[derive(Debug)]
struct Lock(File);

impl Drop for Lock {
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

impl Folder {
    /// Fails if a new run in `path` would overwrite something. It makes nothing.
    pub fn check_unused(path: &Path) -> Result<()> {
        if path.as_os_str().is_empty() || path.exists() && !path.is_dir() {
            return Err(Error::run(format!("--out {path:?} is not a folder; give a new folder")));
        }
        let is_locked =
            |lock: File| matches!(Lock(lock).0.try_lock_shared(), Err(TryLockError::WouldBlock));
        match check_nothing_to_overwrite(path) {
            Err(_) if File::open(path.join(LOCK)).is_ok_and(is_locked) => Err(in_use(path)),
            result => result,
        }
    }

    /// Takes a folder for a new run.
    pub fn create(path: &Path) -> Result<Self> {
        fs::create_dir_all(path).map_err(|cause| Error::writing(path, cause))?;
        let folder = Self::open(path)?;
        // Another run may have come and gone since the first check.
        check_nothing_to_overwrite(path).map(|()| folder)
    }

    /// Takes a folder that exists.
    pub fn open(path: &Path) -> Result<Self> {
        let name = path.join(LOCK);
        let lock = File::options().append(true).create(true).open(&name);
        let lock = lock.map_err(|cause| Error::writing(path, cause))?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { path: path.into(), _lock: Lock(lock) }),
            Err(TryLockError::WouldBlock) => Err(in_use(path)),
            Err(TryLockError::Error(cause)) => Err(Error::run(format!(
                "cannot lock {}: {cause}; give an --out on a local disk",
                name.display()
            ))),
        }
    }

    pub fn join(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    /// Where the latest weights go.
    pub fn latest(&self, settings: &Settings) -> PathBuf {
        self.join(if settings.lora_rank.is_some() { ADAPTER } else { MODEL })
    }

    /// Puts the paths of the saved weights into a run's result.
    pub fn name_weights(&self, end: &mut End, settings: &Settings) {
        end.path = Some(self.latest(settings).display().to_string());
        let best = Some(self.join(BEST)).filter(|best| best.is_dir());
        end.best_path = best.map(|best| best.display().to_string());
    }

    pub fn open_events(&self) -> Result<Writer> {
        Writer::open(&self.path).map_err(|cause| Error::writing(&self.join(EVENTS), cause))
    }

    pub fn write_record(&self, record: &Record) -> Result<()> {
        let text = serde_json::to_string_pretty(record).map_err(Error::run)? + "\n";
        self.replace(record::FILE_NAME, |emit| emit(text.as_bytes()))
    }

    pub fn write_checkpoint(&self, header: Header, session: &Session) -> Result<()> {
        self.replace(CHECKPOINT, |emit| checkpoint::write(header, session, emit))
    }

    /// `None` if the run stopped before its first save.
    pub fn read_checkpoint(&self) -> Result<Option<Checkpoint<File>>> {
        let path = self.join(CHECKPOINT);
        let cause = match File::open(&path).and_then(Checkpoint::open) {
            Ok(checkpoint) => return Ok(Some(checkpoint)),
            Err(cause) => cause,
        };
        let remedy = match cause.kind() {
            io::ErrorKind::NotFound if !has_saved(&self.path) => return Ok(None),
            io::ErrorKind::Unsupported => "update anetrain",
            _ => "restore it, or give the run's folder as --model to train on in a new --out",
        };
        Err(Error::run(format!("cannot resume from {}: {cause}; {remedy}", path.display())))
    }

    /// The result in the events of a finished run whose checkpoint has been deleted.
    pub fn result_without_checkpoint(&self) -> Option<End> {
        if self.join(CHECKPOINT).exists() {
            return None;
        }
        let end = Reader::open(&self.path).ok()?.into_history().end;
        end.filter(|end| end.outcome == Outcome::Finished)
    }

    /// Drops the events of the steps after the checkpoint's, or all if there is no checkpoint,
    /// so that the file has each step once. Returns the last event that stays.
    pub fn rewind_events(&self, saved: Option<u64>) -> Result<Option<Event>> {
        let path = self.join(EVENTS);
        let unreadable = disk::Error::reading(&path);
        let (Some(saved), true) = (saved, path.try_exists().map_err(&unreadable)?) else {
            return self.replace(EVENTS, |_| Ok(())).map(|()| None);
        };
        let file = File::open(&path).map_err(&unreadable)?;
        let mut last = None;
        // A new file, not a truncation, so that a reader who follows it sees the change.
        self.replace(EVENTS, |emit| {
            let (mut file, mut line) = (BufReader::new(file), Vec::new());
            loop {
                line.clear();
                let read = file.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line);
                read.map_err(&unreadable)?;
                match serde_json::from_slice(&line) {
                    _ if !line.ends_with(b"\n") => return Ok(()),
                    Ok(Event::Step(step)) if step.step > saved => return Ok(()),
                    event => last = event.ok(),
                }
                emit(&line)?;
            }
        })?;
        Ok(last)
    }

    /// Replaces a file with the bytes that `fill` emits. Until they are on disk, the old one stays.
    fn replace(
        &self,
        name: &str,
        fill: impl FnOnce(&mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()>,
    ) -> Result<()> {
        // A link may lead into another run, whose lock we do not hold.
        let path = self.join(name);
        disk::replace_file_or_link(&path, |output| fill(&mut |bytes| Ok(output.put(bytes)?)))
    }
}

fn in_use(path: &Path) -> Error {
    let path = path.display();
    Error::run(format!(
        "another run is using {path}; wait for it or stop it, or give another --out"
    ))
}

fn check_nothing_to_overwrite(path: &Path) -> Result<()> {
    let ours = [record::FILE_NAME, EVENTS, CHECKPOINT, SCORES, MODEL, ADAPTER, BEST];
    let found = ours.into_iter().find(|name| path.join(name).symlink_metadata().is_ok());
    let what = match found {
        None => return Ok(()),
        Some(record::FILE_NAME) => "a run; add --resume to continue it, or".into(),
        Some(name) => format!("`{name}`, which a run would overwrite;"),
    };
    Err(Error::run(format!("{} already holds {what} give another --out", path.display())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_is_free_when_its_run_ends_even_if_a_child_process_has_the_lock_file() {
        let path = tempfile::tempdir().unwrap();
        let folder = Folder::open(path.path()).unwrap();
        let _inherited = folder._lock.0.try_clone().unwrap();
        assert!(Folder::open(path.path()).is_err());
        drop(folder);
        Folder::open(path.path()).unwrap();
    }
}
