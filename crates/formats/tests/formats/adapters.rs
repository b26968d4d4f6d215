//! An adapter's token rows, and how it holds on to its base.

use std::cell::RefCell;
use std::fs;
use std::path::Path;

use anetrain_formats::{Float, StoredModel, export};
use anetrain_ir::{Param, ParamId, Weights};
use anetrain_models::{EMBEDDING, Lora};
use serde_json::{Value, json};

use crate::fixture::{Fixture, WEIGHTS, all_linears, fails, logits, values};

const SETTINGS: &str = "adapter/adapter_config.json";
const FINGERPRINT: &str = "adapter/base_fingerprint.json";

fn lora(tokens: &[u32]) -> Lora {
    all_linears(4, Some(64.0)).with_tokens(tokens)
}

/// Saves `adapter` as if training had moved all that trains.
fn train(fixture: &Fixture, model: &StoredModel) {
    let program = model.program().unwrap();
    let moved = |(id, param): (ParamId, &Param)| {
        let mut values = vec![0.0; param.elements()];
        model.weights(&program).read(id, &mut values).unwrap();
        for (index, value) in values.iter_mut().enumerate().filter(|_| param.trainable) {
            *value += (index as f32 + id.0 as f32).cos() / 10.0;
        }
        values
    };
    let weights: Vec<_> = program.each_param().map(moved).collect();
    model.save(&fixture.path("adapter"), &program, &weights).unwrap();
}

fn setting(fixture: &Fixture, file: &str, key: &str) -> Value {
    serde_json::from_slice::<Value>(&fs::read(fixture.path(file)).unwrap()).unwrap()[key].clone()
}

#[test]
fn token_rows_start_as_the_bases_and_are_saved_merged_and_continued() {
    for tied in [true, false] {
        let fixture = Fixture::new(tied);
        let base = fixture.open("base").unwrap().with_vocabulary(9).unwrap();
        let fresh = base.clone().with_lora(lora(&[8, 2])).unwrap();
        assert_eq!(logits(&fresh), logits(&base));

        train(&fixture, &fresh);
        let trained = fixture.open("adapter").unwrap();
        assert_eq!(trained.lora().unwrap().tokens, [2, 7, 8], "7 is new, so it is saved too");
        let (before, after) = (values(&base).unwrap(), values(&trained.clone().merged()).unwrap());
        let rows = before[EMBEDDING].chunks(16).zip(after[EMBEDDING].chunks(16));
        let moved: Vec<_> = (0..).zip(rows).filter(|(_, (a, b))| a != b).map(|it| it.0).collect();
        assert_eq!(moved, [2, 8]);
        let merged = logits(&trained.clone().merged());
        assert!(logits(&trained).iter().zip(merged).all(|(a, b)| (a - b).abs() < 1e-6));

        let continued = trained.clone().with_lora(lora(&[5])).unwrap();
        assert_eq!(continued.lora().unwrap().tokens, [2, 5, 7, 8]);
        assert_eq!(logits(&continued), logits(&trained));
        fails(base.with_lora(lora(&[9])).unwrap().program(), &["token id 9", "vocabulary of 9"]);
    }
}

#[test]
fn tables_that_do_not_fit_their_config_are_refused_by_cause() {
    let cases = [
        ("trainable_token_indices", json!([1]), "rows of model.embed_tokens.weight has shape"),
        ("trainable_token_indices", json!([1, -2]), "must list token ids"),
        ("trainable_token_indices", json!([1, 4_000_000_000u32]), "vocab_size"),
        ("trainable_token_indices", json!(null), "disagree"),
        ("trainable_token_indices", json!({"q_proj": [1, 2]}), "q_proj"),
        ("modules_to_save", json!(["input_layernorm"]), "input_layernorm"),
    ];
    let fixture = Fixture::new(true);
    for (key, value, cause) in cases {
        train(&fixture, &fixture.open("base").unwrap().with_lora(lora(&[1, 2])).unwrap());
        fixture.set(SETTINGS, key, value);
        fixture.refuses("adapter", &[cause]);
    }
}

#[test]
fn an_adapter_is_refused_if_any_weight_of_its_base_has_changed() {
    let fixture = Fixture::new(false);
    fixture.save_adapter(fixture.open("base").unwrap());
    let original = fixture.tensors(WEIGHTS);
    for name in original.keys() {
        fixture.edit_tensors(WEIGHTS, |all| all.get_mut(name).unwrap().1[9] += 1e-3);
        let cause = ["base has changed", name, WEIGHTS];
        fixture.refuses("adapter", &cause);
        let opened = || fixture.open("adapter");
        fails(opened().and_then(|model| values(&model.merged())), &cause);
        fails(opened().and_then(|it| export::peft(&it, &fixture.path("out"), Float::F32)), &cause);
        // Another program's file, with the same values.
        fixture.write_tensors(WEIGHTS, &original);
        values(&opened().unwrap()).unwrap();
    }

    fixture.save(&Fixture::new(true).open("base").unwrap(), "base");
    fixture.refuses("adapter", &["base has changed", "lm_head.weight"]);
    // As PEFT and earlier releases write an adapter.
    fs::remove_file(fixture.path(FINGERPRINT)).unwrap();
    values(&fixture.open("adapter").unwrap()).unwrap();
}

#[test]
fn a_base_on_the_hub_is_pinned_to_its_commit_or_to_the_revision_that_was_named() {
    let (fixture, commit) = (Fixture::new(true), "0123456789abcdef".repeat(3)[..40].to_owned());
    fs::rename(fixture.path("base"), fixture.path(&commit)).unwrap();
    let asked = RefCell::new(Vec::new());
    let open = |name: &Path| {
        let resolve = |id: &str| {
            asked.borrow_mut().push(id.to_owned());
            Ok(fixture.path(&commit))
        };
        StoredModel::open(name, 0, &resolve).unwrap()
    };
    fixture.save_adapter(open("owner/model@main".as_ref()));
    assert_eq!(setting(&fixture, SETTINGS, "base_model_name_or_path"), "owner/model");
    open(&fixture.path("adapter"));

    fixture.set(SETTINGS, "revision", "refs/pr/1");
    let adapter = open(&fixture.path("adapter"));
    let revisions = ["main", &commit, "refs/pr/1"];
    assert_eq!(asked.take(), revisions.map(|revision| format!("owner/model@{revision}")));
    export::peft(&adapter, &fixture.path("out"), Float::F32).unwrap();
    assert_eq!(setting(&fixture, "out/adapter_config.json", "revision"), "refs/pr/1");
    fixture.save_adapter(adapter);
    assert_eq!(setting(&fixture, SETTINGS, "revision"), "refs/pr/1");
}
