"""`train --distributed` under real launchers, on loopback only."""

import json
import os
import re
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from commands import column
from loopback import isolated, mpirun
from safetensors.numpy import load_file

CONFIG = {"model_type": "llama", "vocab_size": 256, "hidden_size": 32, "intermediate_size": 48}
CONFIG |= {"num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 64}
SMALL = ["--tokenizer", "bytes", "--batch", 1, "--seq", 32, "--warmup", 0, "--threads", 1]
TEXT = ["--model", "config.json", "--data", "data.txt", *SMALL]
# With a constant rate, a run that is stopped equals a run of that many steps.
STEADY = [*TEXT, "--schedule", "constant", "--lr", 1e-4, "--val-fraction", 0]
TWO_EPOCHS = ["--model", "config.json", *SMALL, "--epochs", 2]
ENDLESS = [*STEADY, "--steps", 10**6, "--save-every", 5]


class Machine:
    """A working folder with its own copy of the inputs, and commands to run in it."""

    def __init__(self, anetrain, folder):
        self.anetrain, self.folder = anetrain, folder
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(CONFIG))
        (folder / "data.txt").write_text("".join(f"{n} twice is {2 * n}.\n" for n in range(300)))
        examples = (
            {"prompt": f"{n}:", "completion": "ab"[n % 2] * (1 + n * n % 23)} for n in range(23)
        )
        (folder / "data.jsonl").write_text("".join(json.dumps(it) + "\n" for it in examples))
        pairs = [
            {"prompt": f"{n}:", "chosen": "a" * (9 + n), "rejected": "b" * 9} for n in range(17)
        ]
        (folder / "pairs.json").write_text(json.dumps(pairs))
        labels = [
            {"prompt": f"{n}:", "completion": "ab"[n % 2] * 19, "label": n % 2} for n in range(17)
        ]
        (folder / "labels.json").write_text(json.dumps(labels))

    def alone(self, *args, out="alone"):
        return self.anetrain.json("train", "--out", out, *args, cwd=self.folder)

    def ranks(self, count, *args):
        """Part of an `mpirun` command line."""
        train = [self.anetrain.binary, "train", "--distributed", "--json", "--out", "run"]
        return ["-n", count, "--wdir", self.folder, *train, *args]

    def weights(self, run):
        [file] = [*self.folder.glob(f"{run}/model/*.safetensors")] or self.folder.glob(
            f"{run}/adapter/*.safetensors"
        )
        return load_file(file)

    def assert_same_weights(self):
        assert_close(self.weights("run"), self.weights("alone"))


def assert_close(weights, expected):
    assert weights.keys() == expected.keys()
    for name, values in expected.items():
        assert np.abs(weights[name] - values).max() <= 1e-5, name


@pytest.fixture
def here(anetrain, tmp_path):
    return Machine(anetrain, tmp_path / "here")


@pytest.fixture
def there(anetrain, tmp_path):
    return Machine(anetrain, tmp_path / "there")


class Job:
    def __init__(self, *parts, launcher=None):
        command = [str(word) for word in (*(launcher or mpirun()), *parts)]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self.process, self.events = subprocess.Popen(command, bufsize=0, **pipes), []

    def pids_after(self, steps):
        """Waits for so many steps, and gives each rank's process id."""
        while len(column(self.events, "step", "step")) < steps:
            self.events.append(json.loads(self.process.stdout.readline()))
        children = subprocess.run(["pgrep", "-P", str(self.process.pid)], capture_output=True)

        def rank(pid):
            return Path(f"/proc/{pid}/environ").read_bytes().split(b"OMPI_COMM_WORLD_RANK=")[1]

        return sorted(map(int, children.stdout.split()), key=rank)

    def interrupt(self, rank):
        """Asks one rank to stop, and gives the step at which the job saved."""
        os.kill(self.pids_after(steps=3)[rank], signal.SIGINT)
        last = column(self.end(130).events, "step", "step")[-1]
        assert column(self.events, "checkpoint", "step")[-1] == last
        return last

    def end(self, status=0, seconds=60):
        try:
            output, errors = self.process.communicate(timeout=seconds)
        finally:
            self.process.terminate()
        self.events += map(json.loads, output.splitlines())
        self.errors = errors.decode()
        assert self.process.returncode == status, self.errors
        return self

    def only_error(self):
        [error] = [line for line in self.end(1).errors.splitlines() if line.startswith("error: ")]
        return error


@pytest.mark.parametrize(
    ("count", "options"),
    [
        (2, [*TEXT, "--steps", 8]),
        # 23 examples of unequal length, whose last step leaves some ranks with nothing.
        (2, ["--model", "config.json", "--data", "data.jsonl", *SMALL, "--epochs", 2]),
        (3, ["--model", "config.json", "--data", "data.jsonl", *SMALL, "--epochs", 2]),
        (2, [*TEXT, "--steps", 8, "--lora-rank", 2]),
        (2, [*TWO_EPOCHS, "--data", "pairs.json", "--objective", "dpo", "--optimizer", "muon"]),
        (3, [*TWO_EPOCHS, "--data", "pairs.json", "--objective", "orpo"]),
        (2, [*TWO_EPOCHS, "--data", "labels.json", "--objective", "kto"]),
        (2, [*TEXT, "--steps", 8, "--objective", "distill", "--teacher", "tiny"]),
        (2, [*TEXT, "--steps", 8, "--lora-rank", 2, "--lora-dropout", 0.3]),
        # Large enough to fill several buckets, and to divide matrices between them.
        (2, ["--model", "wide.json", "--data", "data.txt", *SMALL, "--steps", 2]),
    ],
    ids="text examples three lora dpo orpo kto distill dropout buckets".split(),
)
def test_ranks_give_the_run_of_one_process_that_accumulates(here, count, options):
    (here.folder / "wide.json").write_text(json.dumps(CONFIG | {"intermediate_size": 16_000}))
    options = [*options, "--device", "cpu", "--val-fraction", 0.2, "--lr", 1e-3]
    options += ["--eval-every", 4, "--sample-tokens", 8]
    alone = here.alone(*options, "--accum", count)
    job = Job(*here.ranks(count, *options)).end()

    here.assert_same_weights()
    assert [event["event"] for event in job.events] == [event["event"] for event in alone]
    for kind, field in (("step", "loss"), ("step", "grad_norm"), ("eval", "loss")):
        assert column(job.events, kind, field) == pytest.approx(column(alone, kind, field), 1e-5)
        assert column(job.events, kind, "tokens") == column(alone, kind, "tokens")
    assert job.errors.count("training ") == 1


@pytest.mark.parametrize("devices", [("sim", "sim"), ("cpu", "sim"), ("sim", "cpu")], ids="+".join)
def test_simulated_ranks_agree_with_one_process_within_the_simulators_tolerance(here, devices):
    here.alone(*TEXT, "--steps", 1, out="base")
    options = ["--model", "base", "--data", "data.jsonl", *SMALL, "--steps", 4]
    options += ["--optimizer", "sgd", "--lr", 0.1]
    alone = here.alone(*options, "--accum", 2, "--device", "cpu")
    first, second = (here.ranks(1, *options, "--device", it, "--strict") for it in devices)
    job = Job(*first, ":", *second).end()

    assert column(job.events, "step", "loss") == pytest.approx(column(alone, "step", "loss"), 0.01)
    base, expected, actual = map(here.weights, ("base", "alone", "run"))
    for name, start in base.items():
        error = np.linalg.norm(actual[name] - expected[name])
        assert error <= 0.03 * np.linalg.norm(expected[name] - start), name


def test_rank_0_tells_of_a_rank_on_another_device(here):
    first, second = ([*TEXT, "--steps", 2, "--device", device] for device in ("cpu", "sim"))
    job = Job(*here.ranks(1, *first), ":", *here.ranks(1, *second)).end()
    assert "Rank 1: It trains on sim:m4, not on cpu." in column(job.events, "notice", "message")


def test_ranks_need_no_shared_folder_to_train_or_to_resume(here, there):
    inputs = sorted(there.folder.iterdir())
    job = Job(*here.ranks(1, *ENDLESS), ":", *there.ranks(1, *ENDLESS))
    saved = job.interrupt(rank=1)
    job = Job(*here.ranks(1, *ENDLESS, "--resume"), ":", *there.ranks(1, *ENDLESS, "--resume"))
    here.alone(*STEADY, "--accum", 2, "--steps", job.interrupt(rank=0))

    assert column(job.events, "resume", "step") == [saved]
    assert sorted(there.folder.iterdir()) == inputs
    here.assert_same_weights()


@pytest.mark.parametrize(("victim", "resumers"), [(0, 2), (1, 4), (1, 1)])
def test_a_killed_rank_ends_the_job_and_any_number_can_resume_it(here, victim, resumers):
    job = Job(*here.ranks(2, *ENDLESS, "--accum", 2))
    os.kill(job.pids_after(steps=7)[victim], signal.SIGKILL)
    job.end(128 + signal.SIGKILL, seconds=20)

    job = Job(*here.ranks(resumers, "--resume"))
    here.alone(*STEADY, "--accum", 4, "--steps", job.interrupt(rank=0))
    assert column(job.events, "resume", "step")[0] >= 5
    here.assert_same_weights()


def test_ctrl_c_at_the_launcher_saves_and_one_plain_process_can_resume(here, there):
    patient = [*mpirun(), "--mca", "odls_base_sigkill_timeout", 3]
    # A launcher that is shutting down forwards no output. Steps this fast would fill the pipe.
    ranks = here.ranks(2, *STEADY, "--steps", 10**6)
    binary, quietly = ranks.index(here.anetrain.binary), ["sh", "-c", 'exec "$@" >/dev/null', "sh"]
    job = Job(*ranks[:binary], *quietly, *ranks[binary:], launcher=patient)
    log, deadline = here.folder / "run/events.jsonl", time.monotonic() + 60
    while not (log.exists() and '"event":"step"' in log.read_text()):
        assert time.monotonic() < deadline and job.process.poll() is None
        time.sleep(0.05)
    job.process.send_signal(signal.SIGINT)
    job.process.communicate(timeout=60)
    [stopped] = here.anetrain.json("watch", here.folder / "run")
    assert stopped["state"] == "interrupted"

    plain = [here.anetrain.binary, "train", "--json", "--resume", "--out"]
    job = Job(here.folder / "run", launcher=plain)
    job.pids_after(steps=2)
    job.process.send_signal(signal.SIGINT)
    assert column(job.end(130).events, "resume", "step") == [stopped["step"]]

    # The launcher passes the signal on after thousands of steps. Over so many, ranks and one
    # process drift apart by their order of summing, so the unbroken run has ranks too.
    Job(*there.ranks(2, *STEADY, "--steps", job.events[-1]["step"])).end()
    assert_close(here.weights("run"), there.weights("run"))


def test_ranks_do_not_outlive_their_launcher(here):
    job = Job(*here.ranks(2, *TEXT, "--steps", 10**6))
    pids = job.pids_after(steps=1)
    job.process.kill()

    def is_alive(pid):
        return (
            subprocess.run(["ps", "-o", "stat=", str(pid)], capture_output=True).stdout[:1]
            not in b"Z"
        )

    deadline = time.monotonic() + 20
    while survivors := [pid for pid in pids if is_alive(pid)]:
        if time.monotonic() > deadline:
            os.kill(survivors[0], signal.SIGKILL)
            pytest.fail("a rank is still running")
        time.sleep(0.1)


def test_an_accepted_change_is_told_once(here):
    Job(*here.ranks(2, *TEXT, "--steps", 1)).end()
    job = Job(*here.ranks(2, "--resume", "--steps", 2, "--accept-changes")).end()
    assert job.errors.count("--steps was 1") == 1


def test_the_advice_on_memory_keeps_the_step_of_each_rank(here):
    options = ["--model", "tiny", "--data", "data.txt", "--seq", 64, "--steps", 1]
    options += ["--device", "cpu", "--threads", 1, "--memory-limit", 0.05]
    advice = Job(*here.ranks(2, *options, "--batch", 64)).end(1).errors
    batch, accum = map(int, re.search(r"\n  --batch (\d+) --accum (\d+) \(", advice).groups())
    assert batch * accum == 64
    Job(*here.ranks(2, *options, "--batch", batch, "--accum", accum)).end()


def test_a_resume_with_another_total_of_micro_batches_is_refused(here):
    Job(*here.ranks(2, *TEXT, "--steps", 1)).end()
    assert "--accum" in Job(*here.ranks(3, "--resume", "--accum", 1)).only_error()


@pytest.mark.parametrize(
    ("file", "options", "named"),
    [
        (("data.txt", "Other words. " * 99), [], "the data"),
        (("config.json", json.dumps(CONFIG | {"rope_theta": 500})), [], "the model's config"),
        (None, ["--clip", 2], "--clip"),
        (None, ["--qat", "int8"], "--qat"),
        (None, ["--resume"], "--resume"),
    ],
)
def test_ranks_that_differ_stop_before_the_first_step(here, there, file, options, named):
    if file:
        (there.folder / file[0]).write_text(file[1])
    common = [*TEXT, "--steps", 2]
    job = Job(*here.ranks(1, *common), ":", *there.ranks(1, *common, *options))
    assert f"the ranks differ in {named}" in job.only_error()
    assert not column(job.events, "step", "step")


def test_ranks_that_differ_on_whether_a_run_is_finished_stop(here):
    Job(*here.ranks(2, *TEXT, "--steps", 1)).end()
    longer = here.ranks(1, "--resume", "--steps", 2, "--accept-changes")
    job = Job(*longer, ":", *here.ranks(1, "--resume"))
    assert "the ranks differ in --steps" in job.only_error()


def test_ranks_with_other_weights_stop_before_the_first_step(here, there):
    for seed, machine in enumerate((here, there)):
        machine.alone(*TEXT, "--steps", 1, "--seed", seed, out="base")
    options = ["--model", "base", "--data", "data.txt", *SMALL]
    job = Job(*here.ranks(1, *options), ":", *there.ranks(1, *options))
    assert "the ranks differ in the model's weights" in job.only_error()


def test_an_error_is_told_once_whether_one_rank_meets_it_or_all(here, there):
    (there.folder / "data.txt").unlink()
    error = Job(*here.ranks(1, *TEXT), ":", *there.ranks(1, *TEXT)).only_error()
    assert error.startswith("error: rank 1: ") and "data.txt" in error
    error = Job(*there.ranks(2, *TEXT)).only_error()
    assert "rank" not in error.replace(str(there.folder), "") and "data.txt" in error


def test_another_mpis_launcher_is_an_error(here):
    mpich = [
        *isolated(),
        "mpiexec.mpich",
        "-launcher",
        "fork",
        "-hosts",
        "127.0.0.1",
        "-iface",
        "lo",
    ]
    assert "launcher of another MPI" in Job(*here.ranks(2, *TEXT), launcher=mpich).end(1).errors
    assert not (here.folder / "run").exists()


def test_without_mpi_or_its_launcher_the_error_says_how_to_get_them(anetrain, here):
    command = ["train", "--distributed", "--out", "run", *TEXT]
    assert "mpirun -n 2" in anetrain(*command, status=1, cwd=here.folder).stderr
    for library in ("./missing.so", "libmpich.so.12"):
        environment = {**os.environ, "ANETRAIN_MPI_LIBRARY": library}
        error = anetrain(*command, status=1, cwd=here.folder, env=environment).stderr
        assert "brew install open-mpi" in error
