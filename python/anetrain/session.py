"""Training with a loss of your own."""

from __future__ import annotations

import json
import math
import random
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Union

from ._data import PathLike, as_json, keywords, path_of
from ._listener import Listener
from .errors import DataError
from .results import Event, Generation

if TYPE_CHECKING:
    from . import _native

Prompt = Union[str, Sequence[int], Sequence[Mapping[str, Any]]]
Example = Union[Generation, tuple[Prompt, Union[str, Sequence[int]]]]
Weights = Iterable[Union[float, Iterable[float]]]

_LARGEST_WEIGHT = 3e38


class Session:
    """A model's weights, gradients and optimizer state on a device, from `Model.session`.

    An example is a `Generation`, or a prompt and its answer. A prompt is a text, a list of messages
    or token ids. An answer is a text or token ids; after messages, a text also gets the end of its
    turn. A call takes any number of examples, and packs them into batches of the session's shape.
    """

    def __init__(self, native: _native.Session, seed: int):
        self._native, self._seeds = native, random.Random(seed)
        self._forwarded: _native.Batches | None = None

    def score(self, examples: Iterable[Example]) -> list[list[float]]:
        """For each example, the log-probability of each token of its answer."""
        return self._native.score(self._pack(examples), False, Listener())

    def forward(self, examples: Iterable[Example]) -> list[list[float]]:
        """The same, for examples that `backward` will then take."""
        self._forwarded = None
        batches = self._pack(examples)
        scores = self._native.score(batches, True, Listener())
        self._forwarded = batches
        return scores

    def backward(self, weights: Weights) -> None:
        """Adds the gradient of `-Σ weight · log-probability`, for the last `forward`.

        Each example has one weight for all of its tokens, or a weight for each. For any loss,
        that is minus the loss's slope in the token's log-probability. Gradients add up
        until `step`.
        """
        if self._forwarded is None:
            raise DataError("backward needs a forward before it")
        self._native.backward(self._forwarded, _by_token(weights, self._forwarded), Listener())
        self._forwarded = None

    def accumulate(self, examples: Iterable[Example], weights: Weights) -> None:
        """Both passes, for weights that do not depend on the log-probabilities.

        For examples that fill several batches, this saves a pass.
        """
        batches = self._pack(examples)
        self._native.backward(batches, _by_token(weights, batches), Listener())

    def step(self) -> Event:
        """Clips the gradients, updates the weights, and returns a `step` event.

        Its `loss` is the mean cross-entropy of the answers, whatever their weights were.
        """
        self._forwarded = None
        return Event(json.loads(self._native.step(Listener())))

    def sample(
        self,
        prompts: Sequence[Prompt],
        *,
        max_tokens: int = 256,
        temperature: float = 1.0,
        top_p: float = 1.0,
        top_k: int = 0,
        seed: int | None = None,
    ) -> list[Generation]:
        """Continues each prompt with the present weights. Repeat a prompt for several samples.

        By default it draws from the model's own probabilities, and anew in each call.
        """
        if isinstance(prompts, str) or any(isinstance(it, (Mapping, int)) for it in prompts):
            raise DataError("give a list of prompts, even for one")
        options = {
            "max_tokens": max_tokens,
            "temperature": temperature,
            "top_p": top_p,
            "top_k": top_k,
        }
        options["seed"] = self._seeds.getrandbits(64) if seed is None else seed
        drawn = self._native.sample(as_json(prompts, "the prompts"), keywords(options), Listener())
        return [Generation._of(fields) for fields in json.loads(drawn)]

    def save(self, out: PathLike) -> None:
        """Writes the adapter, or with no LoRA the whole model, to a folder that `Model` opens."""
        self._native.save(path_of(out), Listener())

    def _pack(self, examples: Iterable[Example]) -> _native.Batches:
        pairs = [
            (it.prompt_ids, it.token_ids) if isinstance(it, Generation) else it for it in examples
        ]
        if not all(isinstance(it, (tuple, list)) and len(it) == 2 for it in pairs):
            raise DataError("give a list of examples, each a Generation or (prompt, answer)")
        return self._native.pack(as_json(pairs, "the examples"))


def _by_token(weights: Any, batches: _native.Batches) -> list[float]:
    if not isinstance(weights, Iterable):
        raise DataError("give a list of weights, with an entry for each example")
    lengths, weights, flat = batches.lengths(), list(weights), []
    if len(weights) != len(lengths):
        raise DataError(f"there are {len(lengths)} examples, and weights for {len(weights)}")
    for index, (own, length) in enumerate(zip(weights, lengths)):
        own = own.tolist() if hasattr(own, "tolist") else own
        own = [float(it) for it in own] if isinstance(own, Iterable) else [float(own)] * length
        if len(own) != length or not all(math.fabs(it) < _LARGEST_WEIGHT for it in own):
            raise DataError(
                f"give example {index} a finite weight, or one for each of its {length} tokens"
            )
        flat += own
    return flat
