"""Times training steps of this build and of another, and prints a Markdown table.

A shared host's speed drifts by more than two builds differ. So both run at once, and take turns of
a sixth of a second: each is stopped for half of the time, which its own clock counts. Each
row runs twice, so that each build starts first once.
"""

import json
import signal
import subprocess
import time
from pathlib import Path
from statistics import mean

from benchmarking import parser, print_header, print_row

LORA = ["--lora-rank", "8"]
ROWS = [
    ["stories110m"],
    ["stories110m", *LORA],
    ["smollm2-135m"],
    ["smollm2-135m", *LORA],
    # Its weights are in bf16, where a preset's are in f32.
    ["HuggingFaceTB/SmolLM2-135M", *LORA],
]
# Each restart unsettles the threads, as another program would. Shorter turns would measure that.
TURN_SECONDS = 1 / 6


def in_turns(programs: list[Path], options: list[object]) -> list[float]:
    """The mean milliseconds of a step, for each program."""
    words = ["bench", "train", "--device", "cpu", "--json", *map(str, options)]
    processes = [subprocess.Popen([it, *words], stdout=subprocess.PIPE) for it in programs]
    for process in processes:
        process.send_signal(signal.SIGSTOP)
    while any(process.poll() is None for process in processes):
        for process in processes:
            process.send_signal(signal.SIGCONT)
            time.sleep(TURN_SECONDS)
            process.send_signal(signal.SIGSTOP)
    reports = [json.loads(process.communicate()[0]) for process in processes]
    return [mean(report["step_ms"]) / len(programs) for report in reports]


def main() -> None:
    options = parser(__doc__, rounds=16)
    options.add_argument("other", type=Path, help="the other binary, such as the last release's")
    args = options.parse_args()
    print_header("A step at 1×256", "This build, ms", "The other, ms", "Speed ratio")
    for row in ROWS:
        step = ["--batch", 1, "--seq", 256, "--steps", args.rounds, "--threads", args.threads]
        orders = [[args.anetrain, args.other], [args.other, args.anetrain]]
        first, second = (in_turns(order, ["--model", *row, *step]) for order in orders)
        ours, theirs = mean([first[0], second[1]]), mean([first[1], second[0]])
        print_row([" ".join(row), f"{ours:,.0f}", f"{theirs:,.0f}", f"**{theirs / ours:.2f}**"])


if __name__ == "__main__":
    main()
