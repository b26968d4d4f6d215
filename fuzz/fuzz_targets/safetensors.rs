//! Any bytes, as a folder's weights or as an adapter's, are read in full or refused.

#![no_main]

use std::fs;

use anetrain_formats::StoredModel;

const CONFIG: &str = r#"{"model_type": "qwen2", "vocab_size": 3, "hidden_size": 2,
    "intermediate_size": 1, "num_hidden_layers": 1, "num_attention_heads": 1}"#;
const ADAPTER: &str =
    r#"{"peft_type": "LORA", "r": 1, "lora_alpha": 1, "base_model_name_or_path": "base"}"#;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let adapter = tempfile::tempdir().unwrap();
    let [base, config] = ["base", "config.json"].map(|name| adapter.path().join(name));
    let open = |path| StoredModel::open(path, 0, &|id| Err(id.into()));
    fs::write(&config, CONFIG).unwrap();
    let random = open(&config).unwrap();
    let program = random.program().unwrap();
    random.save(&base, &program, &random.weights(&program)).unwrap();
    fs::write(adapter.path().join("adapter_config.json"), ADAPTER).unwrap();

    for (folder, file) in
        [(adapter.path(), "adapter_model.safetensors"), (base.as_path(), "model.safetensors")]
    {
        fs::write(folder.join(file), bytes).unwrap();
        let Ok(model) = open(folder).map(StoredModel::merged) else { continue };
        let weights = model.weights(&program);
        program.params.iter().for_each(|param| drop(weights.named(&param.name)));
    }
});
