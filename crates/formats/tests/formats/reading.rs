use std::fs;

use anetrain_formats::{StoredModel, export};
use anetrain_ir::Type;
use anetrain_models::{CLASSIFIER, CustomLayer, EMBEDDING, FINAL_NORM, Init, Scales};
use serde_json::json;

use crate::fixture::{
    Fixture, Tensors, WEIGHTS, all_linears, fails, logits, maderix, open, values,
};

#[test]
fn a_name_that_is_no_model_never_starts_from_random_weights() {
    fails(open("./typo".as_ref()), &["./typo", "no model"]);
    fails(open("owner/model".as_ref()), &["no hub for owner/model"]);
    let fixture = Fixture::new(true);
    fs::remove_file(fixture.path(WEIGHTS)).unwrap();
    fixture.refuses("base", &["base", "model.safetensors"]);
    fixture.refuses("", &["config.json"]);
    assert!(fixture.open("base/config.json").unwrap().is_random());
}

#[test]
fn a_tied_model_may_ship_an_equal_classifier_and_no_other() {
    let fixture = Fixture::new(true);
    let expected = values(&fixture.open("base").unwrap()).unwrap();
    fixture.edit_tensors(WEIGHTS, |all| _ = all.insert(CLASSIFIER.into(), all[EMBEDDING].clone()));
    assert_eq!(values(&fixture.open("base").unwrap()).unwrap(), expected);
    fixture.edit_tensors(WEIGHTS, |all| all.get_mut(CLASSIFIER).unwrap().1[100] += 1.0);
    fixture.refuses("base", &[CLASSIFIER, "tie_word_embeddings"]);

    let fixture = Fixture::new(false);
    fixture.edit_tensors(WEIGHTS, |all| _ = all.remove(CLASSIFIER));
    fixture.refuses("base", &[CLASSIFIER, "missing"]);
}

#[test]
fn an_unknown_misshapen_or_infinite_tensor_is_refused_by_name() {
    let cases = [
        ("model.layers.0.self_attn.q_proj.bias", 16, 0.0, "no place"),
        ("model.layers.2.input_layernorm.weight", 16, 0.0, "no place"),
        (FINAL_NORM, 15, 0.0, "[15]"),
        (FINAL_NORM, 16, f32::NAN, "not finite"),
        (FINAL_NORM, 16, f32::NEG_INFINITY, "not finite"),
    ];
    for (name, length, value, cause) in cases {
        let fixture = Fixture::new(true);
        let tensor = (vec![length], vec![value; length]);
        fixture.edit_tensors(WEIGHTS, |all| _ = all.insert(name.into(), tensor));
        fixture.refuses("base", &[name, cause]);
    }
}

#[test]
fn only_indexed_shards_are_read_and_a_bad_one_is_named() {
    let fixture = Fixture::new(true);
    let expected = values(&fixture.open("base").unwrap()).unwrap();
    let shard_of =
        |name: &str| if name.contains("mlp") { "one.safetensors" } else { "two.safetensors" };
    let all = fixture.tensors(WEIGHTS);
    let map: serde_json::Value = all.keys().map(|name| (name.clone(), shard_of(name))).collect();
    let (one, two): (Tensors, Tensors) =
        all.into_iter().partition(|(name, _)| name.contains("mlp"));
    fixture.write_tensors("base/one.safetensors", &one);
    fixture.write_tensors("base/two.safetensors", &two);
    let index = "base/model.safetensors.index.json";
    fs::write(fixture.path(index), json!({ "weight_map": map }).to_string()).unwrap();
    fs::remove_file(fixture.path(WEIGHTS)).unwrap();
    fs::write(fixture.path("base/stray.safetensors"), "stray").unwrap();
    assert_eq!(values(&fixture.open("base").unwrap()).unwrap(), expected);

    let shard = fixture.path("base/two.safetensors");
    fs::write(&shard, &fs::read(&shard).unwrap()[..3000]).unwrap();
    fixture.refuses("base", &["two.safetensors", "3000 bytes"]);
    fs::remove_file(shard).unwrap();
    fixture.refuses("base", &["two.safetensors", "missing"]);
    fixture.set(index, "weight_map", json!({ EMBEDDING: "../one.safetensors" }));
    fixture.refuses("base", &["outside the folder"]);
}

#[test]
fn a_config_may_have_a_byte_order_mark_but_must_be_utf8() {
    let fixture = Fixture::new(true);
    let path = fixture.path("base/config.json");
    let text = format!("\u{feff}{}", fs::read_to_string(&path).unwrap().replace('\n', "\r\n"));
    fs::write(&path, &text).unwrap();
    assert_eq!(fixture.open("base").unwrap().config().width, 16);
    fs::write(&path, bytemuck::cast_slice(&text.encode_utf16().collect::<Vec<_>>())).unwrap();
    fixture.refuses("base", &["config.json", "UTF-8"]);
}

#[test]
fn an_adapter_gives_the_same_logits_reloaded_and_merged() {
    let fixture = Fixture::new(false);
    let base = fixture.open("base").unwrap();
    fixture.save_adapter(base.clone());
    let adapted = fixture.open("adapter").unwrap();
    assert_eq!(adapted.lora().unwrap().scaling(), 16.0);
    let distance = |other: &StoredModel| {
        logits(&adapted).iter().zip(logits(other)).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max)
    };
    let [merged, unadapted] = [adapted.clone().merged(), base].each_ref().map(distance);
    assert!(merged < 1e-6 && unadapted > 0.01, "{merged} and {unadapted}");
    fails(adapted.with_lora(all_linears(8, None)), &["--lora-rank 4 --lora-alpha 64"]);
}

#[test]
fn an_adapter_of_a_random_base_keeps_that_base_through_further_saves() {
    let fixture = Fixture::new(true);
    let random = StoredModel::random(fixture.open("base").unwrap().config().clone(), 9);
    fixture.save_adapter(random.clone());
    fixture.save(&fixture.open("adapter").unwrap(), "adapter");
    let reopened = values(&fixture.open("adapter").unwrap()).unwrap();
    assert_eq!(reopened[EMBEDDING], values(&random).unwrap()[EMBEDDING]);
}

#[test]
fn an_adapter_that_is_not_plain_whole_lora_is_refused_by_name() {
    let cases = [
        ("use_dora", json!(true), "use_dora"),
        ("modules_to_save", json!(["lm_head"]), "modules_to_save"),
        ("init_lora_weights", json!("pissa"), "pissa"),
        ("r", json!(8), "lora_A.weight has shape"),
        ("base_model_name_or_path", json!("tiny"), "base_model_name_or_path"),
    ];
    let fixture = Fixture::new(true);
    for (key, value, cause) in cases {
        fixture.save_adapter(fixture.open("base").unwrap());
        fixture.set("adapter/adapter_config.json", key, value);
        fixture.refuses("adapter", &[cause]);
    }
    fixture.save_adapter(fixture.open("base").unwrap());
    let keep = |all: &mut Tensors| all.retain(|name, _| !name.contains("1.mlp.up_proj"));
    fixture.edit_tensors("adapter/adapter_model.safetensors", keep);
    fixture.refuses("adapter", &["layers.1.mlp.up_proj", "missing"]);
}

#[test]
fn both_versions_of_llama2c_hold_the_same_model() {
    let fixture = Fixture::new(false);
    let base = fixture.open("base").unwrap();
    export::llama2c(&base, &fixture.path("v0.bin")).unwrap();
    let old = fs::read(fixture.path("v0.bin")).unwrap();
    // Embedding, attention norms, attention, FFN norms, FFN, final norm, RoPE, classifier.
    let mut rest = &old[28..];
    let parts =
        [112, 32, 1536, 32, 480, 16, 24, 112].map(|floats| rest.split_off(..4 * floats).unwrap());
    let mut new = bytemuck::cast_slice(&[0x616b_3432, 1, 16, 5, 2, 4, 2, 7, 6, 0]).to_vec();
    new.resize(256, 0);
    new.extend([1, 3, 5, 0, 2, 4, 7].map(|part| parts[part]).concat());
    fs::write(fixture.path("v1.bin"), &new).unwrap();
    for name in ["v0.bin", "v1.bin"] {
        assert_eq!(values(&fixture.open(name).unwrap()).unwrap(), values(&base).unwrap());
    }
    new[4] = 2;
    fs::write(fixture.path("v2.bin"), new).unwrap();
    fixture.refuses("v2.bin", &["version 2"]);
}

#[test]
fn a_maderix_checkpoint_without_rope_is_refused_for_that() {
    let fixture = Fixture::new(true);
    for version in [2, 4] {
        fs::write(fixture.path(&format!("v{version}.bin")), maderix(version)).unwrap();
    }
    fixture.refuses("v2.bin", &["no RoPE"]);
    assert_eq!(fixture.open("v4.bin").unwrap().config().heads.group(), 2);
}

#[test]
fn scales_travel_with_a_model_and_a_newer_file_is_refused() {
    let fixture = Fixture::new(true);
    let base = fixture.open("base").unwrap();
    let scales = Some(Scales::nominal(base.config()));
    fixture.save(&base.with_int8(scales.clone()), "aware");
    let (aware, out) = (fixture.open("aware").unwrap(), fixture.path("out"));
    export::hugging_face(&aware, &out, anetrain_formats::Float::F16).unwrap();
    assert_eq!(fixture.open("out").unwrap().scales, scales);
    fixture.set("out/int8_scales.json", "version", 2);
    fixture.refuses("out", &["int8_scales.json", "version 2"]);
}

#[test]
fn a_custom_layers_weights_return_only_with_the_layer() {
    let layer = |start| {
        CustomLayer::new("shift", 1, 16, |layer, x| {
            x.add_bias(layer.parameter("bias", Type::Vector(16), Init::Constant(start)))
        })
    };
    let fixture = Fixture::new(true);
    fixture.save(&fixture.open("base").unwrap().with_layer(layer(3.0).unwrap()), "custom");
    fixture.refuses("custom", &["custom.1.shift.bias"]);
    let again = fixture.open("custom").unwrap().with_layer(layer(0.0).unwrap());
    assert_eq!(values(&again).unwrap()["custom.1.shift.bias"], [3.0; 16]);
}
