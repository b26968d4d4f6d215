"""Times DPO steps with LoRA of anetrain and of TRL in turns, and prints a Markdown table.

Needs trl and peft. docs/performance.md describes the method.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

from benchmarking import parser, print_header, print_row
from commands import Objects, column, objects_in, objects_of, output_of

MODEL = "HuggingFaceTB/SmolLM2-135M"
RANK = 8
# Each is one token, so all sequences are as long, and neither side computes padding.
WORDS = [" the", " of", " and", " to", " in", " is", " that", " for", " it", " as"]
PROMPT_TOKENS, SEQ = 64, 256


def pairs(count: int) -> Objects:
    dice = random.Random(0)
    # An end token follows each answer.
    lengths = dict.fromkeys(["chosen", "rejected"], SEQ - PROMPT_TOKENS - 1)
    lengths["prompt"] = PROMPT_TOKENS
    return [
        {name: "".join(dice.choices(WORDS, k=length)) for name, length in lengths.items()}
        for _ in range(count)
    ]


def our_turn(args: argparse.Namespace, folder: Path) -> dict[str, Any]:
    (folder / "pairs.json").write_text(json.dumps(pairs(args.steps * args.pairs)))
    options = ["--model", MODEL, "--data", folder / "pairs.json", "--out", folder / "run"]
    options += ["--objective", "dpo", "--lora-rank", RANK, "--seq", SEQ, "--batch", args.pairs]
    options += ["--epochs", 1, "--val-fraction", 0, "--device", "cpu", "--threads", args.threads]
    started = time.time()
    events = objects_of(args.anetrain, "train", *options)
    # All that comes before the first event counts as scoring, the load of the model included.
    scoring_ms = 1e3 * (column(events, "start", "time")[0] - started) / args.steps
    peak = max(column(events, "step", "memory_bytes")) / (1 << 20)
    return {"ms": column(events, "step", "ms")[1:], "scoring_ms": scoring_ms, "peak_mib": peak}


def trls_turn(args: argparse.Namespace, folder: Path) -> dict[str, Any]:
    """It runs in a process of its own, whose peak memory is TRL's alone."""
    import torch
    from peft import LoraConfig
    from pytorch_steps import peak_mib
    from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
    from trl_training import trainer_of

    ends = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(1e3 * time.perf_counter())

    torch.set_num_threads(args.threads)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    models = {
        "model": AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
        "processing_class": tokenizer,
        "peft_config": LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear"),
        "callbacks": [Clock()],
    }
    settings = {"per_device_train_batch_size": args.pairs, "num_train_epochs": 1}
    trainer_of("dpo", models, pairs(args.steps * args.pairs), folder, **settings).train()
    return {"ms": [b - a for a, b in zip(ends, ends[1:], strict=False)], "peak_mib": peak_mib()}


def main() -> None:
    options = parser(__doc__, rounds=2)
    options.add_argument("--pairs", type=int, default=2, help="in a step")
    options.add_argument("--steps", type=int, default=5, help="in a turn; the first is not timed")
    options.add_argument("--trls-turn", type=Path, help=argparse.SUPPRESS)
    args = options.parse_args()
    if args.trls_turn:
        return print(json.dumps(trls_turn(args, args.trls_turn)))

    ours, theirs = [], []
    for _ in range(args.rounds):
        with tempfile.TemporaryDirectory() as folder:
            ours.append(our_turn(args, Path(folder)))
            printed = output_of(sys.executable, *sys.argv, "--trls-turn", folder)
            theirs += objects_in(printed.strip().split("\n")[-1])

    ms, their_ms = (median(ms for turn in side for ms in turn["ms"]) for side in (ours, theirs))
    mib, their_mib = (max(turn["peak_mib"] for turn in side) for side in (ours, theirs))
    scoring_ms = median(turn["scoring_ms"] for turn in ours)
    print_header(f"{args.pairs} pairs of {SEQ} tokens", "anetrain", "TRL", "Ratio")
    for name, own in [("A step, ms", ms), ("With its share of the scoring, ms", ms + scoring_ms)]:
        print_row([name, f"{own:,.0f}", f"{their_ms:,.0f}", f"**{their_ms / own:.2f}**"])
    print_row(
        ["Peak memory, MiB", f"{mib:,.0f}", f"{their_mib:,.0f}", f"**{mib / their_mib:.2f}**"]
    )


if __name__ == "__main__":
    main()
