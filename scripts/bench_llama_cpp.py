"""Times prefill and decode of anetrain and of llama.cpp in turns, and prints a Markdown table.

Needs llama-quantize on the PATH, and a llama-bench that was built for this processor: a packaged
one may use none of its vector instructions. docs/performance.md describes the method.
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import median

from benchmarking import bench, parser, print_header, print_row
from commands import output_of

REPEATS = 2
# By bits: our --base-dtype, and llama.cpp's types.
TYPES = {16: ("bf16", ["F16", "BF16"]), 8: ("int8", ["Q8_0"]), 4: ("int4", ["Q4_0"])}
PHASES = {"prefill": "prefill_tokens_per_s", "decode": "tokens_per_s"}

Rates = dict[str, list[float]]


def time_llama_cpp(args: argparse.Namespace, gguf: Path, phase: str, into: Rates) -> None:
    """Adds the tokens a second of each build, without flash attention and with it."""
    prompt, new = args.prompt_tokens, args.max_tokens
    test = ["-p", prompt, "-n", 0] if phase == "prefill" else ["-p", 0, "-n", new, "-d", prompt]
    options = ["-m", gguf, "-t", args.threads, "-ngl", 0, "-fa", "0,1", "-r", REPEATS, "-o", "json"]
    for program in args.llama_bench:
        for flash, run in enumerate(json.loads(output_of(program, *options, *test))):
            setting = gguf.stem + (", flash attention" if flash else "")
            setting += f", {program.name}" if len(args.llama_bench) > 1 else ""
            into.setdefault(setting, []).append(run["avg_ts"])


def compare(args: argparse.Namespace, bits: int, exact: Path) -> None:
    dtype, their_types = TYPES[bits]
    files = [exact.with_name(f"{name}.gguf") for name in their_types]
    for file in files:
        output_of("llama-quantize", exact, file, file.stem)
    options = ["--model", args.model, "--base-dtype", dtype, "--precision", args.precision]
    options += ["--prompt-tokens", args.prompt_tokens, "--max-tokens", args.max_tokens]

    ours = []
    theirs: dict[str, Rates] = {phase: {} for phase in PHASES}
    for _ in range(args.rounds):
        ours.append(bench(args.anetrain, "generate", args.threads, *options, "--repeats", REPEATS))
        for file in files:
            for phase in PHASES:
                time_llama_cpp(args, file, phase, theirs[phase])

    def typical(key: str) -> float:
        return median(turn[key] for turn in ours)

    share = f"{typical('share_of_bandwidth'):.0%} of {typical('memory_gb_per_s'):.1f}"
    for phase, key in PHASES.items():
        rate, (best, setting) = typical(key), max((median(r), s) for s, r in theirs[phase].items())
        rates = [f"{rate:.1f}", f"{best:.1f}", setting, f"**{rate / best:.2f}**"]
        print_row([f"{bits} bits, {phase}", *rates, share if phase == "decode" else ""])


def main() -> None:
    options = parser(__doc__, rounds=3)
    options.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    options.add_argument("--bits", nargs="+", type=int, choices=TYPES, default=list(TYPES))
    options.add_argument("--precision", choices=["f32", "bf16"], default="bf16", help="of prefill")
    options.add_argument("--prompt-tokens", type=int, default=256)
    options.add_argument("--max-tokens", type=int, default=32, help="decoded after the prompt")
    options.add_argument(
        "--llama-bench",
        nargs="+",
        type=Path,
        default=[Path("llama-bench")],
        help="one or more builds, of which the fastest counts",
    )
    args = options.parse_args()

    print_header(
        "Tokens/s", "anetrain", "llama.cpp", "Its best setting", "Speed ratio", "Of the GB/s peak"
    )
    with tempfile.TemporaryDirectory() as folder:
        exact, model = Path(folder) / "exact.gguf", ["--model", args.model]
        output_of(
            args.anetrain, "export", *model, "--format", "gguf", "--dtype", "f32", "--out", exact
        )
        for bits in args.bits:
            compare(args, bits, exact)


if __name__ == "__main__":
    main()
