"""Token ids and training masks, against `transformers` and against llama2.c's algorithm."""

import json
import re
import shutil
import struct
from pathlib import Path

import pytest
from commands import ROOT
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
ODD_TEXT = "  naïve   café\n\n\t猫と犬 🙂👩‍👩‍👧 12345 it's\u2028" + " " * 37 + "end. "

# A default system message, tools as JSON, and reasoning that only the last answer keeps.
QWEN_STYLE = """\
{%- set opening = messages[0].content if messages[0].role == 'system' else 'Be brief.' %}
{{- '<|im_start|>system\\n' + opening }}
{%- for tool in tools or [] %}
    {{- '\\n' ~ tool | tojson }}
{%- endfor %}
{{- '<|im_end|>\\n' }}
{%- for turn in messages if turn.role != 'system' %}
    {{- '<|im_start|>' ~ turn.role ~ '\\n' }}
    {%- if turn.role == 'assistant' %}
        {%- generation %}
        {{- turn.content if loop.last else turn.content.split('</think>')[-1].lstrip() }}
        {%- for call in turn.tool_calls or [] %}
            {{- '<call>' + call.function | tojson + '</call>' }}
        {%- endfor %}
        {{- '<|im_end|>' }}
        {%- endgeneration %}
    {%- else %}
        {{- turn.content + '<|im_end|>' }}
    {%- endif %}
    {{- '\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}
"""

# A start token, headers between markers, trimmed content, and an end of turn that is not `eos`.
LLAMA3_STYLE = """\
{{- bos_token }}
{%- if tools is not none %}{{ tools | tojson(indent=4) }}{% endif %}
{% for turn in messages %}
    {{- '<issue_start>' + turn['role'] + '<issue_comment>\\n\\n' }}
    {%- if turn['role'] == 'assistant' %}
        {%- generation %}{{ turn['content'] | trim }}<issue_closed>{% endgeneration %}
    {%- else %}
        {{- turn['content'] | trim + '<issue_closed>' }}
    {%- endif %}
{% endfor %}
{%- if add_generation_prompt %}{{ '<issue_start>assistant<issue_comment>\\n\\n' }}{% endif %}
"""


def chat(*contents, system=None, **others):
    roles = ["user", "assistant"] * len(contents)
    turns = [{"role": role, "content": text} for role, text in zip(roles, contents, strict=False)]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + turns, **others}


CHATS = [
    chat("Hi", "Hello."),
    chat("yes", "yes", "assistant", "assistant", system="yes"),
    chat("One?", "Eins, 一, 🙂", "Two?", "Zwei.  \n", "And this gets no answer"),
    chat("Why?", "<think>hm</think>\n\nBecause.", "Sure?", "<think>yes</think>\n\nSure."),
    chat(ODD_TEXT, ODD_TEXT.strip()),
]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
    return path


def tokenize(anetrain, data, tokenizer):
    return anetrain.json("tokenize", "--model", "tiny", "--tokenizer", tokenizer, "--data", data)


@pytest.fixture(scope="module")
def instruct():
    names = ["config", "generation_config", "special_tokens_map", "tokenizer_config", "tokenizer"]
    files = [hf_hub_download(INSTRUCT, f"{name}.json") for name in names]
    return Path(files[0]).parent


@pytest.fixture(scope="module")
def reference(instruct):
    return AutoTokenizer.from_pretrained(instruct)


@pytest.fixture(scope="module")
def long_text(shared, tmp_path_factory):
    """Several chunks long."""
    plays = (shared / "data/tinyshakespeare.txt").read_text()
    path = tmp_path_factory.mktemp("text") / "long.txt"
    path.write_text(plays[:140_000] + ODD_TEXT * 1000)
    return path


def test_a_text_read_in_chunks_has_the_ids_of_the_whole(anetrain, instruct, reference, long_text):
    [example] = tokenize(anetrain, long_text, instruct)
    assert example["token_ids"] == reference.encode(long_text.read_text())


def test_chats_have_the_ids_of_the_models_own_template(anetrain, reference, tmp_path):
    shipped = (ROOT / "samples/chat.jsonl").read_text().splitlines()
    chats = CHATS + [json.loads(line) for line in shipped]
    data = write_lines(tmp_path / "chats.jsonl", chats)
    examples = anetrain.json("tokenize", "--model", INSTRUCT, "--data", data)
    for row, example in zip(chats, examples, strict=True):
        ids = example["token_ids"]
        assert ids == reference.apply_chat_template(row["messages"])["input_ids"]
        trained = [i for i, trains in zip(ids, example["trained"], strict=True) if trains]
        answers = [turn["content"] for turn in row["messages"] if turn["role"] == "assistant"]
        assert reference.decode(trained) == "".join(text + "<|im_end|>" for text in answers)


@pytest.mark.parametrize("template", [QWEN_STYLE, LLAMA3_STYLE], ids=["qwen", "llama3"])
def test_masks_equal_those_of_generation_tags(anetrain, instruct, template, tmp_path):
    """anetrain ignores the tags, so the two find the answers independently."""
    shutil.copy(instruct / "tokenizer.json", tmp_path)
    # This class runs tokenizer.json as it is. GPT2Tokenizer drops the file's rule for digits.
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<|im_start|>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "chat_template.jinja").write_text(template)
    reference = AutoTokenizer.from_pretrained(tmp_path)
    function = {"name": "add", "description": "a < b & 'é'", "arguments": {"a": [1, 2.5], "b": {}}}
    with_tools = chat("Add", "", "3", "It is 3.", tools=[function])
    with_tools["messages"][1]["tool_calls"] = [{"function": function}]
    if template == LLAMA3_STYLE:
        with_tools = chat("Add", "3", tools=[function])
    chats = [*CHATS, with_tools]
    examples = tokenize(anetrain, write_lines(tmp_path / "chats.jsonl", chats), tmp_path)
    for row, example in zip(chats, examples, strict=True):
        expected = reference.apply_chat_template(
            row["messages"], tools=row.get("tools"), return_assistant_tokens_mask=True
        )
        assert example["token_ids"] == expected["input_ids"]
        assert example["trained"] == [bool(mark) for mark in expected["assistant_masks"]]


def llama2c_encode(path, text):
    """llama2.c's rule at its plainest: merge the best pair, the leftmost on a tie, and repeat."""
    file, at, pieces = path.read_bytes(), 4, {}
    while at < len(file):
        score, length = struct.unpack_from("<fI", file, at)
        pieces[file[at + 8 : at + 8 + length].decode()] = (score, len(pieces))
        at += 8 + length
    symbols = []
    for character in " " + text:
        spelt = [f"<0x{byte:02X}>" for byte in character.encode()]
        symbols += [character] if character in pieces else spelt
    while True:
        joined = enumerate(map("".join, zip(symbols, symbols[1:], strict=False)))
        merges = [(-pieces[pair][0], at, pair) for at, pair in joined if pair in pieces]
        if not merges:
            return [1] + [pieces[symbol][1] for symbol in symbols]
        _, at, pair = min(merges)
        symbols[at : at + 2] = [pair]


@pytest.mark.parametrize("name", ["tok512.bin", "llama2-tokenizer.bin"])
def test_llama2c_tokenizers_follow_its_rule(anetrain, shared, name, tmp_path):
    text = (shared / "data/tinystories-sample.txt").read_text()[:1000] + ODD_TEXT
    (tmp_path / "a.txt").write_text(text)
    [example] = tokenize(anetrain, tmp_path / "a.txt", shared / "data" / name)
    assert example["token_ids"] == llama2c_encode(shared / "data" / name, text)


@pytest.mark.parametrize("name", ["bytes", "tok512.bin", "llama2-tokenizer.bin"])
def test_a_saved_model_tokenizes_alike_in_transformers(anetrain, shared, long_text, name, tmp_path):
    tokenizer, saved = name if name == "bytes" else shared / "data" / name, tmp_path / "model"
    options = ["--data", "sample", "--steps", 1, "--seq", 8, "--batch", 1, "--val-fraction", 0]
    anetrain("train", "--model", "tiny", "--tokenizer", tokenizer, *options, "--out", tmp_path)
    [example] = tokenize(anetrain, long_text, tokenizer)
    reference = AutoTokenizer.from_pretrained(saved)
    assert reference.encode(long_text.read_text()) == example["token_ids"]
    assert reference.decode(example["token_ids"], skip_special_tokens=True) == long_text.read_text()
    assert anetrain.json("tokenize", "--model", saved, "--data", long_text) == [example]


def test_the_shown_tokens_mark_the_answer(anetrain, instruct, tmp_path):
    data = write_lines(tmp_path / "a.jsonl", [chat("Hi \x1b[2J", "Hello.")])
    shown = anetrain("tokenize", "--model", instruct, "--data", data).stdout
    assert re.findall("⟦(.*?)⟧", shown) == ["Hello.<|im_end|>"]
    assert "\x1b" not in shown
