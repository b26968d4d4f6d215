//! Downloads files of one model into the hub's cache layout.
//!
//! It asks for a file's revision and hash with `HEAD`, as the Python client does. The `hf-hub`
//! crate asks with a ranged `GET`, to which some mirrors give neither.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anetrain_formats::is_plain_name;
use indicatif::{ProgressBar, ProgressStyle};
use ureq::{Agent, AgentBuilder, RedirectAuthHeaders, Request, Response};

use super::setting;

const ATTEMPTS: usize = 3;
const MAX_REDIRECTS: u32 = 5;

/// Why a file did not arrive.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("the server answered with status {0}")]
    Status(u16),
    /// The cache cannot be written.
    #[error(transparent)]
    Cache(#[from] io::Error),
    #[error("{0}")]
    Other(String),
}

impl From<ureq::Error> for Failure {
    fn from(error: ureq::Error) -> Self {
        match error {
            ureq::Error::Status(status, _) => Self::Status(status),
            ureq::Error::Transport(cause) => Self::Other(cause.to_string()),
        }
    }
}

/// One revision of one model.
pub struct Client {
    /// The model's folder in the cache.
    folder: PathBuf,
    endpoint: String,
    id: String,
    revision: String,
    token: Option<String>,
    asking: Agent,
    fetching: Agent,
}

impl Client {
    /// Finds the newest revision by the file `probe`, so that all files come from that one.
    pub fn new(
        id: &str,
        folder: PathBuf,
        token: Option<String>,
        probe: &str,
    ) -> Result<Self, Failure> {
        let patience = setting("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse().ok());
        let agent = |redirects| {
            AgentBuilder::new()
                .user_agent(concat!("anetrain/", env!("CARGO_PKG_VERSION")))
                .try_proxy_from_env(true)
                .timeout_connect(Duration::from_secs(10))
                .timeout_read(Duration::from_secs(patience.unwrap_or(60)))
                .redirects(redirects)
                .redirect_auth_headers(RedirectAuthHeaders::SameHost)
                .build()
        };
        let endpoint = setting("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        let mut client = Self {
            folder,
            endpoint: endpoint.trim_end_matches('/').into(),
            id: id.into(),
            revision: "main".into(),
            token,
            asking: agent(0),
            fetching: agent(MAX_REDIRECTS),
        };
        client.revision = name_in(&client.head(probe)?, &["x-repo-commit"])?;
        Ok(client)
    }

    /// The folder of links to this revision's files.
    pub fn snapshot(&self) -> PathBuf {
        self.folder.join("snapshots").join(&self.revision)
    }

    /// Makes this the revision that the cache gives by default.
    pub fn make_current(&self) -> io::Result<()> {
        fs::create_dir_all(self.folder.join("refs"))?;
        fs::write(self.folder.join("refs/main"), &self.revision)
    }

    /// Puts a file into the snapshot, unless it is there.
    pub fn get(&self, name: &str) -> Result<(), Failure> {
        let link = self.snapshot().join(name);
        if link.exists() {
            return Ok(());
        }
        let hash = name_in(&self.head(name)?, &["x-linked-etag", "etag"])?;
        let blob = self.folder.join("blobs").join(&hash);
        fs::create_dir_all(self.folder.join("blobs"))?;
        fs::create_dir_all(self.snapshot())?;

        // Several ranks on one machine wait for one download, and an interrupted one goes on.
        let partial = blob.with_added_extension("partial");
        let mut file = File::options().append(true).create(true).open(&partial)?;
        file.lock()?;
        if blob.exists() {
            // Either it is the empty file that was just made, or another process has moved it.
            let _ = fs::remove_file(&partial);
        } else {
            self.complete(name, &mut file)?;
            file.sync_all()?;
            fs::rename(&partial, &blob)?;
        }
        match std::os::unix::fs::symlink(Path::new("../../blobs").join(hash), link) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error.into()),
            _ => Ok(()),
        }
    }

    /// Goes on from where a broken connection left off, a few times.
    fn complete(&self, name: &str, file: &mut File) -> Result<(), Failure> {
        for _ in 1..ATTEMPTS {
            if self.append(name, file).is_ok() {
                return Ok(());
            }
        }
        self.append(name, file)
    }

    /// Adds the part of a file that `file` lacks.
    fn append(&self, name: &str, file: &mut File) -> Result<(), Failure> {
        let mut request = self.prepare(self.fetching.get(&self.url(name)));
        if let have @ 1.. = file.metadata()?.len() {
            request = request.set("Range", &format!("bytes={have}-"));
        }
        let response = request.call();
        // Start again if the server sends the whole file, or refuses this range.
        if matches!(&response, Err(ureq::Error::Status(416, _)))
            || response.as_ref().is_ok_and(|response| response.status() != 206)
        {
            file.set_len(0)?;
        }
        let response = response?;
        let length = response.header("content-length").and_then(|length| length.parse().ok());
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta}");
        let bar = length.map_or_else(ProgressBar::no_length, ProgressBar::new);
        let bar =
            bar.with_style(style.expect("the template is valid")).with_message(name.to_owned());
        let mut body = BufReader::with_capacity(1 << 16, bar.wrap_read(response.into_reader()));
        // Not `io::copy`, whose error does not tell the connection from the disk.
        loop {
            let bytes = body.fill_buf().map_err(|cause| Failure::Other(cause.to_string()))?;
            if bytes.is_empty() {
                return Ok(());
            }
            file.write_all(bytes)?;
            let written = bytes.len();
            body.consume(written);
        }
    }

    /// Follows redirects within the hub, as for a renamed model, but not the one to storage.
    fn head(&self, name: &str) -> Result<Response, Failure> {
        let mut url = self.url(name);
        for _ in 0..MAX_REDIRECTS {
            let request = self.prepare(self.asking.head(&url));
            let origin = request.request_url()?.as_url().origin().ascii_serialization();
            let response = request.call()?;
            match response.header("location") {
                Some(path) if path.starts_with('/') => url = origin + path,
                _ => return Ok(response),
            }
        }
        Err(Failure::Other("the server redirects without end".into()))
    }

    fn url(&self, name: &str) -> String {
        format!("{}/{}/resolve/{}/{name}", self.endpoint, self.id, self.revision)
    }

    fn prepare(&self, request: Request) -> Request {
        let request = request.set("Accept-Encoding", "identity");
        match &self.token {
            Some(token) => request.set("Authorization", &format!("Bearer {token}")),
            None => request,
        }
    }
}

/// The first of these headers that the response has. It becomes a file's name, so it must be plain.
fn name_in(response: &Response, headers: &[&str]) -> Result<String, Failure> {
    let value = headers.iter().find_map(|header| response.header(header));
    let name = value.map(|value| value.trim_start_matches("W/").trim_matches('"'));
    name.filter(|name| is_plain_name(name))
        .map(String::from)
        .ok_or_else(|| Failure::Other(format!("the answer has no usable {}", headers.join(" or "))))
}
