"""Measures how closely the simulated Neural Engine follows fp32 on SmolLM2-135M.

It compares every parameter's gradient with PyTorch's on three chips, trains for 100 steps on the
CPU and on a simulated M1, and draws docs/fp16.png. It takes about 10 minutes on two cores.
"""

import statistics
import tempfile
from pathlib import Path

import torch
from commands import Objects, column, objects_of, parser
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M"
SEQ = 256
DEVICES = ("sim:m1", "sim:m2", "sim:m4")
# So large that the step dwarfs the rounding of the weights that it is subtracted from.
RATE = 1024.0

Tensors = dict[str, torch.Tensor]


def train(binary: Path, data: Path, device: str, out: Path, options: str) -> Objects:
    command = [binary, "train", "--model", MODEL, "--data", data, "--device", device, "--out", out]
    common = f"--batch 1 --seq {SEQ} --no-shuffle --sample-tokens 0 --strict {options}"
    return objects_of(*command, *common.split())


def pytorch_parameters(data: Path) -> Tensors:
    """The pretrained parameters, with the gradients of the text's first window."""
    ids = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(data.read_text()[:4000]).input_ids)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    logits = model(ids[None, :SEQ]).logits[0]
    torch.nn.functional.cross_entropy(logits, ids[1 : SEQ + 1]).backward()
    return dict(model.named_parameters())


def gradient_errors(binary: Path, data: Path, device: str, expected: Tensors) -> dict[str, float]:
    """Each gradient's error in relative norm, read back from one plain SGD step."""
    step = f"--steps 1 --optimizer sgd --lr {RATE} --warmup 0 --schedule constant"
    with tempfile.TemporaryDirectory() as out:
        train(binary, data, device, Path(out), f"{step} --weight-decay 0 --clip 0 --val-fraction 0")
        after = load_file(Path(out) / "model/model.safetensors")
        errors = {}
        for name, parameter in expected.items():
            assert parameter.grad is not None
            gradient = (parameter.detach() - after[name]) / RATE
            errors[name] = ((gradient - parameter.grad).norm() / parameter.grad.norm()).item()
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
    left.legend()
    right.legend()
    figure.savefig(path, dpi=90)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("data", type=Path, help="Tiny Shakespeare, or any long text")
    options.add_argument("--plot", type=Path, default=Path("docs/fp16.png"))
    args = options.parse_args()

    expected = pytorch_parameters(args.data)
    errors = {}
    for device in DEVICES:
        errors[device] = by_name = gradient_errors(args.anetrain, args.data, device, expected)
        worst = max(by_name, key=by_name.__getitem__)
        median = statistics.median(by_name.values())
        print(f"{device}: median {median:.2%}, worst {by_name[worst]:.2%} ({worst})", flush=True)
    del expected

    runs = {}
    for device in ("cpu", "sim:m1"):
        with tempfile.TemporaryDirectory() as out:
            schedule = "--steps 100 --eval-every 50 --eval-batches 16"
            runs[device] = train(args.anetrain, args.data, device, Path(out), schedule)
        print(f"{device}: held-out loss {losses(runs[device], 'eval')[1]}", flush=True)
    plot(errors, runs, args.plot)


if __name__ == "__main__":
    main()
