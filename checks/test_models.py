"""Each family's loss and gradients against `transformers`, adapters against PEFT, and int8 against
a few lines of PyTorch."""

import json
import struct

import pytest
import torch
from checkpoints import FAMILIES, ROWS, SEQ, loss_on, random_model, relative_error, write_tokens
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

DEVICES = [("cpu", 1e-4), ("sim", 0.03)]
# A large rate keeps the rounding of the weights far below the gradients that are read from them.
RATE = 1024
ONE_PLAIN_STEP = (
    *("--optimizer", "sgd", "--lr", RATE, "--warmup", 0, "--schedule", "constant", "--steps", 1),
    *("--clip", 0, "--weight-decay", 0, "--batch", ROWS, "--val-fraction", 0, "--no-shuffle"),
)


@pytest.fixture
def windows(tmp_path):
    return write_tokens(tmp_path / "ids.bin", 101)


@pytest.fixture
def run(runner):
    return runner(SEQ)


def gradient_errors(parameters, stepped, rate=RATE):
    """For each parameter, how far the step that was taken is from PyTorch's gradient."""
    assert set(parameters) == set(stepped)
    return {
        name: relative_error((parameter - stepped[name]) / rate, parameter.grad)
        for name, parameter in parameters.items()
    }


@pytest.mark.parametrize(("device", "tolerance"), DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
def test_the_loss_and_every_gradient_match(run, windows, tmp_path, family, device, tolerance):
    model = random_model(family)
    model.save_pretrained(tmp_path / "start", max_shard_size="60KB")
    assert (tmp_path / "start/model.safetensors.index.json").exists()
    expected = loss_on(model, windows)
    expected.backward()

    loss = run("train", "start", "--device", device, "--strict", *ONE_PLAIN_STEP)
    assert loss == pytest.approx(expected.item(), rel=tolerance / 10)
    stepped = load_file(tmp_path / "run/model/model.safetensors")
    errors = gradient_errors(dict(model.named_parameters()), stepped)
    print(family, device, max(errors.values()))
    assert max(errors.values()) < tolerance, errors


@pytest.mark.parametrize(("family", "type_key"), [("llama3", "rope_type"), ("linear", "type")])
def test_the_older_layout_of_rope_gives_the_same_loss(run, windows, tmp_path, family, type_key):
    model = random_model(family)
    model.save_pretrained(tmp_path / "start")
    config = json.loads((tmp_path / "start/config.json").read_text())
    rope = config.pop("rope_parameters")
    rope[type_key] = rope.pop("rope_type")
    config |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}
    (tmp_path / "start/config.json").write_text(json.dumps(config))
    assert run("eval", "start") == pytest.approx(loss_on(model, windows).item(), rel=1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_weights_load_exactly(run, windows, tmp_path, dtype):
    random_model("qwen3").to(dtype).save_pretrained(tmp_path / "start")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "start", dtype=torch.float32)
    assert run("eval", "start") == pytest.approx(loss_on(model, windows).item(), rel=1e-5)


def adapted(tmp_path, **options):
    """A model under an adapter of PEFT's making, in which B is random too."""
    random_model("qwen2").save_pretrained(tmp_path / "base")
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    model = get_peft_model(base, LoraConfig(r=4, init_lora_weights=False, **options))
    model.save_pretrained(tmp_path / "adapter")
    return model


@pytest.mark.parametrize(("device", "tolerance"), DEVICES)
def test_an_adapters_gradients_match_pefts(run, windows, tmp_path, device, tolerance):
    model = adapted(tmp_path, lora_alpha=6, target_modules="all-linear")
    loss_on(model, windows).backward()
    lora = ("--lora-rank", 4, "--lora-alpha", 6)
    run("train", "adapter", "--device", device, "--strict", *lora, *ONE_PLAIN_STEP)

    trained = {n.replace(".default", ""): p for n, p in model.named_parameters() if p.requires_grad}
    errors = gradient_errors(trained, load_file(tmp_path / "run/adapter/adapter_model.safetensors"))
    assert max(errors.values()) < tolerance, errors


def test_an_adapter_on_some_layers_with_rank_stabilised_scaling_loads(run, windows, tmp_path):
    targets = {"target_modules": ["k_proj", "down_proj"], "layers_to_transform": [1]}
    model = adapted(tmp_path, lora_alpha=5, use_rslora=True, **targets)
    assert run("eval", "adapter") == pytest.approx(loss_on(model, windows).item(), rel=1e-5)


def test_our_adapter_is_the_same_reloaded_merged_and_in_peft(anetrain, run, windows, tmp_path):
    base = random_model("qwen3")
    base.save_pretrained(tmp_path / "base")
    lora = ("--lora-rank", 4, "--lora-alpha", 64, "--lora-targets", "q_proj,v_proj,up_proj")
    run("train", "base", *lora, "--steps", 3, "--lr", 0.003, "--val-fraction", 0)
    for kind in ["peft", "hf"]:
        anetrain("export", "--model", tmp_path / "run", "--format", kind, "--out", tmp_path / kind)

    in_peft = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "peft")
    expected = loss_on(in_peft, windows).item()
    assert expected < loss_on(base, windows).item() - 0.1
    for model in ["run", "peft", "hf"]:
        assert run("eval", model) == pytest.approx(expected, rel=1e-5), model
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    assert relative_error(merged(windows).logits, in_peft(windows).logits) < 1e-5


def through_int8(x, scale):
    """The Neural Engine's rounding, but for ties in fp16, with a straight-through gradient."""
    steps = (x.half().float() * torch.tensor(1 / scale).half().float()).half().float()
    codes = (steps.sign() * (steps.abs() + 0.5).floor()).clamp(-128, 127)
    return x + ((codes * scale).half().float() - x).detach()


def round_linears(model, scales):
    first_reader = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}
    for name, linear in model.named_modules():
        if f"{name}.weight_scale" in scales:
            block, _, kind = name.rpartition(".")
            pair = f"{block}.{first_reader.get(kind, kind)}.input_scale", f"{name}.weight_scale"
            linear.forward = lambda x, linear=linear, pair=pair: torch.nn.functional.linear(
                through_int8(x, scales[pair[0]]),
                through_int8(linear.weight, scales[pair[1]]),
                linear.bias,
            )


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_training_for_int8_rounds_and_passes_gradients_straight_through(
    run, windows, tmp_path, device
):
    """Scales this coarse move the gradients by much more than a flipped code here and there."""
    model = random_model("qwen2", num_hidden_layers=1)
    model.save_pretrained(tmp_path / "start")
    loss_on(model, windows).backward()
    unrounded = {name: parameter.grad for name, parameter in model.named_parameters()}
    model.zero_grad()
    linears = [name for name, _ in model.named_modules() if name.endswith("_proj")]
    scales = {f"{name}.weight_scale": 0.125 for name in linears}
    firsts = [
        name for name in linears if name.endswith(("q_proj", "o_proj", "gate_proj", "n_proj"))
    ]
    # The error of flipped codes grows with the root of this step.
    scales |= {f"{name}.input_scale": 1 / 128 for name in firsts}
    (tmp_path / "start/int8_scales.json").write_text(json.dumps({"version": 1, "scales": scales}))
    round_linears(model, scales)
    expected = loss_on(model, windows)
    expected.backward()

    scored = run("eval", "start", "--device", device, "--quantize", "int8")
    trained = run("train", "start", "--device", device, "--qat", "int8", *ONE_PLAIN_STEP)
    assert [scored, trained] == pytest.approx([expected.item()] * 2, rel=1e-3)
    parameters = dict(model.named_parameters())
    errors = gradient_errors(parameters, load_file(tmp_path / "run/model/model.safetensors"))
    assert max(errors.values()) < 0.03, errors
    assert min(relative_error(unrounded[name], p.grad) for name, p in parameters.items()) > 0.1


def maderix_loss(layers, final_gain, table, windows, heads, key_value_heads):
    """The forward pass of maderix/ANE's dynamic pipeline, from its description."""

    def norm(x, gain):
        return x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * gain

    def turn_neighbours(x):
        pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)).contiguous())
        frequencies = 10000.0 ** -(torch.arange(pairs.shape[-1]) / pairs.shape[-1])
        return torch.view_as_real(
            pairs * (1j * torch.arange(SEQ).outer(frequencies)).exp()
        ).flatten(-2)

    def split(x, count):
        return x.unflatten(-1, (count, -1)).transpose(1, 2)[:, torch.arange(heads) % count]

    x, branch, functional = table[windows[:, :-1]], (2 * len(layers)) ** -0.5, torch.nn.functional
    for wq, wk, wv, wo, w1, w2, w3, attention_gain, ffn_gain in layers:
        h = norm(x, attention_gain)
        q, k, v = split(h @ wq.T, heads), *(split(h @ w.T, key_value_heads) for w in [wk, wv])
        q, k = turn_neighbours(q), turn_neighbours(k)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + branch * mixed.transpose(1, 2).flatten(2) @ wo.T
        h = norm(x, ffn_gain)
        x = x + branch * (functional.silu(h @ w1.T) * (h @ w3.T)) @ w2.T
    logits = norm(x, final_gain) @ table.T
    return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten()).item()


def test_a_maderix_checkpoint_computes_what_it_did_there(run, windows, tmp_path):
    torch.manual_seed(0)
    width, hidden, heads, key_value_heads, size = 20, 27, 6, 2, 8
    q, kv = heads * size, key_value_heads * size
    shapes = [(q, width), (kv, width), (kv, width), (width, q)]
    shapes += [(hidden, width), (width, hidden), (hidden, width), (width,), (width,)]
    layers = [[torch.randn(shape) * 0.6 for shape in shapes] for _ in range(3)]
    final_gain, table = torch.randn(width), torch.randn(101, width) * 0.5

    sizes = struct.pack("<10i", 0x424C5A54, 4, 0, 0, 3, 101, width, hidden, heads, 256)
    with (tmp_path / "ckpt.bin").open("wb") as file:
        file.write(sizes + bytes(44) + struct.pack("<3i", key_value_heads, size, q))
        for group in [*layers, [final_gain], [table]]:
            weights = b"".join(tensor.numpy().tobytes() for tensor in group)
            file.write(weights + b"\xff" * 2 * len(weights))
    expected = maderix_loss(layers, final_gain, table, windows, heads, key_value_heads)
    assert run("eval", "ckpt.bin") == pytest.approx(expected, rel=1e-5)
