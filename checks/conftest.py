"""Checks of the built binary against independent programs. `ANETRAIN` names the binary."""

import os
import signal
import subprocess
from pathlib import Path

import pytest
from commands import ANETRAIN, ROOT, objects_in

# On a Mac, a check that names no device would otherwise expect the CPU's bits of the engine.
os.environ["ANETRAIN_ENGINE"] = "off"
# For the Python processes that checks start.
os.environ["PYTHONPATH"] = str(ROOT / "target/python")


class Anetrain:
    def __init__(self, binary):
        self.binary = binary

    def __call__(self, *args, status=0, **options):
        """Runs a command and asserts its exit status."""
        command = [str(part) for part in (self.binary, *args)]
        done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
        assert done.returncode == status, f"{' '.join(command)}\n{done.stderr}"
        return done

    def json(self, *args, **options):
        """The objects that a command prints with `--json`."""
        return objects_in(self(*args, "--json", **options).stdout)


@pytest.fixture(scope="session")
def anetrain():
    return Anetrain(ANETRAIN)


@pytest.fixture
def runner(anetrain, tmp_path):
    """Makes a function that runs a command on `ids.bin`, and returns its last loss."""

    def runner(seq, *when_training):
        def run(command, model, *options):
            data = ("--data", tmp_path / "ids.bin", "--seq", seq)
            out = ("--out", tmp_path / "run", *when_training) if command == "train" else ()
            lines = anetrain.json(command, "--model", tmp_path / model, *data, *out, *options)
            return [line["loss"] for line in lines if "loss" in line][-1]

        return run

    return runner


@pytest.fixture(scope="session")
def shared():
    """Other people's models, data and MIL files, which the repository does not hold."""
    folder = Path(os.environ.get("ANETRAIN_SHARED", ROOT.parent / "shared")).resolve()
    assert (folder / "data").is_dir(), f"{folder} has no data folder; set ANETRAIN_SHARED"
    return folder


@pytest.fixture(scope="session", autouse=True)
def ctrl_c_is_heard():
    """A shell starts a background job with SIGINT ignored, and its children inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
