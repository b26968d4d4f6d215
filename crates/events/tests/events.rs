//! The format of events, and reading it back.

use std::fs;
use std::io::Write;
use std::path::Path;

use anetrain_events::{
    Error, Event, FILE_NAME, Notice, Outcome, Reader, Start, Step, Writer, printable,
};
use tempfile::tempdir;

fn step(number: u64, loss: f64) -> Event {
    let mut step = Step::default();
    (step.step, step.loss, step.grad_norm) = (number, loss, 0.5);
    (step.lr, step.tokens, step.ms) = (0.001, 256, 12.5);
    Event::Step(step)
}

fn append(folder: &Path, text: impl AsRef<[u8]>) {
    let file = fs::File::options().append(true).create(true).open(folder.join(FILE_NAME));
    file.unwrap().write_all(text.as_ref()).unwrap();
}

fn losses(reader: &Reader) -> Vec<(u64, f64)> {
    reader.history().steps.iter().map(|step| (step.step, step.loss)).collect()
}

#[test]
fn a_plain_step_has_the_fixed_fields_and_no_others() {
    let expected =
        r#"{"event":"step","step":1,"loss":2.5,"grad_norm":0.5,"lr":0.001,"tokens":256,"ms":12.5}"#;
    assert_eq!(step(1, 2.5).to_json(), expected);
}

#[test]
fn a_loss_that_diverged_reads_back_as_nan() {
    let event = serde_json::from_str(&step(1, f64::INFINITY).to_json()).unwrap();
    assert!(matches!(event, Event::Step(step) if step.loss.is_nan()));
}

#[test]
fn events_fields_and_outcomes_of_a_later_release_are_ignored() {
    let run = tempdir().unwrap();
    append(run.path(), "{\"event\":\"start\",\"version\":1,\"total_steps\":9,\"new\":[1]}\n");
    append(run.path(), "{\"event\":\"profile\",\"version\":7,\"step\":\"x\"}\n");
    append(run.path(), "{\"event\":\"end\",\"outcome\":\"paused\"}\n");
    let history = Reader::open(run.path()).unwrap().into_history();
    assert_eq!(history.start.unwrap().total_steps, 9);
    assert_eq!(history.end.unwrap().outcome, Outcome::Unknown);
}

#[test]
fn a_newer_version_is_refused_by_name_whatever_its_shape() {
    for rest in ["", ",\"model\":{\"name\":1}"] {
        let run = tempdir().unwrap();
        append(run.path(), format!("{{\"event\":\"start\",\"version\":2{rest}}}\n"));
        assert!(matches!(Reader::open(run.path()), Err(Error::Newer { version: 2, .. })));
    }
}

#[test]
fn a_live_file_gives_the_same_steps_wherever_it_is_cut() {
    let (first, second) = (step(1, -3e-9).to_json(), step(2, 2.0).to_json());
    let notice = r#"{"event":"notice","message":"日\u001b\ud83d\ude00","more":[null,true]}"#;
    let text = format!("{first}\n{notice}\n{second}\n");
    for cut in 0..text.len() {
        let run = tempdir().unwrap();
        append(run.path(), &text.as_bytes()[..cut]);
        let mut reader = Reader::open(run.path()).unwrap();
        append(run.path(), &text.as_bytes()[cut..]);
        reader.refresh().unwrap();
        assert_eq!(losses(&reader), [(1, -3e-9), (2, 2.0)]);
    }
}

#[test]
fn events_joined_on_one_line_are_not_taken_for_a_cut_line() {
    let run = tempdir().unwrap();
    append(run.path(), format!("{}\r{}\r", step(1, 3.0).to_json(), step(2, 2.0).to_json()));
    assert!(matches!(Reader::open(run.path()), Err(Error::Malformed { line: 1, .. })));
}

#[test]
fn a_resume_drops_the_cut_line_and_the_steps_that_the_kill_lost() {
    let run = tempdir().unwrap();
    let mut writer = Writer::open(run.path()).unwrap();
    for event in [Event::Start(Start::default()), step(1, 3.0), step(2, 2.0), step(3, 1.0)] {
        writer.write(&event).unwrap();
    }
    append(run.path(), format!("{{\"event\":\"sample\",\"text\":\"{}", "long ".repeat(2000)));
    let mut live = Reader::open(run.path()).unwrap();

    let mut resume = Start::default();
    resume.step = 1;
    let mut writer = Writer::open(run.path()).unwrap();
    writer.write(&Event::Resume(resume)).unwrap();
    live.refresh().unwrap();
    assert_eq!(losses(&live), [(1, 3.0)]);

    writer.write(&step(2, 2.5)).unwrap();
    live.refresh().unwrap();
    assert_eq!(losses(&live), [(1, 3.0), (2, 2.5)]);
    assert_eq!(losses(&Reader::open(run.path()).unwrap()), losses(&live));
}

#[test]
fn a_reader_starts_over_when_the_file_is_written_anew() {
    let run = tempdir().unwrap();
    append(run.path(), format!("{}\n", step(7, 3.0).to_json()));
    let mut reader = Reader::open(run.path()).unwrap();
    let longer = format!("{}\n{}\n", step(1, 5.25).to_json(), step(2, 4.0).to_json());
    fs::write(reader.path(), longer).unwrap();
    reader.refresh().unwrap();
    assert_eq!(losses(&reader), [(1, 5.25), (2, 4.0)]);
}

#[test]
fn a_damaged_line_is_named_and_an_editors_marks_are_not_damage() {
    let run = tempdir().unwrap();
    append(run.path(), format!("\u{feff}{}\r\n\r\n", step(1, 3.0).to_json()));
    let mut reader = Reader::open(run.path()).unwrap();
    assert_eq!(losses(&reader), [(1, 3.0)]);
    append(run.path(), "{\"event\":\"step\"}\n");
    assert!(matches!(reader.refresh(), Err(Error::Malformed { line: 3, .. })));
}

#[test]
fn control_characters_are_spelled_out_and_ordinary_text_stays() {
    assert_eq!(printable("a\x1b[2J\r\u{9b}\u{202e}\0"), r"a\u{1b}[2J\r\u{9b}\u{202e}\u{0}");
    assert_eq!(printable("naïve\t日本 👩‍🔬\n\\"), "naïve\t日本 👩‍🔬\n\\");
}

#[test]
fn json_needs_no_change_for_a_terminal_and_keeps_every_character() {
    let event = Event::Notice(Notice::new("\x1b\x7f\\\u{9b}\u{2028}\u{202e}é😀\n"));
    let json = event.to_json();
    assert_eq!(printable(&json), json);
    assert_eq!(serde_json::from_str::<Event>(&json).unwrap(), event);
}
