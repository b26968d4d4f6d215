"""Small random checkpoints that `transformers` writes, and its loss on them."""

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


def random_model(family: str, **changes: Any) -> Any:
    """Every parameter is random, gains and biases included."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(**(ODD | FAMILIES[family] | changes))
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "norm" in name:
                parameter.uniform_(0.5, 1.5)
            else:
                parameter.normal_(0.0, parameter.shape[-1] ** -0.5)
    return model


def write_tokens(path: Path, vocabulary: int) -> torch.Tensor:
    """Writes a token file of `ROWS` windows, and returns them with their last targets."""
    ids = np.random.default_rng(0).integers(vocabulary, size=ROWS * SEQ + 1)
    ids.astype("<u2").tofile(path)
    return torch.from_numpy(ids).unfold(0, SEQ + 1, SEQ)


def loss_on(model: Any, windows: torch.Tensor) -> torch.Tensor:
    logits = model(windows[:, :-1]).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def relative_error(actual: Any, expected: Any) -> float:
    actual, expected = torch.as_tensor(actual).detach(), torch.as_tensor(expected).detach()
    return float((actual - expected).norm() / expected.norm())
