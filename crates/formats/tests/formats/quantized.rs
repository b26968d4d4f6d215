//! The types that frozen weights are kept in. `checks/test_mlx.py` has the files that MLX writes.

use anetrain_formats::export::{self, MlxType};
use anetrain_formats::{BaseDtype, Float, StoredModel};
use anetrain_ir::{Storage, Weights};
use anetrain_models::{Config, EMBEDDING};
use serde_json::json;

use crate::fixture::{Fixture, all_linears, fails, logits, values};

const QUERIES: &str = "model.layers.0.self_attn.q_proj.weight";
const DOWN: &str = "model.layers.0.mlp.down_proj.weight";

/// The table spans several blocks of reading, and the down projection's rows fit no group.
fn random() -> StoredModel {
    StoredModel::random(Config::llama2c([64, 70, 1, 4, 2, 5003, 6], None, true).unwrap(), 0)
}

/// Holds that model in bf16, as `half`.
fn in_bf16() -> Fixture {
    let fixture = Fixture::new(true);
    export::hugging_face(&random(), &fixture.path("half"), Float::Bf16).unwrap();
    fixture
}

fn types(model: &StoredModel) -> [String; 3] {
    let program = model.program().unwrap();
    [QUERIES, DOWN, EMBEDDING]
        .map(|name| program.params.iter().find(|it| it.name == name).unwrap().storage.to_string())
}

#[test]
fn frozen_weights_keep_their_files_type_and_their_values() {
    let model = in_bf16().open("half").unwrap();
    assert_eq!(types(&model), ["f32"; 3]);
    let widened = model.clone().with_base_dtype(BaseDtype::F32).unwrap().frozen();
    for frozen in [model.clone().frozen(), model.with_lora(all_linears(2, None)).unwrap()] {
        assert_eq!(types(&frozen), ["bf16"; 3]);
        assert_eq!(logits(&frozen), logits(&widened));
    }
}

#[test]
fn int4_keeps_the_tables_in_8_bits_and_says_what_it_leaves() {
    let model = in_bf16().open("half").unwrap().with_base_dtype(BaseDtype::Int4).unwrap();
    assert_eq!(
        model.notices,
        ["1 matrices are not quantised: int4 needs rows of a multiple of 32."]
    );
    assert_eq!(types(&model.frozen()), ["int4", "bf16", "int8"]);
}

/// An adapter names only the type of its base, so every release must quantise to the same words.
#[test]
fn quantising_gives_the_words_that_stored_adapters_were_trained_on() {
    for (dtype, expected) in
        [(BaseDtype::Int8, 4_114_595_608_705_063_475), (BaseDtype::Int4, 1_095_488_474_547_366_656)]
    {
        let model = random().with_base_dtype(dtype).unwrap().frozen();
        let (program, mut words) = (model.program().unwrap(), Vec::new());
        for (id, param) in program.each_param().filter(|(_, param)| param.storage != Storage::F32) {
            model
                .weights(&program)
                .read_words(id, param, &mut |block| words.extend(block))
                .unwrap();
        }
        let hash = words
            .iter()
            .fold(0u64, |hash, &word: &u32| hash.wrapping_mul(1_000_003) ^ u64::from(word));
        assert_eq!(hash, expected, "{dtype}");
    }
}

#[test]
fn an_adapter_opens_and_merges_on_the_base_that_it_was_trained_on() {
    for is_random in [false, true] {
        let fixture = in_bf16();
        let base = if is_random { random() } else { fixture.open("half").unwrap() };
        let quantized = base.clone().with_base_dtype(BaseDtype::Int4).unwrap();
        fixture.save_adapter(quantized.clone());
        let adapted = fixture.open("adapter").unwrap();
        assert_eq!(values(&adapted).unwrap()[QUERIES], values(&quantized).unwrap()[QUERIES]);
        let (apart, merged) = (logits(&adapted), logits(&adapted.clone().merged()));
        assert!(apart.iter().zip(merged).all(|(apart, merged)| (apart - merged).abs() < 1e-4));

        let unrounded = adapted.with_base_dtype(BaseDtype::F32).unwrap();
        assert!(unrounded.notices.last().unwrap().contains("was trained on its base in int4"));
        assert_eq!(values(&unrounded).unwrap()[QUERIES], values(&base).unwrap()[QUERIES]);
    }
}

#[test]
fn an_adapter_is_said_to_be_on_another_base_only_if_the_values_change() {
    let fixture = in_bf16();
    fixture.save_adapter(fixture.open("half").unwrap());
    let notices = |dtype| fixture.open("adapter").unwrap().with_base_dtype(dtype).unwrap().notices;
    assert!(notices(BaseDtype::Bf16).is_empty() && notices(BaseDtype::F32).is_empty());
    assert!(
        notices(BaseDtype::Int8)[0].contains("its base as published, and is now on it in int8")
    );
}

#[test]
fn a_quantised_table_stays_so_under_token_rows_and_new_rows() {
    let base = in_bf16().open("half").unwrap().with_base_dtype(BaseDtype::Int4).unwrap();
    let grown = base.with_vocabulary(5005).unwrap();
    let with_rows = |ids| grown.clone().with_lora(all_linears(2, None).with_tokens(ids)).unwrap();
    let (hidden, exposed) = (with_rows(&[3, 5003, 5004]), with_rows(&[3, 5003]));
    assert_eq!([&types(&hidden)[2], &types(&exposed)[2]], ["int8", "f32"]);
    assert_eq!(logits(&hidden), logits(&exposed));
}

#[test]
fn a_quantised_export_opens_as_it_was_kept_and_is_not_quantised_again() {
    let fixture = in_bf16();
    let model = fixture.open("half").unwrap().with_base_dtype(BaseDtype::Int4).unwrap();
    export::mlx(&model, &fixture.path("mlx"), MlxType::AsTheBase).unwrap();
    let opened = fixture.open("mlx").unwrap().with_base_dtype(BaseDtype::Int8).unwrap().frozen();
    assert_eq!(types(&opened), ["int4", "bf16", "int8"]);
    assert_eq!(values(&opened).unwrap(), values(&model).unwrap());

    // A plan has only the config.
    let planned = fixture.open("mlx/config.json").unwrap().assuming_its_files().frozen();
    assert_eq!(types(&planned), types(&opened));
    fixture.set("mlx/config.json", "hidden_size", 96);
    fixture.refuses("mlx", &["embed_tokens.weight", "96 columns", "MLX's affine format"]);
}

#[test]
fn other_quantised_formats_are_refused_by_name() {
    let fixture = Fixture::new(true);
    let per_module =
        json!({ "bits": 4, "group_size": 64, "model.layers.0.mlp.up_proj": { "mode": "nvfp4" } });
    for (key, settings, name) in [
        (
            "quantization_config",
            json!({ "quant_method": "gptq", "bits": 4, "group_size": 128 }),
            "gptq",
        ),
        ("quantization_config", json!({ "load_in_4bit": true }), "bitsandbytes"),
        ("quantization", json!({ "bits": 4, "group_size": 32, "mode": "mxfp4" }), "mxfp4"),
        ("quantization", json!({ "bits": 7, "group_size": 32 }), "7 bits"),
        ("quantization", per_module, "nvfp4"),
    ] {
        fixture.set("base/config.json", key, settings);
        fails(fixture.open("base"), &[name, "--base-dtype int4"]);
    }
}
