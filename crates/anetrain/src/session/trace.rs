//! A few steps as a Chrome trace, for Perfetto or `chrome://tracing`.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anetrain_ir::Activity;
use serde_json::{Value, json};

use crate::{Device, Error, Result};

/// Enough to show the first step's extra cost and the steady state after it.
const STEPS: usize = 5;
/// How every trace begins.
const START: &[u8] = br#"{"displayTimeUnit":"ms","traceEvents":"#;

/// Collects the first steps that it is given, and keeps its file whole after each.
#[derive(Debug)]
pub(crate) struct Trace {
    path: PathBuf,
    origin: Instant,
    events: Vec<Value>,
    steps: usize,
}

impl Trace {
    /// Writes an empty trace, so that a bad path fails before any work is done.
    pub fn create(path: &Path, device: &Device) -> Result<Self> {
        let mut start = [0; START.len()];
        if path.metadata().is_ok_and(|found| found.is_file() && found.len() > 0)
            && !(File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok()
                && start == *START)
        {
            let path = path.display();
            return Err(Error::options(format!(
                "{path} exists and is not an earlier trace; give another --trace"
            )));
        }
        let label =
            if device.is_simulated() { " (simulated: not the hardware's times)" } else { "" };
        let name = json!({ "name": format!("anetrain on {}{label}", device.kind()) });
        let events = vec![json!({ "ph": "M", "name": "process_name", "pid": 1, "args": name })];
        let trace = Self { path: path.into(), origin: Instant::now(), events, steps: 0 };
        trace.save()?;
        Ok(trace)
    }

    pub fn record(&mut self, step: u64, start: Instant, activity: &[Activity]) -> Result<()> {
        if self.steps == STEPS {
            return Ok(());
        }
        self.steps += 1;
        self.span(&format!("step {step}"), 0, start, start.elapsed());
        for span in activity {
            self.span(span.phase, span.lane, span.start, span.duration);
        }
        self.save()
    }

    fn span(&mut self, name: &str, lane: u8, start: Instant, duration: Duration) {
        let micros = |time: Duration| time.as_nanos() as f64 / 1e3;
        let (ts, dur) = (micros(start - self.origin), micros(duration));
        let event = json!({ "ph": "X", "name": name, "pid": 1, "tid": lane, "ts": ts, "dur": dur });
        self.events.push(event);
    }

    fn save(&self) -> Result<()> {
        let trace = json!({ "displayTimeUnit": "ms", "traceEvents": self.events });
        Ok(anetrain_disk::write(&self.path, trace.to_string())?)
    }
}
