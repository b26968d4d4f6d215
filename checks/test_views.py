"""The views in real programs: a terminal, tmux, Chromium and TensorBoard."""

import fcntl
import json
import os
import pty
import re
import select
import signal
import struct
import subprocess
import termios
import time
import urllib.request
from html.parser import HTMLParser

import pytest
import tmux
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

ENTER_SCREEN, LEAVE_SCREEN, SHOW_CURSOR = b"\x1b[?1049h", b"\x1b[?1049l", b"\x1b[?25h"
COLOUR = re.compile(rb"\x1b\[(\d+;)*(38;5|3[0-7]|9[0-7])[;m]")
MARKUP = "<script>document.title='owned'</script><img src=x onerror=\"document.title='owned'\">"
MARKUP += "</pre></title></svg>&lt;{{ 7 * 7 }}"
CONTROLS = "\x1b]0;owned\x07\x1b[?1049l\x9b2J\r"
START = {"event": "start", "version": 1, "model": "tiny", "device": "cpu", "total_steps": 50}


def step(number):
    figures = {"loss": 5 / number, "grad_norm": 1, "lr": 0.01, "tokens": 64, "ms": 10}
    return {"event": "step", "step": number, **figures}


def record(run, *events):
    run.mkdir(exist_ok=True)
    with open(run / "events.jsonl", "a") as file:
        file.writelines(json.dumps(event) + "\n" for event in events)
    return run


def recorded(run, kind):
    lines = (run / "events.jsonl").read_text().split("\n")[:-1]
    return [event for event in map(json.loads, lines) if event["event"] == kind]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Terminal:
    """A process on a pseudo-terminal of its own, and every byte that it has written there."""

    def __init__(self, command, environment):
        self.keyboard, self.line = pty.openpty()
        termios.tcsetwinsize(self.line, (24, 80))
        self.modes, self.output = termios.tcgetattr(self.line), b""
        self.process = subprocess.Popen(
            [str(part) for part in command],
            stdin=self.line,
            stdout=self.line,
            stderr=self.line,
            env={**os.environ, "TERM": "xterm-256color", "NO_COLOR": "", **environment},
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )

    def read(self):
        while select.select([self.keyboard], [], [], 0)[0]:
            self.output += os.read(self.keyboard, 1 << 16)
        return self.output

    def wait_for(self, text):
        wait_until(lambda: text in self.read())

    def act(self, action):
        if isinstance(action, bytes):
            os.write(self.keyboard, action)
        else:
            self.process.send_signal(action)

    def ends_restored(self, status):
        """Returns what was written after the dashboard closed."""
        wait_until(lambda: self.read() and self.process.poll() is not None)
        assert self.process.returncode == status, self.output[-2000:]
        assert termios.tcgetattr(self.line) == self.modes
        assert self.read().count(ENTER_SCREEN) == self.output.count(LEAVE_SCREEN) == 1
        after = self.output.partition(LEAVE_SCREEN)[2]
        assert SHOW_CURSOR in after
        return after.decode()


@pytest.fixture
def terminal(anetrain):
    opened = []

    def start(*args, **environment):
        opened.append(Terminal([anetrain.binary, *args], environment))
        return opened[-1]

    yield start
    for each in opened:
        each.process.kill()


@pytest.fixture
def train(tmp_path):
    """The arguments of a quick run in `tmp_path / "run"`."""
    data = tmp_path / "data.txt"
    data.write_text("".join(f"{n} and one make {n + 1}.\n" for n in range(300)))
    quick = ["--batch", 1, "--seq", 16, "--threads", 1, "--device", "cpu"]
    quick += ["--sample-tokens", 8, "--val-fraction", 0.01]
    return ["train", "--model", "tiny", "--data", data, "--out", tmp_path / "run", *quick]


EXITS = [(b"\x03", 130), *((it, 130) for it in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP))]


@pytest.mark.parametrize(("action", "status"), [(b"q", 0), *EXITS])
def test_watch_restores_the_terminal(terminal, tmp_path, action, status):
    watch = terminal("watch", record(tmp_path, START, step(1)))
    watch.wait_for(b"quits")
    assert termios.tcgetattr(watch.line) != watch.modes
    watch.act(action)
    watch.ends_restored(status)


def test_watch_reports_an_error_on_the_restored_terminal(terminal, tmp_path):
    watch = terminal("watch", record(tmp_path, START, step(1)))
    watch.wait_for(b"quits")
    record(tmp_path, {"event": "resume", "version": 99})
    assert "version 99" in watch.ends_restored(1)


def test_watch_ends_when_its_terminal_is_closed(terminal, tmp_path):
    watch = terminal("watch", record(tmp_path, START, step(1)))
    watch.wait_for(b"quits")
    os.close(watch.keyboard)
    assert watch.process.wait(30) in (0, 130)


@pytest.mark.parametrize("no_color", ["", "1"])
def test_only_our_own_escape_codes_reach_the_terminal(terminal, tmp_path, no_color):
    sample = {"event": "sample", "step": 1, "prompt": CONTROLS, "text": CONTROLS}
    notice = {"event": "notice", "message": CONTROLS}
    record(tmp_path, {**START, "model": CONTROLS}, step(1), sample, notice)
    watch = terminal("watch", tmp_path, NO_COLOR=no_color)
    watch.wait_for(b"quits")
    watch.act(b"q")
    watch.ends_restored(0)
    assert rb"\u{1b}]0;owned" in watch.output
    assert not re.search(rb"\x1b\]|\x07|\xc2\x9b|\r", watch.output)
    assert bool(COLOUR.search(watch.output)) == (not no_color)


def test_watch_follows_new_events_and_new_sizes(anetrain, tmp_path):
    record(tmp_path, START, step(1))
    with tmux.window([anetrain.binary, "watch", tmp_path], 80, 24) as window:
        window.wait_for(lambda screen: "step 1/50" in screen)
        record(tmp_path, *map(step, range(2, 51)), {"event": "end", "outcome": "finished"})
        plain = anetrain("watch", tmp_path).stdout.split("\n")
        assert "finished" in plain[0] and "step 50/50" in plain[1]
        window.wait_for(lambda screen: screen.split("\n")[:23] == plain[:23])

        window.tmux("resize-window", "-x", 120, "-y", 40)
        window.wait_for(lambda screen: re.search(r"^╭ Sample ─{110}╮$", screen, re.MULTILINE))
        window.tmux("resize-window", "-x", 30, "-y", 6)
        window.wait_for(lambda screen: re.search(r"^loss +0.1000$", screen, re.MULTILINE))
        window.tmux("resize-window", "-x", 80, "-y", 24)
        window.wait_for(lambda screen: screen.split("\n")[:23] == plain[:23])


@pytest.mark.parametrize(("action", "status"), EXITS)
def test_stopping_the_dashboard_saves_the_run(terminal, train, tmp_path, action, status):
    run = tmp_path / "run"
    dashboard = terminal(*train, "--steps", 100_000, "--dashboard")
    dashboard.wait_for(b"left")
    dashboard.act(action)
    dashboard.ends_restored(status)
    assert recorded(run, "end")[0]["outcome"] == "interrupted"
    assert recorded(run, "checkpoint")[-1]["step"] == recorded(run, "step")[-1]["step"]
    assert (run / "model/model.safetensors").is_file()


def test_a_run_that_ends_or_fails_restores_the_terminal_and_says_so(terminal, train, tmp_path):
    assert "held-out loss" in terminal(*train, "--steps", 2, "--dashboard").ends_restored(0)
    (tmp_path / "run").rename(tmp_path / "finished")
    failing = terminal(*train, "--steps", 50, "--lr", 1e30, "--dashboard")
    assert "diverged" in failing.ends_restored(1)


def test_hiding_the_dashboard_or_closing_watch_leaves_the_run_going(terminal, train, tmp_path):
    run = tmp_path / "run"
    dashboard = terminal(*train, "--steps", 100_000, "--dashboard")
    dashboard.wait_for(b"left")
    dashboard.act(b"q")
    watch = terminal("watch", run)
    watch.wait_for(b"quits")
    watch.act(b"\x03")
    watch.ends_restored(130)

    steps = len(recorded(run, "step"))
    wait_until(lambda: dashboard.read() and len(recorded(run, "step")) > steps + 5)
    dashboard.act(b"\x03")
    assert re.search(r"━|─.* tokens/s .* left", dashboard.ends_restored(130))


def test_without_a_terminal_progress_is_plain_lines(anetrain, train):
    progress = anetrain(*train, "--steps", 3, "--dashboard").stderr
    assert "--dashboard needs a terminal" in progress
    assert re.search(r"^step 3/3  loss [\d.]+  \S+ tokens/s  0s left$", progress, re.MULTILINE)
    assert "\x1b" not in progress


class Page(HTMLParser):
    """What Chromium makes of a file. No name resolves, so it can fetch nothing."""

    def __init__(self, path):
        super().__init__()
        self.elements, self.text = [], ""
        command = ["chromium", "--headless", "--no-sandbox", "--disable-gpu", "--no-proxy-server"]
        command += ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
        command += [f"--user-data-dir={path.parent}/profile", "--dump-dom", path.as_uri()]
        self.feed(subprocess.run(command, capture_output=True, check=True).stdout.decode())

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_a_report_compares_runs_and_keeps_their_text_as_text(anetrain, train, tmp_path):
    anetrain(*train, "--steps", 4, "--eval-every", 2)
    name = "<img src=x onerror=alert(1)>&amp;"
    start = {**START, "model": f"model {MARKUP}", "settings": {f"key {MARKUP}": f"value {MARKUP}"}}
    sample = {"event": "sample", "step": 2, "prompt": "", "text": f"sample {MARKUP}"}
    record(tmp_path / name, start, step(1), step(2), sample)
    anetrain("report", "run", name, cwd=tmp_path)

    page = Page(tmp_path / "report.html")
    for text in (name, *(f"{place} {MARKUP}" for place in ("model", "key", "value", "sample"))):
        assert text in page.text
    assert f"{recorded(tmp_path / 'run', 'eval')[-1]['loss']:.4f}" in page.text
    for tag, attributes in page.elements:
        assert tag not in ("script", "img", "link", "iframe")
        assert not any(key.startswith("on") or key in ("src", "href") for key in attributes)
    curves = [it["points"].split() for tag, it in page.elements if tag == "polyline"]
    assert [len(points) for points in curves[:2]] == [4, 2]


def test_a_missing_run_is_named_and_no_report_replaces_a_record(anetrain, tmp_path):
    for command in ("watch", "report"):
        assert "typo" in anetrain(command, "typo", status=1, cwd=tmp_path).stderr
    events = record(tmp_path, START) / "events.jsonl"
    anetrain("report", tmp_path, "--out", events, status=1)
    assert json.loads(events.read_text()) == START


def test_tensorboard_reads_each_step_once_after_a_kill_and_a_resume(anetrain, train, tmp_path):
    run = tmp_path / "run"
    command = [anetrain.binary, *train, "--steps", 120, "--save-every", 60, "--eval-every", 40]
    # A small pipe keeps the run from reaching its end before it is killed.
    pipe = {"stdout": subprocess.PIPE, "pipesize": 4096, "bufsize": 0}
    with subprocess.Popen([*map(str, command), "--json"], **pipe) as killed:
        next(line for line in killed.stdout if json.loads(line).get("step") == 63)
        killed.kill()
    anetrain(*train, "--resume")
    assert recorded(run, "resume")[0]["step"] == 60

    def expected(kind):
        single = struct.Struct("f")
        losses = {event["step"]: event["loss"] for event in recorded(run, kind)}
        return [[step, *single.unpack(single.pack(loss))] for step, loss in losses.items()]

    assert len(expected("step")) == 120
    reader = EventAccumulator(str(run / "tensorboard")).Reload()
    for tag, kind in (("train/loss", "step"), ("eval/loss", "eval")):
        assert [[it.step, it.value] for it in reader.Scalars(tag)] == expected(kind)
    assert {"train/lr", "train/grad_norm", "speed/tokens_per_s"} < set(reader.Tags()["scalars"])

    serve = ["tensorboard", "--logdir", run, "--host", "127.0.0.1", "--port", "0"]
    with subprocess.Popen(serve, stderr=subprocess.PIPE, text=True) as server:
        try:
            addresses = (re.search(r"http://127\S+/", line) for line in server.stderr)
            address = next(filter(None, addresses))[0]
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

            def get(route):
                return json.load(opener.open(f"{address}data/plugin/{route}"))

            wait_until(lambda: "sample" in get("text/tags").get("tensorboard", ()))
            route = "scalars/scalars?run=tensorboard&tag=train/loss"
            wait_until(lambda: [point[1:] for point in get(route)] == expected("step"))
            assert get("text/text?run=tensorboard&tag=sample")[-1]["text"].startswith("<pre>")
        finally:
            server.terminate()
