//! A temporary folder with a very small model and some data, and the binary run inside it.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Lines};
use std::path::PathBuf;
use std::process::{Child, ChildStdout, Command, Stdio};

use serde_json::{Value, json};

/// Trains the small model on the text.
pub const TRAIN: &str =
    "train --model config.json --tokenizer bytes --data text.txt --seq 16 --batch 2";

/// Makes a test of a function that takes a device, for each of `cpu` and `sim`.
#[macro_export]
macro_rules! on_both_devices {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[test]
            fn on_cpu() {
                super::$test("cpu");
            }

            #[test]
            fn on_sim() {
                super::$test("sim");
            }
        }
    )*};
}

pub struct Project(tempfile::TempDir);

impl Project {
    pub fn new() -> Self {
        let project = Self(tempfile::tempdir().unwrap());
        let config = json!({
            "model_type": "llama", "vocab_size": 256, "hidden_size": 16, "intermediate_size": 24,
            "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1,
            "tie_word_embeddings": true, "initializer_range": 0.1,
        });
        project.write("config.json", config.to_string());
        let sums: String = (0..40).map(|n| format!("{n} and {n} make {}.\n", 2 * n)).collect();
        project.write("text.txt", sums);
        project
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), contents).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.path(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
    }

    /// The binary with these words as arguments. It has a cache of its own and stays offline.
    pub fn command(&self, words: &str) -> Command {
        self.command_under(&[], words)
    }

    /// The same, started by a `launcher` that takes a command line as its last arguments.
    pub fn command_under(&self, launcher: &[&str], words: &str) -> Command {
        let binary = [env!("CARGO_BIN_EXE_anetrain")];
        let mut line = launcher.iter().copied().chain(binary).chain(words.split_whitespace());
        let mut command = Command::new(line.next().unwrap());
        command.args(line).current_dir(self.0.path()).env_clear();
        command.env("HF_HOME", self.path("cache")).env("HF_HUB_OFFLINE", "1");
        // On a Mac, tests would otherwise share the engine, and expect the CPU's bits of it.
        command.env("ANETRAIN_ENGINE", "off");
        command
    }

    /// The objects that a successful command prints with `--json`.
    pub fn json(&self, words: &str) -> Vec<Value> {
        let (stdout, _) = finish(&mut self.command(&format!("{words} --json")), 0);
        parse(&stdout)
    }

    /// The last of them.
    pub fn result(&self, words: &str) -> Value {
        self.json(words).pop().unwrap()
    }

    /// Asserts a command's exit status, and that its stderr has all of `parts`.
    #[track_caller]
    pub fn says(&self, words: &str, status: i32, parts: &[&str]) -> String {
        let (_, stderr) = finish(&mut self.command(words), status);
        for part in parts {
            assert!(stderr.contains(part), "`{words}` did not say {part:?}:\n{stderr}");
        }
        stderr
    }

    pub fn spawn(&self, words: &str) -> Running {
        let mut command = self.command(&format!("{words} --json"));
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        Running { lines: BufReader::new(child.stdout.take().unwrap()).lines(), child }
    }

    pub fn events(&self, run: &str) -> Vec<Value> {
        parse(&String::from_utf8(self.read(&format!("{run}/events.jsonl"))).unwrap())
    }

    pub fn tensors(&self, file: &str) -> BTreeMap<String, Vec<f32>> {
        let bytes = self.read(file);
        let tensors = safetensors::SafeTensors::deserialize(&bytes).unwrap();
        let values =
            |data: &[u8]| data.as_chunks().0.iter().map(|&b| f32::from_le_bytes(b)).collect();
        tensors.iter().map(|(name, tensor)| (name.into(), values(tensor.data()))).collect()
    }

    pub fn weights(&self, run: &str) -> BTreeMap<String, Vec<f32>> {
        self.tensors(&format!("{run}/model/model.safetensors"))
    }
}

/// Runs a command to its end, asserts its status, and gives its stdout and stderr.
#[track_caller]
pub fn finish(command: &mut Command, status: i32) -> (String, String) {
    let output = command.output().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    assert_eq!(output.status.code(), Some(status), "{command:?}\n{stderr}");
    (stdout, stderr)
}

fn parse(lines: &str) -> Vec<Value> {
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// One field of every event of one kind.
pub fn field(events: &[Value], kind: &str, name: &str) -> Vec<f64> {
    let of_kind = events.iter().filter(|event| event["event"] == kind);
    of_kind.map(|event| event[name].as_f64().unwrap()).collect()
}

/// A run in progress. Dropping it kills it.
pub struct Running {
    child: Child,
    lines: Lines<BufReader<ChildStdout>>,
}

impl Running {
    /// The next object that it prints.
    pub fn next_object(&mut self) -> Value {
        parse(&self.lines.next().expect("it ended early").unwrap()).remove(0)
    }

    /// Reads on to the next event of this kind, and gives its step.
    pub fn next(&mut self, kind: &str) -> u64 {
        let mut events = self.lines.by_ref().flat_map(|line| parse(&line.unwrap()));
        let event = events.find(|event| event["event"] == kind).expect("the run ended early");
        event["step"].as_u64().unwrap()
    }

    /// Sends a signal such as `INT`, and gives the step at which the run then stopped.
    pub fn interrupt(mut self, signal: &str) -> u64 {
        let kill = format!("kill -{signal} {}", self.child.id());
        assert!(Command::new("/bin/sh").args(["-c", &kill]).status().unwrap().success());
        let step = self.next("end");
        assert_eq!(self.child.wait().unwrap().code(), Some(130));
        step
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}
