"""What the side-by-side benchmarks share: their options, `anetrain bench`, and Markdown tables."""

import argparse
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import commands


def parser(description: str | None, rounds: int) -> argparse.ArgumentParser:
    options = commands.parser(description)
    options.add_argument("--threads", type=int, default=cores(), help="for both sides")
    options.add_argument("--rounds", type=int, default=rounds, help="turns that each side takes")
    return options


def cores() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def bench(anetrain: Path, what: str, threads: int, *options: object) -> dict[str, Any]:
    """The result of `anetrain bench WHAT` on the CPU."""
    common = ["--device", "cpu", "--threads", threads]
    return commands.objects_of(anetrain, "bench", what, *common, *options)[-1]


def print_header(*names: str) -> None:
    print()
    print_row(names)
    print_row("---" for _ in names)


def print_row(cells: Iterable[object]) -> None:
    print("|", " | ".join(str(cell) for cell in cells), "|", flush=True)
