//! The geometry of a plot, ready for the template to spell as SVG.

use serde::Serialize;

use crate::metric::{Point, bounds};
use crate::wording;

/// One line on a plot.
pub struct Curve {
    /// The run's place on the page, which gives its colour.
    pub run: usize,
    pub held_out: bool,
    pub points: Vec<Point>,
}

#[derive(Clone, Copy)]
pub enum Kind {
    /// The page's width, over just the range of its values.
    Wide,
    /// A quarter of that, and from zero, so that noise looks as small as it is.
    Small,
}

#[derive(Serialize)]
pub struct Plot {
    title: &'static str,
    caveat: Option<&'static str>,
    size: [f64; 2],
    x: Axis,
    y: Axis,
    lines: Vec<Line>,
}

#[derive(Serialize)]
struct Line {
    run: usize,
    held_out: bool,
    /// SVG's `points`.
    points: String,
    dots: Vec<Dot>,
}

#[derive(Serialize)]
struct Dot {
    at: [f64; 2],
    label: String,
}

impl Plot {
    /// `None` if there is nothing to draw.
    pub fn new(
        title: &'static str,
        caveat: Option<&'static str>,
        kind: Kind,
        mut curves: Vec<Curve>,
    ) -> Option<Self> {
        let (size @ [width, height], floor) = match kind {
            Kind::Wide => ([1040.0, 340.0], None),
            Kind::Small => ([236.0, 160.0], Some(0.0)),
        };
        curves.retain(|curve| !curve.points.is_empty());
        let points = || curves.iter().flat_map(|curve| &curve.points);
        let last = points().map(|point| point.0).reduce(f64::max)?.ceil().max(1.0);
        let x = Axis::new([0.0, last], last.min(width / 90.0), [46.0, width - 14.0]);
        let values = bounds(points().map(|point| point.1).chain(floor));
        let y = Axis::new(padded(values), height / 50.0, [height - 24.0, 6.0]);

        let line = |curve: &Curve| {
            let at = |&(step, value): &Point| [x.place(step), y.place(value)];
            let dot = |point @ &(step, value): &Point| Dot {
                at: at(point),
                label: format!("step {step:.0}: {}", wording::loss(value)),
            };
            // One point alone makes no line.
            let dotted = curve.held_out || curve.points.len() == 1;
            Line {
                run: curve.run,
                held_out: curve.held_out,
                points: curve.points.iter().map(at).map(|[x, y]| format!("{x},{y} ")).collect(),
                dots: curve.points.iter().filter(|_| dotted).map(dot).collect(),
            }
        };
        let lines = curves.iter().map(line).collect();
        Some(Self { title, caveat, size, x, y, lines })
    }
}

fn padded([low, high]: [f64; 2]) -> [f64; 2] {
    let margin = (high - low) * 0.05;
    [low - margin, high + margin]
}

#[derive(Serialize)]
struct Axis {
    #[serde(skip)]
    values: [f64; 2],
    /// Where the lowest and highest values fall.
    pixels: [f64; 2],
    ticks: Vec<(f64, String)>,
}

impl Axis {
    /// Puts about `ticks` ticks on multiples of 1, 2 or 5 times a power of ten.
    fn new(values @ [low, high]: [f64; 2], ticks: f64, pixels: [f64; 2]) -> Self {
        let rough = (high - low) / ticks;
        let power = 10f64.powf(rough.log10().floor());
        let interval = power
            * match rough / power {
                ..1.5 => 1.0,
                ..3.5 => 2.0,
                ..7.5 => 5.0,
                _ => 10.0,
            };
        let mut axis = Self { values, pixels, ticks: Vec::new() };
        for multiple in (low / interval).ceil() as i64..=(high / interval).floor() as i64 {
            let value = multiple as f64 * interval;
            axis.ticks.push((axis.place(value), tick_label(value, interval, high.abs())));
        }
        axis
    }

    /// To a tenth of a pixel.
    fn place(&self, value: f64) -> f64 {
        let ([low, high], [from, to]) = (self.values, self.pixels);
        ((from + (value - low) / (high - low) * (to - from)) * 10.0).round() / 10.0
    }
}

/// As many digits as tell this tick from its neighbours.
fn tick_label(value: f64, interval: f64, largest: f64) -> String {
    let magnitude = |number: f64| (number.log10() + 1e-9).floor();
    let decimals = |unit: f64| (magnitude(unit) - magnitude(interval)).max(0.0) as usize;
    match largest {
        _ if value == 0.0 => "0".into(),
        0.01..1e4 => format!("{value:.*}", decimals(1.0)),
        1e4..1e7 => format!("{:.*}k", decimals(1e3), value / 1e3),
        _ => format!("{value:.*e}", decimals(value.abs())),
    }
}

#[cfg(test)]
mod tests {
    use super::Axis;

    fn labels(values: [f64; 2]) -> Vec<String> {
        Axis::new(values, 4.0, [0.0, 100.0]).ticks.into_iter().map(|tick| tick.1).collect()
    }

    #[test]
    fn ticks_are_round_and_all_different() {
        assert_eq!(labels([2.31, 2.68]), ["2.4", "2.5", "2.6"]);
        assert_eq!(labels([0.0, 1.9e-3]), ["0", "5e-4", "1.0e-3", "1.5e-3"]);
        assert_eq!(labels([11_200.0, 13_100.0]), ["11.5k", "12.0k", "12.5k", "13.0k"]);
    }
}
