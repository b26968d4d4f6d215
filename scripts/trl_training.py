"""Trains with TRL's own trainers, on the CPU in f32 and with anetrain's optimizer settings."""

from pathlib import Path
from typing import Any

from datasets import Dataset
from trl import DPOConfig, DPOTrainer, KTOConfig, KTOTrainer
from trl.experimental.orpo import ORPOConfig, ORPOTrainer

TRAINERS = {
    "dpo": (DPOTrainer, DPOConfig),
    "orpo": (ORPOTrainer, ORPOConfig),
    "kto": (KTOTrainer, KTOConfig),
}


def trainer_of(
    objective: str,
    models: dict[str, Any],
    rows: list[dict[str, Any]],
    folder: Path,
    **settings: Any,
) -> Any:
    """`models` has the trainer's `model` and `processing_class`, and may have its `peft_config`.

    Unless `settings` say otherwise, each step takes all rows.
    """
    trainer, config = TRAINERS[objective]
    common = {
        "output_dir": str(folder),
        "per_device_train_batch_size": len(rows),
        "lr_scheduler_type": "constant",
        "adam_beta2": 0.95,
        "weight_decay": 0.1,
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    return trainer(
        args=config(**common | settings), train_dataset=Dataset.from_list(rows), **models
    )


def logs_of(trainer: Any) -> list[dict[str, float]]:
    """Trains, and gives what was logged at each step."""
    trainer.train()
    return [log for log in trainer.state.log_history if "loss" in log]
