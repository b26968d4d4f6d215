"""Models and adapters that MLX writes, and our exports as mlx-lm runs them."""

import json
import shutil

import mlx_oracle
import pytest
import torch
from checkpoints import (
    FAMILIES,
    LATER_FAMILIES,
    LONG_ROPE,
    SEQ,
    loss_on,
    random_model,
    write_tokens,
)
from peft import PeftModel
from safetensors.torch import load_file
from test_models import ONE_PLAIN_STEP, RATE, gradient_errors
from transformers import AutoModelForCausalLM

# Every row is a whole number of groups of 32.
GROUPED = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "head_dim": 32,
}
OF_FAMILY = {
    "granite4": {"shared_intermediate_size": 96},
    "lfm2": {"block_multiple_of": 32},
    "qwen3_5": {"linear_key_head_dim": 32, "linear_value_head_dim": 32},
    "gemma4": {"global_head_dim": 64, "hidden_size_per_layer_input": 32},
    # mlx-lm rounds the root of the width to bf16.
    "gemma3": {"hidden_size": 64},
    "phi3": {"rope_parameters": LONG_ROPE | {"partial_rotary_factor": 0.1875}},
}
# mlx-lm ignores a window that every layer has, as the export says.
EVERY_FAMILY = [name for name in FAMILIES | LATER_FAMILIES if name != "mistral_window"]


def grouped_model(family, **changes):
    return random_model(family, **GROUPED | OF_FAMILY.get(family, {}) | changes)


@pytest.fixture
def windows(tmp_path):
    return write_tokens(tmp_path / "ids.bin", 101)


@pytest.fixture
def run(runner, windows):
    return runner(SEQ, "--strict")


@pytest.fixture
def export(anetrain, tmp_path):
    def export(model, out, *options, kind="mlx", status=0):
        paths = ("--model", tmp_path / model, "--out", tmp_path / out)
        return anetrain("export", *paths, "--format", kind, *options, status=status).stderr

    return export


@pytest.fixture
def quantize(export, tmp_path):
    """Has MLX convert a model into the folder `theirs`."""

    def quantize(model, bits, dtype="bfloat16", **options):
        model.save_pretrained(tmp_path / "start")
        # mlx-lm reads the keys of published configs, which `transformers` no longer writes.
        export("start", "spelt")
        shutil.copy(tmp_path / "spelt/config.json", tmp_path / "start")
        mlx_oracle.convert(tmp_path / "start", tmp_path / "theirs", bits, dtype, **options)
        return tmp_path / "theirs"

    return quantize


def in_pytorch(model, folder):
    missing = model.load_state_dict(mlx_oracle.dequantized(folder), strict=False).missing_keys
    assert set(missing) <= {"lm_head.weight"}
    return model


@pytest.mark.parametrize(
    ("bits", "group", "dtype"),
    [
        (2, 32, "float16"),
        (3, 64, "bfloat16"),
        (4, 64, "float16"),
        (4, 32, "float32"),
        (5, 128, "bfloat16"),
        (6, 32, "float16"),
        (8, 128, "bfloat16"),
    ],
)
def test_every_width_gives_pytorchs_loss_on_the_dequantised_weights(
    quantize, run, windows, bits, group, dtype
):
    model = grouped_model("qwen2")
    expected = loss_on(in_pytorch(model, quantize(model, bits, dtype, group=group)), windows).item()
    for device, tolerance in [("cpu", 1e-5), ("sim:m1", 3e-3), ("gpu", 1e-3)]:
        assert run("eval", "theirs", "--device", device) == pytest.approx(expected, rel=tolerance)


def mixed(path, _):
    by_module = {
        "down_proj": {"bits": 6, "group_size": 64},
        "lm_head": {"bits": 8, "group_size": 128},
        "v_proj": False,
    }
    return by_module.get(path.split(".")[-1], True)


@pytest.mark.parametrize(("device", "tolerance"), [("cpu", 1e-4), ("sim:m1", 0.03)])
@pytest.mark.parametrize("options", [(), ("--recompute",)])
def test_an_adapter_on_mixed_widths_gets_pefts_gradients(
    quantize, run, windows, tmp_path, device, tolerance, options
):
    model = grouped_model("llama", num_hidden_layers=3)
    in_pytorch(model, quantize(model, 3, quant_predicate=mixed))
    # One step makes B nonzero, so that A has a gradient too.
    run("train", "theirs", "--device", "cpu", "--lora-rank", 4, "--steps", 1, "--lr", 0.02)
    (tmp_path / "run/adapter").rename(tmp_path / "adapter")
    (tmp_path / "run").rename(tmp_path / "first")
    adapted = PeftModel.from_pretrained(model, tmp_path / "adapter", is_trainable=True)
    expected = loss_on(adapted, windows)
    expected.backward()

    loss = run("train", "adapter", "--device", device, "--lora-rank", 4, *ONE_PLAIN_STEP, *options)
    assert loss == pytest.approx(expected.item(), rel=tolerance / 10)
    before = {n.replace(".default", ""): p for n, p in adapted.named_parameters() if "lora_" in n}
    after = load_file(tmp_path / "run/adapter/adapter_model.safetensors")
    assert max(gradient_errors(before, after, RATE).values()) < tolerance


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_each_family_gets_mlxs_loss_from_mlxs_files(
    quantize, export, run, windows, tmp_path, family
):
    theirs = quantize(grouped_model(family), 4)
    expected = mlx_oracle.loss(mlx_oracle.load(theirs), windows)
    assert run("eval", "theirs") == pytest.approx(expected, rel=2e-5)
    export("theirs", "widened", kind="hf")
    assert run("eval", "widened") == pytest.approx(expected, rel=2e-5)


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_mlx_gets_our_loss_from_each_familys_exports(export, run, windows, tmp_path, family):
    grouped_model(family).save_pretrained(tmp_path / "start")
    run("train", "start", "--lora-rank", 2, "--steps", 2, "--lr", 0.02, "--val-fraction", 0)
    tuned = run("eval", "run")
    assert tuned < run("eval", "start") - 0.1

    def their_loss(*names):
        return mlx_oracle.loss(mlx_oracle.load(*(tmp_path / name for name in names)), windows)

    export("run", "merged", "--dtype", "f32")
    assert their_loss("merged") == pytest.approx(tuned, rel=2e-5)
    export("start", "base", "--dtype", "f32")
    export("run", "adapter", "--adapter")
    assert their_loss("base", "adapter") == pytest.approx(tuned, rel=2e-5)
    export("run", "int4", "--dtype", "int4")
    assert their_loss("int4") == pytest.approx(run("eval", "int4"), rel=2e-5)
    assert their_loss("int4") == pytest.approx(tuned, rel=0.05)


@pytest.mark.parametrize("dtype", ["f16", "bf16", "int8"])
def test_mlx_gets_our_loss_in_the_other_types(export, run, windows, tmp_path, dtype):
    grouped_model("llama").save_pretrained(tmp_path / "start")
    export("start", "out", "--dtype", dtype)
    theirs = mlx_oracle.loss(mlx_oracle.load(tmp_path / "out"), windows)
    assert theirs == pytest.approx(run("eval", "out"), rel=2e-5)
    assert theirs == pytest.approx(run("eval", "start"), rel=3e-3)


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("qwen3", None),
        ("phi3", None),
        ("qwen3_5", None),
        ("llama", ["self_attn.q_proj", "lm_head", "model.embed_tokens"]),
        ("qwen2", ["self_attn.v_proj", "model.embed_tokens"]),
    ],
)
def test_an_adapter_of_mlx_on_its_last_layer_gives_its_loss(
    quantize, run, windows, tmp_path, family, keys
):
    base = quantize(grouped_model(family), 4)
    mlx_oracle.write_adapter(base, tmp_path / "adapters", layers=1, keys=keys)
    expected = mlx_oracle.loss(mlx_oracle.load(base, tmp_path / "adapters"), windows)
    assert expected != pytest.approx(run("eval", "theirs"), rel=2e-4)
    assert run("eval", "adapters") == pytest.approx(expected, rel=2e-5)


def test_an_adapter_trained_on_int4_runs_in_mlx_on_the_same_base(export, run, windows, tmp_path):
    grouped_model("qwen3").save_pretrained(tmp_path / "start")
    run("train", "start", "--lora-rank", 2, "--base-dtype", "int4", "--steps", 2, "--lr", 0.02)
    assert "--format mlx --base-dtype int4" in export("run", "adapter", "--adapter")
    export("start", "base", "--base-dtype", "int4")
    theirs = mlx_oracle.loss(mlx_oracle.load(tmp_path / "base", tmp_path / "adapter"), windows)
    # The export rounds the gains to bf16.
    assert theirs == pytest.approx(run("eval", "run"), rel=1e-3)
    assert run("eval", "adapter") == run("eval", "run")


def test_a_quantised_model_trains_whole_and_goes_back_to_transformers(
    quantize, run, windows, tmp_path
):
    quantize(grouped_model("qwen3"), 4)
    run("train", "theirs", "--steps", 1)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "run/model")
    assert run("eval", "run") == pytest.approx(loss_on(model, windows).item(), rel=1e-5)


def test_what_cannot_cross_is_refused_with_a_way_forward(anetrain, quantize, export, tmp_path):
    def refusal(name):
        return anetrain("eval", "--model", tmp_path / name, "--data", "sample", status=1).stderr

    base = quantize(grouped_model("qwen3"), 4, mode="mxfp4")
    assert "mxfp4" in refusal("theirs") and "--base-dtype int4" in refusal("theirs")
    mlx_oracle.write_adapter(base, tmp_path / "adapters", layers=1)
    config = tmp_path / "adapters/adapter_config.json"
    config.write_text(config.read_text().replace('"lora",', '"dora",'))
    assert "dora" in refusal("adapters") and "mlx_lm.fuse" in refusal("adapters")
    assert "--lora-rank" in export("start", "out", "--adapter", status=1)
    random_model("mistral_window").save_pretrained(tmp_path / "sliding")
    assert "differ past 7 tokens" in export("sliding", "out")


def test_groups_may_span_the_layers_parts_of_gemma_4s_second_table(quantize, run, windows):
    theirs = quantize(grouped_model("gemma4"), 4, group=64)
    expected = mlx_oracle.loss(mlx_oracle.load(theirs), windows)
    assert run("eval", "theirs") == pytest.approx(expected, rel=2e-5)


@pytest.mark.parametrize("bits", [3, 4, 8])
def test_decoding_follows_pytorch_on_the_dequantised_weights(anetrain, quantize, bits):
    model = grouped_model("qwen3", vocab_size=256)
    folder = quantize(model, bits)
    options = ("--tokenizer", "bytes", "--prompt", "Once", "--temperature", 0, "--max-tokens", 24)
    ours = anetrain.json("generate", "--model", folder, *options)[-1]["token_ids"]
    prompt = torch.tensor([list(b"Once")])
    theirs = in_pytorch(model, folder).generate(prompt, max_new_tokens=24, do_sample=False)
    assert ours == theirs[0, 4:].tolist()


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}
SLIDING = {"use_sliding_window": True, "sliding_window": 4}


@pytest.mark.parametrize(
    ("model_type", "options", "status", "message"),
    [
        ("qwen3", {"rope_scaling": YARN}, 0, None),
        ("llama", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}, 0, None),
        ("llama", {"attention_bias": True, "head_dim": 16}, 0, None),
        ("smollm3", SLIDING | {"no_rope_layer_interval": 2}, 0, None),
        ("qwen2", SLIDING | {"max_window_layers": 1}, 0, "differ past 4 tokens"),
        ("llama", {"rope_scaling": YARN | {"attention_factor": 1.5}}, 1, "attention_factor"),
        ("llama", {"rope_scaling": YARN | {"truncate": False}}, 1, "scaling of RoPE"),
        ("phi3", {"rope_scaling": YARN}, 1, "scaling of RoPE"),
        ("qwen3", {"attention_bias": True}, 1, "attention_bias"),
        ("qwen2", {"head_dim": 16}, 1, "head_dim"),
    ],
)
def test_an_unusual_option_gives_our_loss_in_mlx_or_a_message(
    export, run, windows, tmp_path, model_type, options, status, message
):
    sizes = GROUPED | {"vocab_size": 101, "num_hidden_layers": 2, "num_key_value_heads": 2}
    rest = {"max_position_embeddings": 32, "initializer_range": 0.2, "model_type": model_type}
    (tmp_path / "config.json").write_text(json.dumps(sizes | rest | options))
    said = export("config.json", "out", "--dtype", "f32", status=status)
    if message:
        assert message in said
    else:
        assert "mlx-lm" not in said
        theirs = mlx_oracle.loss(mlx_oracle.load(tmp_path / "out"), windows)
        assert theirs == pytest.approx(run("eval", "out"), rel=2e-5)


def test_an_export_has_the_bits_that_were_asked_for_whatever_the_base_has(
    quantize, export, run, windows, tmp_path
):
    quantize(grouped_model("qwen3"), 3)
    for bits in [4, 8]:
        export("theirs", "out", "--dtype", f"int{bits}")
        config = json.loads((tmp_path / "out/config.json").read_text())
        assert config["quantization"]["bits"] == bits
    theirs = mlx_oracle.loss(mlx_oracle.load(tmp_path / "out"), windows)
    assert theirs == pytest.approx(run("eval", "theirs"), rel=3e-3)


def test_an_export_does_not_replace_one_for_another_program(export, run, tmp_path):
    grouped_model("qwen3").save_pretrained(tmp_path / "start")
    run("train", "start", "--lora-rank", 2, "--steps", 1)
    for other, options in [("hf", ()), ("peft", ("--adapter",))]:
        export("run", f"mlx-{other}", *options)
        export("run", other, kind=other)
        assert "another format" in export("run", f"mlx-{other}", kind=other, status=1)
        assert "another format" in export("run", other, *options, status=1)
