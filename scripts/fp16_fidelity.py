"""Measures how closely the simulated Neural Engine follows fp32 on SmolLM2.

It compares every trained parameter's gradient with PyTorch's, in three kinds of step on two chips,
trains for 40 steps on the CPU and on a simulated M1, and draws docs/fp16.png. It takes about 20
minutes on two cores, and 8 with --no-training.
"""

import argparse
import statistics
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from commands import Objects, column, objects_of, parser
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-360M-Instruct"
SEQ = 256
DEVICES = ("sim:m1", "sim:m4")
# So large that the step dwarfs the rounding of the weights that it is subtracted from.
RATE = 1024.0

Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Case:
    model: str
    rows: int
    lora: bool = False


CASES = {
    "135M, 1x256": Case(SMALL, 1),
    "135M, 4x256": Case(SMALL, 4),
    "360M LoRA, 1x256": Case(LARGE, 1, lora=True),
}


def train(binary: Path, model: str | Path, data: Path, out: str, options: str) -> Objects:
    command = [binary, "train", "--model", model, "--data", data, "--out", out]
    common = f"--seq {SEQ} --no-shuffle --sample-tokens 0 --strict {options}"
    return objects_of(*command, *common.split())


def pytorch_parameters(data: Path, case: Case, adapter: Path) -> Tensors:
    """The parameters that train, with the gradients of the text's first windows.

    Under LoRA they are those of a new `adapter`, whose B is not zero so that A has a gradient.
    """
    ids = torch.tensor(AutoTokenizer.from_pretrained(case.model)(data.read_text()[:9000]).input_ids)
    windows = ids.unfold(0, SEQ + 1, SEQ)[: case.rows]
    model: Any = AutoModelForCausalLM.from_pretrained(case.model, dtype=torch.float32)
    if case.lora:
        torch.manual_seed(0)
        model = get_peft_model(model, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(parameter, std=0.005)
        model.save_pretrained(str(adapter))
    logits = model(windows[:, :-1]).logits
    torch.nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten()).backward()
    trained = {name: one for name, one in model.named_parameters() if one.requires_grad}
    return {name.replace(".default", ""): one for name, one in trained.items()}


def gradient_errors(binary: Path, data: Path, case: Case) -> dict[str, dict[str, float]]:
    """By device, each gradient's error in relative norm, read back from one plain SGD step."""
    step = f"--batch {case.rows} --steps 1 --optimizer sgd --lr {RATE} --warmup 0 --clip 0"
    step += " --schedule constant --weight-decay 0 --val-fraction 0"
    step += " --lora-rank 8 --lora-alpha 16" * case.lora
    weights = "adapter/adapter_model.safetensors" if case.lora else "model/model.safetensors"
    errors: dict[str, dict[str, float]] = {device: {} for device in DEVICES}
    with tempfile.TemporaryDirectory() as adapter:
        expected = pytorch_parameters(data, case, Path(adapter))
        for device in DEVICES:
            with tempfile.TemporaryDirectory() as out:
                model = adapter if case.lora else case.model
                train(binary, model, data, out, f"{step} --device {device}")
                after = load_file(Path(out) / weights)
                for name, parameter in expected.items():
                    assert parameter.grad is not None
                    difference = (parameter.detach() - after[name]) / RATE - parameter.grad
                    errors[device][name] = (difference.norm() / parameter.grad.norm()).item()
    return errors


def losses(events: Objects, kind: str) -> tuple[list[int], list[float]]:
    return column(events, kind, "step"), column(events, kind, "loss")


def plot(errors: dict[str, dict[str, float]], runs: dict[str, Objects], path: Path) -> None:
    from matplotlib import pyplot

    figure, (left, right) = pyplot.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
    for device, by_name in errors.items():
        left.semilogy(sorted(100 * error for error in by_name.values()), label=device)
    left.set(title="Gradient error against PyTorch", xlabel="parameters, sorted", ylabel="%")
    for (device, events), style in zip(runs.items(), ("-", "--"), strict=True):
        (line,) = right.plot(*losses(events, "step"), style, linewidth=0.9, label=device)
        right.plot(*losses(events, "eval"), "o" if style == "-" else "x", color=line.get_color())
    right.set(title="Training loss, and held-out loss (marks)", xlabel="step", ylabel="nats")
    left.legend(fontsize="small")
    right.legend()
    figure.savefig(path, dpi=90)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("data", type=Path, help="Tiny Shakespeare, or any long text")
    options.add_argument("--plot", type=Path, default=Path("docs/fp16.png"))
    options.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    options.add_argument("--training", action=argparse.BooleanOptionalAction, default=True)
    args = options.parse_args()

    errors = {}
    for case in args.cases:
        for device, by_name in gradient_errors(args.anetrain, args.data, CASES[case]).items():
            errors[f"{case}, {device}"] = by_name
            worst = max(by_name, key=by_name.__getitem__)
            summary = (
                f"median {statistics.median(by_name.values()):.2%}, worst {by_name[worst]:.2%}"
            )
            print(f"{case}, {device}: {summary} ({worst})", flush=True)
    if not args.training:
        return

    runs = {}
    for device in ("cpu", "sim:m1"):
        with tempfile.TemporaryDirectory() as out:
            steps = "--batch 1 --steps 40 --eval-every 20 --eval-batches 16"
            runs[device] = train(args.anetrain, SMALL, args.data, out, f"{steps} --device {device}")
        print(f"{device}: held-out loss {losses(runs[device], 'eval')[1]}", flush=True)
    plot(errors, runs, args.plot)


if __name__ == "__main__":
    main()
