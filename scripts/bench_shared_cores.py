"""Times one thread and two on two cores, beside one busy process, and prints a Markdown table.

It needs Linux, to keep all of them to those cores.
"""

import os
import subprocess
import sys
from statistics import median

import commands
from benchmarking import bench, print_header, print_row

MODEL = ["--model", "HuggingFaceTB/SmolLM2-135M-Instruct"]
STEP = ["--lora-rank", 8, "--batch", 1, "--seq", 256, "--steps", 3]
# By name: the benchmark, its options, and the figure to read.
WORK: dict[str, tuple[str, list[object], str]] = {
    "A LoRA step at 1×256": ("train", STEP, "tokens_per_s"),
    "The same in bf16": ("train", [*STEP, "--precision", "bf16"], "tokens_per_s"),
    "Decode": ("generate", ["--prompt-tokens", 64], "tokens_per_s"),
}


def main() -> None:
    options = commands.parser(__doc__)
    options.add_argument("--rounds", type=int, default=5, help="turns that each side takes")
    args = options.parse_args()
    if sys.platform != "linux":
        sys.exit("this needs Linux")
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])

    print_header("Tokens/s of SmolLM2-135M", "One thread", "Two threads", "Speed ratio")
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            for name, (what, own, key) in WORK.items():
                turns = [
                    [bench(args.anetrain, what, threads, *MODEL, *own)[key] for threads in (1, 2)]
                    for _ in range(args.rounds)
                ]
                one, two = (median(rates) for rates in zip(*turns, strict=True))
                print_row([name, f"{one:.0f}", f"{two:.0f}", f"**{two / one:.2f}**"])
        finally:
            busy.kill()


if __name__ == "__main__":
    main()
