"""The Python package, against the command and against PyTorch."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
import typing

import anetrain as package
import datasets
import grpo
import pandas
import pytest
import torch
from anetrain import Model, options
from checkpoints import relative_error
from huggingface_hub import ModelCard
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

ROWS = [{"prompt": f"{n} twice:", "completion": f" {2 * n}"} for n in range(40)]
SMALL = {"seq": 32, "batch": 2, "steps": 6, "lr": 1e-3, "progress": False}


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def weights(run):
    with open(f"{run}/model/model.safetensors", "rb") as file:
        return file.read()


def test_each_form_of_data_gives_the_run_of_the_command(anetrain, tmp_path):
    (tmp_path / "rows.json").write_text(json.dumps(ROWS))
    flags = ["--seq", 32, "--batch", 2, "--steps", 6, "--lr", 1e-3, "--seed", 3, "--no-shuffle"]
    theirs = anetrain.json(
        "train", "--model", "tiny", "--data", "rows.json", "--out", "cli", *flags
    )
    table = datasets.Dataset.from_list(ROWS)
    untidy = [row | {"note": float("nan"), "image": object()} for row in ROWS]
    forms = [untidy, tmp_path / "rows.json", ROWS, iter(ROWS), table, pandas.DataFrame(ROWS)]
    for index, data in enumerate([*forms, datasets.DatasetDict(train=table)]):
        heard = []
        end = Model("tiny").train(
            data, f"run{index}", on_event=heard.append, seed=3, no_shuffle=True, **SMALL
        )
        assert weights(f"run{index}") == weights("cli") and end.loss == theirs[-1]["loss"]
        assert {event.event for event in heard} == {event["event"] for event in theirs}

    tuned, on_rows = Model("run1"), ["--model", "cli", "--data", "rows.json"]
    [score] = anetrain.json("eval", *on_rows, "--generate")
    assert vars(tuned.evaluate(table, generate=True, progress=False)).items() >= score.items()
    answers = [row["completion"] for row in anetrain.json("generate", *on_rows, "--max-tokens", 5)]
    assert tuned.generate(data=ROWS, max_tokens=5, progress=False) == answers
    assert tuned.generate([row["prompt"] for row in ROWS], max_tokens=5) == answers
    pieces = []
    assert (
        tuned.generate("0 twice:", max_tokens=5, on_text=pieces.append)
        == answers[0]
        == "".join(pieces)
    )
    assert (
        AutoModelForCausalLM.from_pretrained(tuned.export("hf", format="hf", dtype="bf16")).dtype
        == torch.bfloat16
    )


def test_a_dict_gives_its_splits_and_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    heard = []
    Model("tiny").train({"train": ROWS, "dev": ROWS[:5]}, "~/run", on_event=heard.append, **SMALL)
    assert next(it.data["held_out"] for it in heard if it.event == "start") == 5
    assert Model("~/run") and [path.name for path in tmp_path.iterdir()] == ["home"]


def test_a_chat_and_a_card_of_a_published_model(anetrain):
    [theirs] = anetrain.json(
        *("generate", "--model", grpo.MODEL, "--chat", "--prompt", "Hi", "--system", "Be brief"),
        *("--max-tokens", 9),
        input="",
    )
    model = Model(grpo.MODEL)
    assert (
        model.generate("Hi", chat=True, system="Be brief", max_tokens=9).token_ids
        == theirs["token_ids"]
    )
    model.train(ROWS, "run", lora_rank=2, **SMALL | {"steps": 1, "seq": 64}, sample_tokens=0)
    card = ModelCard.load(Model("run").export("peft", format="peft") / "README.md")
    assert (card.data.base_model, card.data.library_name) == (grpo.MODEL, "peft")
    assert "| `lora_rank` | 2 |" in card.text and "| loss |" in card.text


def test_a_callback_stops_a_run_and_the_command_resumes_it_from_its_folder(anetrain):
    def stop_at_3(event):
        if event.event == "step" and event.step == 3:
            raise package.Stop

    Model("tiny").train(ROWS, "whole", **SMALL)
    for run in ["by_command", "by_python"]:
        end = Model("tiny").train(ROWS, run, on_event=stop_at_3, **SMALL)
        assert (end.outcome, end.step) == ("interrupted", 3)
    anetrain("train", "--out", "by_command", "--resume")
    Model("by_python").train(out="by_python", resume=True, progress=False)
    assert weights("by_command") == weights("by_python") == weights("whole")

    with pytest.raises(ZeroDivisionError):
        Model("tiny").train(
            ROWS, "broken", on_event=lambda it: it.event == "step" and 1 / 0, **SMALL
        )
    assert anetrain.json("watch", "broken")[0]["state"] == "interrupted"


def test_other_threads_run_while_it_works_and_ctrl_c_saves(anetrain, tmp_path, capsys):
    def interrupt_after_some_steps():
        log = tmp_path / "run/events.jsonl"
        while not (log.exists() and '"event":"step"' in log.read_text()):
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt_after_some_steps).start()
    with pytest.raises(KeyboardInterrupt):
        Model("tiny").train("sample", "run", steps=10**6, seq=16)
    [state] = anetrain.json("watch", "run")
    assert state["state"] == "interrupted" and Model("run").generate("a", max_tokens=2).token_ids
    assert f"{state['step']}/1000000" in capsys.readouterr().err


def test_the_installed_command_answers_ctrl_c_as_the_binary_does():
    command = [sys.executable, "-m", "anetrain", "train", "--model", "tiny", "--data", "sample"]
    command += ["--steps", "999999", "--seq", "16", "--out", "run", "--json"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        next(line for line in process.stdout if '"event":"step"' in line)
        process.send_signal(signal.SIGINT)
        output, errors = process.communicate(timeout=60)
    assert (process.returncode, "interrupted" in output, "Traceback" in errors) == (
        130,
        True,
        False,
    )


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda it: Model("missing"), package.ModelError, "missing"),
        (lambda it: it.train(ROWS, "run", lora_rnak=8), TypeError, "did you mean lora_rank?"),
        (lambda it: it.train(ROWS, "run", lr=-1), package.OptionsError, "at least 0"),
        (lambda it: it.train(ROWS, "run", lora_alpha=8), ValueError, "need lora_rank"),
        (
            lambda it: it.train(ROWS, "run", steps=1, epochs=1),
            package.OptionsError,
            "'steps' cannot",
        ),
        (lambda it: it.train([*ROWS, {"odd": 1}], "run"), package.DataError, "row 41: the layout"),
        (lambda it: it.train([{"text": object()}], "run"), package.DataError, "row 1"),
        (lambda it: it.train({"text": ["a"]}, "run"), package.DataError, "list of dicts"),
        (lambda it: it.train("missing.txt", "run"), OSError, "missing.txt"),
        (lambda it: it.train(ROWS, "run", memory_limit=1e-6), MemoryError, "memory_limit"),
        (lambda it: it.generate("a", device="ane"), package.DeviceError, "no Neural Engine"),
        (lambda it: it.generate([999]), package.DataError, "vocabulary"),
        (lambda it: it.session(accum=4), package.OptionsError, "leave out accum"),
        (lambda it: it.session().backward([1]), package.DataError, "needs a forward"),
        (lambda it: it.session(seq=4).score([("abc", "def")]), package.DataError, "raise seq"),
        (
            lambda it: it.session().accumulate([("a", "bc")], [[1]]),
            package.DataError,
            "its 2 tokens",
        ),
    ],
)
def test_a_failure_has_its_type_and_leaves_nothing(tmp_path, call, error, cause):
    with pytest.raises(error, match=re.escape(cause)) as raised:
        call(Model("tiny"))
    assert isinstance(raised.value, package.Error) and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("command", "typed", "others"),
    [
        ("train", options.TrainOptions, "data out valid dashboard distributed"),
        ("eval", options.EvalOptions, "data"),
        ("generate", options.GenerateOptions, "data prompt chat prefill_device"),
        ("export", options.ExportOptions, "out format"),
    ],
)
def test_the_typed_keywords_are_the_commands_flags(anetrain, command, typed, others):
    flags = re.findall(r"^ {6}--([a-z-]+)", anetrain(command, "--help").stdout, re.M)
    expected = {flag.replace("-", "_") for flag in flags} - {"model", "tokenizer", "json", "config"}
    assert set(typing.get_type_hints(typed)) == expected - set(others.split())


@pytest.mark.parametrize(("device", "tolerance"), [("cpu", 1e-4), ("sim", 0.03)])
@pytest.mark.parametrize("batch", [1, 8], ids=["several batches", "one batch"])
def test_a_loss_in_python_has_pytorchs_gradient(device, tolerance, batch):
    model = Model("tiny")
    session = model.session(
        device=device, optimizer="sgd", lr=1, clip=0, weight_decay=0, seq=16, batch=batch
    )
    session.save("before")
    examples = [(f"{n}+", "ab" * (1 + n % 4)) for n in range(9)]

    def loss(scores):
        return sum(n * it.exp().square().sum() - it.mean() for n, it in enumerate(scores))

    ours = [torch.tensor(it, requires_grad=True) for it in session.forward(examples)]
    loss(ours).backward()
    session.backward([-it.grad for it in ours])
    session.step()
    session.save("after")

    theirs = AutoModelForCausalLM.from_pretrained("before")
    loss([log_probabilities(theirs, *map(model.encode, it)) for it in examples]).backward()
    after = load_file("after/model.safetensors")
    for name, parameter in theirs.named_parameters():
        assert relative_error(parameter.data - after[name], parameter.grad) < tolerance, name
    [sample] = session.sample(["1+"], max_tokens=6, temperature=0)
    assert sample.token_ids == Model("after").generate("1+", max_tokens=6, temperature=0).token_ids


def log_probabilities(model, prompt, answer):
    logits = model(torch.tensor([prompt + answer[:-1]])).logits[0, len(prompt) - 1 :]
    return logits.log_softmax(-1)[range(len(answer)), answer]


def test_grpos_first_update_equals_one_in_pytorch():
    session, sums = (
        Model(grpo.MODEL).session(lora_rank=8, lr=5e-4, batch=1),
        [(7, 7), (7, 5), (3, 4)],
    )
    session.save("before")
    answers, rewards = grpo.update(session, sums)
    session.save("after")

    tokenizer = AutoTokenizer.from_pretrained(grpo.MODEL)
    base = AutoModelForCausalLM.from_pretrained(grpo.MODEL, dtype=torch.float32)
    model = PeftModel.from_pretrained(base, "before", is_trainable=True)
    trained = [it for it in model.parameters() if it.requires_grad]
    groups = torch.tensor(rewards).view(-1, grpo.GROUP)
    gains = ((groups - groups.mean(1, True)) / (groups.std(1, keepdim=True) + 1e-4)).flatten()
    assert gains.any()
    for index, (answer, gain) in enumerate(zip(answers, gains, strict=True)):
        prompt = tokenizer.apply_chat_template(
            grpo.chat(sums[index // grpo.GROUP]), add_generation_prompt=True
        )
        scores = log_probabilities(model, prompt["input_ids"], answer.token_ids)
        ratio = (scores - scores.detach()).exp()
        clipped = torch.min(ratio * gain, ratio.clamp(0.8, 1.2) * gain)
        (-clipped.sum() / sum(len(it.token_ids) for it in answers)).backward()
    torch.nn.utils.clip_grad_norm_(trained, 1.0)
    torch.optim.AdamW(trained, lr=5e-4, betas=(0.9, 0.95), weight_decay=0.1).step()
    model.save_pretrained("theirs")

    before, ours, theirs = (
        load_file(f"{it}/adapter_model.safetensors") for it in ["before", "after", "theirs"]
    )
    changes = [
        torch.cat([(it[name] - before[name]).flatten() for name in before]) for it in (ours, theirs)
    ]
    print(f"GRPO's first update is within {relative_error(*changes):.1e}")
    assert relative_error(*changes) < 5e-3


def test_grpo_raises_its_reward_on_held_out_prompts():
    with open(grpo.__file__) as source:
        assert len(source.readlines()) < 100
    output = subprocess.run(
        [sys.executable, grpo.__file__], capture_output=True, text=True, check=True
    ).stdout
    print(output)
    before, after = map(float, re.findall(r"held-out reward \w+: (.*)", output))
    assert after > before + 0.1 and Model("adder")
