"""Adapters that change the embedding or the classifier, against PEFT in both directions."""

import json
from copy import deepcopy

import pytest
import torch
from checkpoints import ROWS, SEQ, loss_on, random_model, relative_error, write_tokens
from commands import column
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from test_models import DEVICES, ONE_PLAIN_STEP, gradient_errors
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

TIED, UNTIED = "llama3", "qwen3"
BOTH = ["embed_tokens", "lm_head"]
# Out of order, and with inputs and targets of the token file among them.
IDS = [64, 4, 85, 27, 51]
LORA = ("--lora-rank", 4, "--lora-alpha", 6)
TEXT = " ".join(f"w{index % 7} <new> w{10 + index % 5} <end>" for index in range(60))


@pytest.fixture
def run(runner):
    return runner(SEQ)


def open_base(tmp_path, vocabulary=None):
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    if vocabulary:
        base.resize_token_embeddings(vocabulary, mean_resizing=False)
    return base


def adapted(tmp_path, family, vocabulary=None, targets=(), **options):
    """An adapter of PEFT's making, in which all that trains has moved."""
    random_model(family).save_pretrained(tmp_path / "base")
    targets = ["q_proj", "down_proj", *targets]
    # PEFT edits the lists that it is given.
    options = deepcopy(options)
    config = LoraConfig(r=4, lora_alpha=6, target_modules=targets, task_type="CAUSAL_LM", **options)
    model = get_peft_model(open_base(tmp_path, vocabulary), config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path / "adapter")
    return model


@pytest.mark.parametrize(("device", "tolerance"), DEVICES)
@pytest.mark.parametrize("family", [TIED, UNTIED])
def test_the_gradients_of_token_rows_match_pefts(run, tmp_path, family, device, tolerance):
    windows, ids = write_tokens(tmp_path / "ids.bin", 101), sorted(IDS)
    assert set(ids) <= set(windows.flatten().tolist())
    indices = ids if family == TIED else dict.fromkeys(BOTH, ids)
    model = adapted(tmp_path, family, trainable_token_indices=indices)
    loss_on(model, windows).backward()
    targets = ("--lora-targets", "q_proj,down_proj")
    run("train", "adapter", "--device", device, "--strict", *LORA, *targets, *ONE_PLAIN_STEP)

    trained = {n.replace(".default", ""): p for n, p in model.named_parameters() if p.requires_grad}
    errors = gradient_errors(trained, load_file(tmp_path / "run/adapter/adapter_model.safetensors"))
    rows = [error for name, error in errors.items() if "trainable_tokens" in name]
    print(family, device, rows)
    assert len(rows) == (1 if family == TIED else 2)
    assert max(errors.values()) < tolerance, errors


KINDS = {
    "rows": {"trainable_token_indices": IDS},
    "rows_by_module": {"trainable_token_indices": dict.fromkeys(BOTH, IDS)},
    "rows_grown": {"trainable_token_indices": [102, 4], "vocabulary": 104},
    "grown": {"vocabulary": 104},
    "shrunk": {"vocabulary": 99},
    "copies": {"modules_to_save": BOTH},
    "copies_grown": {"modules_to_save": BOTH, "vocabulary": 104},
    "copy_of_the_classifier": {"modules_to_save": ["lm_head"], "vocabulary": 104},
    "copies_kept_tied": {"modules_to_save": BOTH, "ensure_weight_tying": True},
    "factors": {"targets": BOTH},
    "factors_of_the_embedding": {"targets": ["embed_tokens"]},
    "factors_grown": {"targets": BOTH, "vocabulary": 104},
    "factors_kept_tied": {"targets": ["embed_tokens"], "ensure_weight_tying": True},
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("family", [TIED, UNTIED])
@pytest.mark.parametrize("kind", KINDS)
def test_pefts_adapters_with_tables_load_export_and_train_on(anetrain, run, tmp_path, kind, family):
    vocabulary = KINDS[kind].get("vocabulary")
    windows = write_tokens(tmp_path / "ids.bin", vocabulary or 101)
    model = adapted(tmp_path, family, **KINDS[kind])
    assert run("eval", "adapter") == pytest.approx(loss_on(model, windows).item(), rel=1e-5)
    anetrain("export", "--model", tmp_path / "adapter", "--format", "hf", "--out", tmp_path / "hf")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    assert relative_error(merged(windows).logits, model(windows).logits) < 1e-5

    options = ("--lora-targets", "q_proj,down_proj", "--steps", 1, "--val-fraction", 0)
    first = run("train", "adapter", *LORA, *options, "--lr", 0.003)
    assert first == pytest.approx(loss_on(model, windows).item(), rel=1e-5)
    continued = PeftModel.from_pretrained(open_base(tmp_path, vocabulary), tmp_path / "run/adapter")
    expected = loss_on(continued, windows).item()
    assert expected < first - 0.01
    assert run("eval", "run") == pytest.approx(expected, rel=1e-5)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        (TIED, {"trainable_token_indices": {"embed_tokens": [1], "lm_head": [2]}}, "other rows"),
        (TIED, {"modules_to_save": ["norm"]}, "only for embed_tokens and lm_head"),
        # PEFT leaves the classifier's new rows out of this adapter.
        (UNTIED, {"targets": ["embed_tokens"], "vocabulary": 104}, "holds only one of"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_cause(anetrain, tmp_path, family, options, cause):
    adapted(tmp_path, family, **options)
    export = ("export", "--model", tmp_path / "adapter", "--format", "hf", "--out", tmp_path / "hf")
    assert cause in anetrain(*export, status=1).stderr


def save_base_with_new_tokens(folder, family):
    """Id 100 is `<end>`, whose row was never trained. The model has no rows for ids 101 and 102."""
    model = random_model(family)
    with torch.no_grad():
        for table in [model.get_input_embeddings(), model.get_output_embeddings()]:
            table.weight[100] = table.weight[99]
    model.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{id}": id for id in range(100)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.add_special_tokens(["<end>", "<unused>", "<new>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    tokenizer.save_pretrained(folder)
    return tokenizer


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("family", "options"),
    [(TIED, ()), (UNTIED, ()), (TIED, ("--device", "sim")), (UNTIED, ("--qat", "int8"))],
)
def test_a_run_trains_untrained_and_added_tokens_for_peft(anetrain, run, tmp_path, family, options):
    tokenizer = save_base_with_new_tokens(tmp_path / "base", family)
    (tmp_path / "text.txt").write_text(TEXT)
    anetrain(
        *("train", "--model", tmp_path / "base", "--data", tmp_path / "text.txt", *LORA, *options),
        *("--seq", SEQ, "--steps", 30, "--lr", 0.005, "--out", tmp_path / "run"),
    )
    assert json.loads((tmp_path / "run/run.json").read_text())["settings"]["lora_tokens"] == [
        100,
        102,
    ]

    ids = torch.tensor(tokenizer(TEXT).input_ids[: ROWS * SEQ + 1])
    ids.numpy().astype("<u2").tofile(tmp_path / "ids.bin")
    windows = ids.unfold(0, SEQ + 1, SEQ)
    in_peft = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run/adapter")
    assert run("eval", "run") == pytest.approx(loss_on(in_peft, windows).item(), rel=1e-5)
    predicted, targets = in_peft(windows[:, :-1]).logits.argmax(-1), windows[:, 1:]
    assert (predicted == targets)[targets >= 100].all()


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_a_run_with_token_rows_resumes_bit_for_bit(anetrain, tmp_path, device):
    save_base_with_new_tokens(tmp_path / "base", UNTIED)
    (tmp_path / "text.txt").write_text(TEXT)
    start = (
        *("train", "--model", tmp_path / "base", "--data", tmp_path / "text.txt", *LORA),
        *("--seq", SEQ, "--schedule", "constant", "--warmup", 0, "--device", device),
    )
    events = anetrain.json(*start, "--steps", 6, "--out", tmp_path / "whole")
    assert column(events, "sample", "text")
    anetrain(*start, "--steps", 3, "--out", tmp_path / "parts")
    anetrain("train", "--resume", "--steps", 6, "--accept-changes", "--out", tmp_path / "parts")
    file = "adapter/adapter_model.safetensors"
    assert (tmp_path / "parts" / file).read_bytes() == (tmp_path / "whole" / file).read_bytes()
