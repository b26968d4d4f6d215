"""What the side-by-side benchmarks share: options, running anetrain, and Markdown tables."""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterable
from typing import Any


def parser(description: str | None, rounds: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--anetrain",
        default=os.environ.get("ANETRAIN", "target/release/anetrain"),
        help="the program to time (default: $ANETRAIN, or %(default)s)",
    )
    parser.add_argument("--threads", type=int, default=cores(), help="for both sides")
    parser.add_argument("--rounds", type=int, default=rounds, help="turns that each side takes")
    return parser


def cores() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def output_of(*command: object) -> str:
    """Exits with the command's own message if it fails."""
    words = [str(word) for word in command]
    try:
        result = subprocess.run(words, capture_output=True, text=True)
    except FileNotFoundError:
        sys.exit(f"there is no program {words[0]}; build or install it first")
    if result.returncode != 0:
        sys.exit(f"{' '.join(words)} failed:\n{result.stderr}")
    return result.stdout


def bench(anetrain: str, what: str, threads: int, *options: object) -> dict[str, Any]:
    """The result of `anetrain bench WHAT` on the CPU."""
    common = ["--device", "cpu", "--threads", threads, "--json"]
    return json.loads(output_of(anetrain, "bench", what, *common, *options).splitlines()[-1])


def print_header(*names: str) -> None:
    print()
    print_row(names)
    print_row("---" for _ in names)


def print_row(cells: Iterable[object]) -> None:
    print("|", " | ".join(str(cell) for cell in cells), "|", flush=True)
