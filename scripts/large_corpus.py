"""Shows that a large corpus is not held in memory.

    python scripts/large_corpus.py --gigabytes 1

It repeats the sample stories up to that size, as text and as rows of CSV, a JSON array and Parquet.
Each is written to a token file, and trains for a few steps. It fails if the text and its token file
train differently, if the rows' containers do, or if a command's peak memory passes a quarter of a
gigabyte. It needs five times the corpus's size free under TMPDIR.
"""

import csv
import itertools
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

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


def rows(size: float) -> Iterator[dict[str, str]]:
    """Stories of a few hundred bytes, each with a number of its own."""
    stories = [story for story in STORIES.read_text().split("\n\n") if story.strip()]
    for number, story in enumerate(itertools.cycle(stories)):
        row = {"prompt": f"Story {number}: ", "completion": story}
        yield row
        size -= sum(map(len, row.values()))
        if size <= 0:
            return


def write(path: str, size: float) -> None:
    if path.endswith(".parquet"):
        import pyarrow
        import pyarrow.parquet

        table = pyarrow.Table.from_pylist(list(rows(size)))
        # Compressed, the repeated stories would be no gigabyte.
        pyarrow.parquet.write_table(table, path, use_dictionary=False, compression="none")
        return
    with open(path, "w", newline="") as file:
        if path.endswith(".csv"):
            writer = csv.DictWriter(file, ["prompt", "completion"])
            writer.writeheader()
            writer.writerows(rows(size))
        elif path.endswith(".json"):
            for number, row in enumerate(rows(size)):
                file.write(("," if number else "[") + json.dumps(row))
            file.write("]")
        else:
            stories = STORIES.read_text()
            file.writelines(itertools.repeat(stories, int(size / len(stories)) + 1))


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--gigabytes", type=float, default=1)
    options.add_argument("--tokenizer", default="bytes")
    kinds = ["txt", "csv", "json", "parquet"]
    options.add_argument("--kinds", nargs="+", choices=kinds, default=kinds)
    args = options.parse_args()

    model, of_rows = ["--model", "tiny", "--tokenizer", args.tokenizer], []
    for kind in args.kinds:
        with tempfile.TemporaryDirectory() as folder:
            path, tokens = f"{folder}/a.{kind}", f"{folder}/a.tokens"
            # A child's peak memory starts from this process's, so the writing has one of its own.
            writer = multiprocessing.Process(target=write, args=(path, args.gigabytes * 1e9))
            writer.start()
            writer.join()
            tokenize = [args.anetrain, "tokenize", *model, "--data", path, "--out", tokens]
            measure(f"{kind}: tokenize", tokenize)
            losses = []
            for name, data in [("its token file", tokens), ("the file", path)]:
                run = ["--data", data, "--steps", "3", "--out", f"{data}.run", "--json"]
                printed = measure(
                    f"{kind}: train on {name}", [args.anetrain, "train", *model, *run]
                )
                losses.append(column(objects_in(printed), "step", "loss"))
        of_rows += losses if kind != "txt" else []
        if losses[0] != losses[1] or any(other != of_rows[0] for other in of_rows):
            raise SystemExit(f"the losses differ: {losses}, {of_rows}")


if __name__ == "__main__":
    main()
