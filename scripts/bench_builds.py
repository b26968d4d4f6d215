"""Times training steps of this build and of another in turns, and prints a Markdown table."""

from pathlib import Path
from statistics import median

from benchmarking import bench, parser, print_header, print_row

LORA = ["--lora-rank", "8"]
ROWS = [
    ["stories110m"],
    ["stories110m", *LORA],
    ["smollm2-135m"],
    ["smollm2-135m", *LORA],
    # Its weights are in bf16, where a preset's are in f32.
    ["HuggingFaceTB/SmolLM2-135M", *LORA],
]


def main() -> None:
    options = parser(__doc__, rounds=3)
    options.add_argument("other", type=Path, help="the other binary, such as the last release's")
    args = options.parse_args()
    print_header("A step at 1×256", "This build, ms", "The other, ms", "Speed ratio")
    for row in ROWS:
        step = ["--model", *row, "--batch", 1, "--seq", 256, "--steps", 2]
        times: dict[Path, list[float]] = {args.anetrain: [], args.other: []}
        for _ in range(args.rounds):
            for program, own in times.items():
                own += bench(program, "train", args.threads, *step)["step_ms"]
        ours, theirs = map(median, times.values())
        print_row([" ".join(row), f"{ours:,.0f}", f"{theirs:,.0f}", f"**{theirs / ours:.2f}**"])


if __name__ == "__main__":
    main()
