"""Times prefill of the smollm2-135m preset on an NVIDIA GPU, beside PyTorch on the same card.

Each side reads the prompt, fills its cache and brings the last token's logits to the host.
PyTorch is timed as people run it, and replayed as a CUDA graph, which takes Python out.
"""

import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from benchmarking import print_header, print_row
from commands import objects_of, parser
from transformers import AutoModelForCausalLM, LlamaConfig

REPEATS = 21


def smollm2(dtype: torch.dtype) -> torch.nn.Module:
    config = LlamaConfig.from_dict(
        {
            "vocab_size": 49152,
            "hidden_size": 576,
            "intermediate_size": 1536,
            "num_hidden_layers": 30,
            "num_attention_heads": 9,
            "num_key_value_heads": 3,
            "max_position_embeddings": 8192,
            "tie_word_embeddings": True,
        }
    )
    return AutoModelForCausalLM.from_config(config).to("cuda", dtype).eval()


def median_ms(run: Callable[[], object]) -> float:
    def once() -> float:
        start = time.perf_counter()
        run()
        return (time.perf_counter() - start) * 1e3

    once()
    return statistics.median(once() for _ in range(REPEATS))


@torch.inference_mode()
def pytorch_ms(model: torch.nn.Module, tokens: int) -> tuple[float, float]:
    """The time of a plain call, and of its replay as a graph."""
    prompt = torch.arange(tokens, device="cuda")[None]

    def prefill() -> torch.Tensor:
        return model(prompt, use_cache=True, logits_to_keep=1).logits

    plain = median_ms(lambda: prefill().cpu())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = prefill()

    def replay() -> torch.Tensor:
        graph.replay()
        return logits.cpu()

    return plain, median_ms(replay)


def anetrain_ms(binary: Path, tokens: int) -> tuple[float, float]:
    """The time of the prompt, and of each token after it."""
    command = [binary, "bench", "generate", "--model", "smollm2-135m", "--device", "gpu"]
    sizes = ["--prompt-tokens", tokens, "--max-tokens", 16, "--repeats", REPEATS]
    report = objects_of(*command, *sizes)[-1]
    return report["time_to_first_token_ms"], 1e3 / report["tokens_per_s"]


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--tokens", type=int, nargs="+", default=[64, 256, 1024, 2048])
    args = options.parse_args()

    half, full = smollm2(torch.float16), smollm2(torch.float32)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}; medians in ms")
    peers = ["PyTorch f16", "f16 graph", "f32 graph"]
    print_header("Tokens", "anetrain", *peers, "anetrain, each later token")
    for tokens in args.tokens:
        ours, decode = anetrain_ms(args.anetrain, tokens)
        theirs = [*pytorch_ms(half, tokens), pytorch_ms(full, tokens)[1]]
        ratios = [f"{ms:.1f} ({ms / ours:.2f}x)" for ms in theirs]
        print_row([tokens, f"{ours:.1f}", *ratios, f"{decode:.2f}"])


if __name__ == "__main__":
    main()
