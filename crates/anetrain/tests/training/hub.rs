//! Hub ids, against a server of our own on the loopback interface.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use crate::project::{Project, TRAIN, finish};

/// Serves `folder` as the model `owner/small`, and keeps the head of each request.
struct Hub {
    endpoint: String,
    requests: Arc<Mutex<Vec<String>>>,
}

impl Hub {
    fn serve(folder: PathBuf) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let hub = Self { endpoint, requests: Arc::default() };
        let requests = hub.requests.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().map(Result::unwrap) {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let head = lines.take_while(|line| !line.is_empty()).collect::<Vec<_>>().join("\n");
                requests.lock().unwrap().push(head.clone());
                answer(&head, &folder, &stream);
            }
        });
        hub
    }

    /// Runs a command online, and gives its stderr and the requests that it made.
    fn run(&self, project: &Project, words: &str, status: i32) -> (String, Vec<String>) {
        let mut command = project.command(words);
        command.env_remove("HF_HUB_OFFLINE").env("HF_ENDPOINT", &self.endpoint);
        let (_, stderr) = finish(command.env("HF_TOKEN", "made-up"), status);
        (stderr, std::mem::take(&mut self.requests.lock().unwrap()))
    }
}

/// Like some mirrors, it gives a file's hash only to `HEAD`. It cuts the weights off halfway
/// unless they are asked for from a later byte. `owner/renamed` leads to the same model.
fn answer(head: &str, folder: &Path, mut stream: &TcpStream) {
    let [method, path] = [0, 1].map(|word| head.split(' ').nth(word).unwrap());
    let name = path.strip_prefix("/owner/small/resolve/").and_then(|rest| rest.split('/').nth(1));
    let file = name.and_then(|name| Some((name, std::fs::read(folder.join(name)).ok()?)));
    let from = head.split_once("bytes=").map(|(_, range)| range.split('-').next().unwrap());
    let (status, headers, body) = match (&file, from) {
        (None, _) if path.contains("renamed") => {
            (307, format!("Location: {}\r\n", path.replace("renamed", "small")), &[][..])
        }
        (None, _) => (404, String::new(), &[][..]),
        (Some((name, _)), _) if method == "HEAD" => {
            (200, format!("ETag: \"{name}\"\r\nX-Repo-Commit: 0123\r\n"), &[][..])
        }
        (Some((_, bytes)), Some(from)) => (206, String::new(), &bytes[from.parse().unwrap()..]),
        (Some((name, bytes)), None) => {
            let sent = if name.ends_with("safetensors") { bytes.len() / 2 } else { bytes.len() };
            (200, format!("Content-Length: {}\r\n", bytes.len()), &bytes[..sent])
        }
    };
    write!(stream, "HTTP/1.1 {status} Status\r\nConnection: close\r\n{headers}\r\n").unwrap();
    stream.write_all(body).unwrap();
}

#[test]
fn a_hub_model_is_downloaded_once_and_then_works_offline() {
    let project = Project::new();
    project.json(&format!("{TRAIN} --steps 1 --out run"));
    let hub = Hub::serve(project.path("run/model"));
    let eval = "eval --model owner/small --data text.txt --seq 16";
    project.says(eval, 1, &["owner/small", "HF_HUB_OFFLINE"]);

    let (_, requests) = hub.run(&project, "plan --model owner/small --device cpu", 0);
    assert!(!requests.is_empty() && !requests.concat().contains("safetensors"));
    let (_, requests) = hub.run(&project, eval, 0);
    assert!(requests.concat().contains("model.safetensors"));
    assert!(requests.iter().all(|head| head.contains("Bearer made-up")));
    assert_eq!(hub.run(&project, eval, 0).1, [""; 0]);
    assert_eq!(project.result(eval), project.result(&eval.replace("owner/small", "run")));

    hub.run(&project, &eval.replace("small", "renamed"), 0);
    let (stderr, _) = hub.run(&project, &eval.replace("small", "other"), 1);
    assert!(stderr.contains("owner/other") && stderr.contains("HF_TOKEN"), "{stderr}");
}

#[test]
fn a_cache_that_cannot_be_written_is_not_blamed_on_the_connection() {
    let project = Project::new();
    project.write("cache", "a file where the folder should be");
    let hub = Hub::serve(project.path(""));
    let (stderr, _) = hub.run(&project, "plan --model owner/small --device cpu", 1);
    assert!(stderr.contains("HF_HUB_CACHE") && !stderr.contains("connection"), "{stderr}");
}

#[test]
fn a_mistyped_path_makes_no_request() {
    let project = Project::new();
    project.write("runs/note.txt", "");
    let hub = Hub::serve(project.path("runs"));
    for name in ["./typo", "../typo/model", "typo", "runs/typo", "models/typo.bin"] {
        let (stderr, requests) =
            hub.run(&project, &format!("eval --model {name} --data text.txt"), 1);
        assert!(stderr.contains(name) && requests.is_empty(), "{stderr}");
    }
}
