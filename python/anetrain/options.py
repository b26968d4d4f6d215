"""The keywords of each call, for editors and type checkers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from ._data import Data, PathLike


class _Common(TypedDict, total=False):
    threads: int | None
    seed: int | None
    base_dtype: Literal["auto", "f32", "bf16", "int8", "int4"] | None
    chat_template: PathLike | None
    chat_template_kwargs: Mapping[str, Any] | None


class _Device(TypedDict, total=False):
    device: str | None
    precision: Literal["f32", "bf16"] | None
    ane_form: Literal["auto", "plain", "packed"] | None
    strict: bool


class _Reading(TypedDict, total=False):
    prompt_field: str | None
    completion_field: str | None
    text_field: str | None
    system: str | None
    split: str | None
    subset: str | None


class SessionOptions(_Common, _Device, total=False):
    steps: int | None
    seq: int | None
    batch: int | None
    optimizer: Literal["adamw", "muon", "sgd"] | None
    lr: float | None
    warmup: int | None
    schedule: Literal["cosine", "constant"] | None
    weight_decay: float | None
    clip: float | None
    lora_rank: int | None
    lora_alpha: float | None
    lora_dropout: float | None
    lora_targets: Sequence[str] | None
    qat: Literal["int8"] | None
    weight_grads: Literal["auto", "ane", "cpu"] | None
    recompute: bool
    memory_limit: float | None
    trace: PathLike | None


class TrainOptions(SessionOptions, _Reading, total=False):
    epochs: int | None
    accum: int | None
    objective: Literal["sft", "dpo", "orpo", "kto", "distill"] | None
    beta: float | None
    desirable_weight: float | None
    undesirable_weight: float | None
    teacher: PathLike | None
    teacher_top_k: int | None
    no_shuffle: bool
    val_fraction: float | None
    hold_out: Literal["random", "end"] | None
    train_on_prompts: bool
    save_every: int | None
    eval_every: int | None
    eval_batches: int | None
    patience: int | None
    sample_tokens: int | None
    resume: bool
    accept_changes: bool


class EvalOptions(_Common, _Device, _Reading, total=False):
    generate: bool
    seq: int | None
    batch: int | None
    max_tokens: int | None
    train_on_prompts: bool
    objective: Literal["sft", "dpo", "orpo", "kto"] | None
    quantize: Literal["int8"] | None
    calibration: PathLike | None


class GenerateOptions(_Common, _Device, _Reading, total=False):
    max_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None


class ExportOptions(_Common, _Reading, total=False):
    dtype: Literal["f32", "f16", "bf16", "int8", "int4"] | None
    adapter: bool
    seq: int | None
    data: Data | None
