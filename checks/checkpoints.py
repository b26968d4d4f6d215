"""Small random checkpoints that `transformers` writes, and its loss on them."""

from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

SEQ = 19
ROWS = 2

# Nothing is a multiple of a vector's width, and query heads share key/value heads three to one.
ODD = {
    "vocab_size": 101,
    "hidden_size": 60,
    "intermediate_size": 77,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}

# With so short an original context, a head has slow, blended and fast pairs.
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 48,
}

FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"model_type": "llama", "attention_bias": True, "mlp_bias": True},
    "llama3": {"model_type": "llama", "tie_word_embeddings": True, "rope_parameters": LLAMA3_ROPE},
    "linear": {
        "model_type": "llama",
        "rope_parameters": {"rope_type": "linear", "rope_theta": 300.0, "factor": 3.0},
    },
    "mistral": {"model_type": "mistral", "head_dim": 14, "sliding_window": 128},
    "qwen2": {"model_type": "qwen2", "tie_word_embeddings": True},
    "qwen3": {"model_type": "qwen3", "head_dim": 18},
}

SLIDING = ["sliding_attention", "full_attention"]
# PyTorch leaves the lookups of a padding id out of its gradient.
NO_SPECIAL_IDS = {"pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 300.0,
    "factor": 16.0,
    "original_max_position_embeddings": 16,
}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 300.0,
    "partial_rotary_factor": 0.6,
    "short_factor": [1.0, 1.1, 1.3],
    "long_factor": [1.5, 3.0, 7.0],
}
GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.3,
    "attention_multiplier": 0.2,
    "logits_scaling": 2.5,
    **NO_SPECIAL_IDS,
}

# Each window, and each context past which RoPE changes, is shorter than a test's rows.
LATER_FAMILIES: dict[str, dict[str, Any]] = {
    "mistral_window": {"model_type": "mistral", "sliding_window": 7},
    "yarn": {"model_type": "qwen3", "head_dim": 18, "rope_parameters": YARN},
    "gemma3": {
        "model_type": "gemma3_text",
        "head_dim": 18,
        "query_pre_attn_scalar": 27,
        "sliding_window": 7,
        "layer_types": SLIDING,
        **NO_SPECIAL_IDS,
    },
    "smollm3": {"model_type": "smollm3", "num_hidden_layers": 4, **NO_SPECIAL_IDS},
    "phi3": {
        "model_type": "phi3",
        "rope_parameters": LONG_ROPE,
        "original_max_position_embeddings": 16,
        **NO_SPECIAL_IDS,
    },
    "ministral": {
        "model_type": "ministral",
        "head_dim": 14,
        "sliding_window": 7,
        "layer_types": SLIDING,
    },
    "ministral3": {
        "model_type": "ministral3",
        "head_dim": 14,
        "rope_parameters": YARN
        | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3},
        **NO_SPECIAL_IDS,
    },
    "granite": {"model_type": "granite", **GRANITE},
    "granite4": {
        "model_type": "granitemoehybrid",
        "num_local_experts": 0,
        "shared_intermediate_size": 53,
        "layer_types": ["attention"] * 2,
        "position_embedding_type": "rope",
        "mamba_n_heads": 4,
        **GRANITE,
    },
    "lfm2": {
        "model_type": "lfm2",
        "layer_types": ["conv", "full_attention"],
        "block_multiple_of": 7,
        **NO_SPECIAL_IDS,
    },
    "qwen3_5": {
        "model_type": "qwen3_5_text",
        "head_dim": 24,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
        "linear_key_head_dim": 14,
        "linear_value_head_dim": 14,
    },
    "gemma4": {
        "model_type": "gemma4_text",
        "num_hidden_layers": 4,
        "layer_types": SLIDING * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "head_dim": 18,
        "global_head_dim": 24,
        "sliding_window": 7,
        "vocab_size_per_layer_input": 101,
        "hidden_size_per_layer_input": 13,
        "final_logit_softcapping": 3.0,
        **NO_SPECIAL_IDS,
    },
}


def random_model(family: str, **changes: Any) -> Any:
    """Every parameter is random, gains and biases included."""
    torch.manual_seed(0)
    return randomize(AutoModelForCausalLM.from_config(config_of(family, **changes)))


def config_of(family: str, **changes: Any) -> Any:
    settings = deepcopy(ODD | (FAMILIES | LATER_FAMILIES)[family] | changes)
    if "vocab_size_per_layer_input" in settings:
        settings["vocab_size_per_layer_input"] = settings["vocab_size"]
    return AutoConfig.for_model(**settings)


def randomize(model: Any) -> Any:
    kind = model.config.get_text_config().model_type
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "norm" in name:
                parameter.uniform_(0.5, 1.5)
                # These store each gain less one.
                if kind in ("gemma3_text", "qwen3_5_text") and "linear_attn" not in name:
                    parameter -= 1
                # Gemma 4 leaves the scale of its scores to these gains.
                if kind == "gemma4_text" and "q_norm" in name:
                    parameter *= len(parameter) ** -0.5
            elif "dt_bias" in name:
                parameter.uniform_(-5.0, 0.0)
            else:
                parameter.normal_(0.0, parameter.shape[-1] ** -0.5)
        for name, buffer in model.named_buffers():
            if "layer_scalar" in name:
                buffer.uniform_(0.5, 1.2)
    return model


def write_tokens(path: Path, vocabulary: int, seq: int = SEQ) -> torch.Tensor:
    """Writes a token file of `ROWS` windows, and returns them with their last targets."""
    ids = np.random.default_rng(0).integers(vocabulary, size=ROWS * seq + 1)
    ids.astype("<u2").tofile(path)
    return torch.from_numpy(ids).unfold(0, seq + 1, seq)


def loss_on(model: Any, windows: torch.Tensor) -> torch.Tensor:
    logits = model(windows[:, :-1]).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def relative_error(actual: Any, expected: Any) -> float:
    actual, expected = torch.as_tensor(actual).detach(), torch.as_tensor(expected).detach()
    return float((actual - expected).norm() / expected.norm())
