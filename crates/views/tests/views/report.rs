use anetrain_events::History;
use anetrain_views::report::{Run, render};
use serde_json::json;

use crate::runs::{self, HOSTILE};

fn run(name: &str, history: History) -> Run {
    Run { name: name.into(), history }
}

#[test]
fn text_adds_no_markup() {
    let markup = |text| render(&[run(text, runs::saying(text))]).matches(['<', '>', '"']).count();
    assert_eq!(markup(HOSTILE), markup("plain"));
}

#[test]
fn a_comparison_marks_only_the_settings_that_differ() {
    let page = render(&[false, true].map(|sim| run("run", runs::history(runs::events(sim)))));
    assert_eq!(page.matches("<tr class=\"differs\">").count(), 1);
    assert!(page.contains("<tr class=\"differs\"><th scope=\"row\">lr</th><td>0.003</td>"));
    assert!(page.contains("<td>12.8k</td><td>12.8k (simulated)</td>"));
}

#[test]
fn a_long_run_makes_a_small_page() {
    let step = |step| {
        json!({
            "event": "step", "step": step, "loss": 1.0 / f64::from(step), "grad_norm": 1,
            "lr": 0.1, "tokens": 9, "ms": 1,
        })
    };
    assert!(render(&[run("long", runs::history((1..=30_000).map(step)))]).len() < 40_000);
}

#[test]
fn any_run_gives_finite_coordinates() {
    for history in runs::extremes() {
        let page = render(&[run("odd", history)]);
        for line in page.lines().filter(|line| line.starts_with("<polyline")) {
            assert!(!line.contains("NaN") && !line.contains("inf"), "{line}");
        }
        assert!(page.ends_with("</html>"));
    }
}

#[test]
fn a_run_on_preferences_gets_its_figures_and_their_plots() {
    let page = render(&[run("aligned", runs::aligning())]);
    for part in ["0.000 → 0.875", "0% → 75%", "Margin", "Ranked rightly"] {
        assert!(page.contains(part), "{part}");
    }
    assert!(!render(&[run("plain", runs::history(runs::events(false)))]).contains("Margin"));
}
