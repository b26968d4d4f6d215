"""Generated tokens against `transformers` and llama2.c, on every device."""

import contextlib
import os
import pty
import subprocess

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

BASE = "HuggingFaceTB/SmolLM2-135M"
PROMPT = "The capital of France is"

# Each setup's options, and how far below the best logit a chosen one may be, as a share of the
# largest logit's size. In fp16 that is two roundings of 2^-11 each, for each of the two logits.
SETUPS = {
    "cpu": (["--device", "cpu"], 1e-5),
    "sim": (["--device", "sim"], 2**-9),
    "gpu": (["--device", "gpu"], 2**-9),
    "gpu-then-sim": (["--prefill-device", "gpu", "--device", "sim"], 2**-9),
}


def greedy(anetrain, model, prompt, tokens, *options):
    arguments = ["--model", model, "--prompt", prompt, "--max-tokens", tokens, "--temperature", 0]
    [result] = anetrain.json("generate", *arguments, *options)
    return result


def assert_greedy(model, prompt_ids, new_ids, tolerance):
    """Each new token is the best of one full forward pass, which uses no cache, or ties with it."""
    with torch.no_grad():
        logits = model(torch.tensor([prompt_ids + new_ids[:-1]])).logits[0, len(prompt_ids) - 1 :]
    behind = logits.max(-1).values - logits[range(len(new_ids)), new_ids]
    assert (behind <= tolerance * logits.abs().max(-1).values).all(), behind


@pytest.fixture(scope="module")
def smollm2():
    return AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)


@pytest.mark.parametrize("named", [True, False])
def test_stories260k_prints_what_llama2c_prints(anetrain, shared, named):
    data = shared / "data"
    options = ["--temperature", 0, "--max-tokens", 200] + [
        "--tokenizer",
        data / "tok512.bin",
    ] * named
    printed = anetrain("generate", "--model", data / "stories260K.bin", *options).stdout
    assert printed == (data / "stories260K-greedy.txt").read_text()


@pytest.mark.parametrize("setup", SETUPS)
def test_greedy_tokens_of_smollm2_equal_those_of_transformers(anetrain, smollm2, setup):
    (options, tolerance), tokens = SETUPS[setup], 32 if setup == "cpu" else 6
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    result = greedy(anetrain, BASE, PROMPT, tokens, *options)
    assert len(result["token_ids"]) == tokens
    assert_greedy(smollm2, tokenizer.encode(PROMPT), result["token_ids"], tolerance)
    assert result["text"] == PROMPT + tokenizer.decode(result["token_ids"])


def test_a_chat_answers_as_transformers_does_and_keeps_its_cache(anetrain):
    name, questions = BASE + "-Instruct", ["What is the capital of France?", "And of Italy?"]
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    options = ["--model", name, "--chat", "--temperature", 0, "--max-tokens", 16]
    answers = anetrain.json("generate", *options, input="\n\n".join(questions))
    messages, cached = [], 0
    for question, answer in zip(questions, answers, strict=True):
        messages.append({"role": "user", "content": question})
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert (answer["prompt_tokens"], answer["cached_tokens"]) == (len(ids), cached)
        assert_greedy(model, ids, answer["token_ids"], 1e-5)
        assert answer["text"] == tokenizer.decode(answer["token_ids"], skip_special_tokens=True)
        messages.append({"role": "assistant", "content": answer["text"]})
        cached = len(ids) + len(answer["token_ids"]) - 1
    assert answers[0]["finish"] == "stop_token"


def test_control_characters_never_reach_a_terminal(anetrain):
    """A model with random weights writes every kind of byte."""
    arguments = ["generate", "--model", "tiny", "--prompt", "\x1b[2J", "--max-tokens", "100"]
    ours, theirs = pty.openpty()
    subprocess.run([anetrain.binary, *arguments], stdout=theirs, check=True, timeout=60)
    os.close(theirs)
    shown = b""
    with contextlib.suppress(OSError):  # Linux reports the closed end as an error.
        while part := os.read(ours, 4096):
            shown += part
    os.close(ours)

    def controls(text):
        return {c for c in text if c < " " or "\x7f" <= c <= "\x9f"} - set("\n\t")

    assert len(controls(anetrain.json(*arguments)[0]["completion"])) > 1
    assert not controls(shown.decode().replace("\r\n", "\n"))


@pytest.fixture(scope="module", params=["llama", "mistral", "qwen2", "qwen3"])
def family(request, tmp_path_factory):
    """A small random model with odd sizes, and weights large enough for position to count."""
    sizes = {"hidden_size": 72, "intermediate_size": 100, "num_hidden_layers": 2, "vocab_size": 256}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2}
    heads |= {"head_dim": 20} if request.param == "qwen3" else {}
    config = AutoConfig.for_model(request.param, **sizes, **heads, max_position_embeddings=512)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, mean=float("norm" in name), std=0.15)
    folder = tmp_path_factory.mktemp(request.param)
    model.save_pretrained(folder)
    return model, folder


@pytest.mark.parametrize("setup", SETUPS)
def test_cached_decoding_equals_a_full_pass_across_a_bucket_boundary(anetrain, family, setup):
    """The cache grows from 120 to 140 tokens, and the first bucket ends at 128."""
    (model, folder), (options, tolerance) = family, SETUPS[setup]
    prompt = "".join(chr(33 + index * 37 % 90) for index in range(120))
    result = greedy(anetrain, folder, prompt, 20, "--tokenizer", "bytes", *options)
    assert len(result["token_ids"]) == 20
    assert_greedy(model, list(prompt.encode()), result["token_ids"], tolerance)
