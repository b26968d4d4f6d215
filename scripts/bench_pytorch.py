"""Times whole training steps of anetrain and of PyTorch in turns, and prints Markdown tables.

Needs torch, transformers and peft. docs/performance.md describes the method.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any

from benchmarking import bench, parser, print_header, print_row
from published_sizes import CONFIGS


@dataclass(frozen=True)
class Row:
    model: str
    batch: int = 1
    seq: int = 256
    lora_rank: int = 0
    recompute: bool = False
    precision: str = "f32"
    # Timed steps in each turn.
    steps: int = 2
    # Too large for two sides to stay in memory, so PyTorch starts afresh for each turn.
    large: bool = False

    def __str__(self) -> str:
        lora = f", LoRA rank {self.lora_rank}" if self.lora_rank else ""
        recompute = ", `--recompute`" if self.recompute else ""
        precision = ", bf16" if self.precision == "bf16" else ""
        return f"{self.model}, {self.batch}×{self.seq}{lora}{recompute}{precision}"


ROWS = {
    "stories15m": Row("stories15m", steps=5),
    "stories110m": Row("stories110m"),
    "stories110m-4": Row("stories110m", batch=4, steps=1),
    "smollm2": Row("smollm2-135m"),
    "lora": Row("smollm2-135m", lora_rank=8),
    "qwen3": Row("qwen3-0.6b", steps=1, large=True),
    "gemma3": Row("gemma-3-270m", lora_rank=8),
    "lfm2": Row("lfm2-350m", lora_rank=8),
    "qwen3.5": Row("qwen3.5-0.8b", lora_rank=8, steps=1),
    "stories110m-bf16": Row("stories110m", precision="bf16", steps=3),
    "stories110m-lora-bf16": Row("stories110m", lora_rank=8, precision="bf16", steps=3),
    "smollm2-bf16": Row("smollm2-135m", precision="bf16", steps=3),
    "lora-bf16": Row("smollm2-135m", lora_rank=8, precision="bf16", steps=3),
}


def write_config(row: Row, folder: Path) -> None:
    """Both sides read this one file, so they cannot differ."""
    config = CONFIGS[row.model] | {"max_position_embeddings": row.seq}
    (folder / "config.json").write_text(json.dumps(config))


def time_anetrain(program: Path, row: Row, folder: Path, threads: int) -> dict[str, Any]:
    options = ["--model", folder / "config.json", "--batch", row.batch, "--seq", row.seq]
    options += ["--lora-rank", row.lora_rank] if row.lora_rank else []
    options += ["--precision", row.precision]
    options += ["--recompute"] if row.recompute else []
    return bench(program, "train", threads, "--steps", row.steps, *options)


class PyTorch:
    """A process of pytorch_steps.py, which sleeps between its turns."""

    def __init__(self, mode: str, row: Row, folder: Path, threads: int) -> None:
        script = Path(__file__).with_name("pytorch_steps.py")
        options = [folder, "--mode", mode, "--batch", row.batch, "--seq", row.seq]
        options += ["--threads", threads, "--lora-rank", row.lora_rank]
        options += ["--precision", row.precision]
        self.command = [str(word) for word in [sys.executable, script, *options]]
        self.row = row
        self.process: subprocess.Popen[str] | None = None
        self.step_ms: list[float] = []
        self.peak_mib = 0.0

    def take_turn(self) -> None:
        if self.process is None:
            pipe = subprocess.PIPE
            self.process = subprocess.Popen(self.command, stdin=pipe, stdout=pipe, text=True)
            # The first step compiles, and makes the optimizer's state.
            self.step()
        self.step_ms += [self.step() for _ in range(self.row.steps)]
        if self.row.large:
            self.stop()

    def step(self) -> float:
        assert self.process and self.process.stdout
        print(file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline()
        if not answer:
            sys.exit(f"PyTorch stopped on {self.row}; if memory ran out, leave that row out")
        result = json.loads(answer)
        self.peak_mib = max(self.peak_mib, result["peak_mib"])
        return result["ms"]

    def stop(self) -> None:
        if self.process is not None:
            self.process.communicate()
            self.process = None


def compare(args: argparse.Namespace, name: str, folder: Path) -> None:
    row = ROWS[name]
    write_config(row, folder)
    modes = ["eager", "compiled"] if name in args.compile else ["eager"]
    peers = [PyTorch(mode, row, folder, args.threads) for mode in modes]
    ours = []
    for _ in range(args.rounds):
        ours.append(time_anetrain(args.anetrain, row, folder, args.threads))
        for peer in peers:
            peer.take_turn()
    for peer in peers:
        peer.stop()

    ms = median(ms for turn in ours for ms in turn["step_ms"])
    mib = max(turn["peak_rss_mib"] for turn in ours)
    their_ms = [median(peer.step_ms) for peer in peers]
    their_mib = min(peer.peak_mib for peer in peers)
    share = median(turn["share_of_peak"] for turn in ours)
    peak = median(turn["peak_gflops"] for turn in ours)
    times = [f"{time:,.0f}" for time in [ms, *their_ms]] + ["not run"] * (2 - len(peers))
    memory = [f"{mib:,.0f}", f"{their_mib:,.0f}", f"**{mib / their_mib:.2f}**"]
    # The peak is that of f32.
    of_peak = f"{share:.0%} of {peak:.0f}" if row.precision == "f32" else ""
    print_row([row, *times, f"**{min(their_ms) / ms:.2f}**", *memory, of_peak])


def scale(args: argparse.Namespace, folder: Path) -> None:
    base = Row("stories110m", steps=3)
    counts = sorted(
        {min(1 << power, args.threads) for power in range(args.threads.bit_length() + 1)}
    )
    batch, long = replace(base, batch=10, steps=1), replace(base, seq=2560, steps=1)
    rows = [(base, threads) for threads in counts]
    rows += [(row, args.threads) for row in (batch, long, replace(long, recompute=True))]
    print_header(
        "Model, batch×sequence", "Threads", "ms a step", "Tokens/s", "Peak MiB", "Of the FMA peak"
    )
    for row, threads in rows:
        write_config(row, folder)
        result = time_anetrain(args.anetrain, row, folder, threads)
        figures = [f"{result[key]:,.0f}" for key in ("ms_per_step", "tokens_per_s", "peak_rss_mib")]
        print_row([row, threads, *figures, f"{result['share_of_peak']:.0%}"])


def main() -> None:
    options = parser(__doc__, rounds=2)
    options.add_argument(
        "--rows",
        nargs="*",
        choices=list(ROWS),
        metavar="ROW",
        default=list(ROWS),
        help=f"any of {', '.join(ROWS)} (default: all)",
    )
    options.add_argument(
        "--compile",
        nargs="*",
        choices=list(ROWS),
        metavar="ROW",
        default=[*list(ROWS)[:4], "stories110m-bf16", "smollm2-bf16"],
        help="the rows that also run under torch.compile (default: full training, to 135M)",
    )
    options.add_argument(
        "--scaling",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="time anetrain alone against threads, batch, sequence and --recompute",
    )
    args = options.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.rows:
            times = ["anetrain, ms", "Eager, ms", "Compiled, ms", "Speed ratio"]
            memory = ["anetrain, MiB", "PyTorch, MiB", "Memory ratio"]
            print_header("Model, batch×sequence", *times, *memory, "Of the FMA peak, GFLOPS")
        for name in args.rows:
            compare(args, name, Path(folder))
        if args.scaling:
            scale(args, Path(folder))


if __name__ == "__main__":
    main()
