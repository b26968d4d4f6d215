//! The dashboard's curves.

use anetrain_events::History;
use ratatui::buffer::Buffer;
use ratatui::layout::{Alignment, Rect};
use ratatui::style::{Style, Stylize};
use ratatui::symbols::Marker;
use ratatui::text::Line;
use ratatui::widgets::{Axis, Chart, Dataset, GraphType, Widget};

use super::panels::frame;
use crate::metric::{self, Figure, Metric, Point, bounds};
use crate::wording;

/// The training loss as a line, with a dot at each evaluation.
pub fn loss(history: &History, area: Rect, buffer: &mut Buffer) {
    let legend = vec!["Loss  ".into(), "⠒⠒ training".cyan(), "  ".into(), "• held-out".yellow()];
    let inside = frame(legend, area, buffer);
    let training = metric::LOSS.curve(&history.steps, inside.width.into());
    let held_out = metric::held_out_curve(&history.evaluations, inside.width.into());

    let last = last_step(history);
    let steps = [0, last / 2, last].map(|step| step.to_string());
    let [low, high] = bounds(training.iter().chain(&held_out).map(|point| point.1));
    Chart::new(vec![line(&training).cyan(), dots(&held_out)])
        .x_axis(axis([0.0, last as f64], steps))
        .y_axis(axis([low, high], [low, low.midpoint(high), high].map(wording::number)))
        .render(inside, buffer);
}

/// One metric, with only its range for a scale.
pub fn small(metric: &Metric, history: &History, area: Rect, buffer: &mut Buffer) {
    let label = if metric.timed && history.is_simulated() { ", simulated" } else { "" };
    let inside = frame(format!("{}{label}", metric.title), area, buffer);
    let points = metric.curve(&history.steps, inside.width.into());
    let range = bounds(points.iter().map(|point| point.1).chain([0.0]));
    Chart::new(vec![line(&points).magenta()])
        .x_axis(Axis::default().bounds([0.0, last_step(history) as f64]))
        .y_axis(axis(range, range.map(wording::count)))
        .render(inside, buffer);
}

/// A figure of the objective, with a dot at each evaluation.
pub fn figure(figure: &Figure, history: &History, area: Rect, buffer: &mut Buffer) {
    let inside = frame(figure.title, area, buffer);
    let training = figure.curve(&history.steps, inside.width.into());
    let held_out = figure.held_out_curve(&history.evaluations, inside.width.into());
    let range = bounds(training.iter().chain(&held_out).map(|point| point.1).chain([0.0]));
    Chart::new(vec![line(&training).cyan(), dots(&held_out)])
        .x_axis(Axis::default().bounds([0.0, last_step(history) as f64]))
        .y_axis(axis(range, range.map(wording::number)))
        .render(inside, buffer);
}

fn dots(points: &[Point]) -> Dataset<'_> {
    Dataset::default().data(points).marker(Marker::Dot).yellow().bold()
}

/// The axis spans the whole run once it is well under way, and grows by halves until then.
fn last_step(history: &History) -> u64 {
    let step = history.step().max(1);
    let mut last = history.start.as_ref().map_or(step, |start| start.total_steps.max(step));
    while last / 2 >= step.max(10) {
        last /= 2;
    }
    last
}

fn line(points: &[Point]) -> Dataset<'_> {
    Dataset::default().data(points).marker(Marker::Braille).graph_type(GraphType::Line)
}

fn axis<const N: usize>(bounds: [f64; 2], labels: [String; N]) -> Axis<'static> {
    Axis::default()
        .bounds(bounds)
        .labels(labels.map(|label| Line::from(label).dim()))
        .labels_alignment(Alignment::Right)
        .style(Style::new().dim())
}
