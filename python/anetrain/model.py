"""A model, and what can be done with one."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Union, overload

from . import _native
from ._data import Data, PathLike, as_json, as_path, keywords, path_of
from ._listener import Listener
from .errors import DataError, OptionsError, Stop
from .options import EvalOptions, ExportOptions, GenerateOptions, SessionOptions, TrainOptions
from .results import Event, Generation, Score
from .session import Session

if TYPE_CHECKING:
    from typing_extensions import Unpack

Chat = Sequence[Mapping[str, Any]]
Prompt = Union[str, Chat]


class Model:
    """A model and its tokenizer. The weights stay in their files until a call needs them.

    `name` is whatever `--model` takes: a hub id, a Hugging Face or MLX folder, a run folder, an
    adapter, or a preset such as `tiny`. `tokenizer` replaces the model's own, and `seed` decides
    any random weights.

    Every call leaves other Python threads free to run, and answers Ctrl-C.
    """

    def __init__(
        self, name: PathLike, *, tokenizer: PathLike | None = None, seed: int | None = None
    ):
        self.name, self._seed = path_of(name), seed or 0
        given = keywords({"tokenizer": tokenizer, "seed": seed})
        self._native = _native.Model(self.name, given, Listener())

    def __repr__(self) -> str:
        return f"anetrain.Model({self.name!r})"

    def train(
        self,
        data: Data | None = None,
        out: PathLike | None = None,
        *,
        valid: Data | None = None,
        on_event: Callable[[Event], object] | None = None,
        progress: bool = True,
        **options: Unpack[TrainOptions],
    ) -> Event:
        """Trains into the run folder `out`, and returns the `end` event.

        This model does not change: `Model(out)` opens the result. `data` and `valid` are each a
        path, a hub id, a list of dicts or a `datasets.Dataset`. With `resume=True`, `data` may be
        left out.

        `on_event` hears each event. If it raises `Stop`, the run saves and returns. After any other
        exception, or Ctrl-C, the run saves and that exception is raised.
        """
        if out is None:
            raise OptionsError("give out=, the folder for the run")
        out = path_of(out)
        with contextlib.ExitStack() as stack:
            path, held_out = (stack.enter_context(as_path(it, Path(out))) for it in (data, valid))
            listener = stack.enter_context(Listener(progress, on_event))
            with contextlib.suppress(Stop):
                self._native.train(path, out, keywords({**options, "valid": held_out}), listener)
        return listener.last

    def evaluate(
        self, data: Data, *, progress: bool = True, **options: Unpack[EvalOptions]
    ) -> Score:
        """Scores `data`. With `generate=True` it also counts the exact answers."""
        if data is None:
            raise DataError("give the data to score")
        with as_path(data) as path, Listener(progress) as listener:
            return Score(**json.loads(self._native.evaluate(path, keywords(options), listener)))

    @overload
    def generate(  # type: ignore[overload-overlap]
        self,
        prompt: Prompt = ...,
        *,
        chat: bool = ...,
        on_text: Callable[[str], object] | None = ...,
        **options: Unpack[GenerateOptions],
    ) -> Generation: ...

    @overload
    def generate(
        self, prompt: Sequence[Prompt], *, chat: bool = ..., **options: Unpack[GenerateOptions]
    ) -> list[Generation]: ...

    @overload
    def generate(
        self, *, data: Data, progress: bool = ..., **options: Unpack[GenerateOptions]
    ) -> list[Generation | None]: ...

    def generate(
        self,
        prompt: Any = None,
        *,
        chat: bool = False,
        on_text: Callable[[str], object] | None = None,
        data: Data | None = None,
        progress: bool = True,
        **options: Any,
    ) -> Any:
        """Continues a text, or answers a chat, which is a list of messages.

        With `chat=True` a text is the user's message in a chat. `on_text` hears each piece as it
        comes. A list of prompts gives a list, and so do the rows of `data`, with None for a row
        that is skipped. Both decode several at a time. The model stays loaded for the next prompt.
        """
        if data is not None:
            if prompt is not None or on_text or chat:
                raise OptionsError(
                    "data= takes no prompt, chat or on_text; its rows are the prompts"
                )
            with as_path(data) as path, Listener(progress) as listener:
                rows = json.loads(self._native.answer(path, keywords(options), listener))
            return [row and Generation._of(row) for row in rows]

        prompt = "" if prompt is None else prompt
        prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if isinstance(prompt, Mapping) or not isinstance(prompt, Sequence):
            raise DataError("give a text, a list of messages or a list of those; rows go in data=")
        is_one = isinstance(prompt, str) or any(isinstance(it, (Mapping, int)) for it in prompt)
        if on_text and not is_one:
            raise OptionsError("on_text takes one prompt at a time")
        system = options.pop("system", None)
        prompts = [_asked(it, chat, system) for it in ([prompt] if is_one else prompt)]
        listener = Listener(on_event=lambda it: on_text and "text" in it and on_text(it.text))
        given = as_json(prompts, "the prompts"), bool(on_text), keywords(options)
        answers = [Generation._of(it) for it in json.loads(self._native.generate(*given, listener))]
        return answers[0] if is_one else answers

    def export(self, out: PathLike, *, format: str, **options: Unpack[ExportOptions]) -> Path:
        """Writes the model as `hf`, `peft`, `gguf`, `mlx`, `llama2c` or `coreml`."""
        out = path_of(out)
        with as_path(options.get("data")) as path:
            self._native.export(
                out, keywords({**options, "format": format, "data": path}), Listener()
            )
        return Path(out)

    def session(self, **options: Unpack[SessionOptions]) -> Session:
        """Loads the model on a device, to train it with a loss of your own.

        With no `steps`, the learning rate stays at `lr`.
        """
        for_runs = TrainOptions.__annotations__.keys() - SessionOptions.__annotations__.keys()
        if idle := sorted(for_runs & options.keys()):
            raise OptionsError(f"a session reads no data and keeps no run; leave out {idle[0]}")
        native, seed = self._native.session(keywords(options), Listener()), options.get("seed")
        return Session(native, self._seed if seed is None else seed)

    def encode(self, text: str) -> list[int]:
        """The token ids of a text, with any start token."""
        return self._native.encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        """The text of some token ids, special ones included."""
        try:
            return self._native.decode(list(ids))
        except (OverflowError, TypeError):
            raise DataError("token ids are whole numbers of at least 0") from None


def _asked(prompt: Any, chat: bool, system: str | None) -> Any:
    if chat and isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    if system is None:
        return prompt
    if not (prompt and isinstance(prompt, Sequence) and isinstance(prompt[0], Mapping)):
        raise OptionsError("system= needs a chat; add chat=True")
    has_own = prompt[0].get("role") in ("system", "developer")
    return prompt if has_own else [{"role": "system", "content": system}, *prompt]
