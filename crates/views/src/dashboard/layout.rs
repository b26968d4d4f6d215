//! What goes where, at each size of terminal.

use std::time::Duration;

use anetrain_events::History;
use ratatui::buffer::Buffer;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::text::Span;
use ratatui::widgets::{Paragraph, Widget};

use super::{charts, panels};
use crate::figures::RECENT_STEPS;
use crate::metric::{self, Figure};

/// The columns that a figure and its name take. A frame adds four.
const FIGURES_WIDTH: u16 = 26;

/// One picture of a run. Colour only adds to it: shapes and words tell everything apart.
#[derive(Clone, Copy, Debug)]
pub struct Picture<'a> {
    /// The run so far.
    pub history: &'a History,
    /// The time since its last event.
    pub silence: Duration,
    /// What the keys do.
    pub keys: &'a str,
}

impl<'a> Picture<'a> {
    /// The picture as lines of plain text.
    pub fn to_text(self, width: u16, height: u16) -> String {
        let mut buffer = Buffer::empty(Rect::new(0, 0, width, height));
        self.render(buffer.area, &mut buffer);
        let mut text = String::new();
        for y in 0..height {
            let (mut line, mut x) = (String::new(), 0);
            while x < width {
                let symbol = buffer[(x, y)].symbol();
                line += symbol;
                x += Span::raw(symbol).width().max(1) as u16;
            }
            text += line.trim_end();
            text.push('\n');
        }
        text
    }

    fn error(self) -> Option<&'a str> {
        self.history.end.as_ref()?.error.as_deref()
    }

    fn render_panels(self, area: Rect, buffer: &mut Buffer) {
        let history = self.history;
        let [main, small, work, sample] = match area.height {
            ..30 => [Fill(1), Length(0), Length(6), Length(4)],
            30..40 => [Fill(1), Length(7), Length(6), Length(5)],
            40.. => [Fill(1), Length(9), Length(8), Length(8)],
        };
        let [main, small, work, sample] = Layout::vertical([main, small, work, sample]).areas(area);

        let [loss, figures] = Layout::horizontal([Fill(1), Length(FIGURES_WIDTH + 4)]).areas(main);
        charts::loss(history, loss, buffer);
        let inside = panels::frame("Now", figures, buffer);
        Paragraph::new(panels::figures(history, inside.width)).render(inside, buffer);

        // The objective's own figures take the places of the first metrics.
        let mut areas = Layout::horizontal([Fill(1); 3]).areas::<3>(small).into_iter();
        let latest = history.steps.iter().rev().take(RECENT_STEPS);
        let is_shown = |it: &&Figure| latest.clone().any(|step| (it.of)(&step.metrics).is_some());
        for (figure, area) in metric::MAIN_FIGURES.iter().filter(is_shown).zip(&mut areas) {
            charts::figure(figure, history, area, buffer);
        }
        let metrics = [metric::LEARNING_RATE, metric::GRADIENT_NORM, metric::SPEED];
        for (metric, area) in metrics.iter().rev().zip(areas.rev()) {
            charts::small(metric, history, area, buffer);
        }

        if let Some(error) = self.error() {
            return panels::error(error, work.union(sample), buffer);
        }
        let [time, placement] = Layout::horizontal([Fill(1); 2]).areas(work);
        panels::step_time(history, time, buffer);
        panels::placement(history, placement, buffer);
        panels::sample(history, sample, buffer);
    }

    /// The figures, and beside them the loss if there is room.
    fn render_compact(self, area: Rect, buffer: &mut Buffer) {
        let mut figures = area;
        if area.width >= 60 && area.height >= 6 {
            let loss;
            [loss, figures] =
                Layout::horizontal([Fill(1), Length(FIGURES_WIDTH)]).spacing(1).areas(area);
            charts::loss(self.history, loss, buffer);
        }
        let lines = panels::figures(self.history, figures.width.min(FIGURES_WIDTH));
        Paragraph::new(lines).render(figures, buffer);
    }
}

impl Widget for Picture<'_> {
    fn render(self, area: Rect, buffer: &mut Buffer) {
        let footer = Length(u16::from(area.height > 4));
        let [title, gauge, body, footer] =
            Layout::vertical([Length(1), Length(1), Fill(1), footer]).areas(area);
        panels::title(self.history, self.silence, title, buffer);
        panels::gauge(self.history, gauge, buffer);
        if body.width >= 60 && body.height >= 20 {
            self.render_panels(body, buffer);
        } else if let Some(error) = self.error() {
            panels::error(error, body, buffer);
        } else {
            self.render_compact(body, buffer);
        }
        panels::footer(self.history, self.keys, footer, buffer);
    }
}
