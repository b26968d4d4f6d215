"""Starts a server on a free port of the loopback interface, and streams from it."""

import contextlib
import socket
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from typing import Any, NamedTuple

from openai import OpenAI


class Served(NamedTuple):
    client: OpenAI
    port: int
    pid: int


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as free:
        return int(free.getsockname()[1])


def is_ready(port: int) -> bool:
    with (
        contextlib.suppress(ConnectionError),
        contextlib.closing(HTTPConnection("127.0.0.1", port)) as http,
    ):
        http.request("GET", "/v1/models")
        return http.getresponse().status != 503
    return False


@contextlib.contextmanager
def serving(*command: object) -> Iterator[Served]:
    """Runs `anetrain serve` or `llama-server`, which both take `--host` and `--port`."""
    port, quiet = free_port(), subprocess.DEVNULL
    words = [str(word) for word in (*command, "--host", "127.0.0.1", "--port", port)]
    with subprocess.Popen(words, stdout=quiet, stderr=quiet) as server:
        try:
            while not is_ready(port):
                if server.poll() is not None:
                    raise SystemExit(f"{' '.join(words)} has ended")
                time.sleep(0.1)
            with OpenAI(
                base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0
            ) as client:
                yield Served(client, port, server.pid)
        finally:
            server.kill()


def stream_all(client: OpenAI, questions: list[str], max_tokens: int) -> list[tuple[str, Any]]:
    """Asks all questions at once, and gives each greedy answer with its usage."""

    def stream(question: str) -> tuple[str, Any]:
        chunks = list(
            client.chat.completions.create(
                model="any",
                messages=[{"role": "user", "content": question}],
                temperature=0,
                max_tokens=max_tokens,
                stream=True,
                stream_options={"include_usage": True},
            )
        )
        text = "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)
        return text, chunks[-1].usage

    with ThreadPoolExecutor(len(questions)) as pool:
        return list(pool.map(stream, questions))
