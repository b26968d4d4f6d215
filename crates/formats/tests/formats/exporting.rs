use std::fs;
use std::path::Path;

use anetrain_formats::export::{self, GgufType};
use anetrain_formats::{Float, Result, StoredModel};
use anetrain_ir::{ParamId, Weights};
use anetrain_models::EMBEDDING;
use anetrain_text::Tokenizer;
use serde_json::json;

use crate::fixture::{Fixture, WEIGHTS, fails, open, values};

type Exporter = fn(&StoredModel, &Path) -> Result<()>;

const HUGGING_FACE: Exporter = |model, out| export::hugging_face(model, out, Float::F16);
const GGUF: Exporter =
    |model, out| export::gguf(model, None, out, GgufType::Float(Float::F16)).map(drop);

#[test]
fn an_export_replaces_an_earlier_one_and_nothing_else() {
    let fixture = Fixture::new(true);
    let (model, notes) = (fixture.open("base").unwrap(), fixture.path("notes"));
    fs::write(&notes, "mine").unwrap();
    for exporter in [HUGGING_FACE, GGUF, export::llama2c] {
        fails(exporter(&model, &notes), &["notes", "not an earlier export"]);
        fails(exporter(&model, &fixture.path("base")), &["--out"]);
    }
    assert_eq!(fs::read(&notes).unwrap(), b"mine");
    for (exporter, name) in [(HUGGING_FACE, "new/folder"), (GGUF, "file")].repeat(2) {
        exporter(&model, &fixture.path(name)).unwrap();
    }
    fs::rename(notes, fixture.path("new/folder/notes")).unwrap();
    fails(HUGGING_FACE(&model, &fixture.path("new/folder")), &["notes"]);
}

#[test]
fn an_adapter_is_not_merged_over_its_own_base() {
    let fixture = Fixture::new(true);
    let out = fixture.path("out");
    HUGGING_FACE(&fixture.open("base").unwrap(), &out).unwrap();
    fixture.save_adapter(fixture.open("out").unwrap());
    fails(HUGGING_FACE(&fixture.open("adapter").unwrap(), &out), &["its base"]);
}

#[test]
fn a_weight_that_overflows_f16_is_named_and_leaves_the_earlier_export_whole() {
    for (exporter, file) in [(HUGGING_FACE, "out/model.safetensors"), (GGUF, "out")] {
        let fixture = Fixture::new(true);
        let export_with = |value| {
            fixture.edit_tensors(WEIGHTS, |all| all.get_mut(EMBEDDING).unwrap().1[3] = value);
            exporter(&fixture.open("base").unwrap(), &fixture.path("out"))
        };
        export_with(65_519.0).unwrap();
        let earlier = fs::read(fixture.path(file)).unwrap();
        fails(export_with(-65_520.0), &[EMBEDDING, "overflows f16"]);
        assert_eq!(fs::read(fixture.path(file)).unwrap(), earlier);
        assert_eq!(fs::read_dir(fixture.path("")).unwrap().count(), 2);
    }
}

#[test]
fn a_model_that_does_not_fit_a_format_is_refused_by_cause() {
    let fixture = Fixture::new(true);
    let (qwen, out) = (open("qwen3-0.6b".as_ref()).unwrap(), fixture.path("out"));
    fails(export::llama2c(&qwen, &out), &["q/k norms", "head_dim", "rope_theta", "rms_norm_eps"]);
    fails(export::peft(&qwen, &out, Float::F32), &["no LoRA adapter"]);
    assert!(!out.exists());
}

#[test]
fn an_export_replaces_neither_its_source_nor_another_format() {
    let fixture = Fixture::new(true);
    let (base, out) = (fixture.open("base").unwrap(), fixture.path("out"));
    HUGGING_FACE(&base, &out).unwrap();
    fails(HUGGING_FACE(&fixture.open("out").unwrap(), &out), &["read from here"]);
    fixture.save_adapter(base);
    let adapter = fixture.open("adapter").unwrap();
    fails(export::peft(&adapter, &out, Float::F32), &["another format"]);
    assert!(out.join("model.safetensors").exists());

    for _ in 0..2 {
        export::peft(&adapter, &fixture.path("peft"), Float::F32).unwrap();
    }
    fails(HUGGING_FACE(&adapter, &fixture.path("peft")), &["another format"]);
}

#[test]
fn the_files_beside_the_weights_go_along_without_a_byte_order_mark() {
    let fixture = Fixture::new(true);
    let files = [
        ("chat_template.jinja", "{{ messages }}\r\n"),
        ("generation_config.json", r#"{"temperature": 0.6}"#),
    ];
    for (name, text) in files {
        fs::write(fixture.path("base").join(name), format!("\u{FEFF}{text}")).unwrap();
    }
    HUGGING_FACE(&fixture.open("base").unwrap(), &fixture.path("out")).unwrap();
    for (name, text) in files {
        assert_eq!(fs::read_to_string(fixture.path("out").join(name)).unwrap(), text);
    }
}

#[test]
fn gguf_refuses_a_tokenizer_whose_ids_llama_cpp_would_not_give() {
    let (fixture, model) = (Fixture::new(true), open("tiny".as_ref()).unwrap());
    let export_with = |key, value| {
        fixture.set("tokenizer.json", key, value);
        let tokenizer = Tokenizer::open(&fixture.path("tokenizer.json")).unwrap();
        export::gguf(&model, Some(&tokenizer), &fixture.path("out"), GgufType::Q8_0)
    };
    let bytes = Tokenizer::bytes();
    fs::write(fixture.path("tokenizer.json"), bytes.json()).unwrap();
    fails(export_with("normalizer", json!({ "type": "Lowercase" })), &["`normalizer`"]);
    export_with("normalizer", json!({ "type": "NFC" })).unwrap();

    let pieces = json!({ "type": "BPE", "byte_fallback": true, "vocab": { "a": 0 }, "merges": [] });
    fixture.set("tokenizer.json", "model", pieces);
    fixture.set("tokenizer.json", "decoder", json!({ "type": "ByteFallback" }));
    fails(export_with("pre_tokenizer", json!({ "type": "Whitespace" })), &["`pre_tokenizer`"]);
    export_with("pre_tokenizer", json!({ "type": "Metaspace", "replacement": "▁" })).unwrap();
}

#[test]
fn a_tuning_of_less_than_half_a_step_survives_in_16_bits() {
    // Each type's step above 1.
    for (float, step) in [(Float::Bf16, 2f32.powi(-7)), (Float::F16, 2f32.powi(-10))] {
        let fixture = Fixture::new(true);
        fixture.edit_tensors(WEIGHTS, |all| {
            all.values_mut().for_each(|(_, values)| values.fill(1.0 + step / 4.0));
        });
        let [first, second] = ["first", "second"].map(|out| {
            export::hugging_face(&fixture.open("base").unwrap(), &fixture.path(out), float)
                .unwrap();
            values(&fixture.open(out).unwrap()).unwrap()
        });
        assert_eq!(first, second);
        let moves: Vec<f32> = first.values().flatten().map(|value| (value - 1.0) / step).collect();
        // Equal tensors round alike, so about 500 values are independent: a deviation of 0.02.
        let mean = moves.iter().sum::<f32>() / moves.len() as f32;
        assert!((mean - 0.25).abs() < 0.08, "{mean}");
    }
}

#[test]
fn weights_for_core_ml_keep_their_mean_at_sizes_beyond_f16() {
    let step = 2f32.powi(-10);
    for size in [2f32.powi(-40), -1.0, 2f32.powi(40)] {
        let (weights, mut rounded) = (vec![vec![size * (1.0 + step / 4.0); 4000]], [0.0; 4000]);
        export::HalfPrecision(&weights).read(ParamId(0), &mut rounded).unwrap();
        assert!(rounded.iter().all(|value| [size, size * (1.0 + step)].contains(value)));
        // A quarter go up, with a deviation of 27.
        let raised = rounded.iter().filter(|&&value| value != size).count();
        assert!(raised.abs_diff(1000) < 140, "{raised}");
    }
}
