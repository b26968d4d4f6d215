"""Compares the tokens/s of two ranks with that of one, each rank on one thread.

    python scripts/bench_distributed.py target/release/anetrain

The two take turns, so that a change in the machine's speed falls on both. A figure is the median
over all whole steps but each run's first.
"""

import argparse
import json
import random
import statistics
import struct
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from loopback import mpirun

# Left to itself, a busy machine can keep both ranks on one core. macOS cannot bind.
BIND_TO = "none" if sys.platform == "darwin" else "core"


def speeds(args: argparse.Namespace, ranks: int) -> list[float]:
    """The tokens/s of each step of one run on random tokens."""
    with TemporaryDirectory() as folder:
        count = args.steps * ranks * args.batch * args.seq + 1
        tokens = random.Random(0).choices(range(args.vocabulary), k=count)
        Path(folder, "tokens.bin").write_bytes(struct.pack(f"<{count}H", *tokens))
        command = [*mpirun(args.transport, BIND_TO), "-n", str(ranks), str(args.anetrain.resolve())]
        command += ["train", "--distributed", "--json", "--threads", "1", "--device", "cpu"]
        command += ["--data", "tokens.bin", "--val-fraction", "0", "--out", "run"]
        command += [f"--{name}={vars(args)[name]}" for name in ("model", "batch", "seq", "steps")]
        done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=True)
    steps = [it for it in map(json.loads, done.stdout.splitlines()) if it["event"] == "step"]
    return [step["tokens"] / step["ms"] * 1000 for step in steps[1:]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("anetrain", type=Path)
    parser.add_argument("--model", default="stories15m")
    parser.add_argument("--vocabulary", type=int, default=32000)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--seq", type=int, default=256)
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--transport", choices=["tcp", "vader"], default="tcp")
    args = parser.parse_args()

    measured: dict[int, list[float]] = {1: [], 2: []}
    for _ in range(args.rounds):
        for ranks, figures in measured.items():
            figures += speeds(args, ranks)
    for ranks, figures in measured.items():
        spread = f"{min(figures):.0f} to {max(figures):.0f} over {len(figures)} steps"
        print(f"-n {ranks}: {statistics.median(figures):.0f} tokens/s ({spread})")
    print(f"ratio: {statistics.median(measured[2]) / statistics.median(measured[1]):.2f}")


if __name__ == "__main__":
    main()
