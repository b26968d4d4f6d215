"""How the scripts find anetrain, run it and other programs, and read what they print."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
ANETRAIN = Path(os.environ.get("ANETRAIN", ROOT / "target/release/anetrain")).resolve()

Objects = list[dict[str, Any]]


def parser(description: str | None) -> argparse.ArgumentParser:
    """A script's options, with `--anetrain` among them."""
    options = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    options.add_argument(
        "--anetrain",
        type=lambda path: Path(path).resolve(),
        default=ANETRAIN,
        help="the binary (default: $ANETRAIN, or the release build)",
    )
    return options


def output_of(*command: object) -> str:
    """Exits with the command's own message if it fails."""
    words = [str(word) for word in command]
    try:
        result = subprocess.run(words, capture_output=True, text=True)
    except FileNotFoundError:
        sys.exit(f"there is no program {words[0]}; build or install it first")
    if result.returncode != 0:
        sys.exit(f"{' '.join(words)} failed:\n{result.stderr}")
    return result.stdout


def objects_in(output: str) -> Objects:
    # `splitlines` would also split at U+2028, which JSON leaves unescaped.
    return [json.loads(line) for line in output.split("\n") if line]


def objects_of(*command: object) -> Objects:
    """What an anetrain command prints with `--json`."""
    return objects_in(output_of(*command, "--json"))


def column(events: Objects, kind: str, field: str) -> list[Any]:
    """One field of each event of one kind."""
    return [event[field] for event in events if event["event"] == kind]
