"""Each objective against TRL's, and Muon against PyTorch's, on the same tokens."""

import json
import math

import pytest
import torch
from checkpoints import random_model, relative_error
from commands import column
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl.experimental.async_distillation.async_distillation_trainer import _add_tail_bucket
from trl.experimental.gkd import GKDTrainer
from trl_training import logs_of, trainer_of

STEPS = 10
RATE = 5e-4
TOLERANCES = {"cpu": {"abs": 1e-4}, "sim": {"rel": 0.01}}
STEADY = ("--steps", STEPS, "--lr", RATE, "--schedule", "constant", "--warmup", 0)
# Every step takes all rows, in several micro-batches.
WHOLE = ("--batch", 2, "--accum", 4, "--seq", 40, "--val-fraction", 0, "--sample-tokens", 0)

PAIRS = [
    {
        "prompt": f"Q: {n} and {n * n}?",
        "chosen": f" {n + n * n}" + "!" * (n % 3),
        "rejected": " no " + "idea " * (n % 4) + str(n),
    }
    for n in range(7)
]
LABELLED = [
    {"prompt": pair["prompt"], "completion": pair[side], "label": side == "chosen"}
    for side, pairs in (("chosen", PAIRS), ("rejected", PAIRS[:2]))
    for pair in pairs
]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A folder with a small student and a wider teacher, which share a tokenizer of 300 ids."""
    folder = tmp_path_factory.mktemp("models")
    text = [value for pair in PAIRS for value in pair.values()]
    published = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M")
    tokenizer = published.train_new_from_iterator(text, vocab_size=300)
    tokenizer.pad_token, tokenizer.bos_token = tokenizer.eos_token, None
    for name, width in (("student", 60), ("teacher", 72)):
        model = random_model("llama3", vocab_size=len(tokenizer), hidden_size=width)
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    return folder


def opened(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return {"model": model, "processing_class": AutoTokenizer.from_pretrained(folder)}


@pytest.mark.parametrize(
    ("objective", "settings"),
    [("dpo", {}), ("orpo", {"beta": 0.5}), ("kto", {"desirable_weight": 1.5})],
)
def test_ten_steps_equal_trls(anetrain, models, tmp_path, objective, settings):
    rows = LABELLED if objective == "kto" else PAIRS
    student = models / "student"
    trainer = trainer_of(
        objective, opened(student), rows, tmp_path, max_steps=STEPS, learning_rate=RATE, **settings
    )
    logs = logs_of(trainer)
    theirs = {name: [log[name] for log in logs] for name in logs[0]}
    assert theirs["loss"][-1] < 0.9 * theirs["loss"][0]

    flags = [word for name, it in settings.items() for word in ("--" + name.replace("_", "-"), it)]
    # TRL shuffles once, and then gives each prompt the answer before it to estimate KTO's KL.
    shuffled = Dataset.from_list(rows).shuffle(seed=trainer.args.seed)
    # We take the answer that lies `far` further on, so this order makes the same pairs.
    far = int(0.618 * len(rows)) if objective == "kto" else -1
    order = sorted(range(len(rows)), key=lambda index: -far * index % len(rows))
    data = write_rows(tmp_path / "rows.jsonl", shuffled.select(order))
    for device, tolerance in TOLERANCES.items():
        events = anetrain.json(
            *("train", "--model", student, "--data", data, "--objective", objective, *flags),
            *(*STEADY, *WHOLE, "--device", device, "--out", tmp_path / device),
        )
        losses = column(events, "step", "loss")
        worst = max(abs(a - b) for a, b in zip(losses, theirs["loss"], strict=True))
        print(f"{objective} on {device}: losses within {worst:.1e}")
        assert losses == pytest.approx(theirs["loss"], **tolerance)
        if objective == "dpo":
            assert losses[0] == pytest.approx(math.log(2), abs=1e-12)
        if device == "cpu":
            names = {"margin": "rewards/margins", "chosen_reward": "rewards/chosen"}
            names |= {"kl": "kl"} if objective == "kto" else {"accuracy": "rewards/accuracies"}
            for ours, name in names.items():
                assert column(events, "step", ours)[1:] == pytest.approx(theirs[name][1:], abs=1e-3)
    assert objective != "kto" or max(theirs["kl"]) > 0.1, "the KL must have had an effect"


def distil_in_pytorch(models, top_k):
    """With every id, the loss is that of TRL's GKD. With fewer, the rest is one more outcome."""
    student, teacher = opened(models / "student"), opened(models / "teacher")["model"]
    model, tokenizer = student["model"], student["processing_class"]
    groups = [
        {"params": [p for p in model.parameters() if p.dim() == dim], "weight_decay": decay}
        for dim, decay in ((2, 0.1), (1, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, lr=RATE, betas=(0.9, 0.95))

    def logits_of(model):
        def of_answer(pair):
            ids = tokenizer(pair["prompt"] + pair["chosen"] + tokenizer.eos_token).input_ids
            start = len(tokenizer(pair["prompt"]).input_ids)
            return model(torch.tensor([ids[:-1]])).logits[0, start - 1 :]

        return torch.cat([of_answer(pair) for pair in PAIRS])[None]

    wanted, losses = logits_of(teacher).detach(), []
    for _ in range(STEPS):
        own, target = logits_of(model), wanted
        if top_k < wanted.shape[-1]:
            target, ids = wanted.log_softmax(-1).topk(top_k)
            own, target = (
                _add_tail_bucket(it, torch.ones_like(ids, dtype=torch.bool))[0]
                for it in (own.log_softmax(-1).gather(-1, ids), target)
            )
        labels = torch.zeros(own.shape[:2], dtype=torch.long)
        loss = GKDTrainer.generalized_jsd_loss(own, target, labels, beta=0.0)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("is_whole", [True, False])
def test_ten_steps_of_distillation_equal_trls_loss(anetrain, models, tmp_path, is_whole):
    top_k = len(AutoTokenizer.from_pretrained(models / "student")) if is_whole else 32
    theirs = distil_in_pytorch(models, top_k)
    assert theirs[-1] < 0.9 * theirs[0]
    rows = [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in PAIRS]
    for device, tolerance in TOLERANCES.items():
        events = anetrain.json(
            *("train", "--model", models / "student", "--teacher", models / "teacher"),
            *("--data", write_rows(tmp_path / "rows.jsonl", rows), "--objective", "distill"),
            *(("--teacher-top-k", top_k) if is_whole else ()),
            *(*STEADY, *WHOLE, "--device", device, "--out", tmp_path / device),
        )
        losses = column(events, "step", "loss")
        worst = max(abs(a - b) for a, b in zip(losses, theirs, strict=True))
        print(f"distill, {top_k} ids, on {device}: losses within {worst:.1e}")
        assert losses == pytest.approx(theirs, **tolerance)


@pytest.mark.parametrize(
    ("device", "iterates_in", "tolerance"),
    [("cpu", torch.bfloat16, 0.05), ("cpu", torch.float32, 1e-3), ("sim", torch.float32, 0.03)],
)
def test_muon_moves_the_weights_as_pytorchs_does(
    anetrain, shared, tmp_path, monkeypatch, device, iterates_in, tolerance
):
    """PyTorch iterates in bf16. In f32, as anetrain does, it gives a much closer check."""
    model, text = random_model("qwen2", vocab_size=256), shared / "data/tinyshakespeare.txt"
    model.save_pretrained(tmp_path / "start")
    first = {name: value.clone() for name, value in model.state_dict().items()}
    events = anetrain.json(
        *("train", "--model", tmp_path / "start", "--tokenizer", "bytes", "--data", text),
        *("--optimizer", "muon", "--seq", 64, "--batch", 4, "--no-shuffle", *STEADY),
        *("--device", device, "--out", tmp_path / "run"),
    )

    named = dict(model.named_parameters())
    matrices = [named.pop(name) for name in list(named) if name.endswith("proj.weight")]
    rest = [
        {"params": [p for p in named.values() if p.dim() == dim], "weight_decay": decay}
        for dim, decay in ((2, 0.1), (1, 0.0))
    ]
    optimizers = [
        torch.optim.Muon(matrices, lr=RATE, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, lr=RATE, betas=(0.9, 0.95)),
    ]
    windows, losses = torch.tensor(list(text.read_bytes()[:3000])).unfold(0, 65, 64), []
    for rows in windows[: 4 * STEPS].split(4):
        logits = model(rows[:, :-1]).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        with monkeypatch.context() as patch:
            patch.setattr(torch, "bfloat16", iterates_in)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        losses.append(loss.item())

    assert column(events, "step", "loss") == pytest.approx(losses, rel=1e-3)
    ours = AutoModelForCausalLM.from_pretrained(tmp_path / "run/model").state_dict()
    errors = {
        name: relative_error(ours[name] - first[name], theirs - first[name])
        for name, theirs in model.state_dict().items()
        if theirs.dim() == 2
    }
    print(f"muon on {device}, {iterates_in}: changes within {max(errors.values()):.1e}")
    assert max(errors.values()) < tolerance, errors
