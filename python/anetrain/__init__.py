"""Train and fine-tune transformers on Apple's Neural Engine, or on any CPU.

    model = anetrain.Model("HuggingFaceTB/SmolLM2-135M-Instruct")
    model.train(rows, out="run", lora_rank=8)
    print(anetrain.Model("run").generate("Hello", chat=True))

Keywords are the flags of the `anetrain` command, with underscores.
"""

from ._native import VERSION as __version__
from .errors import (
    DataError,
    DeviceError,
    DownloadError,
    Error,
    FileError,
    ModelError,
    NumericError,
    OptionsError,
    OutOfMemoryError,
    RunError,
    StalledError,
    Stop,
)
from .model import Model
from .results import Event, Generation, Score
from .session import Session

__all__ = [
    "DataError",
    "DeviceError",
    "DownloadError",
    "Error",
    "Event",
    "FileError",
    "Generation",
    "Model",
    "ModelError",
    "NumericError",
    "OptionsError",
    "OutOfMemoryError",
    "RunError",
    "Score",
    "Session",
    "StalledError",
    "Stop",
    "__version__",
]
