"""Compares the tokens/s of two ranks with that of one, each rank on one thread.

A control runs two processes side by side that exchange nothing, and takes the slower of the two in
each step. That is the most which this machine would allow if summing gradients cost nothing.

The three take turns, so that a change in the machine's speed falls on all. Every whole step counts
but each run's first. Beside the median step stand all tokens over all time, slow steps included.
"""

import argparse
import random
import struct
import sys
from pathlib import Path
from statistics import harmonic_mean, median
from tempfile import TemporaryDirectory

from benchmarking import print_header, print_row
from commands import column, objects_in, output_of, parser
from loopback import mpirun

# Left to itself, a busy machine can keep both ranks on one core. macOS cannot bind.
BIND_TO = "none" if sys.platform == "darwin" else "core"

# Each job's number of processes, and whether they train together.
JOBS = {
    "One rank": (1, True),
    "Two ranks": (2, True),
    "Two processes that exchange nothing": (2, False),
}


def speeds(args: argparse.Namespace, processes: int, together: bool) -> list[float]:
    """The tokens/s of each step of one job on random tokens."""
    step_tokens = processes * args.batch * args.seq
    with TemporaryDirectory() as folder:
        ids = random.Random(0).choices(range(args.vocabulary), k=args.steps * step_tokens + 1)
        data = Path(folder, "tokens.bin")
        data.write_bytes(struct.pack(f"<{len(ids)}H", *ids))
        train = [args.anetrain, "train", "--threads", 1, "--device", "cpu", "--data", data]
        train += [f"--{name}={vars(args)[name]}" for name in ("model", "batch", "seq", "steps")]
        train += ["--val-fraction", 0, *(["--distributed"] if together else [])]

        runs = [Path(folder, f"run-{0 if together else rank}") for rank in range(processes)]
        parts = [word for run in runs for word in (":", "-n", 1, *train, "--out", run)]
        output_of(*mpirun(args.transport, BIND_TO), *parts[1:])
        logs = [objects_in((run / "events.jsonl").read_text()) for run in runs]
    times = zip(*(column(events, "step", "ms")[1:] for events in logs), strict=True)
    return [1000 * step_tokens / max(ms) for ms in times]


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--model", default="stories15m")
    options.add_argument("--vocabulary", type=int, default=32000)
    options.add_argument("--batch", type=int, default=4)
    options.add_argument("--seq", type=int, default=256)
    options.add_argument("--steps", type=int, default=6)
    options.add_argument("--rounds", type=int, default=8)
    options.add_argument("--transport", choices=["tcp", "vader"], default="tcp")
    args = options.parse_args()

    measured: dict[str, list[float]] = {name: [] for name in JOBS}
    for _ in range(args.rounds):
        for name, job in JOBS.items():
            measured[name] += speeds(args, *job)
    print_header("Job", "Median step, tokens/s", "Ratio", "All steps, tokens/s", "Ratio")
    for name, figures in measured.items():
        cells = [name]
        for pick in (median, harmonic_mean):
            cells += [f"{pick(figures):,.0f}", f"{pick(figures) / pick(measured['One rank']):.2f}"]
        print_row(cells)


if __name__ == "__main__":
    main()
