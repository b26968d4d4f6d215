"""Hears the native half's reports: draws the progress bar, logs notices, and calls the user."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Callable
from typing import Any

from .errors import _with_keywords
from .results import Event

_log = logging.getLogger("anetrain")
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


class Listener:
    def __init__(self, progress: bool = False, on_event: Callable[[Event], object] | None = None):
        self._shows_progress, self._on_event = progress, on_event
        self._bar: Any = None
        self._figures: dict[str, str] = {}
        self._told: set[str] = set()
        self.last = Event()

    def __enter__(self) -> Listener:
        return self

    def __exit__(self, *_: object) -> None:
        self._close_bar()

    def __call__(self, report: str) -> None:
        event = self.last = Event(json.loads(report))
        for message in [event.message] if event.event == "notice" else event.get("notices", []):
            if message not in self._told:
                self._told.add(message)
                shown = _CONTROLS.sub(lambda found: repr(found[0])[1:-1], _with_keywords(message))
                _log.warning("%s", shown)
        if self._shows_progress:
            self._draw(event)
        if self._on_event:
            self._on_event(event)

    def _draw(self, event: Event) -> None:
        if event.event in ("start", "resume"):
            self._open_bar(total=event.total_steps, initial=event.step, unit="step")
        elif event.event in ("scoring", "progress"):
            if self._bar is None or self._bar.total != event.total or self._bar.n > event.done:
                self._open_bar(total=event.total, desc=event.get("model"), leave=False)
            self._bar.update(event.done - self._bar.n)
        elif event.event in ("step", "eval", "end") and self._bar is not None:
            prefix = "held-out " if event.event == "eval" else ""
            for name in ("loss", "margin", "accuracy", "agreement"):
                if event.get(name) is not None:
                    self._figures[prefix + name] = f"{event[name]:.3f}"
            self._bar.set_postfix(self._figures, refresh=False)
            self._bar.update(event.step - self._bar.n)

    def _open_bar(self, **settings: Any) -> None:
        # Imported only here, so that the command starts without it.
        from tqdm.auto import tqdm

        self._close_bar()
        self._bar = tqdm(**settings)

    def _close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
