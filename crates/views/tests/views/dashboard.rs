use std::time::Duration;

use anetrain_events::History;
use anetrain_views::dashboard::Picture;
use insta::assert_snapshot;
use serde_json::json;

use crate::runs::{self, HOSTILE};

fn picture(history: &History) -> Picture<'_> {
    Picture { history, silence: Duration::ZERO, keys: "q quits" }
}

#[test]
fn everything_fits_in_80_by_24() {
    assert_snapshot!(picture(&runs::history(runs::events(false))).to_text(80, 24));
}

#[test]
fn a_large_terminal_gets_more_curves_and_a_simulator_is_labelled() {
    assert_snapshot!(picture(&runs::history(runs::events(true))).to_text(100, 34));
}

#[test]
fn a_small_terminal_keeps_the_figures() {
    let history = runs::history(runs::events(false));
    let sizes = [(70, 12), (30, 8), (12, 2)];
    assert_snapshot!(sizes.map(|(x, y)| picture(&history).to_text(x, y)).join("\n"));
}

#[test]
fn power_without_counters_is_unavailable() {
    let text = picture(&runs::saying("text")).to_text(80, 24);
    assert!(text.lines().any(|line| line.contains("power") && line.contains("unavailable")));
}

#[test]
fn a_run_that_was_killed_is_not_called_live() {
    let history = runs::history(runs::events(false));
    let silent = Picture { silence: Duration::from_secs(300), ..picture(&history) };
    assert!(silent.to_text(80, 24).lines().next().unwrap().ends_with("silent for 5m 00s"));
}

#[test]
fn the_percentage_of_a_hundred_steps_is_the_step() {
    for step in 0..=100 {
        let history = runs::history([json!({"event": "resume", "step": step, "total_steps": 100})]);
        let text = picture(&history).to_text(80, 2);
        assert!(text.ends_with(&format!(" {step}%\n")), "{text}");
    }
}

#[test]
fn a_long_error_is_shown_to_its_end_beside_the_keys() {
    let error = format!("{} so use the remedy", "a cause, ".repeat(20));
    let end = json!({"event": "end", "outcome": "failed", "error": error});
    let history = runs::history(runs::events(false).into_iter().chain([end]));
    for (width, height) in [(80, 24), (50, 12)] {
        let text = picture(&history).to_text(width, height);
        assert!(text.contains("remedy") && text.contains("q quits"), "{text}");
    }
}

#[test]
fn control_characters_are_shown_and_never_sent() {
    let failed = runs::saying(HOSTILE);
    let live = History { end: None, ..failed.clone() };
    for history in [failed, live] {
        let text = picture(&history).to_text(200, 50);
        assert!(!text.contains(|c: char| c.is_control() && c != '\n' || c == '\u{202e}'));
        assert!(text.contains(r"\u{1b}[2J\r"));
    }
}

#[test]
fn any_run_can_be_drawn_at_any_size() {
    let wide = runs::saying(&"日本\u{301}語".repeat(99));
    let ordinary = [runs::history(runs::events(true)), History { end: None, ..wide.clone() }, wide];
    for history in runs::extremes().iter().chain(&ordinary) {
        for width in [0, 1, 2, 9, 59, 60, 81] {
            for height in [0, 1, 3, 5, 9, 22, 23, 33, 43] {
                let text = picture(history).to_text(width, height);
                assert_eq!(text.lines().count(), usize::from(height));
            }
        }
    }
}

#[test]
fn a_run_on_preferences_shows_its_margin_and_accuracy() {
    let text = picture(&runs::aligning()).to_text(100, 34);
    assert!(
        ["0.875", "75%", "╭ Margin", "╭ Ranked rightly"].iter().all(|part| text.contains(part)),
        "{text}"
    );
}
