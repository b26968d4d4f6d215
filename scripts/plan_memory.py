"""Compares `plan`'s memory with the peak of a training step, and prints a Markdown table.

Each row is LoRA of rank 8 on random weights of a published size.
"""

import json
import tempfile
from pathlib import Path

from benchmarking import print_header, print_row
from commands import objects_of, parser
from published_sizes import CONFIGS, config

SIZES = CONFIGS | {"qwen3-4b": config("qwen3", 2560, 9728, 36, 32, 8, 128, 151_936)}
# By name: the model and its options.
ROWS = {
    "small": ("qwen3-0.6b", "--base-dtype int4 --seq 256 --device cpu"),
    "small-bf16": ("qwen3-0.6b", "--base-dtype bf16 --seq 256 --device cpu"),
    "small-sim": ("qwen3-0.6b", "--base-dtype int4 --seq 256 --device sim:m1"),
    "large": ("qwen3-4b", "--base-dtype int4 --seq 1024 --recompute --device cpu --precision bf16"),
}


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    args = options.parse_args()
    print_header("Model", "Options", "Planned, MiB", "Peak, MiB", "Plan over peak")
    with tempfile.TemporaryDirectory() as folder:
        for model, own in (ROWS[name] for name in args.rows):
            file = Path(folder) / "config.json"
            file.write_text(json.dumps(SIZES[model]))
            run = ["--model", file, "--lora-rank", 8, "--batch", 1, *own.split()]
            planned = objects_of(args.anetrain, "plan", *run)[-1]["memory_bytes"] / 2**20
            step = ["--steps", 1, "--warmup-steps", 0]
            peak = objects_of(args.anetrain, "bench", "train", *run, *step)[-1]["peak_rss_mib"]
            figures = [f"{planned:,.0f}", f"{peak:,.0f}", f"{planned / peak:.2f}"]
            print_row([model, f"`{own}`", *figures])


if __name__ == "__main__":
    main()
