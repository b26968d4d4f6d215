"""What each objective and Muon gain on held-out data. Prints the tables of the manual.

    python scripts/objective_gains.py ../shared/data
    python scripts/objective_gains.py ../shared/data --jobs align --objectives dpo -- --lr 1e-4

The folder has Banking77 in `banking`, LlamaFactory's demo files in `llamafactory`, and
`tinyshakespeare.txt`. Options after `--` go to `train`, to try other settings.
"""

import argparse
import csv
import json
import random
import sys
import tempfile
from pathlib import Path
from statistics import mean
from typing import Any

from benchmarking import print_header, print_row
from commands import Objects, column, objects_of, parser

STUDENT, TEACHER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
LORA = ["--lora-rank", 8]


class Bench:
    """Runs commands on the CPU, and keeps their files in one folder."""

    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        self.args, self.folder = args, folder

    def write(self, name: str, rows: Objects) -> Path:
        (self.folder / name).write_text(json.dumps(rows))
        return self.folder / name

    def train(self, out: str, *options: object, device: str = "cpu") -> Objects:
        common = ["--out", self.folder / out, "--sample-tokens", 0, "--eval-every", 0]
        common += ["--device", device, *self.args.train_options]
        return objects_of(self.args.anetrain, "train", *common, *options)

    def evaluate(self, model: object, data: Path, *options: object) -> dict[str, Any]:
        command = ["eval", "--model", model, "--data", data, "--device", "cpu", *options]
        return objects_of(self.args.anetrain, *command)[-1]


def ticket_pairs(table: Path) -> Objects:
    """Each question with its own label as the better answer, and another as the worse."""
    rows, dice = list(csv.reader(table.open()))[1:], random.Random(0)
    labels = sorted({label for _, label in rows})
    dice.shuffle(rows)
    return [
        {"prompt": text, "chosen": own, "rejected": dice.choice([*filter(own.__ne__, labels)])}
        for text, own in rows
    ]


def align(bench: Bench) -> None:
    train, test = (ticket_pairs(bench.args.data / f"banking/{n}.csv") for n in ["train", "test"])
    labelled = [
        {"prompt": pair["prompt"], "completion": pair[side], "label": side == "chosen"}
        for side in ["chosen", "rejected"]
        for pair in train
    ]
    held_out = bench.write("test.json", test)

    def report(name: str, model: object, steps: object) -> None:
        score = bench.evaluate(model, held_out, "--objective", "dpo", "--generate")
        figures = [f"{score[key]:.2f}" for key in ["accuracy", "margin", "loss", "exact_match"]]
        print_row([name, steps, *figures])

    print_header(
        "Model", "Steps", "Ranked rightly", "Margin", "Loss of the right label", "Exact match"
    )
    report("Before", STUDENT, "")
    for objective in bench.args.objectives:
        data = bench.write("train.json", labelled if objective == "kto" else train)
        options = ["--model", STUDENT, "--data", data, "--objective", objective, *LORA]
        steps = bench.train(objective, *options)[-1]["step"]
        report(objective.upper(), bench.folder / objective, steps)


def demo_pairs(data: Path) -> Objects:
    return json.loads((data / "llamafactory/dpo_en_demo.json").read_text())


def distill(bench: Bench) -> None:
    rows = demo_pairs(bench.args.data)
    chats = [{"conversations": [*row["conversations"], row["chosen"]]} for row in rows]
    chats += json.loads((bench.args.data / "llamafactory/alpaca_en_demo.json").read_text())
    held_out = bench.write("valid.json", chats[::5])
    data = bench.write("train.json", [chat for index, chat in enumerate(chats) if index % 5])
    size = ["--seq", 512, "--precision", "bf16"]
    common = ["--data", data, "--valid", held_out, "--eval-batches", 0, *size, *LORA]
    distilling = [*common, "--objective", "distill", "--teacher", TEACHER]

    def report(name: str, model: object, events: Objects, evaluation: int) -> None:
        loss = bench.evaluate(model, held_out, *size)["loss"]
        kl, share = (column(events, "eval", key)[evaluation] for key in ["loss", "agreement"])
        print_row([name, f"{loss:.3f}", f"{kl:.3f}", f"{share:.1%}"])

    print_header("Model", "Loss on the data", "KL from the teacher", "Agreement with it")
    distilled = bench.train("distilled", "--model", STUDENT, *distilling)
    steps = distilled[-1]["step"]
    assert bench.train("tuned", "--model", STUDENT, *common)[-1]["step"] == steps
    report("Before", STUDENT, distilled, 0)
    # A run's first evaluation is of the model that it starts from.
    tuned = bench.folder / "tuned"
    probe = bench.train("probe", "--model", tuned, *distilling, "--steps", 1)
    report(f"Plain tuning, {steps} steps", tuned, probe, 0)
    report(f"Distillation, {steps} steps", bench.folder / "distilled", distilled, -1)
    print_row(["The teacher", f"{bench.evaluate(TEACHER, held_out, *size)['loss']:.3f}", "", ""])


def muon(bench: Bench) -> None:
    options = ["--model", "tiny", "--data", bench.args.data / "tinyshakespeare.txt", "--steps", 300]
    print_header("Optimizer", "Seed 0", "Seed 1", "Seed 2", "Mean")
    for optimizer in ["adamw", "muon"]:
        own = [*options, "--optimizer", optimizer]
        runs = [bench.train(f"{optimizer}{seed}", *own, "--seed", seed) for seed in range(3)]
        losses = [events[-1]["val_loss"] for events in runs]
        print_row([optimizer, *(f"{it:.3f}" for it in [*losses, mean(losses)])])


def fp16(bench: Bench) -> None:
    """Pairs whose answers are both cut, at over 500 tokens."""
    rows = demo_pairs(bench.args.data)
    long = [
        row
        for row in rows
        if min(len(row[side]["value"]) for side in ["chosen", "rejected"]) > 2600
    ]
    pair = min(long, key=lambda row: len(json.dumps(row["conversations"])))
    options = ["--model", STUDENT, "--data", bench.write("long.json", [pair]), "--objective", "dpo"]
    options += ["--seq", 576, "--batch", 1, "--steps", 4, *LORA]
    print_header("Rate", "Step", "Loss on cpu", "On sim", "Margin on cpu", "On sim")
    for rate in [2e-4, 2e-5]:
        runs = [
            bench.train(f"{it}{rate}", *options, "--lr", rate, device=it) for it in ["cpu", "sim"]
        ]
        figures = [column(run, "step", key) for key in ["loss", "margin"] for run in runs]
        for step, row in enumerate(zip(*figures, strict=True), 1):
            print_row([rate, step, *(f"{it:.4f}" for it in row)])


JOBS = {job.__name__: job for job in [align, distill, muon, fp16]}


def main() -> None:
    options = parser(__doc__)
    options.add_argument("data", type=Path)
    options.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    options.add_argument("--objectives", nargs="+", default=["dpo", "kto", "orpo"], help="to align")
    end = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args = options.parse_args(sys.argv[1:end])
    args.train_options = sys.argv[end + 1 :]
    for job in args.jobs:
        with tempfile.TemporaryDirectory() as folder:
            JOBS[job](Bench(args, Path(folder)))


if __name__ == "__main__":
    main()
