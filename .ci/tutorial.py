"""The tutorial's job, through an installed package and its command: tutorial.py FOLDER_OF_CSVS"""

import csv
import json
import subprocess
import sys
from pathlib import Path

import anetrain

FIELDS = ["--prompt-field", "text", "--completion-field", "category"]


def main(data: Path) -> None:
    rows = list(csv.DictReader((data / "train.csv").open()))
    model = anetrain.Model("HuggingFaceTB/SmolLM2-135M-Instruct")
    model.train(
        rows, "run", prompt_field="text", completion_field="category", lora_rank=8, progress=False
    )
    command = ["anetrain", "eval", "--model", "run", "--data", str(data / "test.csv"), *FIELDS]
    score = json.loads(subprocess.check_output([*command, "--generate", "--json"]))
    print("exact match", score["exact_match"])
    assert score["exact_match"] >= 0.9
    assert (
        anetrain.Model("run").generate("My new card has not come yet", chat=True, temperature=0)
        == "card_arrival"
    )
    assert anetrain.Model("run").export("tickets.gguf", format="gguf").stat().st_size > 1 << 28


if __name__ == "__main__":
    main(Path(sys.argv[1]))
