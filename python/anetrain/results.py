"""What the calls return."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


class Event(dict[str, Any]):
    """Something that happened in a run, as in `events.jsonl`. Its keys are attributes too.

    `event` is `scoring`, `start`, `resume`, `step`, `eval`, `sample`, `checkpoint`, `notice`
    or `end`.
    """

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"a {self.get('event')!r} event has no {name!r}") from None


@dataclass(frozen=True)
class Score:
    """How well a model predicts some data."""

    loss: float
    """The mean loss of the scored tokens, in nats."""
    perplexity: float
    tokens: int
    split: str | None
    """Which split was scored, unless it was all of one file."""
    device: str
    exact_match: float | None = None
    """With `generate=True`, the share of rows that the model answers exactly."""
    examples: int | None = None
    """The rows that were answered, or the pairs or labelled answers that were ranked."""
    stopped: int | None = None
    """The answers that ended by themselves."""
    misses: list[dict[str, Any]] = field(default_factory=list, repr=False)
    """The first few wrong answers, each with `row`, `prompt`, `expected` and `completion`."""
    accuracy: float | None = None
    """For pairs, the share whose better answer is the likelier."""
    margin: float | None = None
    """For preference data, by how much good answers are likelier, in nats a token."""
    chosen_reward: float | None = None
    rejected_reward: float | None = None


class Generation(str):
    """The text that a model wrote, with what is known about it."""

    token_ids: list[int]
    """The new tokens, including the stop token if there was one."""
    finish: str
    """`stop_token`, `max_tokens` or `context`."""
    prompt_tokens: int
    prompt_ids: list[int] | None = None
    """The prompt's tokens, unless it was a row of data."""
    expected: str | None = None
    """For a row of data, its own answer."""

    @property
    def text(self) -> str:
        """The same text, as a plain `str`."""
        return str(self)

    @classmethod
    def _of(cls, fields: dict[str, Any]) -> Generation:
        generation = cls(fields.pop("text"))
        vars(generation).update(fields)
        return generation
