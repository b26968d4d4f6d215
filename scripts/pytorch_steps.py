"""PyTorch's side of bench_pytorch.py: takes a training step for each line of input.

It answers each with a line of JSON: the step's time and the process's peak memory.
"""

import argparse
import json
import resource
import sys
import time

import torch
from transformers import AutoConfig, AutoModelForCausalLM


def load(folder: str, lora_rank: int) -> torch.nn.Module:
    config = AutoConfig.from_pretrained(folder)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    if not lora_rank:
        return model.train()
    # Imported only here, so that its memory does not count against the other rows.
    from peft import LoraConfig, get_peft_model

    lora = LoraConfig(r=lora_rank, lora_alpha=2 * lora_rank, target_modules="all-linear")
    return get_peft_model(model, lora).train()


def peak_mib() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (1 << 20 if sys.platform == "darwin" else 1 << 10)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="holds config.json")
    for name in ("--batch", "--seq", "--threads", "--lora-rank"):
        parser.add_argument(name, type=int, required=True)
    parser.add_argument("--mode", choices=["eager", "compiled"], required=True)
    parser.add_argument("--precision", choices=["f32", "bf16"], required=True)
    args = parser.parse_args()

    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    model = load(args.folder, args.lora_rank)
    vocabulary = AutoConfig.from_pretrained(args.folder).vocab_size
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    groups = [
        {"params": [weight for weight in trained if weight.ndim > 1], "weight_decay": 0.1},
        {"params": [weight for weight in trained if weight.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-4, betas=(0.9, 0.95), fused=True)

    def loss(inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", dtype=torch.bfloat16, enabled=args.precision == "bf16"):
            logits = model(input_ids=inputs, use_cache=False).logits
            return torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    forward = torch.compile(loss) if args.mode == "compiled" else loss
    for _ in sys.stdin:
        inputs, targets = (torch.randint(vocabulary, (args.batch, args.seq)) for _ in range(2))
        start = time.perf_counter()
        forward(inputs, targets).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        ms = 1e3 * (time.perf_counter() - start)
        print(json.dumps({"ms": ms, "peak_mib": peak_mib()}), flush=True)


if __name__ == "__main__":
    main()
