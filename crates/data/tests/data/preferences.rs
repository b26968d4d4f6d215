//! Pairs of a better and a worse answer, and answers with a label.

use std::collections::BTreeSet;

use anetrain_data::{Dataset, Feedback, ReadOptions, Result};
use serde_json::{Value, json};

use crate::fixtures::*;

fn read_as(feedback: Feedback, rows: &[Value]) -> Result<Dataset> {
    let (folder, tokenizer) = (Folder::new(), with_markers());
    let options = ReadOptions { feedback, ..options(&tokenizer) };
    Dataset::open(&folder.write("a.json", json!(rows).to_string()), None, &options)
}

fn turn(role: &str, content: &str) -> Value {
    json!({ "role": role, "content": content })
}

#[test]
fn every_layout_of_one_pair_gives_the_same_tokens() {
    let (asked, good, bad) = (turn("user", "Q"), turn("assistant", "A"), turn("assistant", "B"));
    let from = |from: &str, value: &str| json!({ "from": from, "value": value });
    for row in [
        json!({ "prompt": "Q", "chosen": "A", "rejected": "B" }),
        json!({ "prompt": [asked], "chosen": [good], "rejected": [bad] }),
        json!({ "chosen": [asked, good], "rejected": [asked, bad] }),
        json!({ "prompt": "Q", "chosen": [asked, good], "rejected": [asked, bad], "messages": [asked, good] }),
        json!({ "conversations": [from("human", "Q")], "chosen": from("gpt", "A"), "rejected": from("gpt", "B") }),
        json!({ "instruction": "Q", "input": "", "chosen": "A", "rejected": "B" }),
        json!({ "instruction": "Q", "input": "", "chosen": good, "rejected": [bad] }),
        json!({ "system": "", "question": "Q", "chosen": "A", "rejected": "B" }),
    ] {
        let data = read_as(Feedback::Pairs, std::slice::from_ref(&row)).unwrap();
        let expected = "<s>u:Q</s>a:⟦A</s>⟧<s>u:Q</s>a:⟦B</s>⟧";
        assert_eq!(shown(&data, &with_markers()), [expected], "{row}");
    }
}

#[test]
fn what_two_texts_start_with_is_their_prompt() {
    let row = json!({ "chosen": "Q: it is blue", "rejected": "Q: it is red" });
    let data = read_as(Feedback::Pairs, &[row]).unwrap();
    assert_eq!(shown(&data, &with_markers()), ["<s>Q: it is⟦ blue</s>⟧<s>Q: it is⟦ red</s>⟧"]);
}

#[test]
fn a_label_is_for_the_last_reply_alone() {
    let chat = ["user", "assistant", "user", "assistant"].map(|role| turn(role, "x"));
    let rows =
        [json!({ "messages": chat, "label": false }), json!({ "messages": chat, "kto_tag": 1 })];
    let data = read_as(Feedback::Labels, &rows).unwrap();
    assert_eq!(shown(&data, &with_markers()), ["<s>u:x</s>a:x</s>u:x</s>a:⟦x</s>⟧"; 2]);
    let labels: Vec<bool> = data.corpora()[0].sequences().map(|(_, is_good)| is_good).collect();
    assert_eq!(labels, [false, true]);
}

#[test]
fn rows_that_cannot_be_ranked_are_skipped_or_refused_by_cause() {
    let same = json!({ "prompt": "Q", "chosen": "A", "rejected": "A" });
    assert_fails(read_as(Feedback::Pairs, &[same]), &["the same answer twice"]);
    let apart = json!({ "chosen": "Yes", "rejected": "No" });
    assert_fails(read_as(Feedback::Pairs, &[apart]), &["row 1", "--prompt-field"]);
    for (chosen, rejected) in [("It is blue", "I think red"), ("It is blue", "It is red")] {
        let unnamed = json!({ "context": "Sky?", "chosen": chosen, "rejected": rejected });
        assert_fails(read_as(Feedback::Pairs, &[unnamed]), &["--prompt-field"]);
    }
    let side = |question| [turn("system", "S"), turn("user", question), turn("assistant", "A")];
    let unlike = json!({ "chosen": side("cat?"), "rejected": side("dog?") });
    assert_fails(read_as(Feedback::Pairs, &[unlike]), &["a pair has one prompt"]);
    let unnamed = json!({ "text": "Q", "reply": "A", "label": true });
    assert_fails(
        read_as(Feedback::Labels, &[unnamed]),
        &["--prompt-field text --completion-field reply"],
    );
    let graded = json!({ "prompt": "Q", "completion": "A", "label": 3 });
    assert_fails(read_as(Feedback::Labels, &[graded]), &["\"label\" is 3"]);
}

#[test]
fn a_pair_whose_sides_differ_only_past_the_cut_does_not_train() {
    let pair = |start: &str| json!({ "prompt": "Q", "chosen": format!("{start}A"), "rejected": format!("{start}B") });
    let data = read_as(Feedback::Pairs, &[pair(""), pair(&"x".repeat(20))]).unwrap();
    let split = data.split(&in_order(16)).unwrap();
    assert_eq!(split.train.examples(), Some(1));
    assert!(split.warnings.concat().contains("skipped 1 of 2 examples whose answers are the same"));
}

#[test]
fn a_prompt_is_mismatched_with_another_prompts_answer_however_the_file_is_ordered() {
    let row = |letter: char, label: bool| {
        let answer = format!("{}{}", u8::from(label), letter.to_ascii_lowercase());
        json!({ "prompt": letter, "completion": answer, "label": label })
    };
    let letters = || 'I'..='T';
    let side_by_side = letters().flat_map(|it| [row(it, true), row(it, false)]).collect();
    let in_halves = [true, false].map(|label| Vec::from_iter(letters().map(|it| row(it, label))));
    for rows in [side_by_side, in_halves.concat()] {
        let train = read_as(Feedback::Labels, &rows).unwrap().split(&in_order(16)).unwrap().train;
        let mut answers = BTreeSet::new();
        for all in train.mismatched(&Vec::from_iter(0..train.len()), 1).unwrap() {
            for (_, tokens) in all.sequences {
                let text = with_markers().decode(&all.batch.tokens[tokens]);
                let prompt = text.chars().find(char::is_ascii_uppercase).unwrap();
                let answer = &text[text.find(['0', '1']).unwrap()..];
                assert!(!answer.contains(prompt.to_ascii_lowercase()), "{text}");
                answers.insert(answer.to_owned());
            }
        }
        assert_eq!(answers.len(), rows.len(), "each answer is used once");
    }
}
