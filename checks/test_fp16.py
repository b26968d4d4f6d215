"""Gradients and logits in simulated fp16, against PyTorch's."""

import statistics

import pytest
import torch
from checkpoints import ROWS, SEQ, loss_on, random_model, relative_error, write_tokens
from commands import column
from fp16_fidelity import CASES, gradient_errors
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from transformers.models.qwen2 import modeling_qwen2

RATE = 1024


def test_every_gradient_of_smollm2_holds(anetrain, shared):
    """The script has the longer cases."""
    text, case = shared / "data/tinyshakespeare.txt", CASES["135M, 1x256"]
    for device, errors in gradient_errors(anetrain.binary, text, case).items():
        assert max(errors.values()) <= 0.1, device
        assert statistics.median(errors.values()) <= 0.01, device


@pytest.mark.parametrize("device", ["sim:m1", "sim:m4"])
def test_keys_and_values_that_are_nearly_equal_keep_their_gradients(anetrain, tmp_path, device):
    """The first steps from a random start give all tokens much the same keys and values."""
    plain = "--batch 2 --warmup 0 --schedule constant --val-fraction 0 --sample-tokens 0".split()
    early = ("--data", "sample", "--steps", 8, "--device", "cpu", "--out", tmp_path / "early")
    anetrain("train", "--model", "tiny", *early, *plain)
    windows = write_tokens(tmp_path / "ids.bin", 128, 256)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "early/model")
    loss_on(model, windows).backward()

    step = f"--steps 1 --optimizer sgd --lr {RATE} --clip 0 --weight-decay 0 --device {device}"
    paths = ("--model", tmp_path / "early/model", "--data", tmp_path / "ids.bin")
    anetrain("train", *paths, "--out", tmp_path / "run", "--strict", *plain, *step.split())
    after = load_file(tmp_path / "run/model/model.safetensors")
    for name, one in model.named_parameters():
        assert relative_error((one - after[name]) / RATE, one.grad) < 0.03, name


def largest_score(model, windows, monkeypatch):
    seen, attend = [], modeling_qwen2.eager_attention_forward

    def watched(module, query, key, *others, scaling, **options):
        keys = key.repeat_interleave(module.num_key_value_groups, 1)
        seen.append((scaling * query @ keys.mT).tril().abs().max().item())
        return attend(module, query, key, *others, scaling=scaling, **options)

    with monkeypatch.context() as patch:
        patch.setattr(modeling_qwen2, "eager_attention_forward", watched)
        model.set_attn_implementation("eager")
        model(windows[:, :-1])
    # The eager softmax is in f32 whatever the model's type.
    model.set_attn_implementation("sdpa")
    return max(seen)


def biased_qwen2(pairs, keys, score, windows, monkeypatch):
    """Query and key biases that give about this score, in every RoPE pair or in the slowest.

    Before their bias, the keys have elements of about the size `keys`.
    """
    model = random_model("qwen2", rope_parameters={"rope_type": "default", "rope_theta": 1e6})
    biases = [
        one
        for name, one in model.named_parameters()
        if name.endswith(("q_proj.bias", "k_proj.bias"))
    ]
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.k_proj.weight *= keys
        for bias in biases:
            large = bias.view(-1, 2, 5)[..., -1:] if pairs == "slow" else bias
            large.normal_(0, 30)
        for _ in range(3):
            factor = (score / largest_score(model, windows, monkeypatch)) ** 0.5
            for bias in biases:
                bias *= factor
    assert largest_score(model, windows, monkeypatch) == pytest.approx(score, rel=0.1)
    return model


@pytest.mark.parametrize("device", ["sim:m1", "sim:m4"])
@pytest.mark.parametrize(("pairs", "keys"), [("slow", 0.1), ("slow", 1), ("all", 1)])
@pytest.mark.parametrize("score", [500, 1000, 2000, 10_000])
def test_large_biases_keep_their_gradients(
    anetrain, tmp_path, monkeypatch, device, pairs, keys, score
):
    windows = write_tokens(tmp_path / "ids.bin", 101)
    model = biased_qwen2(pairs, keys, score, windows, monkeypatch)
    model.save_pretrained(tmp_path / "base")
    loss_on(model.double(), windows).backward()

    step = f"--seq {SEQ} --batch {ROWS} --steps 1 --optimizer sgd --lr {RATE} --warmup 0 --clip 0"
    step += f" --schedule constant --weight-decay 0 --val-fraction 0 --device {device}"
    paths = (
        "--model",
        tmp_path / "base",
        "--data",
        tmp_path / "ids.bin",
        "--out",
        tmp_path / "run",
    )
    events = anetrain.json("train", *paths, *step.split())
    after = load_file(tmp_path / "run/model/model.safetensors")
    errors = {
        name: relative_error((one - after[name]) / RATE, one.grad)
        for name, one in model.named_parameters()
        if one.dim() == 2
    }
    on_host = [text for text in column(events, "notice", "message") if "in f32" in text]
    assert max(errors.values()) < 0.05, errors
    # Centring is enough for biases in slow pairs beside small keys, and never for those in all.
    if pairs == "all" or keys < 1:
        assert len(on_host) == (2 if pairs == "all" else 0)
