"""The exceptions. Each message names the cause and a next step."""

import re


class Error(Exception):
    """Any failure of anetrain."""


class OptionsError(Error, ValueError, TypeError):
    """A keyword is unknown or out of range, or does not go with another."""


class DataError(Error, ValueError):
    """The data, a prompt, an example or its weights cannot be used."""


class ModelError(Error):
    """The model or its tokenizer is missing, damaged or not supported."""


class RunError(Error):
    """A run's folder is taken or damaged, or the run has changed since it started."""


class FileError(Error, OSError):
    """The system refused to read or write."""


class DownloadError(Error, OSError):
    """The hub did not give a model or a data set."""


class OutOfMemoryError(Error, MemoryError):
    """The work needs more memory than there is."""


class DeviceError(Error):
    """The device is missing, failed, or cannot do this work."""


class StalledError(DeviceError):
    """The Neural Engine has stopped answering. Trying again can delay its recovery."""


class NumericError(Error, ArithmeticError):
    """Values overflowed, as they do when training diverges."""


class Stop(Exception):
    """Raise it from `on_event` to have a run save and return."""


_BY_KIND = {
    "Options": OptionsError,
    "Data": DataError,
    "Model": ModelError,
    "Run": RunError,
    "Io": FileError,
    "Download": DownloadError,
    "Memory": OutOfMemoryError,
    "Device": DeviceError,
    "Stalled": StalledError,
    "Numeric": NumericError,
}
# A whole command in backticks, or a user's text in quotes, is matched so as to stay as it is.
_FLAG = re.compile(r'`anetrain [^`]*`|"[^"]*"|(?<![\w/.-])--([a-z][a-z-]*[a-z])\b(?: <\w+>)?')


def _with_keywords(message: str) -> str:
    return _FLAG.sub(lambda found: found[1].replace("-", "_") if found[1] else found[0], message)


def _of_kind(kind: str, message: str) -> Error:
    return _BY_KIND.get(kind, Error)(_with_keywords(message))
