//! A hub of our own on the loopback interface, which serves folders as models and data sets.
//!
//! It answers as the real one does. A small file comes with Git's hash. A large one redirects to
//! storage on another port, and its SHA-256 comes with that redirect. Lists of files come in pages.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};

use ring::digest::{Algorithm, SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use serde_json::{Value, json};

use crate::project::{Project, finish};

/// The token that [`Hub::command`] sets.
pub const TOKEN: &str = "made-up";
/// So short that any data set needs several pages.
const PAGE: usize = 2;

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    /// As it was sent, with its query.
    pub path: String,
    /// By name in lower case.
    pub headers: BTreeMap<String, String>,
}

impl Request {
    pub fn is(&self, method: &str, ending: &str) -> bool {
        self.method == method && self.path.ends_with(ending)
    }
}

#[derive(Clone, Default)]
pub struct Reply {
    pub status: u16,
    pub headers: BTreeMap<&'static str, String>,
    pub body: Vec<u8>,
}

impl Reply {
    pub fn new(status: u16) -> Self {
        Self { status, ..Self::default() }
    }

    pub fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.insert(name, value.to_string());
        self
    }

    pub fn with_body(self, body: impl Into<Vec<u8>>) -> Self {
        let body = body.into();
        Self { body: body.clone(), ..self.with("Content-Length", body.len()) }
    }
}

/// An HTTP server that keeps every request.
pub struct Server {
    /// Such as `http://127.0.0.1:4321`.
    pub address: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Server {
    pub fn start(mut answer: impl FnMut(&Request) -> Reply + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = format!("http://{}", listener.local_addr().unwrap());
        let server = Self { address, requests: Arc::default() };
        let requests = server.requests.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().map(Result::unwrap) {
                let Some(request) = read_request(&stream) else { continue };
                requests.lock().unwrap().push(request.clone());
                // A client may hang up on an answer that it does not want.
                let _ = write_reply(&stream, &request, &answer(&request));
            }
        });
        server
    }

    /// The requests since the last call.
    pub fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }
}

fn read_request(stream: &TcpStream) -> Option<Request> {
    let mut lines = BufReader::new(stream).lines().map_while(Result::ok);
    let first = lines.next()?;
    let mut words = first.split(' ').map(String::from);
    let headers = lines.map_while(|line| {
        line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.into()))
    });
    Some(Request { method: words.next()?, path: words.next()?, headers: headers.collect() })
}

fn write_reply(mut stream: &TcpStream, request: &Request, reply: &Reply) -> std::io::Result<()> {
    let mut head = format!("HTTP/1.1 {} Status\r\nConnection: close\r\n", reply.status);
    head.extend(reply.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")));
    stream.write_all(format!("{head}\r\n").as_bytes())?;
    if request.method == "HEAD" { Ok(()) } else { stream.write_all(&reply.body) }
}

type Fault = Box<dyn FnMut(&Request, &mut Reply) + Send>;

#[derive(Default)]
struct State {
    /// Each branch's folder, by `models/owner/name` or `datasets/owner/name` and then by branch.
    repositories: BTreeMap<String, BTreeMap<String, PathBuf>>,
    /// Every commit that was ever served, since a branch that moves leaves its commits behind.
    commits: BTreeMap<String, PathBuf>,
    storage: String,
    fault: Option<Fault>,
}

pub struct Hub {
    pub server: Server,
    /// Holds the large files.
    pub storage: Server,
    state: Arc<Mutex<State>>,
}

impl Hub {
    pub fn start() -> Self {
        let state = Arc::<Mutex<State>>::default();
        let [server, storage] = [false, true].map(|is_storage| {
            let state = state.clone();
            Server::start(move |request| {
                let mut state = state.lock().unwrap();
                let mut reply = state.answer(request, is_storage);
                state.fault.iter_mut().for_each(|fault| fault(request, &mut reply));
                reply
            })
        });
        state.lock().unwrap().storage = storage.address.clone();
        Self { server, storage, state }
    }

    /// Serves `folder` as the model `owner/name` or `owner/name@branch`, and gives its commit.
    pub fn add_model(&self, id: &str, folder: PathBuf) -> String {
        self.add("models", id, folder)
    }

    /// Like [`Hub::add_model`], for a data set.
    pub fn add_dataset(&self, id: &str, folder: PathBuf) -> String {
        self.add("datasets", id, folder)
    }

    fn add(&self, kind: &str, id: &str, folder: PathBuf) -> String {
        let (id, branch) = id.split_once('@').unwrap_or((id, "main"));
        let mut state = self.state.lock().unwrap();
        state.commits.insert(commit_of(&folder), folder.clone());
        let branches = state.repositories.entry(format!("{kind}/{id}")).or_default();
        branches.insert(branch.into(), folder.clone());
        commit_of(&folder)
    }

    /// From now on, lets `fault` alter each reply of the hub and of its storage.
    pub fn tamper(&self, fault: impl FnMut(&Request, &mut Reply) + Send + 'static) {
        self.state.lock().unwrap().fault = Some(Box::new(fault));
    }

    /// The binary with these words as arguments, online at this hub and with a token.
    pub fn command(&self, project: &Project, words: &str) -> Command {
        let mut command = project.command(words);
        command.env_remove("HF_HUB_OFFLINE").env("HF_ENDPOINT", &self.server.address);
        command.env("HF_TOKEN", TOKEN);
        command
    }

    /// Runs that command, and gives its stderr and the requests that the hub itself got.
    #[track_caller]
    pub fn run(&self, project: &Project, words: &str, status: i32) -> (String, Vec<Request>) {
        self.server.take_requests();
        let (_, stderr) = finish(&mut self.command(project, words), status);
        (stderr, self.server.take_requests())
    }
}

impl State {
    fn answer(&self, request: &Request, is_storage: bool) -> Reply {
        let (path, query) = request.path.split_once('?').unwrap_or((&request.path, ""));
        let parts: Vec<String> = path.split('/').skip(1).map(unescape).collect();
        let parts: Vec<&str> = parts.iter().map(String::as_str).collect();
        let (kind, owner, name, action, revision, rest) = match &parts[..] {
            ["api", kind, owner, name, action, revision, rest @ ..]
            | [kind @ "datasets", owner, name, action @ "resolve", revision, rest @ ..] => {
                (*kind, owner, name, *action, *revision, rest.join("/"))
            }
            [owner, name, action @ "resolve", revision, rest @ ..] => {
                ("models", owner, name, *action, *revision, rest.join("/"))
            }
            _ => return Reply::new(404),
        };
        let missing = |status, code| Reply::new(status).with("X-Error-Code", code);
        let Some(branches) = self.repositories.get(&format!("{kind}/{owner}/{name}")) else {
            return missing(404, "RepoNotFound").with("X-Error-Message", "Repository not found");
        };
        let Some(folder) = branches.get(revision).or(self.commits.get(revision)) else {
            return missing(404, "RevisionNotFound");
        };
        let (commit, target) = (commit_of(folder), folder.join(&rest));
        match action {
            "revision" => Reply::new(200).with_body(json!({ "sha": commit }).to_string()),
            "tree" if target.is_dir() => page(folder, &target, path, query),
            "resolve" if target.is_file() && is_storage => bytes_of(&target, request),
            "resolve" if target.is_file() => {
                self.file(&target, request).with("X-Repo-Commit", commit)
            }
            _ => missing(404, "EntryNotFound").with("X-Repo-Commit", commit),
        }
    }

    fn file(&self, file: &Path, request: &Request) -> Reply {
        let bytes = std::fs::read(file).unwrap();
        if file.extension().is_some_and(|ending| ending == "safetensors" || ending == "parquet") {
            return Reply::new(302)
                .with("Location", format!("{}{}", self.storage, request.path))
                .with("X-Linked-ETag", format!("\"{}\"", hash(&SHA256, &bytes)))
                .with("X-Linked-Size", bytes.len());
        }
        let object = [format!("blob {}\0", bytes.len()).into_bytes(), bytes].concat();
        let etag = format!("\"{}\"", hash(&SHA1_FOR_LEGACY_USE_ONLY, &object));
        bytes_of(file, request).with("ETag", etag)
    }
}

fn bytes_of(file: &Path, request: &Request) -> Reply {
    let bytes = std::fs::read(file).unwrap();
    let range = request.headers.get("range");
    match range.map(|range| range["bytes=".len()..].trim_end_matches('-').parse().unwrap()) {
        None => Reply::new(200).with_body(bytes),
        Some(start) if start < bytes.len() => Reply::new(206).with_body(&bytes[start..]),
        Some(_) => Reply::new(416),
    }
}

/// One page of all that is in `folder` and below it.
fn page(root: &Path, folder: &Path, path: &str, query: &str) -> Reply {
    let start = query.split_once("cursor=").map_or(0, |(_, start)| start.parse().unwrap());
    let entries = entries(root, folder);
    let end = entries.len().min(start + PAGE);
    let reply = Reply::new(200).with_body(json!(entries[start..end]).to_string());
    if end == entries.len() {
        return reply;
    }
    reply.with("Link", format!("<{path}?recursive=true&cursor={end}>; rel=\"next\""))
}

fn entries(root: &Path, folder: &Path) -> Vec<Value> {
    let mut paths: Vec<_> = folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    let describe = |path: PathBuf| {
        let (kind, below) =
            if path.is_dir() { ("directory", entries(root, &path)) } else { ("file", Vec::new()) };
        std::iter::once(json!({ "type": kind, "path": path.strip_prefix(root).unwrap() }))
            .chain(below)
    };
    paths.into_iter().flat_map(describe).collect()
}

fn commit_of(folder: &Path) -> String {
    hash(&SHA1_FOR_LEGACY_USE_ONLY, folder.as_os_str().as_encoded_bytes())
}

fn hash(algorithm: &'static Algorithm, bytes: &[u8]) -> String {
    digest(algorithm, bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn unescape(part: &str) -> String {
    let query = part.replace('+', "%2B").replace('=', "%3D").replace('&', "%26");
    url::form_urlencoded::parse(query.as_bytes()).map(|(text, _)| text).collect()
}
