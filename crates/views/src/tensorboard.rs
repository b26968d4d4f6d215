//! TensorBoard's event files.
//!
//! A file is a series of checksummed records, each one protobuf message. The field numbers below
//! are those of TensorBoard's `event.proto`, `summary.proto` and `tensor.proto`.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use anetrain_events::{Event, Metrics, Start, Step, printable};
use prost::Message;

use crate::metric;

/// Writes a run's events to `tensorboard/` in its folder: one file for each start or resume.
#[derive(Debug)]
pub struct TensorBoard {
    folder: PathBuf,
    file: Option<File>,
    simulated: bool,
}

impl TensorBoard {
    /// Touches nothing until the run starts.
    pub fn new(run: &Path) -> Self {
        Self { folder: run.join("tensorboard"), file: None, simulated: false }
    }

    /// Takes in the next event. After an error it writes no more, so it fails only once.
    pub fn write(&mut self, event: &Event) -> io::Result<()> {
        let written = match event {
            Event::Start(start) => self.begin(start, 0),
            Event::Resume(start) => self.begin(start, start.step + 1),
            Event::Step(step) => self.summarize(step.step, self.scalars(step)),
            Event::Evaluation(it) => self.summarize(
                it.step,
                figures("eval", &it.metrics).chain([scalar("eval/loss", it.loss)]).collect(),
            ),
            Event::Sample(it) => {
                self.summarize(it.step, vec![text("sample", &format!("{}{}", it.prompt, it.text))])
            }
            _ => Ok(()),
        };
        written.inspect_err(|_| self.file = None)
    }

    /// The start of a session tells TensorBoard to forget what it has from `first_step` on.
    fn begin(&mut self, start: &Start, first_step: u64) -> io::Result<()> {
        self.simulated = start.simulated;
        fs::create_dir_all(&self.folder)?;
        // Files are read in the order of their names, even if the clock has been set back.
        let second = (now() as u64).max(self.latest_second()?.saturating_add(1));
        let name = format!("events.out.tfevents.{second:010}.anetrain");
        self.file = Some(File::create_new(self.folder.join(name))?);
        self.append(Record { file_version: Some("brain.Event:2".into()), ..Record::at(0) })?;
        let session_log = Some(SessionLog(SESSION_START));
        self.append(Record { session_log, ..Record::at(first_step) })?;
        let settings = serde_json::to_string_pretty(&start.settings)?;
        self.summarize(start.step, vec![text("settings", &settings)])
    }

    fn latest_second(&self) -> io::Result<u64> {
        let second = |entry: io::Result<fs::DirEntry>| {
            entry.ok()?.file_name().to_str()?.split('.').nth(3)?.parse().ok()
        };
        Ok(fs::read_dir(&self.folder)?.filter_map(second).max().unwrap_or(0))
    }

    fn scalars(&self, step: &Step) -> Vec<Value> {
        let timed = if self.simulated { "simulated_" } else { "" };
        let metrics = [metric::LOSS].into_iter().chain(metric::OTHERS).filter_map(|metric| {
            let prefix = if metric.timed { timed } else { "" };
            Some(scalar(&format!("{prefix}{}", metric.tag), (metric.of)(step)?))
        });
        let phases =
            step.phase_ms.iter().map(|(name, &ms)| scalar(&format!("{timed}phase_ms/{name}"), ms));
        metrics.chain(figures("train", &step.metrics)).chain(phases).collect()
    }

    fn summarize(&mut self, step: u64, values: Vec<Value>) -> io::Result<()> {
        self.append(Record { summary: Some(Summary(values)), ..Record::at(step) })
    }

    fn append(&mut self, record: Record) -> io::Result<()> {
        let Some(file) = &mut self.file else { return Ok(()) };
        let body = record.encode_to_vec();
        let length = (body.len() as u64).to_le_bytes();
        file.write_all(&[&length[..], &checksum(&length), &body, &checksum(&body)].concat())
    }
}

fn figures(group: &str, metrics: &Metrics) -> impl Iterator<Item = Value> {
    let value =
        move |it: &metric::Figure| Some(scalar(&format!("{group}/{}", it.name), (it.of)(metrics)?));
    metric::FIGURES.iter().filter_map(value)
}

/// CRC-32C, masked as the record format asks.
fn checksum(bytes: &[u8]) -> [u8; 4] {
    crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

fn now() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

fn scalar(tag: &str, value: f64) -> Value {
    Value { tag: tag.into(), scalar: Some(value as f32), ..Value::default() }
}

/// TensorBoard shows text as Markdown, in which only an indented block stays as it is.
fn text(tag: &str, text: &str) -> Value {
    let block = format!("    {}", printable(text).replace('\n', "\n    "));
    let tensor = Some(Tensor { dtype: DTYPE_STRING, strings: vec![block] });
    let metadata = Some(Metadata(Some(Plugin("text".into()))));
    Value { tag: tag.into(), scalar: None, tensor, metadata }
}

const SESSION_START: i32 = 1;
const DTYPE_STRING: i32 = 7;

#[derive(Message)]
struct Record {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(uint64, tag = "2")]
    step: u64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
    #[prost(message, optional, tag = "7")]
    session_log: Option<SessionLog>,
}

impl Record {
    fn at(step: u64) -> Self {
        Self { wall_time: now(), step, ..Self::default() }
    }
}

#[derive(Message)]
struct SessionLog(#[prost(int32, tag = "1")] i32);

#[derive(Message)]
struct Summary(#[prost(message, repeated, tag = "1")] Vec<Value>);

#[derive(Message)]
struct Value {
    #[prost(string, tag = "1")]
    tag: String,
    #[prost(float, optional, tag = "2")]
    scalar: Option<f32>,
    #[prost(message, optional, tag = "8")]
    tensor: Option<Tensor>,
    #[prost(message, optional, tag = "9")]
    metadata: Option<Metadata>,
}

#[derive(Message)]
struct Tensor {
    #[prost(int32, tag = "1")]
    dtype: i32,
    #[prost(string, repeated, tag = "8")]
    strings: Vec<String>,
}

#[derive(Message)]
struct Metadata(#[prost(message, optional, tag = "1")] Option<Plugin>);

#[derive(Message)]
struct Plugin(#[prost(string, tag = "1")] String);
