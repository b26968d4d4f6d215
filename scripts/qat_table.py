"""Prints the table in docs/int8.md: held-out loss in fp32, in int8, and in int8 after QAT.

    python scripts/qat_table.py target/release/anetrain tinyshakespeare.txt

Each model is trained twice with the same steps, data order and rate, once with `--qat int8`.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

RUNS = {
    "tiny": "--model tiny --steps 400 --batch 4 --seq 128",
    "smollm2": "--model HuggingFaceTB/SmolLM2-135M --steps 30 --batch 1 --seq 128 --lr 1e-4",
}
HELD_OUT_BYTES = {"tiny": 60_000, "smollm2": 12_000}
# A share of a smaller cost than this, in nats, would mean nothing.
LEAST_COST = 0.005


def last_object(binary: Path, *args: object) -> dict[str, float]:
    command = [str(part) for part in (binary, *args, "--json")]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def row(binary: Path, name: str, text: str, device: str, folder: Path) -> str:
    train, held_out = folder / "train.txt", folder / "held-out.txt"
    train.write_text(text[: -HELD_OUT_BYTES[name]])
    held_out.write_text(text[-HELD_OUT_BYTES[name] :])
    common = (
        "train",
        *RUNS[name].split(),
        "--data",
        train,
        "--val-fraction",
        0,
        "--device",
        device,
    )
    last_object(binary, *common, "--out", folder / "plain")
    last_object(binary, *common, "--out", folder / "qat", "--qat", "int8")

    def score(run: str, *options: object) -> float:
        where = ("--data", held_out, "--seq", 128, "--device", device)
        return last_object(binary, "eval", "--model", folder / run, *where, *options)["loss"]

    exact = score("plain")
    rounded = score("plain", "--quantize", "int8", "--calibration", train)
    aware = score("qat", "--quantize", "int8")
    cost = rounded - exact
    won_back = f"{(rounded - aware) / cost:.0%}" if cost > LEAST_COST else "Too little lost"
    return f"| `{RUNS[name]}` | {exact:.4f} | {rounded:.4f} | {aware:.4f} | {won_back} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path)
    parser.add_argument("text", type=Path, help="a text file, whose end is held out")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", choices=list(RUNS))
    args = parser.parse_args()
    print("| Training | fp32 | int8 | int8 after QAT | Won back |\n| --- | --- | --- | --- | --- |")
    for name in [args.only] if args.only else RUNS:
        with tempfile.TemporaryDirectory() as folder:
            text = args.text.read_text()
            print(row(args.binary, name, text, args.device, Path(folder)), flush=True)


if __name__ == "__main__":
    main()
