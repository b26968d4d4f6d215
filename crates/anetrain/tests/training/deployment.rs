//! Int8 and `export`, from a run to the files that it becomes.

use serde_json::Value;

use crate::project::{Project, TRAIN, field};

const SCORE: &str = "eval --data text.txt --seq 16";

crate::on_both_devices!(
    a_run_for_int8_learns_and_scores_the_same_wherever_its_scales_go,
    an_adapter_for_int8_scores_the_same_once_merged,
);

fn loss(project: &Project, options: &str) -> f64 {
    project.result(&format!("{SCORE} {options}"))["loss"].as_f64().unwrap()
}

fn train_and_export(device: &str, options: &str, learns: f64) {
    let project = Project::new();
    project.write("data/train.txt", project.read("text.txt"));
    project.write("data/valid.txt", project.read("text.txt"));
    let train = TRAIN.replace("text.txt", "data");
    let events = project.json(&format!(
        "{train} --device {device} --qat int8 --steps 20 --lr 0.02 --sample-tokens 4 --out run {options}"
    ));
    let [first, last] = field(&events, "eval", "loss")[..] else { panic!("two evaluations") };
    assert!(last < first - learns, "{first} to {last}");

    project.result("export --model run --format hf --out merged");
    for model in ["run", "merged"] {
        let options = format!("--model {model} --quantize int8 --device {device}");
        project.says(&format!("{SCORE} {options}"), 0, &["that the model was trained with"]);
        // A code may flip where fp16 or a merge rounds differently, which moves the loss a little.
        assert!((loss(&project, &options) - last).abs() < 5e-3, "{model}");
    }
}

fn a_run_for_int8_learns_and_scores_the_same_wherever_its_scales_go(device: &str) {
    train_and_export(device, "", 1.0);
}

fn an_adapter_for_int8_scores_the_same_once_merged(device: &str) {
    train_and_export(device, "--lora-rank 4", 0.2);
}

#[test]
fn scales_grow_with_the_weights() {
    let project = Project::new();
    let scale_after = |steps: u32| {
        project.json(&format!("{TRAIN} --qat int8 --lr 0.1 --steps {steps} --out {steps}"));
        let file: Value =
            serde_json::from_slice(&project.read(&format!("{steps}/model/int8_scales.json")))
                .unwrap();
        file["scales"]["model.layers.0.mlp.down_proj.weight_scale"].as_f64().unwrap()
    };
    assert!(scale_after(20) > 2.0 * scale_after(1));
}

#[test]
fn a_linear_whose_input_has_outliers_is_reported_and_left_in_floating_point() {
    let project = Project::new();
    project.json(&format!("{TRAIN} --steps 20 --lr 0.02 --out run"));
    let exact = loss(&project, "--model run");

    // One hidden channel grows and its reader shrinks, which leaves the function as it was.
    let mut bytes = project.read("run/model/model.safetensors");
    let (header, tensors) = safetensors::SafeTensors::read_metadata(&bytes).unwrap();
    for (module, stride, count, factor) in
        [("v_proj", 1, 16, 1024.0), ("o_proj", 8, 32, 1.0 / 1024.0)]
    {
        let start = tensors
            .info(&format!("model.layers.1.self_attn.{module}.weight"))
            .unwrap()
            .data_offsets
            .0;
        let (floats, _) = bytes[8 + header + start..].as_chunks_mut();
        for float in floats.iter_mut().step_by(stride).take(count) {
            *float = (f32::from_le_bytes(*float) * factor).to_le_bytes();
        }
    }
    project.write("run/model/model.safetensors", bytes);
    project.says(&format!("{SCORE} --model run --quantize int8"), 0, &["o_proj in layer 1"]);
    let rounded = loss(&project, "--model run --quantize int8");
    assert!(rounded != exact && (rounded - exact).abs() < 0.02, "{rounded} against {exact}");
}

#[test]
fn a_type_or_option_that_a_format_lacks_is_refused() {
    let project = Project::new();
    let cases = [
        ("hf --dtype int8", 1, "gguf, mlx or coreml"),
        ("llama2c --dtype f16", 1, "f32 only"),
        ("coreml --dtype bf16", 1, "f16 or int8"),
        ("coreml --seq 100000", 1, "8192"),
        ("gguf --data text.txt", 1, "coreml"),
        ("peft", 1, "--lora-rank"),
        ("onnx", 2, "llama2c"),
    ];
    for (options, status, cause) in cases {
        project.says(
            &format!("export --model config.json --out out --format {options}"),
            status,
            &[cause],
        );
    }
    assert!(!project.path("out").exists());
}

#[test]
fn core_ml_needs_neither_data_nor_a_tokenizer() {
    let project = Project::new();
    let export =
        "export --model config.json --format coreml --dtype int8 --seq 8 --out m.mlpackage";
    project.says(export, 0, &["arbitrary token ids", "14 of 14"]);
    project.write("sample", "short");
    project.says(&format!("{export} --tokenizer bytes"), 0, &["built-in sample"]);
    assert!(!project.read("m.mlpackage/Data/com.apple.CoreML/weights/weight.bin").is_empty());
}
