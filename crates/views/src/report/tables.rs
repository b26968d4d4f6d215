//! The report's tables, which have a column for each run.

use anetrain_events::{History, size};
use serde::Serialize;
use serde_json::Value;

use super::Run;
use crate::figures::{self, Pace};
use crate::metric::{Figure, MAIN_FIGURES};
use crate::wording::{self, one_line};

#[derive(Serialize)]
pub struct Row {
    name: String,
    cells: Vec<String>,
    differs: bool,
}

impl Row {
    /// `None` if no run has a value.
    fn of(name: &str, runs: &[Run], cell: impl Fn(&Run) -> Option<String>) -> Option<Self> {
        let cells: Vec<_> = runs.iter().map(cell).collect();
        cells.iter().any(Option::is_some).then(|| Self {
            name: one_line(name),
            differs: cells.iter().any(|cell| *cell != cells[0]),
            cells: cells.iter().map(|cell| one_line(cell.as_deref().unwrap_or("–"))).collect(),
        })
    }
}

/// What each run was, and what came of it.
pub fn results(runs: &[Run]) -> Vec<Row> {
    let row =
        |name, cell: fn(&History) -> Option<String>| Row::of(name, runs, |run| cell(&run.history));
    let timed = |name, cell: fn(&History) -> Option<String>| {
        let label = |run: &Run| if run.history.is_simulated() { " (simulated)" } else { "" };
        Row::of(name, runs, |run| Some(cell(&run.history)? + label(run)))
    };
    let rows = [
        row("Model", |run| Some(run.start.as_ref()?.model.clone())),
        row("Trained", |run| run.start.as_ref().map(wording::parameters)),
        row("Device", |run| run.start.as_ref().map(wording::device)),
        row("State", |run| {
            let total = run.start.as_ref().map(|start| format!(" of {}", start.total_steps));
            let (state, step) = (wording::state(run), run.step());
            Some(format!("{state}, at step {step}{}", total.unwrap_or_default()))
        }),
        row("Resumed after step", |run| {
            run.resumes.iter().map(u64::to_string).reduce(|list, step| list + ", " + &step)
        }),
        row("Training loss", |run| {
            Some(first_to_last(run.steps.first()?.loss, run.steps.last()?.loss))
        }),
        row("Held-out loss", |run| {
            Some(first_to_last(run.evaluations.first()?.loss, run.evaluations.last()?.loss))
        }),
        row("Best held-out loss", |run| {
            run.best().map(|best| format!("{} at step {}", wording::loss(best.loss), best.step))
        }),
        row("Held-out margin", |run| held_out(run, &MAIN_FIGURES[0])),
        row("Held-out, ranked rightly", |run| held_out(run, &MAIN_FIGURES[1])),
        row("Held-out agreement", |run| held_out(run, &MAIN_FIGURES[2])),
        row("Tokens", |run| Some(wording::count(figures::tokens(&run.steps)))),
        timed("Tokens/s", |run| Some(wording::count(Pace::of(&run.steps)?.tokens_per_s))),
        timed("Trained tokens/s", |run| {
            Pace::of(&run.steps)?.trained_if_fewer().map(wording::count)
        }),
        timed("Time in steps", |run| {
            Some(wording::duration(run.steps.iter().map(|step| step.ms / 1e3).sum()))
        }),
        row("Peak memory", |run| {
            run.steps.iter().filter_map(|step| step.memory_bytes).max().map(size)
        }),
        row("Joules a token", |run| {
            let joules: Vec<_> =
                run.steps.iter().filter_map(|step| step.power?.joules_per_token).collect();
            Some(match joules.len() {
                0 => "unavailable".into(),
                count => wording::number(joules.iter().sum::<f64>() / count as f64),
            })
        }),
    ];
    rows.into_iter().flatten().collect()
}

fn held_out(run: &History, figure: &Figure) -> Option<String> {
    let [first, last] = [run.evaluations.first()?, run.evaluations.last()?];
    Some(format!("{} → {}", figure.text(&first.metrics)?, figure.text(&last.metrics)?))
}

fn first_to_last(first: f64, last: f64) -> String {
    format!("{} → {}", wording::loss(first), wording::loss(last))
}

/// Every setting that any run has, in the order of first appearance.
pub fn settings(runs: &[Run]) -> Vec<Row> {
    let starts = runs.iter().filter_map(|run| run.history.start.as_ref());
    let names: serde_json::Map<_, _> = starts.flat_map(|start| start.settings.clone()).collect();
    let cell = |run: &Run, name: &str| match run.history.start.as_ref()?.settings.get(name)? {
        Value::Null => None,
        Value::String(text) => Some(text.clone()),
        value => Some(value.to_string()),
    };
    names.keys().filter_map(|name| Row::of(name, runs, |run| cell(run, name))).collect()
}

/// For a terminal: the results, and the settings in which the runs differ.
pub fn table(runs: &[Run]) -> String {
    let names = Row::of("", runs, |run| Some(run.name.clone()));
    let differing = settings(runs).into_iter().filter(|row| row.differs);
    let rows = names.into_iter().chain(results(runs)).chain(differing);
    let rows: Vec<Vec<String>> = rows.map(|row| [vec![row.name], row.cells].concat()).collect();
    let width = |cell: &String| ratatui::text::Span::raw(cell).width();
    let widest = |column: usize| rows.iter().map(|row| width(&row[column])).max().unwrap_or(0);
    let widths: Vec<usize> = (0..=runs.len()).map(widest).collect();
    let line = |row: &Vec<String>| {
        let padded = row
            .iter()
            .zip(&widths)
            .map(|(cell, most)| format!("{cell}{}", " ".repeat(most + 2 - width(cell))));
        format!("{}\n", padded.collect::<String>().trim_end())
    };
    rows.iter().map(line).collect()
}
