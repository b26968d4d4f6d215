"""Whole runs against PyTorch's: the same windows, optimizer, schedule and clipping."""

import math

import pytest
import torch
from commands import column
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"


def loss_of(model, ids, first_window, windows, seq):
    rows = [ids[i * seq : (i + 1) * seq + 1] for i in range(first_window, first_window + windows)]
    tokens = torch.tensor(rows)
    logits = model(tokens[:, :-1]).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def train_in_pytorch(model, ids, rates, rows, seq, optimizer_name="adamw"):
    """The loss and gradient norm of each step."""
    groups = [
        {"params": [p for p in model.parameters() if p.dim() == 2], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0.0},
    ]
    if optimizer_name == "adamw":
        optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=1e-8, fused=True)
    else:
        optimizer = torch.optim.SGD(groups)
    losses, norms = [], []
    for step, rate in enumerate(rates):
        for group in optimizer.param_groups:
            group["lr"] = rate
        loss = loss_of(model, ids, step * rows, rows, seq)
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, norms


def cosine(peak, warmup, steps):
    def factor(step):
        if step <= warmup:
            return step / warmup
        return 0.1 + 0.45 * (1 + math.cos(math.pi * (step - warmup) / (steps - warmup)))

    return [peak * factor(step) for step in range(1, steps + 1)]


@pytest.fixture(scope="module")
def shakespeare(shared):
    return shared / "data/tinyshakespeare.txt"


@pytest.mark.parametrize(("optimizer", "peak"), [("adamw", 3e-3), ("sgd", 0.3)])
def test_a_small_run_ends_at_pytorchs_weights(anetrain, shakespeare, tmp_path, optimizer, peak):
    torch.manual_seed(0)
    sizes = {"hidden_size": 36, "intermediate_size": 50, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=259, initializer_range=0.1, **sizes, **heads))
    model.save_pretrained(tmp_path / "start")
    first = {name: value.clone() for name, value in model.state_dict().items()}

    events = anetrain.json(
        *("train", "--model", tmp_path / "start", "--tokenizer", "bytes", "--data", shakespeare),
        *f"--seq 33 --batch 2 --accum 3 --steps 12 --warmup 4 --lr {peak} --no-shuffle".split(),
        *("--optimizer", optimizer, "--device", "cpu", "--out", tmp_path / "run"),
    )
    rates = cosine(peak, 4, 12)
    losses, norms = train_in_pytorch(model, list(shakespeare.read_bytes()), rates, 6, 33, optimizer)
    assert max(norms) > 1, "clipping must have had something to do"
    assert column(events, "step", "lr") == pytest.approx(rates, rel=1e-12)
    assert column(events, "step", "loss") == pytest.approx(losses, rel=1e-5)
    assert column(events, "step", "grad_norm") == pytest.approx(norms, rel=1e-4)
    ours = AutoModelForCausalLM.from_pretrained(tmp_path / "run/model").state_dict()
    for name, expected in model.state_dict().items():
        assert (ours[name] - expected).norm() < 1e-3 * (expected - first[name]).norm(), name


def test_tiny_learns_shakespeare_with_its_defaults(anetrain, shakespeare, tmp_path):
    events = anetrain.json(
        "train", "--model", "tiny", "--data", shakespeare, "--steps", 200, "--out", tmp_path
    )
    assert events[-1]["loss"] < 2.8
    assert events[-1]["val_loss"] < 2.8
    assert column(events, "sample", "text")[-1]


@pytest.fixture(scope="module")
def smollm2_in_pytorch(shakespeare):
    """The losses of a run of 10 steps with anetrain's default optimizer and rate."""
    ids = AutoTokenizer.from_pretrained(SMOLLM2)(shakespeare.read_text()[:20_000]).input_ids
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    return train_in_pytorch(model, ids, cosine(5e-5, 3, 10), 1, 256)[0]


@pytest.mark.parametrize(("device", "tolerance"), [("cpu", 0.001), ("sim", 0.01)])
def test_smollm2_follows_pytorch_and_learns(
    anetrain, shakespeare, smollm2_in_pytorch, tmp_path, device, tolerance
):
    run = tmp_path / "run"
    command = (
        *("train", "--model", SMOLLM2, "--data", shakespeare, "--device", device, "--out", run),
        *"--batch 1 --seq 256 --steps 10 --warmup 3 --no-shuffle".split(),
        *"--eval-batches 4 --sample-tokens 8".split(),
    )
    events = anetrain.json(*command)
    losses = column(events, "step", "loss")
    worst = max(
        abs(ours / theirs - 1) for ours, theirs in zip(losses, smollm2_in_pytorch, strict=True)
    )
    before, after = column(events, "eval", "loss")
    print(f"{device}: losses within {worst:.2e}; held-out loss from {before:.4f} to {after:.4f}")
    assert worst < tolerance
    assert after < before

    text = shakespeare.read_text()[-600:]
    (tmp_path / "end.txt").write_text(text)
    score = anetrain.json("eval", "--model", run, "--data", tmp_path / "end.txt", "--seq", 256)[-1]
    ids = AutoTokenizer.from_pretrained(run / "model")(text).input_ids
    with torch.no_grad():
        opened = AutoModelForCausalLM.from_pretrained(run / "model")
        expected = loss_of(opened, ids, 0, 1, len(ids) - 1).item()
        assert score["loss"] == pytest.approx(expected, rel=1e-4)
