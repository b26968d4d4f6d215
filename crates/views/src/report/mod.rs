//! One HTML page about one or more runs. It holds no script and loads nothing.
//!
//! The template escapes every value, so names and samples stay text.

mod plot;
mod tables;

use anetrain_events::{History, printable};
use minijinja::Environment;
use minijinja::value::Serde;
use serde::Serialize;

use crate::figures::{self, Phase, Unit};
use crate::metric::{self, Figure, Metric, Point};
use crate::wording::{self, SIMULATED, one_line};
use plot::{Curve, Kind, Plot};
use tables::Row;
pub use tables::table;

/// More points than this would not show on a plot, and only make the page large.
const MAX_POINTS: usize = 500;

/// The most samples of one run on the page. They are spread over the run and include its last.
const MAX_SAMPLES: usize = 20;

const MAX_PHASES: usize = 12;

/// A run to report on.
#[derive(Debug)]
pub struct Run {
    /// What the page calls it.
    pub name: String,
    /// What it did.
    pub history: History,
}

impl Run {
    /// Its main figures, for a program to read.
    pub fn summary(&self) -> serde_json::Value {
        let history = &self.history;
        serde_json::json!({
            "run": self.name,
            "state": wording::state(history),
            "step": history.step(),
            "loss": history.steps.last().map(|step| step.loss),
            "val_loss": history.evaluations.last().map(|evaluation| evaluation.loss),
            "best_val_loss": history.best().map(|best| best.loss),
            "best_step": history.best().map(|best| best.step),
        })
    }
}

/// The whole page.
pub fn render(runs: &[Run]) -> String {
    let page = Page {
        version: env!("CARGO_PKG_VERSION"),
        runs: runs.iter().map(Section::of).collect(),
        results: tables::results(runs),
        settings: tables::settings(runs),
        loss: loss_plot(runs),
        plots: (metric::FIGURES.iter().filter_map(|figure| figure_plot(figure, runs)))
            .chain(metric::OTHERS.iter().filter_map(|metric| small_plot(metric, runs)))
            .collect(),
    };
    // The name's ending turns escaping on.
    Environment::new()
        .render_named_str("page.html", include_str!("page.html"), Serde(&page))
        .expect("the template fits the page's fields")
}

#[derive(Serialize)]
struct Page {
    version: &'static str,
    runs: Vec<Section>,
    results: Vec<Row>,
    settings: Vec<Row>,
    loss: Option<Plot>,
    plots: Vec<Plot>,
}

/// What the page says of one run alone.
#[derive(Serialize)]
struct Section {
    name: String,
    simulated: Option<&'static str>,
    error: Option<String>,
    notices: Vec<String>,
    phases: Vec<Share>,
    units: Vec<Share>,
    /// The latest first.
    samples: Vec<Sample>,
}

#[derive(Serialize)]
struct Share {
    name: String,
    percent: String,
    /// A phase's.
    time: Option<String>,
    /// A unit's.
    parts: Option<String>,
}

impl Share {
    fn new(name: &str, share: f64) -> Self {
        let percent = format!("{:.1}", share * 100.0);
        Self { name: one_line(name), percent, time: None, parts: None }
    }
}

#[derive(Serialize)]
struct Sample {
    step: u64,
    prompt: String,
    text: String,
}

impl Section {
    fn of(run: &Run) -> Self {
        let history = &run.history;
        let text = |text: &String| printable(text).into_owned();
        let phase = |phase: Phase<'_>| Share {
            time: Some(wording::milliseconds(phase.ms)),
            ..Share::new(phase.name, phase.share)
        };
        let unit = |unit: Unit<'_>| Share {
            parts: Some(one_line(&unit.parts.join(", "))),
            ..Share::new(unit.name, unit.share)
        };
        let stride = history.samples.len().div_ceil(MAX_SAMPLES).max(1);
        Self {
            name: one_line(&run.name),
            simulated: history.is_simulated().then_some(SIMULATED),
            error: history.end.as_ref().and_then(|end| end.error.as_ref()).map(text),
            notices: history.notices.iter().map(|notice| text(&notice.message)).collect(),
            phases: figures::phases(&history.steps, MAX_PHASES).into_iter().map(phase).collect(),
            units: figures::units(&history.placement).into_iter().map(unit).collect(),
            samples: (history.samples.iter().rev().step_by(stride))
                .map(|it| Sample { step: it.step, prompt: text(&it.prompt), text: text(&it.text) })
                .collect(),
        }
    }
}

/// One curve for each run.
fn curves(runs: &[Run], held_out: bool, of: impl Fn(&History) -> Vec<Point>) -> Vec<Curve> {
    let points = runs.iter().map(|run| of(&run.history));
    points.enumerate().map(|(run, points)| Curve { run, held_out, points }).collect()
}

fn loss_plot(runs: &[Run]) -> Option<Plot> {
    let mut all = curves(runs, false, |run| metric::LOSS.curve(&run.steps, MAX_POINTS));
    all.extend(curves(runs, true, |run| metric::held_out_curve(&run.evaluations, MAX_POINTS)));
    Plot::new(metric::LOSS.title, None, Kind::Wide, all)
}

fn figure_plot(figure: &Figure, runs: &[Run]) -> Option<Plot> {
    let mut all = curves(runs, false, |run| figure.curve(&run.steps, MAX_POINTS / 2));
    all.extend(curves(runs, true, |run| figure.held_out_curve(&run.evaluations, MAX_POINTS / 2)));
    Plot::new(figure.title, None, Kind::Small, all)
}

fn small_plot(metric: &Metric, runs: &[Run]) -> Option<Plot> {
    let curves = curves(runs, false, |run| metric.curve(&run.steps, MAX_POINTS / 2));
    let caveat = (metric.timed && runs.iter().any(|run| run.history.is_simulated()))
        .then_some("a simulated run's figures are not the hardware's");
    Plot::new(metric.title, caveat, Kind::Small, curves)
}
