"""Prints the Neural Engine's estimated speed at one published size of each family.

The benchmarks take their shapes from here too. docs/models.md has the table.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

from benchmarking import print_header, print_row
from commands import objects_of, parser

SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
)


def config(model_type: str, *sizes: int, **others: object) -> dict[str, Any]:
    """All but the keys that change neither time nor memory."""
    common = {"model_type": model_type, "tie_word_embeddings": True, "rms_norm_eps": 1e-5}
    return dict(zip(SIZES, sizes, strict=True)) | common | others


CONFIGS = {
    "stories15m": config("llama", 288, 768, 6, 6, 6, 48, 32_000),
    "stories110m": config("llama", 768, 2048, 12, 12, 12, 64, 32_000),
    "smollm2-135m": config("llama", 576, 1536, 30, 9, 3, 64, 49_152),
    "mistral-7b": config("mistral", 4096, 14336, 32, 32, 8, 128, 32_768, tie_word_embeddings=False),
    "qwen2.5-0.5b": config("qwen2", 896, 4864, 24, 14, 2, 64, 151_936),
    "qwen3-0.6b": config("qwen3", 1024, 3072, 28, 16, 8, 128, 151_936),
    "qwen3.5-0.8b": config(
        "qwen3_5_text", 1024, 3584, 24, 8, 2, 256, 248_320, linear_num_value_heads=16
    ),
    "gemma-3-270m": config("gemma3_text", 640, 2048, 18, 4, 1, 256, 262_144, sliding_window=512),
    "gemma-4-e2b": config(
        "gemma4_text",
        *(1536, 6144, 35, 8, 1, 256, 262_144),
        layer_types=(["sliding_attention"] * 4 + ["full_attention"]) * 7,
        num_kv_shared_layers=20,
        use_double_wide_mlp=True,
        final_logit_softcapping=30.0,
    ),
    "lfm2-350m": config(
        "lfm2", 1024, 6656, 16, 16, 8, 64, 65_536, full_attn_idxs=[2, 5, 8, 10, 12, 14]
    ),
    "granite-4.0-350m": config(
        "granitemoehybrid",
        *(1024, 2048, 28, 16, 4, 64, 100_352),
        shared_intermediate_size=2048,
        num_local_experts=0,
        layer_types=["attention"] * 28,
        position_embedding_type="rope",
        embedding_multiplier=12,
        residual_multiplier=0.263,
        logits_scaling=4,
    ),
    "smollm3-3b": config("smollm3", 2048, 11008, 36, 16, 4, 128, 128_256),
    "phi-4-mini": config("phi3", 3072, 8192, 32, 24, 8, 128, 200_064, partial_rotary_factor=0.75),
    "ministral-3-3b": config("ministral3", 3072, 9216, 26, 32, 8, 128, 131_072),
}
TOKENS = 1024


def main() -> None:
    anetrain = parser(__doc__).parse_args().anetrain
    print_header("Shape", "Tokens/s, estimated", "FLOPs on the engine", "Programs", "GiB")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "config.json")
        for name in list(CONFIGS)[2:]:
            path.write_text(json.dumps(CONFIGS[name]))
            job = ["--device", "sim:m4", "--lora-rank", 8, "--batch", 1, "--seq", TOKENS]
            [plan] = objects_of(anetrain, "plan", "--model", path, *job)
            rate = 1e3 * TOKENS / plan["estimate"]["step_ms"]
            figures = [f"{rate:,.0f}", f"{plan['ane_flop_share']:.2%}", plan["programs"]]
            print_row([name, *figures, f"{plan['memory_bytes'] / 2**30:.1f}"])


if __name__ == "__main__":
    main()
