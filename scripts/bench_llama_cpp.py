"""Times prefill and decode of anetrain and of llama.cpp in turns, and prints a Markdown table.

Needs llama-bench on the PATH. docs/performance.md describes the method.
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import median

from benchmarking import bench, parser, print_header, print_row
from commands import output_of

REPEATS = 2


def time_llama_cpp(args: argparse.Namespace, gguf: Path, *test: object) -> list[float]:
    """Tokens a second without flash attention, and with it."""
    options = ["-m", gguf, "-t", args.threads, "-ngl", 0, "-fa", "0,1", "-r", REPEATS, "-o", "json"]
    return [run["avg_ts"] for run in json.loads(output_of("llama-bench", *options, *test))]


def main() -> None:
    options = parser(__doc__, rounds=3)
    options.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    options.add_argument("--prompt-tokens", type=int, default=256)
    options.add_argument("--max-tokens", type=int, default=32, help="decoded after the prompt")
    args = options.parse_args()
    prompt, new = args.prompt_tokens, args.max_tokens

    ours, prefill, decode = [], [], []
    with tempfile.TemporaryDirectory() as folder:
        gguf, model = Path(folder) / "model.gguf", ["--model", args.model]
        output_of(
            args.anetrain, "export", *model, "--format", "gguf", "--dtype", "f32", "--out", gguf
        )
        lengths = ["--prompt-tokens", prompt, "--max-tokens", new, "--repeats", REPEATS]
        for _ in range(args.rounds):
            ours.append(bench(args.anetrain, "generate", args.threads, *model, *lengths))
            prefill.append(time_llama_cpp(args, gguf, "-p", prompt, "-n", 0))
            decode.append(time_llama_cpp(args, gguf, "-p", 0, "-n", new, "-d", prompt))

    def typical(key: str) -> float:
        return median(turn[key] for turn in ours)

    print_header("Tokens/s", "anetrain", "llama.cpp", "With flash attention", "Speed ratio")
    for name, key, theirs in [
        (f"Prefill of {prompt} tokens", "prefill_tokens_per_s", prefill),
        (f"Decode of {new} more", "tokens_per_s", decode),
    ]:
        rates = [typical(key), *(median(setting) for setting in zip(*theirs, strict=True))]
        print_row(
            [name, *(f"{rate:.1f}" for rate in rates), f"**{rates[0] / max(rates[1:]):.2f}**"]
        )
    print(
        f"\nDecode reads {typical('weights_gb_per_s'):.1f} GB/s of weights, "
        f"{typical('share_of_bandwidth'):.0%} of the {typical('memory_gb_per_s'):.1f} GB/s peak."
    )


if __name__ == "__main__":
    main()
