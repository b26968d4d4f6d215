//! Progress on stderr: a bar on a terminal, and plain lines anywhere else.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use anetrain_events::{
    DataSummary, Evaluation, Event, Sample, Scoring, Start, Step, printable, size,
};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

use crate::figures::{Pace, RECENT_STEPS};
use crate::wording::{self, SIMULATED, one_line};

/// Without a terminal, the time from one step's line to the next.
const LINE_INTERVAL: Duration = Duration::from_secs(5);

/// Shows steps, evaluations, samples and notices as they happen. The result is left to the caller,
/// because it belongs on stdout.
#[derive(Debug, Default)]
pub struct Progress {
    bar: Option<ProgressBar>,
    total_steps: u64,
    simulated: bool,
    recent: Vec<Step>,
    last_line: Option<Instant>,
    /// When scoring began, and how many rows were done by then.
    scoring_since: Option<(Instant, u64)>,
    /// The notices that were shown before it.
    told_early: Vec<String>,
}

impl Progress {
    /// Shows nothing until the first event.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes in the next event.
    pub fn show(&mut self, event: &Event) {
        match event {
            Event::Start(start) | Event::Resume(start) => self.begin(start),
            Event::Scoring(scoring) => self.score(scoring),
            Event::Step(step) => self.advance(step),
            Event::Evaluation(evaluation) => self.print(&evaluation_line(evaluation)),
            Event::Sample(Sample { prompt, text, .. }) => {
                self.print(&quoted(&format!("{prompt}{text}")))
            }
            Event::Notice(notice) if self.told_early.contains(&notice.message) => {}
            Event::Notice(notice) => self.print(&format!("note: {}", notice.message)),
            Event::End(_) => self.end(),
            _ => {}
        }
    }

    fn score(&mut self, Scoring { model, done, total, notices, .. }: &Scoring) {
        notices.iter().for_each(|message| self.print(&format!("note: {message}")));
        self.told_early.extend_from_slice(notices);
        let &mut (started, first) = self.scoring_since.get_or_insert((Instant::now(), *done));
        let mut line = format!("scoring the data once with the {model}: {done} of {total} rows");
        if (first + 1..*total).contains(done) {
            let rate = (done - first) as f64 / started.elapsed().as_secs_f64();
            line += &format!("  {} left", wording::duration((total - done) as f64 / rate));
        }
        if self.bar.is_none() {
            self.bar = bar(*total, first, String::new());
        }
        self.update(*done, done == total, line);
    }

    /// Moves the bar, or without one prints the line now and then.
    fn update(&mut self, position: u64, is_last: bool, line: String) {
        if let Some(bar) = &self.bar {
            bar.set_position(position);
            bar.set_message(line);
        } else if is_last || self.last_line.is_none_or(|last| last.elapsed() >= LINE_INTERVAL) {
            self.last_line = Some(Instant::now());
            self.print(&line);
        }
    }

    fn begin(&mut self, start: &Start) {
        (self.bar, self.last_line) = (None, None);
        (self.total_steps, self.simulated) = (start.total_steps, start.simulated);
        self.print(&start_line(start));
        if let Some(data) = &start.data {
            self.print(&data_lines(data, start));
        }
        let message = format!("step {}/{}", start.step, start.total_steps);
        self.bar = bar(start.total_steps, start.step, message);
    }

    fn advance(&mut self, step: &Step) {
        if let Some(error) = step.self_check_error {
            let percent = 100.0 * error;
            self.print(&format!("self-check: sampled layers are within {percent:.2}% of the CPU"));
        }
        if self.recent.len() == RECENT_STEPS {
            self.recent.remove(0);
        }
        self.recent.push(step.clone());
        self.update(step.step, step.step == self.total_steps, self.step_line(step));
    }

    /// The bar leaves nothing behind, so its speed gets a line, with what else the steps cost.
    fn end(&mut self) {
        self.bar = None;
        let (Some(pace), Some(step)) = (Pace::of(&self.recent), self.recent.last()) else { return };
        let mut memory = step.memory_bytes.map_or("unavailable".into(), size);
        memory.extend(
            step.neural_memory_bytes.map(|bytes| format!(" ({} on the engine)", size(bytes))),
        );
        let power = wording::power(step.power);
        self.print(&format!("{}  peak memory {memory}  power {power}", self.speed(pace)));
    }

    fn speed(&self, pace: Pace) -> String {
        let label = if self.simulated { " (simulated)" } else { "" };
        let all = wording::count(pace.tokens_per_s);
        match pace.trained_if_fewer() {
            Some(rate) => format!("{all} tokens/s, {} trained{label}", wording::count(rate)),
            None => format!("{all} tokens/s{label}"),
        }
    }

    fn step_line(&self, step: &Step) -> String {
        let loss = wording::loss(step.loss) + &wording::main_figures(&step.metrics);
        let mut line = format!("step {}/{}  loss {loss}", step.step, self.total_steps);
        if let Some(pace) = Pace::of(&self.recent) {
            let left = wording::duration(pace.seconds_left(step.step, self.total_steps));
            line += &format!("  {}  {left} left", self.speed(pace));
        }
        line
    }

    fn print(&self, lines: &str) {
        // With stderr gone there is nowhere left to report to, and the run must go on.
        let print = || _ = writeln!(io::stderr().lock(), "{}", printable(lines));
        match &self.bar {
            Some(bar) => bar.suspend(print),
            None => print(),
        }
    }
}

/// `None` unless stderr is a terminal.
fn bar(length: u64, position: u64, message: String) -> Option<ProgressBar> {
    let target = Some(ProgressDrawTarget::stderr_with_hz(10)).filter(|it| !it.is_hidden())?;
    let style = ProgressStyle::with_template("{wide_bar:.cyan/dim} {msg}")
        .expect("the template is valid")
        .progress_chars("━╸─");
    let bar = ProgressBar::with_draw_target(Some(length), target).with_style(style);
    Some(bar.with_position(position).with_message(message)).inspect(ProgressBar::tick)
}

fn start_line(start: &Start) -> String {
    let what = format!("{} ({})", one_line(&start.model), wording::parameters(start));
    let (device, total) = (wording::device(start), start.total_steps);
    let label = if start.simulated { format!(" ({SIMULATED})") } else { String::new() };
    match start.step {
        0 => format!("training {what} to step {total} on {device}{label}"),
        step => format!("resuming {what} after step {step} of {total} on {device}{label}"),
    }
}

fn data_lines(data: &DataSummary, start: &Start) -> String {
    let DataSummary { layout, unit, train, held_out, .. } = data;
    let template = one_line(data.template.as_deref().unwrap_or("none"));
    let setting = |name| start.settings.get(name).map(|value| format!("  {name} {value}"));
    let settings: String =
        ["epochs", "batch", "seq", "lr", "beta"].into_iter().filter_map(setting).collect();
    let mut lines = format!(
        "layout: {layout}  chat template: {template}\n\
         {unit}: {train} to train, {held_out} held out{settings}"
    );
    if let Some(example) = &data.example {
        lines += &format!("\nin this example, the part in ⟦brackets⟧ trains:\n{}", quoted(example));
    }
    lines
}

fn evaluation_line(evaluation: &Evaluation) -> String {
    let best = if evaluation.best && evaluation.step > 0 { " (best so far)" } else { "" };
    let (loss, figures) =
        (wording::loss(evaluation.loss), wording::main_figures(&evaluation.metrics));
    format!("step {}  held-out loss {loss}{figures}{best}", evaluation.step)
}

/// A margin sets the words of the data and the model apart from ours.
fn quoted(text: &str) -> String {
    format!("  │ {text}").trim_end().replace('\n', "\n  │ ")
}
