//! Numbers and states as every view spells them.

use anetrain_events::{History, Metrics, Outcome, Power, Start, printable};

use crate::metric::{Figure, MAIN_FIGURES};

/// Stands beside the times of a simulated device.
pub const SIMULATED: &str = "simulated: times are not the hardware's";

/// `finished`, `interrupted`, `failed`, or `unfinished` for a run that is live or was killed.
pub fn state(history: &History) -> &'static str {
    match history.end.as_ref().map(|end| end.outcome) {
        None => "unfinished",
        Some(Outcome::Finished) => "finished",
        Some(Outcome::Interrupted) => "interrupted",
        Some(Outcome::Failed) => "failed",
        Some(_) => "ended",
    }
}

/// Such as `1.2M parameters` or `2.4M of 137M parameters`.
pub fn parameters(start: &Start) -> String {
    let (all, trained) = (count(start.parameters as f64), count(start.trained_parameters as f64));
    if (1..start.parameters).contains(&start.trained_parameters) {
        format!("{trained} of {all} parameters")
    } else {
        format!("{all} parameters")
    }
}

/// Such as `cpu` or `ane × 4 ranks`.
pub fn device(start: &Start) -> String {
    let name = one_line(&start.device);
    if start.ranks > 1 { format!("{name} × {} ranks", start.ranks) } else { name }
}

/// Anybody's text, safe for a terminal and on one line.
pub fn one_line(text: &str) -> String {
    printable(text).replace('\n', "\\n").replace('\t', " ")
}

/// A loss, to four decimals unless it has run away.
pub fn loss(value: f64) -> String {
    if value.abs() < 1e3 { format!("{value:.4}") } else { number(value) }
}

/// Such as `  margin 0.310  accuracy 75%`, to follow a loss. It is empty for next-token loss.
pub fn main_figures(metrics: &Metrics) -> String {
    let text = |figure: &Figure| Some(format!("  {} {}", figure.name, figure.text(metrics)?));
    MAIN_FIGURES.iter().filter_map(text).collect()
}

/// About three significant digits.
pub fn number(value: f64) -> String {
    match value.abs() {
        0.0 => "0".into(),
        0.01..1.0 => format!("{value:.3}"),
        1.0..10.0 => format!("{value:.2}"),
        10.0..100.0 => format!("{value:.1}"),
        100.0..1e6 => format!("{value:.0}"),
        _ => format!("{value:.2e}"),
    }
}

/// Such as `950`, `12.3k` or `135M`.
pub fn count(value: f64) -> String {
    match value {
        1e4..1e6 => format!("{}k", number(value / 1e3)),
        1e6..1e9 => format!("{}M", number(value / 1e6)),
        1e9..1e12 => format!("{}B", number(value / 1e9)),
        10.0..1e4 => format!("{value:.0}"),
        _ => number(value),
    }
}

/// Such as `ANE 2.1 W, CPU 5.0 W, GPU unavailable, 0.012 J a token`, or `unavailable`.
pub fn power(power: Option<Power>) -> String {
    let Some(power) = power else { return "unavailable".into() };
    let [ane, cpu, gpu] = [power.ane_watts, power.cpu_watts, power.gpu_watts]
        .map(|watts| watts.map_or("unavailable".into(), |watts| format!("{watts:.1} W")));
    let energy = power.joules_per_token.map(|joules| format!(", {} J a token", number(joules)));
    format!("ANE {ane}, CPU {cpu}, GPU {gpu}{}", energy.unwrap_or_default())
}

/// The time of a step or a phase.
pub fn milliseconds(ms: f64) -> String {
    if ms < 1e3 { format!("{} ms", number(ms)) } else { format!("{} s", number(ms / 1e3)) }
}

/// A long time, in its two largest units.
pub fn duration(seconds: f64) -> String {
    match seconds.round() as u64 {
        s @ ..60 => format!("{s}s"),
        s @ ..3600 => format!("{}m {:02}s", s / 60, s % 60),
        s @ ..86_400 => format!("{}h {:02}m", s / 3600, s / 60 % 60),
        s => format!("{}d {:02}h", s / 86_400, s / 3600 % 24),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_are_short_at_every_size() {
        let numbers = [0.0, 3e-4, 0.25, 1.5, 65_536.0, 3e9, f64::NAN].map(number);
        assert_eq!(numbers, ["0", "3.00e-4", "0.250", "1.50", "65536", "3.00e9", "NaN"]);
        assert_eq!([950.0, 12_345.0, 134_515_008.0].map(count), ["950", "12.3k", "135M"]);
        let times = [59.4, 59.6, 3725.0, 90_000.0].map(duration);
        assert_eq!(times, ["59s", "1m 00s", "1h 02m", "1d 01h"]);
    }

    #[test]
    fn a_missing_counter_is_named_and_a_small_energy_keeps_its_digits() {
        let mut reading = Power::default();
        (reading.ane_watts, reading.cpu_watts) = (Some(2.0), Some(1.25));
        reading.joules_per_token = Some(3.25e-5);
        let expected = "ANE 2.0 W, CPU 1.2 W, GPU unavailable, 3.25e-5 J a token";
        assert_eq!([power(Some(reading)), power(None)], [expected, "unavailable"]);
    }
}
