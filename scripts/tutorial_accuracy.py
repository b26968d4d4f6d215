"""The tutorial's job with default settings, and how well its exports keep the result.

    python scripts/tutorial_accuracy.py ../shared/data/banking --runs /tmp/runs

The folder has train.csv and test.csv, with the columns `text` and `category`. Each case trains,
answers the test rows in anetrain, and with --exports also in transformers (bf16) and llama.cpp
(f16 and Q4_K_M), each with its own chat template and stop tokens. A run that is finished is not
repeated.
"""

import csv
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from commands import objects_in, objects_of, parser
from serving import serving, stream_all

INSTRUCT, BASE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M"
FIELDS = ["--prompt-field", "text", "--completion-field", "category"]
FULL = ["--model", INSTRUCT, "--device", "cpu"]
LORA = [*FULL, "--lora-rank", "8"]
CASES = {
    "full": FULL,
    "lora": LORA,
    "full-bf16": [*FULL, "--precision", "bf16"],
    "lora-bf16": [*LORA, "--precision", "bf16"],
    "lora-int8": [*LORA, "--base-dtype", "int8"],
    "lora-int4": [*LORA, "--base-dtype", "int4"],
    "base-lora": ["--model", BASE, "--device", "cpu", "--lora-rank", "8"],
    "sim-lora": ["--model", INSTRUCT, "--device", "sim", "--lora-rank", "8"],
}
MAX_TOKENS = 32

Chat = list[dict[str, str]]


def in_transformers(folder: Path, chats: list[Chat]) -> Iterator[str]:
    """An answer that does not stop by itself runs on, and so is wrong."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    # The weights are bf16. The arithmetic is f32, since bf16 is slow on most CPUs.
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for chat in chats:
        prompt: Any = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        ids = model.generate(**prompt, max_new_tokens=MAX_TOKENS, do_sample=False)[0]
        yield str(tokenizer.decode(ids[prompt["input_ids"].shape[1] :], skip_special_tokens=True))


def in_llama_cpp(file: Path, chats: list[Chat]) -> Iterator[str]:
    with serving("llama-server", "-m", file, "--jinja") as served:
        for chat in chats:
            yield stream_all(served.client, [chat[0]["content"]], MAX_TOKENS)[0][0]


def main() -> None:
    options = parser(__doc__)
    options.add_argument("data", type=Path)
    options.add_argument("--runs", type=Path, required=True, help="where the runs are kept")
    options.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    options.add_argument("--exports", action="store_true")
    args = options.parse_args()

    train, test = args.data / "train.csv", args.data / "test.csv"
    rows = list(csv.DictReader(test.open()))
    chats = [[{"role": "user", "content": row["text"]}] for row in rows]
    for case in args.cases:
        run = args.runs / case
        if not run.exists():
            objects_of(args.anetrain, "train", *CASES[case], "--data", train, *FIELDS, "--out", run)
        end = objects_in((run / "events.jsonl").read_text())[-1]
        scoring = ["--model", run, "--data", test, *FIELDS, "--generate", "--device", "cpu"]
        [score] = objects_of(args.anetrain, "eval", *scoring)
        print(
            f"{case}: {end['step']} steps in {end['seconds']:.0f} s, exact match "
            f"{score['exact_match']:.4f}, {score['stopped']} of {len(rows)} stop, "
            f"loss {score['loss']:.4f}",
            flush=True,
        )
        programs = [("hf", "bf16", in_transformers), ("gguf", "f16", in_llama_cpp)]
        programs += [("gguf", "int4", in_llama_cpp)]
        for kind, dtype, answer in programs if args.exports else []:
            out = args.runs / f"{case}-{dtype}.{kind}"
            exporting = ["--model", run, "--format", kind, "--dtype", dtype, "--out", out]
            objects_of(args.anetrain, "export", *exporting)
            answers = zip(answer(out, chats), rows, strict=True)
            right = sum(text.strip() == row["category"] for text, row in answers)
            print(f"  as {kind} in {dtype}: exact match {right / len(rows):.4f}", flush=True)


if __name__ == "__main__":
    main()
