"""What each smaller type costs in held-out loss, and how much of a tuning each export keeps.

    python scripts/rounding_costs.py ../shared/data/tinyshakespeare.txt

It tunes SmolLM2-135M-Instruct with LoRA on the start of a text, and scores a later part.
"""

import tempfile
from pathlib import Path

from benchmarking import print_header, print_row
from commands import column, objects_of, parser

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETTINGS = ["", "--precision bf16", "--base-dtype int8", "--base-dtype int4"]
TRAINED, HELD_OUT = slice(30_000), slice(500_000, 508_000)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("text", type=Path)
    args = options.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, text = Path(name), args.text.read_text()
        train, valid = folder / "train.txt", folder / "valid.txt"
        train.write_text(text[TRAINED])
        valid.write_text(text[HELD_OUT])

        def in_four_bits(model: Path) -> float:
            out = ["--format", "mlx", "--dtype", "int4", "--out", folder / "mlx"]
            objects_of(args.anetrain, "export", "--model", model, *out)
            scoring = ["--model", folder / "mlx", "--data", valid, "--device", "cpu"]
            return float(objects_of(args.anetrain, "eval", *scoring)[-1]["loss"])

        print_header("Options", "Before", "After", "Merged and exported in 4 bits")
        for index, own in enumerate(SETTINGS):
            run = folder / f"run{index}"
            data = ["--data", train, "--valid", valid, "--eval-every", 0, "--eval-batches", 0]
            steps = ["--lora-rank", 8, "--batch", 1, "--epochs", 1, "--sample-tokens", 0]
            command = ["train", "--model", MODEL, "--device", "cpu", *data, *steps, "--out", run]
            losses = column(objects_of(args.anetrain, *command, *own.split()), "eval", "loss")
            figures = [f"{loss:.3f}" for loss in [*losses, in_four_bits(run)]]
            print_row([f"`{own}`" if own else "None", *figures])


if __name__ == "__main__":
    main()
