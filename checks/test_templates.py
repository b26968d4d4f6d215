"""Every chat template that `trl` ships, against `transformers` and against its `_training` twin.

A twin is the same template with `{% generation %}` tags around the answers. anetrain reads no such
tags, so the two find the answers independently.
"""

import json
import re
import subprocess
from datetime import datetime
from importlib.metadata import distribution
from pathlib import Path
from types import SimpleNamespace

import pytest
from commands import ANETRAIN, objects_in
from jinja2 import TemplateError
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.utils import chat_template_utils

FOLDER = Path(distribution("trl").locate_file("trl/chat_templates"))
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if "_training" not in path.stem)

TOOL = {
    "name": "weather",
    "description": "Gets the weather: a < b & 'é'",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string", "description": "A city"}},
        "required": ["city"],
    },
}
TOOLS = [{"type": "function", "function": TOOL}]
FUNCTION = {"name": "weather", "arguments": {"city": "Zürich", "step": 1e-05, "near": [True, 2.5]}}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **others):
    return {"role": "assistant", "content": text, **others}


CALL = assistant("", tool_calls=[{"id": "abcdef123", "type": "function", "function": FUNCTION}])
RESULT = {"role": "tool", "content": "Mild.", "tool_call_id": "abcdef123"}
SYSTEM = {"role": "system", "content": "Be a pirate."}

# Each chat, and the words that must train.
CHATS = {
    "plain": ({"messages": [user("Hi"), assistant("Hello.")]}, ["Hello."]),
    "system": ({"messages": [SYSTEM, user("Hi"), assistant("Arr.")]}, ["Arr."]),
    "multi_turn": (
        {"messages": [user("One?"), assistant("Eins, 一."), user("Two?"), assistant("Zwei.")]},
        ["Eins, 一.", "Zwei."],
    ),
    "inline_reasoning": (
        {"messages": [user("Why?"), assistant("<think>\nPonder.\n</think>\n\nBecause.")]},
        ["Ponder.", "Because."],
    ),
    "reasoning_field": (
        {"messages": [user("Why?"), assistant("Because.", reasoning="Ponder.")]},
        ["Ponder.", "Because."],
    ),
    "earlier_reasoning": (
        {
            "messages": [
                *[user("Why?"), assistant("<think>\nMuse.\n</think>\n\nBecause.")],
                *[user("Sure?"), assistant("<think>\nPonder.\n</think>\n\nQuite.")],
            ]
        },
        ["Because.", "Ponder.", "Quite."],
    ),
    "no_thinking": (
        {
            "messages": [user("Hi"), assistant("Hello.")],
            "chat_template_kwargs": {"enable_thinking": False},
        },
        ["Hello."],
    ),
    "call": ({"messages": [user("Warm?"), CALL], "tools": TOOLS}, ["weather", "Zürich", "1e-05"]),
    "call_and_result": (
        {"messages": [user("Warm?"), CALL, RESULT, assistant("It is 22.")], "tools": TOOLS},
        ["weather", "Zürich", "It is 22."],
    ),
}
PROMPTS = ["Hi", "Be a pirate.", "One?", "Two?", "Why?", "Sure?", "Warm?", "Mild."]

# Where anetrain departs from a reference: the templates, the chats, what differs, and why. It is
# `rescued` where `transformers` fails or loses part of the chat, and `marks` where the twin trains
# other tokens.
EXCEPTIONS = [
    (
        "deepseek_r1_distill(_v2)?|deepseekv3(_v2)?",
        ".*reasoning.*",
        "rescued",
        "The template drops the last answer's reasoning, which trains after the generation prompt.",
    ),
    ("lfm2_v3", "reasoning_field", "rescued", "It reads reasoning only from within the answer."),
    (
        "deepseek_r1_distill(_v2)?|deepseekv3(_v[2-6])?",
        "call.*",
        "rescued",
        "It writes a call only if the arguments are a string, and some only with no content.",
    ),
    (
        "phi3(_5)?|phi4_mini(_reasoning)?",
        "plain|system|multi_turn|inline_reasoning|earlier_reasoning|no_thinking",
        "marks",
        "The twin also trains the end of the text, which follows the end-of-turn token.",
    ),
    (
        "laguna(_v2)?",
        ".*reasoning.*",
        "marks",
        "Thinking is off by default, so the twin leaves out the reasoning that the data has.",
    ),
    ("qwen3_5_nothink", "inline_reasoning|reasoning_field", "marks", "As for Laguna."),
    (
        "gemma4_v10",
        "reasoning_field",
        "marks",
        "The twin trains the opening of the thought channel, which the generation prompt writes.",
    ),
    (
        "deepseekv4_1_flash(_1017)?",
        "multi_turn|earlier_reasoning",
        "marks",
        "The generation prompt opens the reasoning, so the `</think>` of an earlier answer trains.",
    ),
    (
        "diffusion_gemma",
        "call_and_result",
        "marks",
        "After a tool's result the generation prompt is empty, so the model must open its turn.",
    ),
]


def exception(name, chat, what):
    for names, chats, kind, reason in EXCEPTIONS:
        if kind == what and re.fullmatch(names, name) and re.fullmatch(chats, chat):
            return reason
    return None


def tokenizer_for(source, folder):
    """Bytes, two newlines as one token as in real vocabularies, and the template's markers."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"]
    inner = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, [("Ċ", "Ċ")]))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    inner.decoder = decoders.ByteLevel()
    pattern = r"<\|[\w\"]+\|?>|<\w+\|>|<｜[^｜\s]+｜>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]|</assistant>"
    inner.add_special_tokens(["<s>", "</s>", *sorted(set(re.findall(pattern, source)))])
    # These close a turn with two markers, and their models name the second as the stop token.
    stops = ["<|END_OF_TURN_TOKEN|>", "<|content_model_end_sampling|>"]
    eos = next((marker for marker in stops if marker in source), "</s>")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token=eos)
    tokenizer.chat_template = source
    tokenizer.save_pretrained(folder)
    return tokenizer


def rendered(tokenizer, row, template=None):
    """The ids and marks that `transformers` gives, or None if the template refuses the chat."""
    source = template or tokenizer.chat_template
    messages = row["messages"]
    # Templates for images read text only as a list of typed parts.
    if "Hello." not in str(try_template(tokenizer, CHATS["plain"][0], source, tokenize=False)):
        parts = [[{"type": "text", "text": turn["content"]}] for turn in messages]
        messages = [{**turn, "content": part} for turn, part in zip(messages, parts, strict=True)]
    marks = template is not None
    row = {**row, "messages": messages}
    return try_template(tokenizer, row, source, return_assistant_tokens_mask=marks)


def try_template(tokenizer, row, source, **options):
    options |= row.get("chat_template_kwargs", {})
    try:
        return tokenizer.apply_chat_template(
            row["messages"], tools=row.get("tools"), chat_template=source, **options
        )
    except (TemplateError, TypeError):
        return None


def stretches(tokenizer, ids, marks):
    """The text of each stretch that trains, without the white space after it."""
    shown = "".join(
        "\0" * (index == 0 or not marks[index - 1]) + f"{token} "
        for index, token in enumerate(ids)
        if marks[index]
    )
    texts = (tokenizer.decode(list(map(int, part.split()))) for part in shown.split("\0")[1:])
    return [text.rstrip() for text in texts if text.strip()]


def departures(name, chat, tokenizer, folder):
    """Yields each way in which anetrain's result differs from a reference, with the evidence."""
    row, answers = CHATS[chat]
    (folder / "chat.jsonl").write_text(json.dumps(row))
    command = ["tokenize", "--model", "tiny", "--tokenizer", folder, "--json", "--data"]
    done = subprocess.run(
        [ANETRAIN, *command, folder / "chat.jsonl"], capture_output=True, text=True, check=False
    )
    reference = rendered(tokenizer, row)
    text = tokenizer.decode(reference["input_ids"]) if reference else ""
    written = [turn["content"] for turn in row["messages"] if turn["role"] != "assistant"]
    is_whole = all(words in text for words in answers + written)
    if done.returncode != 0:
        assert done.returncode == 1 and "template" in done.stderr, done.stderr
        if is_whole:
            yield "refused", done.stderr
        return

    [example] = objects_in(done.stdout)
    ids, ours = example["token_ids"], stretches(tokenizer, *list(example.values())[:2])
    assert all(words in "".join(ours) for words in answers), (chat, ours)
    assert all(words in tokenizer.decode(ids) for words in written), chat
    assert not any(words in "".join(ours) for words in PROMPTS), (chat, ours)
    if chat == "earlier_reasoning" and "Muse." not in "".join(ours):
        assert "drops the reasoning of earlier turns" in done.stderr
    if not reference or ids != reference["input_ids"]:
        yield "ids" if is_whole else "rescued", f"{tokenizer.decode(ids)!r}\n{text!r}"

    twins = [FOLDER / f"{stem}_training.jinja" for stem in (name, re.sub(r"_v\d+$", "", name))]
    twin = next((path.read_text() for path in twins if path.exists()), None)
    marked = twin and rendered(tokenizer, row, twin)
    if marked and marked["input_ids"] == ids:
        theirs = stretches(tokenizer, ids, marked["assistant_masks"])
        yield ("agrees", "") if ours == theirs else ("marks", f"{ours}\n{theirs}")


@pytest.mark.parametrize("name", NAMES)
def test_a_template_trains_whole_answers_or_is_refused_by_cause(name, tmp_path, monkeypatch):
    today = SimpleNamespace(now=lambda: datetime(2024, 7, 26))
    monkeypatch.setattr(chat_template_utils, "datetime", today)
    tokenizer = tokenizer_for((FOLDER / f"{name}.jinja").read_text(), tmp_path)
    unexplained = []
    for chat in CHATS:
        found = dict(departures(name, chat, tokenizer, tmp_path))
        for what in ["refused", "ids", "rescued", "marks"]:
            if (what in found) != bool(exception(name, chat, what)):
                unexplained.append(f"{name} {chat} {what}: {found.get(what, 'as the reference')}")
    assert not unexplained, "\n".join(unexplained)
