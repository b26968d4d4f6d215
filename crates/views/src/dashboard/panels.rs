//! The dashboard's words and bars. All text from events passes through `printable` here.

use std::time::Duration;

use anetrain_events::{History, Outcome, Power, printable, size};
use ratatui::buffer::Buffer;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Block, BorderType, Padding, Paragraph, Widget, Wrap};

use crate::figures::{self, Pace, recent};
use crate::metric::{Figure, MAIN_FIGURES};
use crate::wording::{self, SIMULATED, one_line};

/// Draws a titled box, and returns the room inside it.
pub fn frame<'a>(title: impl Into<Line<'a>>, area: Rect, buffer: &mut Buffer) -> Rect {
    let mut title = title.into();
    title.spans.insert(0, " ".into());
    title.spans.push(" ".into());
    let block = Block::bordered()
        .border_type(BorderType::Rounded)
        .border_style(Style::new().dim())
        .title(title.not_dim().bold())
        .padding(Padding::horizontal(1));
    let inside = block.inner(area);
    block.render(area, buffer);
    inside
}

/// The model and device, and whether the run is live.
pub fn title(history: &History, silence: Duration, area: Rect, buffer: &mut Buffer) {
    let mut left = Line::default();
    if let Some(start) = &history.start {
        // The end of a long path says more than its beginning.
        let model = last_characters(&one_line(&start.model), usize::from(area.width / 2));
        left.push_span(model.bold());
        left.push_span(format!(" on {}", wording::device(start)));
        if start.simulated {
            left.push_span(format!(" · {SIMULATED}").yellow());
        }
        left.push_span(format!(" · {}", wording::parameters(start)).dim());
    }
    side_by_side(left, status(history, silence).bold(), area, buffer);
}

fn status(history: &History, silence: Duration) -> Span<'static> {
    let step_ms = Pace::of(recent(&history.steps)).map_or(0.0, |pace| pace.step_ms);
    let seconds = silence.as_secs_f64();
    match history.end.as_ref().map(|end| end.outcome) {
        // A run that was killed leaves no last event. An evaluation takes a few steps' time.
        None if seconds > 60.0 + step_ms / 100.0 => {
            format!("silent for {}", wording::duration(seconds)).yellow()
        }
        None if history.steps.is_empty() => "starting".cyan(),
        None => "training".cyan(),
        Some(Outcome::Finished) => wording::state(history).green(),
        Some(Outcome::Failed) => wording::state(history).red(),
        Some(_) => wording::state(history).yellow(),
    }
}

/// The step, a bar and the time left.
pub fn gauge(history: &History, area: Rect, buffer: &mut Buffer) {
    let Some(start) = &history.start else { return };
    let (step, total) = (history.step(), start.total_steps);
    let whole = total.max(step).max(1);
    let time = match (&history.end, Pace::of(recent(&history.steps))) {
        (Some(end), _) => format!(" · ran {}", wording::duration(end.seconds)),
        (None, Some(pace)) => {
            format!(" · {} left", wording::duration(pace.seconds_left(step, total)))
        }
        (None, None) => String::new(),
    };
    let left = format!("step {step}/{total} ");
    let right = format!(" {}%{time}", u128::from(step) * 100 / u128::from(whole));
    let room = usize::from(area.width).saturating_sub(left.len() + right.chars().count());
    let [filled, empty] = bar(step as f64 / whole as f64, room);
    Line::from(vec![left.into(), filled.cyan(), empty, right.into()]).render(area, buffer);
}

/// The latest value of everything, a line each.
pub fn figures(history: &History, width: u16) -> Vec<Line<'static>> {
    let step = history.steps.last();
    let power = recent(&history.steps).iter().rev().find_map(|step| step.power);
    let speed = if history.is_simulated() { "simulated tok/s" } else { "tokens/s" };
    let pace = Pace::of(recent(&history.steps));
    let row = |name: &str, value: Option<String>, absent: &'static str| {
        let value = value.map_or(absent.dim(), Span::from);
        let gap = usize::from(width).saturating_sub(name.chars().count() + value.width()).max(1);
        Line::from(vec![name.to_owned().dim(), " ".repeat(gap).into(), value])
    };
    let held_out = history.evaluations.last().map(|evaluation| wording::loss(evaluation.loss));
    let mut rows = vec![
        row("loss", step.map(|step| wording::loss(step.loss)), "–").cyan(),
        row("held-out loss", held_out, "–").yellow(),
        row(speed, pace.map(|pace| wording::count(pace.tokens_per_s)), "–"),
        row("learning rate", step.map(|step| wording::number(step.lr)), "–"),
        row("gradient norm", step.map(|step| wording::number(step.grad_norm)), "–"),
        row("loss scale", step.and_then(|step| step.loss_scale).map(wording::number), "none"),
        row("peak memory", step.and_then(|step| step.memory_bytes).map(size), "–"),
    ];
    if let Some(trained) = pace.and_then(Pace::trained_if_fewer) {
        rows.insert(3, row("of which trained", Some(wording::count(trained)), "–"));
    }
    // Few pairs fit a step, so one step's figures are noisy beside the held-out ones.
    let latest = history.evaluations.last().map(|evaluation| evaluation.metrics);
    let (place, latest) = match latest {
        Some(held_out) => ("held-out ", held_out),
        None => ("", step.map(|step| step.metrics).unwrap_or_default()),
    };
    let figure =
        |it: &Figure| Some(row(&format!("{place}{}", it.name), Some(it.text(&latest)?), ""));
    rows.splice(2..2, MAIN_FIGURES.iter().filter_map(figure));
    match power.filter(|power| *power != Power::default()) {
        None => rows.push(row("power", None, "unavailable")),
        Some(power) => {
            let watts = [power.ane_watts, power.cpu_watts, power.gpu_watts]
                .map(|watts| watts.map_or("n/a".into(), |watts| format!("{watts:.1}")));
            rows.push(row("ANE/CPU/GPU W", Some(watts.join("/")), ""));
            rows.push(row("J/token", power.joules_per_token.map(wording::number), "unavailable"));
        }
    }
    let saved = history.checkpoint.as_ref().map(|checkpoint| format!("step {}", checkpoint.step));
    rows.extend([
        row("best held-out", history.best().map(|best| wording::loss(best.loss)), "–"),
        row("saved", saved, "not yet"),
    ]);
    rows
}

/// Where a step's time goes.
pub fn step_time(history: &History, area: Rect, buffer: &mut Buffer) {
    let steps = recent(&history.steps);
    let what = if history.is_simulated() { "A simulated step" } else { "A step" };
    let time = Pace::of(steps).map(|pace| format!(": {}", wording::milliseconds(pace.step_ms)));
    let inside = frame(format!("{what}{}", time.unwrap_or_default()), area, buffer);
    let phases = figures::phases(steps, inside.height.into());
    let names = phases.iter().map(|phase| phase.name.len()).max().unwrap_or(0).min(18);
    let line = |phase: &figures::Phase<'_>| {
        let [filled, empty] = bar(phase.share, usize::from(inside.width).saturating_sub(names + 6));
        let name = format!("{:names$.names$} ", one_line(phase.name));
        let share = format!(" {:3.0}%", phase.share * 100.0);
        Line::from(vec![name.into(), filled.green(), empty, share.into()])
    };
    Paragraph::new(phases.iter().map(line).collect::<Vec<_>>()).render(inside, buffer);
}

/// What runs on which unit, with each unit's share of the arithmetic.
pub fn placement(history: &History, area: Rect, buffer: &mut Buffer) {
    let mut room = frame("What runs where, by FLOPs", area, buffer);
    let units = figures::units(&history.placement);
    for (index, unit) in units.iter().enumerate() {
        // The busiest unit gets the rows that do not divide evenly.
        let height = usize::from(room.height).div_ceil(units.len() - index) as u16;
        let [row, rest] = Layout::vertical([Length(height), Fill(1)]).areas(room);
        let [head, parts] = Layout::horizontal([Length(9), Fill(1)]).areas(row);
        let name = if unit.name == "ane" && history.is_simulated() { "sim" } else { unit.name };
        format!("{:3.3} {:3.0}%", one_line(name), unit.share * 100.0).bold().render(head, buffer);
        Paragraph::new(list(&unit.parts, parts)).render(parts, buffer);
        room = rest;
    }
}

/// As many names as fit, and the count of the rest.
fn list(names: &[&str], area: Rect) -> Vec<Line<'static>> {
    let mut lines = vec![Line::default()];
    for (index, name) in names.iter().enumerate() {
        let rest = names.len() - index - 1;
        let name = Span::from(one_line(name) + if rest > 0 { ", " } else { "" });
        let on_last_line = lines.len() >= area.height.into();
        let reserved = if on_last_line && rest > 0 { 3 } else { 0 };
        let last = lines.len() - 1;
        let line = &mut lines[last];
        if line.width() == 0 || line.width() + name.width() + reserved <= area.width.into() {
            line.push_span(name);
        } else if on_last_line {
            line.push_span(format!("+{}", rest + 1).dim());
            break;
        } else {
            lines.push(name.into());
        }
    }
    lines
}

/// The latest generated text, after the end of its prompt.
pub fn sample(history: &History, area: Rect, buffer: &mut Buffer) {
    let Some(sample) = history.samples.last() else {
        let inside = frame("Sample", area, buffer);
        let hint = match history.end {
            None => "none yet: each evaluation brings one",
            Some(_) => "none: samples need held-out data and a tokenizer",
        };
        return hint.dim().render(inside, buffer);
    };
    let inside = frame(format!("Sample at step {}", sample.step), area, buffer);
    // Rows are too few to spend on line breaks.
    let flow = |text: &str| printable(text).replace('\n', " ↵ ").replace('\t', " ");
    let prompt = last_characters(&flow(&sample.prompt), inside.area() as usize / 3);
    Paragraph::new(Line::from(vec![prompt.dim(), flow(&sample.text).into()]))
        .wrap(Wrap { trim: false })
        .render(inside, buffer);
}

/// Why the run failed. It is wrapped, because the remedy comes last.
pub fn error(message: &str, area: Rect, buffer: &mut Buffer) {
    let inside = frame("Error".red(), area, buffer);
    Paragraph::new(one_line(message)).wrap(Wrap { trim: false }).render(inside, buffer);
}

/// The keys, beside the latest notice.
pub fn footer(history: &History, keys: &str, area: Rect, buffer: &mut Buffer) {
    let notice = history.notices.last().map(|notice| one_line(&notice.message));
    side_by_side(notice.unwrap_or_default().into(), keys.dim(), area, buffer);
}

/// Where the two do not both fit, `left` is cut and ends in an ellipsis.
fn side_by_side(left: Line<'_>, right: Span<'_>, area: Rect, buffer: &mut Buffer) {
    let widths = [Fill(1), Length(right.width() as u16)];
    let [left_area, right_area] = Layout::horizontal(widths).spacing(1).areas(area);
    let cut = Length(u16::from(left.width() > left_area.width.into()));
    let [left_area, ellipsis] = Layout::horizontal([Fill(1), cut]).areas(left_area);
    left.render(left_area, buffer);
    "…".dim().render(ellipsis, buffer);
    right.render(right_area, buffer);
}

fn bar(share: f64, width: usize) -> [Span<'static>; 2] {
    let filled = ((share * width as f64).round() as usize).min(width);
    ["━".repeat(filled).into(), "─".repeat(width - filled).dim()]
}

fn last_characters(text: &str, limit: usize) -> String {
    match text.chars().count().saturating_sub(limit) {
        0 => text.into(),
        cut => ['…'].into_iter().chain(text.chars().skip(cut + 1)).collect(),
    }
}
