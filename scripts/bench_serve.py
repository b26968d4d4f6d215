"""Times one stream and eight from `anetrain serve` and llama-server, and prints a Markdown table.

Needs the openai package, llama-quantize on the PATH, and a llama-server that was built for this
processor. docs/performance.md describes the method.
"""

import argparse
import itertools
import tempfile
import time
from pathlib import Path
from statistics import median

from bench_llama_cpp import TYPES
from benchmarking import parser, print_header, print_row
from commands import output_of
from serving import serving, stream_all

STREAMS = [1, 8]
SUBJECTS = ["rivers", "chess", "bread", "clocks", "bees", "bridges", "glass", "maps"]


def turn(args: argparse.Namespace, command: list[object]) -> list[float]:
    """The tokens a second of each number of streams, from the first request to the last token."""
    rates, years = [], itertools.count(1701)
    with serving(*command, "--threads", args.threads, "--parallel", max(STREAMS)) as served:
        stream_all(served.client, ["Hello"] * max(STREAMS), 2)
        for count in STREAMS:
            asked = [f"Write a long essay on {it} in {next(years)}." for it in SUBJECTS[:count]]
            started = time.perf_counter()
            answers = stream_all(served.client, asked, args.max_tokens)
            tokens = sum(usage.completion_tokens for _, usage in answers)
            rates.append(tokens / (time.perf_counter() - started))
    return rates


def main() -> None:
    options = parser(__doc__, rounds=3)
    options.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    options.add_argument("--bits", nargs="+", type=int, choices=TYPES, default=list(TYPES))
    options.add_argument("--max-tokens", type=int, default=128)
    options.add_argument("--llama-server", type=Path, default=Path("llama-server"))
    args = options.parse_args()

    sides = [f"{side}, {count}" for side in ["anetrain", "llama-server"] for count in STREAMS]
    print_header("Tokens/s by streams", *sides, "Our 8 over our 1", "Our 8 over their 8")
    with tempfile.TemporaryDirectory() as folder:
        exact, model = Path(folder) / "exact.gguf", ["--model", args.model]
        output_of(
            args.anetrain, "export", *model, "--format", "gguf", "--dtype", "f32", "--out", exact
        )
        for bits in args.bits:
            (dtype, their_types), gguf = TYPES[bits], exact.with_name("served.gguf")
            output_of("llama-quantize", exact, gguf, their_types[-1])
            commands: list[list[object]] = [
                [args.anetrain, "serve", *model, "--base-dtype", dtype, "--device", "cpu"],
                [args.llama_server, "--model", gguf, "--ctx-size", 4096],
            ]
            turns = [
                [rate for it in commands for rate in turn(args, it)] for _ in range(args.rounds)
            ]
            one, eight, _, theirs = rates = [median(column) for column in zip(*turns, strict=True)]
            ratios = [f"**{eight / other:.2f}**" for other in (one, theirs)]
            print_row([f"{bits} bits", *(f"{rate:.0f}" for rate in rates), *ratios])


if __name__ == "__main__":
    main()
