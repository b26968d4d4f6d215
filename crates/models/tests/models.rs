//! Configs, and the programs that they become. `checks/test_models.py` checks the mathematics.

use anetrain_ir::{Function, Program};
use anetrain_models::{Architecture, Config, Init, Lora, PRESETS, Scales, Site, preset};
use serde_json::{Value, json};

fn config(changes: Value) -> Result<Config, String> {
    let mut json = json!({
        "model_type": "llama", "vocab_size": 11, "hidden_size": 12, "intermediate_size": 7,
        "num_hidden_layers": 3, "num_attention_heads": 6, "num_key_value_heads": 2,
    });
    json.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    Config::from_json(json).map_err(|error| error.to_string())
}

fn program(architecture: &Architecture) -> Program {
    architecture.build().unwrap().0
}

fn function_names(program: &Program) -> Vec<&str> {
    program.functions.iter().map(Function::name).collect()
}

#[test]
fn presets_have_the_sizes_of_the_published_models_and_three_functions() {
    let sizes = [820_352, 15_191_712, 41_689_600, 109_529_856, 134_515_008, 596_049_920];
    for (name, size) in PRESETS.into_iter().zip(sizes) {
        let program = program(&Architecture::new(preset(name).unwrap()));
        assert_eq!(
            program.params.iter().map(|param| param.elements()).sum::<usize>(),
            size,
            "{name}"
        );
        assert_eq!(function_names(&program), ["attention", "ffn", "norm"]);
    }
}

#[test]
fn other_mathematics_and_bad_values_are_refused_by_name() {
    let cases = [
        (json!({ "model_type": "gemma2" }), "gemma2"),
        (json!({ "hidden_act": "gelu" }), "gelu"),
        (json!({ "model_type": "qwen3_5_moe" }), "experts"),
        (json!({ "model_type": "gemma4_text", "enable_moe_block": true }), "enable_moe_block"),
        (
            json!({ "model_type": "gemma3_text", "attn_logit_softcapping": 50 }),
            "attn_logit_softcapping",
        ),
        (json!({ "model_type": "granitemoehybrid" }), "num_local_experts"),
        (json!({ "model_type": "granitemoehybrid", "num_local_experts": 0 }), "Mamba"),
        (json!({ "model_type": "lfm2", "layer_types": ["conv"] }), "layer_types"),
        (json!({ "rope_parameters": { "rope_type": "dynamic" } }), "dynamic"),
        (json!({ "rope_scaling": { "rope_type": "llama3", "factor": 8 } }), "low_freq_factor"),
        (json!({ "rope_parameters": { "partial_rotary_factor": 0.5 } }), "partial_rotary_factor"),
        (json!({ "attention_dropout": 0.1 }), "attention_dropout"),
        (json!({ "final_logit_softcapping": 30 }), "final_logit_softcapping"),
        (json!({ "quantization_config": {} }), "quantization_config"),
        (json!({ "model_type": "qwen3", "layer_types": ["linear_attention"] }), "linear_attention"),
        (json!({ "num_key_value_heads": 4 }), "num_key_value_heads"),
        (json!({ "head_dim": 3 }), "even"),
        (json!({ "hidden_size": "12" }), "hidden_size"),
        (json!({ "vocab_size": null }), "vocab_size"),
        (json!({ "num_hidden_layers": 1u64 << 40 }), "num_hidden_layers"),
        (json!({ "rms_norm_eps": 0 }), "rms_norm_eps"),
    ];
    for (changes, cause) in cases {
        let error = config(changes).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn only_the_layers_that_slide_have_a_window() {
    let windows = |changes| -> Vec<_> {
        config(changes).unwrap().attentions().map(|it| it.heads.window).collect()
    };
    assert_eq!(windows(json!({ "model_type": "mistral" })), [Some(4096); 3]);
    assert_eq!(windows(json!({ "model_type": "mistral", "sliding_window": null })), [None; 3]);
    let qwen = |used: bool| {
        json!({
            "model_type": "qwen2", "sliding_window": 16,
            "use_sliding_window": used, "max_window_layers": 2,
        })
    };
    assert_eq!([windows(qwen(false)), windows(qwen(true))], [[None; 3], [None, None, Some(16)]]);
}

#[test]
fn only_an_adapters_factors_train() {
    let base = Architecture::new(config(json!({})).unwrap());
    let lora = Lora::new(2, None, &["v, q_proj".into(), "q".into()], &base.config).unwrap();
    assert_eq!((lora.targets.join(" "), lora.scaling()), ("q_proj v_proj".into(), 2.0));
    let refusal = Lora::new(2, None, &["lm_head".into()], &base.config).unwrap_err();
    let program = program(&Architecture { lora: Some(lora), ..base });
    let trained: Vec<_> = program.params.iter().filter(|param| param.trainable).collect();
    assert_eq!(trained.len(), 3 * 2 * 2);
    assert_eq!(trained[0].name, "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight");
    assert!(refusal.to_string().contains("lm_head"));
}

#[test]
fn layers_that_round_the_same_sites_share_a_function() {
    let base = Architecture::new(config(json!({})).unwrap());
    let mut scales = Scales::nominal(&base.config);
    scales.0.retain(|name, _| !Scales::names(Site::FfnHidden, 1).contains(name));
    let program = program(&Architecture { int8: Some(scales.clone()), ..base.clone() });
    assert_eq!(function_names(&program), ["attention", "ffn", "ffn_2", "norm"]);

    scales.0.remove("model.layers.2.self_attn.k_proj.weight_scale");
    assert!(scales.check(&base.config).unwrap_err().to_string().contains("2.self_attn.k_proj"));
}

#[test]
fn random_values_depend_on_the_name_and_seed_and_have_their_deviation() {
    let draw = |name, seed| {
        let mut values = vec![0.0; 20_001];
        Init::Random(0.5).fill(name, seed, &mut values);
        values
    };
    let values = draw("a", 0);
    assert!(values == draw("a", 0) && values != draw("b", 0) && values != draw("a", 1));
    let moment = |power| values.iter().map(|value| value.powi(power)).sum::<f32>() / 20_001.0;
    assert!(moment(1).abs() < 0.015 && (moment(2).sqrt() - 0.5).abs() < 0.01);
}

#[test]
fn rope_is_written_so_that_either_layout_alone_gives_the_same() {
    let llama3 = json!({
        "rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
    });
    let mut whole = llama3.clone();
    whole["rope_theta"] = json!(500_000.1);
    let cases = [
        (json!({}), 1e4),
        (json!({ "rope_theta": 100_000, "rope_scaling": null }), 1e5),
        (json!({ "rope_parameters": { "rope_type": "default", "rope_theta": 1e6 } }), 1e6),
        (json!({ "rope_theta": 7.0, "rope_parameters": { "rope_theta": 1e6 } }), 1e6),
        (
            json!({ "rope_theta": 300.0, "rope_scaling": { "type": "linear", "factor": 2.0 } }),
            300.0,
        ),
        (json!({ "rope_theta": 5e5, "rope_scaling": llama3, "max_position_embeddings": 64 }), 5e5),
        (json!({ "rope_parameters": whole, "max_position_embeddings": 64 }), 500_000.1),
    ];
    for (changes, base) in cases {
        let original = config(changes).unwrap();
        let written = original.to_json("float32");
        assert_eq!([&written["rope_theta"], &written["rope_parameters"]["rope_theta"]], [base; 2]);
        assert!(written["rope_scaling"]["rope_theta"].is_null());
        for unknown in [&["rope_parameters"][..], &["rope_theta", "rope_scaling"]] {
            let mut seen = written.clone();
            seen.as_object_mut().unwrap().retain(|key, _| !unknown.contains(&key.as_str()));
            assert_eq!(Config::from_json(seen).unwrap().rope, original.rope, "{written}");
        }
        // A resumed run compares its config with the one that it stored.
        assert_eq!(Config::from_json(written.clone()).unwrap().to_json("float32"), written);
    }
}
