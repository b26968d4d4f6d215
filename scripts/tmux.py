"""A real terminal for a command: a private tmux server with one window."""

import os
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from tempfile import TemporaryDirectory


class Window:
    def __init__(self, socket: str) -> None:
        self.socket = socket

    def tmux(self, *args: object) -> str:
        command = ["tmux", "-u", "-S", self.socket, "-f", os.devnull, *map(str, args)]
        environment = {name: value for name, value in os.environ.items() if name != "NO_COLOR"}
        done = subprocess.run(command, capture_output=True, check=True, env=environment)
        return done.stdout.decode()

    def screen(self, *options: str) -> str:
        """What the window shows. With `-e`, colours come as escape codes."""
        return self.tmux("capture-pane", "-p", *options)

    def wait_for(self, shows: Callable[[str], object], seconds: float = 120) -> str:
        deadline = time.monotonic() + seconds
        while not shows(screen := self.screen()):
            if time.monotonic() > deadline:
                raise TimeoutError(f"the window still shows:\n{screen}")
            time.sleep(0.05)
        return screen


@contextmanager
def window(command: Sequence[object], width: int, height: int) -> Iterator[Window]:
    with TemporaryDirectory() as folder:
        opened = Window(f"{folder}/socket")
        options = ["set", "-g", "status", "off", ";", "set", "-g", "remain-on-exit", "on", ";"]
        opened.tmux(*options, "new-session", "-d", "-x", width, "-y", height, *command)
        try:
            yield opened
        finally:
            opened.tmux("kill-server")
