//! Downloads one file's bytes, and checks them before they get their name in the cache.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::Path;

use indicatif::{ProgressBar, ProgressStyle};
use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};
use url::Url;

use super::failure::{Failure, Refusal};
use super::http::{Http, header};

/// A download is given up after this many tries in a row that get no further.
const ATTEMPTS: usize = 3;
const BUFFER_BYTES: usize = 1 << 16;

/// A file as the hub describes it.
pub struct Remote<'a> {
    /// Its path in the repository.
    pub path: &'a str,
    pub url: Url,
    /// Its SHA-256 if it is in large-file storage, and otherwise Git's hash. Some mirrors give a
    /// name of their own instead.
    pub hash: String,
    pub size: Option<u64>,
}

impl Remote<'_> {
    /// Makes `blob` hold the file. An interrupted download goes on where it stopped.
    pub fn save(&self, http: &Http, blob: &Path) -> Result<(), Failure> {
        // Other clients store whatever they are sent, so even a blob that is there is checked.
        if blob.exists() && self.damage(blob)?.is_none() {
            return Ok(());
        }
        let partial = blob.with_added_extension("partial");
        let mut file = File::options().append(true).create(true).open(&partial)?;
        let (mut furthest, mut failures) = (0, 0);
        while let Err(failure) = self.attempt(http, &mut file, &partial) {
            let length = file.metadata()?.len();
            failures = if length > furthest { 0 } else { failures + 1 };
            furthest = furthest.max(length);
            let may_pass = match failure {
                Failure::Connection(_) | Failure::Refused(Refusal { status: 416, .. }) => true,
                Failure::Refused(_) | Failure::Transfer(..) => false,
                Failure::Cache(_) | Failure::Explained(_) => return Err(failure),
            };
            if !may_pass || failures == ATTEMPTS {
                if length == 0 {
                    fs::remove_file(&partial)?;
                }
                return Err(Failure::Transfer(self.path.into(), failure.into()));
            }
        }
        anetrain_disk::sync_file(&file)?;
        Ok(fs::rename(&partial, blob)?)
    }

    /// Completes `file`, which is at `partial`, and empties it again if its bytes are wrong.
    fn attempt(&self, http: &Http, file: &mut File, partial: &Path) -> Result<(), Failure> {
        if self.size != Some(file.metadata()?.len()) {
            self.append(http, file)?;
        }
        let Some(damage) = self.damage(partial)? else { return Ok(()) };
        file.set_len(0)?;
        Err(Failure::Connection(damage))
    }

    /// Adds the part of the file that `file` lacks.
    fn append(&self, http: &Http, file: &mut File) -> Result<(), Failure> {
        let response = http.get(&self.url, file.metadata()?.len());
        // Start again if the server refuses this range, or sends the whole file.
        if matches!(&response, Err(Failure::Refused(Refusal { status: 416, .. })))
            || response.as_ref().is_ok_and(|response| response.status() != 206)
        {
            file.set_len(0)?;
        }
        let response = response?;
        let is_page = header(&response, "content-type").is_some_and(|t| t.contains("text/html"));
        if is_page && self.hasher(0).is_none() {
            return Err(Failure::Connection("a web page came in place of the file".into()));
        }
        let start = file.metadata()?.len();
        let size = self.size.or(response.body().content_length().map(|n| n.saturating_add(start)));
        // One byte too many shows that the file is wrong, so no more than that is written.
        let room = size.map_or(u64::MAX, |size| size.saturating_add(1).saturating_sub(start));
        let body = response.into_body().into_reader().take(room);

        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta}");
        let bar = size.map_or_else(ProgressBar::no_length, ProgressBar::new).with_position(start);
        let bar = bar.with_style(style.expect("the template is valid"));
        let bar = bar.with_message(self.path.to_owned());
        let mut body = BufReader::with_capacity(BUFFER_BYTES, bar.wrap_read(body));
        // Not `io::copy`, whose error does not tell the connection from the disk.
        loop {
            let bytes = body.fill_buf().map_err(|cause| Failure::Connection(cause.to_string()))?;
            if bytes.is_empty() {
                return Ok(());
            }
            file.write_all(bytes)?;
            let written = bytes.len();
            body.consume(written);
        }
    }

    /// How the bytes at `path` differ from what the hub describes, if they do.
    fn damage(&self, path: &Path) -> io::Result<Option<String>> {
        let mut file = BufReader::with_capacity(BUFFER_BYTES, File::open(path)?);
        let length = file.get_ref().metadata()?.len();
        if let Some(size) = self.size.filter(|&size| size != length) {
            return Ok(Some(format!("what arrived does not have the file's size of {size} bytes")));
        }
        let Some(mut hasher) = self.hasher(length) else { return Ok(None) };
        while let bytes @ [_, ..] = file.fill_buf()? {
            hasher.update(bytes);
            let read = bytes.len();
            file.consume(read);
        }
        let hash: String = hasher.finish().as_ref().iter().map(|b| format!("{b:02x}")).collect();
        let is_right = hash.eq_ignore_ascii_case(&self.hash);
        Ok((!is_right)
            .then(|| format!("what arrived does not have the file's hash, {}", self.hash)))
    }

    /// Starts the kind of hash that the hub gave, for a file of `length` bytes.
    fn hasher(&self, length: u64) -> Option<Context> {
        match self.hash.len() {
            _ if !self.hash.chars().all(|c| c.is_ascii_hexdigit()) => None,
            64 => Some(Context::new(&SHA256)),
            40 => {
                let mut git = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
                git.update(format!("blob {length}\0").as_bytes());
                Some(git)
            }
            _ => None,
        }
    }
}
