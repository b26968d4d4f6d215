"""What the default batch, epochs and rate make of small data, on tasks of different kinds.

    python scripts/default_settings.py ../shared/data
    python scripts/default_settings.py ../shared/data --tasks sql --methods lora -- --lr 4e-4

The folder has Banking77 in `banking`, WikiSQL in `wikisql`, `llamafactory/alpaca_en_demo.json` and
`tinyshakespeare.txt`. Each line gives the held-out loss at the start, at its best and at the end.
Options after `--` go to `train`, to compare other settings with the defaults.
"""

import csv
import json
import sys
import tempfile
from pathlib import Path

from commands import column, objects_of, parser

INSTRUCT, BASE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M"
METHODS = {"full": [], "lora": ["--lora-rank", "8"]}


def write_pairs(folder: Path, train: list[list[str]], valid: list[list[str]]) -> str:
    for name, pairs in [("train", train), ("valid", valid)]:
        rows = [{"prompt": prompt, "completion": completion} for prompt, completion in pairs]
        (folder / f"{name}.json").write_text(json.dumps(rows))
    return INSTRUCT


def tickets(data: Path, folder: Path) -> str:
    """160 questions, each answered by one of eight labels."""
    train, test = (list(csv.reader((data / f"banking/{n}.csv").open())) for n in ["train", "test"])
    return write_pairs(folder, train[1:], test[1::3])


def sql(data: Path, folder: Path) -> str:
    """100 questions about tables, each answered by a query."""

    def pairs(name: str) -> list[list[str]]:
        lines = (data / f"wikisql/{name}.jsonl").read_text().splitlines()
        return [json.loads(line)["text"].rsplit("\nA: ", 1) for line in lines]

    return write_pairs(folder, pairs("train")[::10], pairs("valid")[::6])


def instructions(data: Path, folder: Path) -> str:
    """32 instructions with long answers, of a kind that the model already knows."""
    rows = json.loads((data / "llamafactory/alpaca_en_demo.json").read_text())
    pairs = [[f"{row['instruction']}\n\n{row['input']}".strip(), row["output"]] for row in rows]
    return write_pairs(folder, pairs[8:], pairs[:8])


def prose(data: Path, folder: Path) -> str:
    """20 kB of a play, for the base model."""
    text = (data / "tinyshakespeare.txt").read_text()
    (folder / "train.txt").write_text(text[:20_000])
    (folder / "valid.txt").write_text(text[20_000:23_300])
    return BASE


TASKS = {task.__name__: task for task in [tickets, sql, instructions, prose]}


def main() -> None:
    options = parser(__doc__)
    options.add_argument("data", type=Path)
    options.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    options.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    end = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args, others = options.parse_args(sys.argv[1:end]), sys.argv[end + 1 :]

    for task in args.tasks:
        for method in args.methods:
            with tempfile.TemporaryDirectory() as data, tempfile.TemporaryDirectory() as run:
                model = TASKS[task](args.data, Path(data))
                train = ["--model", model, "--data", data, "--out", run, "--sample-tokens", "0"]
                events = objects_of(args.anetrain, "train", *train, *METHODS[method], *others)
            settings, losses = events[0]["settings"], column(events, "eval", "loss")
            shape = ", ".join(f"{name} {settings.get(name)}" for name in ["epochs", "batch", "lr"])
            print(
                f"{task}, {method}: {settings['steps']} steps ({shape}); held-out loss "
                f"{losses[0]:.3f}, best {min(losses):.3f}, end {losses[-1]:.3f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
