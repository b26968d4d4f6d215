"""MLX as the writer of quantised models and adapters, and as the judge of our exports."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

# On Linux, compiling needs a C++ compiler that MLX's headers agree with.
os.environ["MLX_DISABLE_COMPILE"] = "1"

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import torch
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers, load_adapters
from mlx_lm.utils import load_model, quantize_model, save_config, save_model


def convert(source: Path, out: Path, bits: int | None, dtype: str, **options: Any) -> None:
    """What `mlx_lm.convert` does, for a model that has no tokenizer."""
    model, config = load_model(source)
    model.set_dtype(getattr(mx, dtype))
    if bits:
        model, config = quantize_model(model, config, options.pop("group", 32), bits, **options)
    save_model(out, model)
    save_config(config, out / "config.json")
    for file in source.glob("tokenizer*"):
        shutil.copy(file, out)


def load(folder: Path, adapter: Path | None = None) -> Any:
    """The model with its arithmetic in f32."""
    model = load_model(folder)[0]
    if adapter:
        load_adapters(model, str(adapter))
    model.set_dtype(mx.float32)
    return model.eval() or model


def loss(model: Any, windows: torch.Tensor) -> float:
    ids = mx.array(windows.numpy())
    return nn.losses.cross_entropy(model(ids[:, :-1]), ids[:, 1:]).mean().item()


def dequantized(folder: Path) -> dict[str, torch.Tensor]:
    """Each weight in a folder's file, in f32."""
    tensors: Any = mx.load(str(folder / "model.safetensors"))
    general = json.loads((folder / "config.json").read_text()).get("quantization")
    for module in [name.removesuffix(".scales") for name in tensors if name.endswith(".scales")]:
        own = general.get(module, general)
        grids = [
            tensors.pop(f"{module}.{part}").astype(mx.float32) for part in ["scales", "biases"]
        ]
        codes = tensors[f"{module}.weight"]
        tensors[f"{module}.weight"] = mx.dequantize(codes, *grids, own["group_size"], own["bits"])
    return {name: torch.tensor(np.array(it.astype(mx.float32))) for name, it in tensors.items()}


def write_adapter(base: Path, out: Path, layers: int, **lora: Any) -> None:
    """A random adapter on the last few layers, in the files that `mlx_lm.lora` leaves."""
    model, lora = load_model(base)[0], {"rank": 3, "scale": 20.0, "dropout": 0.0} | lora
    model.freeze()
    linear_to_lora_layers(model, layers, lora)
    mx.random.seed(0)
    shapes: Any = tree_flatten(model.trainable_parameters())
    out.mkdir()
    factors = {name: 0.03 * mx.random.normal(it.shape) for name, it in shapes}
    mx.save_safetensors(str(out / "adapters.safetensors"), factors)
    config = {"model": base.name, "fine_tune_type": "lora", "num_layers": layers}
    (out / "adapter_config.json").write_text(json.dumps(config | {"lora_parameters": lora}))
