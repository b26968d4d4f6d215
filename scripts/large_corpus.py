"""Shows that a large corpus is not held in memory.

    python scripts/large_corpus.py --gigabytes 1

It repeats the sample stories up to that size, writes a token file, and trains for a few steps on
the text and on the token file. It fails if the two runs differ, or if a command's peak memory
passes a quarter of a gigabyte. It needs three times the corpus's size free under TMPDIR.
"""

import os
import subprocess
import sys
import tempfile
import time

from commands import ROOT, column, objects_in, parser

STORIES = ROOT / "samples/stories.txt"
LIMIT_BYTES = 250e6


def measure(name: str, command: list[str]) -> str:
    """Runs a command, prints what it took, and returns its stdout."""
    start = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    wall, processor = time.monotonic() - start, usage.ru_utime + usage.ru_stime
    print(f"{name}: {peak / 2**20:.0f} MiB at peak, {wall:.1f} s, {processor:.1f} s of CPU time")
    if status != 0 or peak > LIMIT_BYTES:
        raise SystemExit(f"{name} failed or took too much memory")
    return printed


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--gigabytes", type=float, default=1)
    options.add_argument("--tokenizer", default="bytes")
    args = options.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        text, tokens, stories = f"{folder}/a.txt", f"{folder}/a.tokens", STORIES.read_bytes()
        with open(text, "wb") as file:
            while file.tell() < args.gigabytes * 1e9:
                file.write(stories)
        model = ["--model", "tiny", "--tokenizer", args.tokenizer]
        measure("tokenize", [args.anetrain, "tokenize", *model, "--data", text, "--out", tokens])
        losses = []
        for name, data in [("train on the token file", tokens), ("train on the text", text)]:
            run = ["--data", data, "--steps", "3", "--out", f"{data}.run", "--json"]
            printed = measure(name, [args.anetrain, "train", *model, *run])
            losses.append(column(objects_in(printed), "step", "loss"))
    if losses[0] != losses[1]:
        raise SystemExit(f"the losses differ: {losses}")
    print(f"both runs have the losses {losses[0]}")


if __name__ == "__main__":
    main()
