"""Python's values as the JSON and the files that the native half reads."""

from __future__ import annotations

import contextlib
import datetime
import hashlib
import json
import math
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Union

from .errors import DataError, Error, FileError, OptionsError

PathLike = Union[str, os.PathLike[str]]
Rows = Iterable[Union[Mapping[str, Any], str]]
Data = Union[PathLike, Rows, Mapping[str, Rows]]


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, datetime.date):
        return value.isoformat()
    if isinstance(value, Mapping):
        return dict(value)
    # The arrays and numbers of NumPy, PyTorch and MLX.
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} is no text, number, list or dict")


def _cell(value: Any) -> Any:
    """A row's value as JSON can hold it. A column that is never read may hold anything."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, (str, int)):
        return value
    if isinstance(value, Mapping):
        return {str(key): _cell(inner) for key, inner in value.items()}
    if isinstance(value, (list, tuple)):
        return [_cell(inner) for inner in value]
    try:
        return _cell(_plain(value))
    except TypeError:
        # The reader refuses this wherever it needs a text.
        return {"Python type": type(value).__name__}


def as_json(value: Any, what: str, error: type[Error] = DataError) -> str:
    try:
        text = json.dumps(value, default=_plain, allow_nan=False, ensure_ascii=False)
        # Half of a surrogate pair is no text.
        text.encode()
    except (TypeError, ValueError, RecursionError) as cause:
        raise error(f"cannot read {what}: {cause}") from None
    return text


def path_of(path: PathLike) -> str:
    """With `~` as the home folder, since no shell has made it so."""
    if not is_path(path):
        raise OptionsError(f"give a path, not a {type(path).__name__}")
    return os.path.expanduser(path)


def keywords(options: Mapping[str, Any]) -> str:
    return as_json(options, "the keywords", OptionsError)


def is_path(data: object) -> bool:
    return isinstance(data, (str, os.PathLike))


def _write_rows(rows: Any, path: Path) -> None:
    # Iterating over a pandas table would give the names of its columns.
    if hasattr(rows, "notna"):
        rows = rows.astype(object).where(rows.notna(), None)
        rows = rows.to_dict("records") if hasattr(rows, "columns") else rows
    if is_path(rows) or isinstance(rows, (Mapping, bytes)) or not isinstance(rows, Iterable):
        raise DataError("give the data as a path, a list of dicts or a datasets.Dataset")
    with path.open("w", encoding="utf-8") as file:
        for number, row in enumerate(rows, 1):
            if not isinstance(row, (Mapping, str)):
                raise DataError(f"row {number} is a {type(row).__name__}; give dicts, or texts")
            fields = {"text": row} if isinstance(row, str) else _cell(row)
            print(as_json(fields, f"row {number}"), file=file)


def _write(data: Any, folder: Path) -> Path:
    """A file of JSON Lines, or for a dict of splits a folder of them."""
    if not isinstance(data, Mapping):
        _write_rows(data, folder / "rows.jsonl")
        return folder / "rows.jsonl"
    if not data.keys() & {"train", "validation", "valid", "val", "dev", "test"}:
        raise DataError("a dict must hold splits, such as 'train'; give rows as a list of dicts")
    (folder / "rows").mkdir()
    for split, rows in data.items():
        if not re.fullmatch(r"\w+", str(split)):
            raise DataError(f"{split!r} cannot be the name of a split; use letters and digits")
        _write_rows(rows, folder / f"rows/{split}.jsonl")
    return folder / "rows"


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    for file in sorted(path.iterdir()) if path.is_dir() else [path]:
        digest.update(file.name.encode())
        with file.open("rb") as lines:
            for line in lines:
                digest.update(line)
    return digest.hexdigest()[:12]


@contextlib.contextmanager
def as_path(data: Any, run: Path | None = None) -> Iterator[Any]:
    """The path of `data`, which is written first if it is rows. None stays None.

    With a `run` folder the rows go there, under the hash of their text, and stay if the run records
    them. It can then be resumed from its folder alone.
    """
    if data is None or is_path(data):
        yield None if data is None else path_of(data)
        return
    with contextlib.ExitStack() as cleanup:
        try:
            if run is not None and not run.exists():
                run.mkdir(parents=True)
                cleanup.callback(_remove_if_empty, run)
            scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix=".", dir=run)))
            path = _write(data, scratch)
            if run is not None:
                kept = run / f"rows-{_digest(path)}{path.suffix}"
                if not kept.exists():
                    path.rename(kept)
                    cleanup.callback(_take_back_unless_recorded, kept, path)
                path = kept
        except Error:
            raise
        except OSError as cause:
            raise FileError(f"cannot write the rows: {cause}") from cause
        try:
            yield path
        except DataError as error:
            message = str(error).replace(f"{path}, line", "row").replace(str(path), "the rows")
            raise DataError(message) from None


def _remove_if_empty(folder: Path) -> None:
    if not any(folder.iterdir()):
        folder.rmdir()


def _take_back_unless_recorded(kept: Path, scratch: Path) -> None:
    record = kept.with_name("run.json")
    if not (record.is_file() and kept.name.encode() in record.read_bytes()):
        kept.rename(scratch)
