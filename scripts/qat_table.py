"""Prints the table in docs/int8.md: held-out loss in fp32, in int8, and in int8 after QAT.

    python scripts/qat_table.py tinyshakespeare.txt

Each model is trained twice with the same steps, data order and rate, once with `--qat int8`. The
two run side by side on one thread each, so the figures do not depend on the number of cores.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

from benchmarking import print_header, print_row
from commands import objects_of, parser

HELD_OUT_BYTES = 60_000
# A share of a smaller cost than this, in nats, would mean nothing.
LEAST_COST = 0.005


@dataclass(frozen=True)
class Row:
    model: str
    steps: int
    batch: int
    seq: int
    lr: float
    seeds: int = 1


SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
ROWS = {
    "tiny": Row("tiny", steps=400, batch=4, seq=128, lr=3e-3, seeds=4),
    "smollm2-slow": Row(SMOLLM2, steps=100, batch=2, seq=256, lr=1e-4),
    "smollm2-fast": Row(SMOLLM2, steps=100, batch=2, seq=256, lr=5e-4),
}


def losses(args: argparse.Namespace, row: Row, seed: int) -> list[float]:
    """The held-out loss in fp32, in int8, and in int8 after QAT."""
    common = ["--seq", row.seq, "--device", args.device, "--threads", 1]
    with TemporaryDirectory() as name, ThreadPoolExecutor() as pool:
        folder, text = Path(name), args.text.read_bytes()
        train_text, held_out = folder / "train.txt", folder / "held-out.txt"
        train_text.write_bytes(text[:-HELD_OUT_BYTES])
        held_out.write_bytes(text[-HELD_OUT_BYTES:])

        def train(run: str, *options: object) -> Path:
            budget = [f"--{key}={vars(row)[key]}" for key in ("model", "steps", "batch", "lr")]
            data = ["--data", train_text, "--val-fraction", 0, "--seed", seed]
            out = ["--out", folder / run]
            objects_of(args.anetrain, "train", *budget, *data, *common, *out, *options)
            return folder / run

        def score(run: Path, *options: object) -> float:
            command = [args.anetrain, "eval", "--model", run, "--data", held_out, *common]
            return objects_of(*command, *options)[-1]["loss"]

        aware = pool.submit(lambda: score(train("qat", "--qat", "int8"), "--quantize", "int8"))
        plain = train("plain")
        rounded = pool.submit(score, plain, "--quantize", "int8", "--calibration", train_text)
        return [score(plain), rounded.result(), aware.result()]


def main() -> None:
    options = parser(__doc__)
    options.add_argument("text", type=Path, help="a text file, whose end is held out")
    options.add_argument("--device", default="cpu")
    options.add_argument("--rows", nargs="+", choices=list(ROWS), default=list(ROWS))
    args = options.parse_args()

    print_header("Model", "Steps", "Rate", "fp32", "int8", "int8 after QAT", "Won back")
    for row in map(ROWS.__getitem__, args.rows):
        by_seed = [losses(args, row, seed) for seed in range(row.seeds)]
        exact, rounded, aware = means = list(map(mean, zip(*by_seed, strict=True)))
        cost = rounded - exact
        won_back = f"{(rounded - aware) / cost:.0%}" if cost > LEAST_COST else "Too little lost"
        budget = [f"`{row.model}`", f"{row.steps} of {row.batch}×{row.seq}", row.lr]
        print_row([*budget, *(f"{loss:.4f}" for loss in means), won_back])


if __name__ == "__main__":
    main()
