//! `serve`, over plain HTTP on a port of this machine.

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::{Value, json};

use crate::project::{Project, Running};

const CHAT: &str = "/v1/chat/completions";
const COMPLETE: &str = "/v1/completions";

struct Served {
    address: String,
    _process: Running,
}

impl Served {
    fn new(project: &Project, options: &str) -> Self {
        let mut process = project.spawn(&format!("serve --port 0 {options}"));
        let url = process.next_object()["url"].as_str().unwrap().to_owned();
        Self { address: url.split('/').nth(2).unwrap().into(), _process: process }
    }

    /// HTTP 1.0 has no chunks, and ends an answer by closing.
    fn open(&self, first_line: &str, headers: &str, body: &str) -> TcpStream {
        let mut stream = TcpStream::connect(&self.address).unwrap();
        let host = if headers.contains("Host") {
            String::new()
        } else {
            format!("Host: {}\r\n", self.address)
        };
        write!(
            stream,
            "{first_line} HTTP/1.0\r\n{host}{headers}Content-Length: {}\r\n\r\n{body}",
            body.len()
        )
        .unwrap();
        stream
    }

    /// The status, the headers and the body.
    fn send(&self, first_line: &str, headers: &str, body: &str) -> (u16, String, String) {
        let mut text = String::new();
        self.open(first_line, headers, body).read_to_string(&mut text).unwrap();
        let (head, body) = text.split_once("\r\n\r\n").unwrap();
        (head[9..12].parse().unwrap(), head.into(), body.into())
    }

    fn post(&self, path: &str, body: &Value) -> Value {
        let (status, _, text) = self.send(&format!("POST {path}"), "", &body.to_string());
        assert_eq!(status, 200, "{text}");
        serde_json::from_str(&text).unwrap()
    }

    fn stream(&self, path: &str, mut body: Value) -> Vec<Value> {
        (body["stream"], body["stream_options"]) = (true.into(), json!({ "include_usage": true }));
        let (_, head, text) = self.send(&format!("POST {path}"), "", &body.to_string());
        assert!(head.contains("text/event-stream"), "{text}");
        let events = text.strip_suffix("data: [DONE]\n\n").unwrap().split_terminator("\n\n");
        events
            .map(|event| serde_json::from_str(event.strip_prefix("data: ").unwrap()).unwrap())
            .collect()
    }
}

fn joined(events: &[Value], pointer: &str) -> String {
    events.iter().filter_map(|event| event.pointer(pointer)?.as_str()).collect()
}

/// The model in `run` knows the alphabet by heart.
fn reciter() -> Project {
    let project = Project::new();
    project.write("loop.txt", "abcdéfgh".repeat(200));
    project.json("train --model config.json --tokenizer bytes --data loop.txt --seq 32 --steps 80 --lr 0.02 --out run");
    project
}

#[test]
fn a_completion_is_the_same_whole_or_streamed_and_ends_before_a_stop_string() {
    let project = reciter();
    let served = Served::new(&project, "--model run --temperature 0");
    for (stop, text, reason, tokens) in [
        (json!(null), "cdéfghabc", "length", 10),
        (json!(["éfx", "gha", "h!"]), "cdéf", "stop", 8),
        (json!("bcd"), "cdéfghabc", "length", 10),
    ] {
        let request = json!({ "model": "any", "prompt": "ab", "max_tokens": 10, "stop": stop });
        let (whole, events) = (served.post(COMPLETE, &request), served.stream(COMPLETE, request));
        for all in [std::slice::from_ref(&whole), &events] {
            assert_eq!(
                [joined(all, "/choices/0/text"), joined(all, "/choices/0/finish_reason")],
                [text, reason]
            );
            let usage = &all[all.len() - 1]["usage"];
            assert_eq!(
                json!([usage["prompt_tokens"], usage["completion_tokens"]]),
                json!([2, tokens])
            );
        }
    }
    let several =
        served.post(COMPLETE, &json!({ "prompt": ["ab", [102, 103]], "n": 2, "max_tokens": 1 }));
    assert_eq!(joined(several["choices"].as_array().unwrap(), "/text"), "cchh");
    let longer = served.post(COMPLETE, &json!({ "prompt": "abcdéfgh" }));
    assert_eq!(longer["usage"]["prompt_tokens_details"]["cached_tokens"], 8);
}

#[test]
fn more_clients_than_slots_each_get_their_own_text_on_both_devices() {
    let project = reciter();
    let text = "abcdéfgh".repeat(5);
    for device in ["cpu", "sim"] {
        let served = Served::new(
            &project,
            &format!("--model run --parallel 3 --context 64 --device {device}"),
        );
        std::thread::scope(|scope| {
            for length in [1, 2, 3, 6, 7, 8, 9, 10, 11] {
                let (served, (prompt, rest)) = (&served, text.split_at(length));
                scope.spawn(move || {
                    let events = served.stream(
                        COMPLETE,
                        json!({ "prompt": prompt, "max_tokens": 18, "temperature": 0 }),
                    );
                    assert_eq!(joined(&events, "/choices/0/text"), rest[..18], "{device}");
                });
            }
        });
    }
}

#[test]
fn a_model_that_learnt_a_tool_calls_it_and_answers_from_its_result() {
    let project = Project::new();
    let tools = json!([{ "type": "function", "function": { "name": "add" } }]);
    let call =
        json!({ "role": "assistant", "tool_calls": [{ "name": "add", "arguments": { "to": 7 } }] });
    let mut messages = vec![json!({ "role": "user", "content": "Sum?" })];
    let result = json!({ "role": "tool", "content": "9" });
    let chat = json!({ "messages": [messages[0], call, result, { "role": "assistant", "content": "Nine <" }], "tools": tools });
    project.write("chat.jsonl", chat.to_string());
    project.json("tokenizer --data chat.jsonl --out words");
    project.json("train --model tiny --tokenizer words --data chat.jsonl --steps 120 --batch 1 --sample-tokens 0 --out run");
    let served = Served::new(&project, "--model run --temperature 0");

    for choice in [json!("auto"), json!("required"), tools[0].clone()] {
        let request = json!({ "messages": messages, "tools": tools, "tool_choice": choice });
        let (whole, events) = (served.post(CHAT, &request), served.stream(CHAT, request));
        let (message, function) =
            (&whole["choices"][0]["message"], json!({ "name": "add", "arguments": "{\"to\":7}" }));
        assert_eq!(
            (&message["content"], &message["tool_calls"][0]["function"]),
            (&Value::Null, &function),
            "{choice}"
        );
        assert_eq!(
            joined(&events, "/choices/0/delta/tool_calls/0/function/arguments"),
            function["arguments"]
        );
        assert_eq!(
            joined(&events, "/choices/0/delta/content")
                + &joined(&events, "/choices/0/finish_reason"),
            "tool_calls"
        );
    }
    let asked = served.post(CHAT, &json!({ "messages": messages, "tools": tools }));
    messages.extend([asked["choices"][0]["message"].clone(), result]);
    let events = served.stream(CHAT, json!({ "messages": messages, "tools": tools }));
    assert_eq!(
        joined(&events, "/choices/0/delta/content") + &joined(&events, "/choices/0/finish_reason"),
        "Nine <stop"
    );
}

#[test]
fn a_bad_request_gets_openais_form_of_error() {
    let project = Project::new();
    let served = Served::new(&project, "--model tiny --context 32");
    let (complete, chat) = (format!("POST {COMPLETE}"), format!("POST {CHAT}"));
    let with = |field: &str| format!("{{\"prompt\": \"a\", {field}}}");
    for (line, body, status, cause) in [
        (&*complete, "{".into(), 400, "JSON"),
        (&complete, "[".repeat(1 << 20), 400, "JSON"),
        (&complete, with(&format!("\"user\": {}", "[".repeat(9999))), 400, "recursion"),
        (&complete, "{}".into(), 400, "prompt must be"),
        (&complete, "{\"prompt\": [256]}".into(), 400, "vocabulary"),
        (&complete, "{\"prompt\": []}".into(), 400, "no tokens"),
        (&complete, json!({ "prompt": "a".repeat(32) }).to_string(), 400, "32 tokens"),
        (&complete, json!({ "prompt": "a".repeat(2000) }).to_string(), 400, "2000 bytes"),
        (&complete, " ".repeat(5 << 20), 413, "4 MiB"),
        (&complete, with("\"temperature\": -1"), 400, "temperature must be"),
        (&complete, with("\"max_tokens\": 0"), 400, "max_tokens must be"),
        (&complete, with("\"n\": 33"), 400, "32 answers"),
        (&complete, with("\"logprobs\": 2"), 400, "does not support logprobs"),
        (&chat, "{\"messages\": []}".into(), 400, "no messages"),
        (&chat, "{\"messages\": [{\"role\": \"cat\", \"content\": \"\"}]}".into(), 400, "the role"),
        (
            &chat,
            "{\"messages\": [{\"role\": \"user\", \"content\": \"\"}]}".into(),
            400,
            "no chat template",
        ),
        ("GET /v1/completions", String::new(), 405, "POST"),
        ("GET /", String::new(), 404, "/v1/models"),
    ] {
        let (got, _, text) = served.send(line, "", &body);
        let error = &serde_json::from_str::<Value>(&text).unwrap()["error"];
        assert!(
            got == status && error["message"].as_str().unwrap().contains(cause),
            "{cause}: {got} {text}"
        );
        assert_eq!(error["type"], "invalid_request_error");
    }
}

#[test]
fn only_this_machine_its_named_pages_and_holders_of_the_key_get_in() {
    let project = Project::new();
    project.says("serve --model tiny --host 0.0.0.0 --port 0", 1, &["needs a key"]);
    project.says("serve --model tiny --allow-origin * --port 0", 1, &["--allow-origin takes"]);
    let served =
        Served::new(&project, "--model tiny --api-key sesame --allow-origin https://app.test/");
    assert!(served.address.starts_with("127.0.0.1:"));
    let key = "Authorization: Bearer sesame\r\n";
    for (header, status) in [
        ("Host: localhost:1", 200),
        ("Host: [::1]", 200),
        ("Host: localhost.evil.test", 403),
        ("Host: 127.0.0.1.evil.test", 403),
        ("Origin: https://app.test", 200),
        ("Origin: http://app.test", 403),
        ("Origin: http://localhost:1", 403),
        ("Origin: null", 403),
    ] {
        let (got, head, _) = served.send("GET /v1/models", &format!("{key}{header}\r\n"), "");
        assert_eq!(
            (got, head.contains("allow-origin")),
            (status, header.ends_with("https://app.test")),
            "{header}"
        );
    }
    for wrong in ["", "Authorization: Bearer sesam\r\n"] {
        assert_eq!(served.send("GET /v1/models", wrong, "").0, 401);
    }
    assert_eq!(served.send("OPTIONS /v1/models", "Origin: https://app.test\r\n", "").0, 200);
}

/// Left to run, the answers here would take hours.
#[test]
fn a_full_queue_refuses_and_clients_that_leave_free_it() {
    let project = Project::new();
    let mut config: Value = serde_json::from_slice(&project.read("config.json")).unwrap();
    config["max_position_embeddings"] = 1_000_000.into();
    project.write("config.json", config.to_string());
    let served = Served::new(
        &project,
        "--model config.json --tokenizer bytes --parallel 1 --context 1000000",
    );
    let status_becomes = |status: u16| {
        let probe = json!({ "prompt": "a", "n": 32, "max_tokens": 1 }).to_string();
        while served.send(&format!("POST {COMPLETE}"), "", &probe).0 != status {}
    };
    let endless = |stream: bool| {
        let body =
            json!({ "prompt": "a", "n": 32, "max_tokens": 999_999, "stream": stream }).to_string();
        let mut client = served.open(&format!("POST {COMPLETE}"), "", &body);
        // A stream's headers show that it has its places. The requests are read in order.
        client.read_exact(&mut [0; 12][..if stream { 12 } else { 0 }]).unwrap();
        client
    };
    let clients = [false, true, true, true].map(endless);
    status_becomes(429);
    drop(clients);
    status_becomes(200);
}
