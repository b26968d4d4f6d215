"""Real data files and folders, against `datasets` and against `transformers`' rendering of them."""

import json

import datasets
import pandas
import pytest
from datasets.data_files import DataFilesDict, get_data_patterns
from test_templates import FOLDER, stretches
from transformers import PreTrainedTokenizerFast

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def reference():
    # AutoTokenizer's class drops the rule for digits that tokenizer.json has.
    return PreTrainedTokenizerFast.from_pretrained(INSTRUCT)


def rows_of(path):
    text = path.read_text()
    return json.loads(text) if text.startswith("[") else list(map(json.loads, text.splitlines()))


def tokenize(anetrain, data, *options, template=None):
    options += ("--chat-template", FOLDER / f"{template}.jinja") if template else ()
    return anetrain.json("tokenize", "--model", INSTRUCT, "--data", data, *options)


def turn(role, content="", **others):
    return {"role": role, "content": content, **others}


def calling(values):
    return [{"type": "function", "function": json.loads(value)} for value in values]


def from_alpaca(row):
    question = "\n\n".join(filter(None, [row["instruction"], row["input"]]))
    return [turn("user", question), turn("assistant", row["output"])], None


def from_share_gpt(row):
    roles = {"human": "user", "gpt": "assistant", "observation": "tool"}
    messages = [
        turn(roles[said["from"]], said["value"])
        if said["from"] in roles
        else turn("assistant", tool_calls=calling([said["value"]]))
        for said in row["conversations"]
    ]
    tools = [{"type": "function", "function": tool} for tool in json.loads(row["tools"])]
    return messages, tools or None


def from_typed_parts(row):
    def message(said):
        def values(kind):
            return [part["value"] for part in said["content"] if part["type"] == kind]

        others = {"reasoning_content": "".join(values("reasoning"))}
        others["tool_calls"] = calling(values("tool_call"))
        return turn(said["role"], "".join(values("text")), **{k: v for k, v in others.items() if v})

    return list(map(message, row["messages"])), json.loads(row.get("tools", "null"))


@pytest.mark.parametrize(
    ("name", "convert", "template"),
    [
        ("alpaca_en_demo.json", from_alpaca, "smollm2"),
        ("glaive_toolcall_en_demo.json", from_share_gpt, "qwen2_5"),
        ("reason_tool_use_demo_50.jsonl", from_typed_parts, "qwen3"),
        ("v1_sft_demo.jsonl", from_typed_parts, "smollm2"),
    ],
)
def test_a_public_file_trains_each_answer_as_transformers_writes_it(
    anetrain, shared, reference, name, convert, template
):
    path = shared / "data/llamafactory" / name
    source = (FOLDER / f"{template}.jinja").read_text()
    for row, example in zip(
        rows_of(path), tokenize(anetrain, path, template=template), strict=True
    ):
        messages, tools = convert(row)
        text = reference.apply_chat_template(messages, tools, chat_template=source, tokenize=False)
        assert reference.decode(example["token_ids"]) == text
        answers = [
            part.split("<|im_end|>")[0] for part in text.split("<|im_start|>assistant\n")[1:]
        ]
        trained = stretches(reference, example["token_ids"], example["trained"])
        assert trained == [f"{answer}<|im_end|>" for answer in answers]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("data/llamafactory/dpo_en_demo.json", "preference pair"),
        ("data/llamafactory/kto_en_demo.json", "KTO"),
        ("data/llamafactory/glaive_toolcall_en_demo.json", "has no tool calls"),
        ("data/banking/train.csv", "--prompt-field text --completion-field category"),
        ("faults/label-false.jsonl", "marks this answer as bad"),
        ("faults/call.jsonl", "has no tool calls"),
        ("faults/reasoning-field.jsonl", "drops the reasoning"),
    ],
)
def test_a_file_that_cannot_train_is_refused_by_its_cause(anetrain, shared, name, cause):
    done = anetrain("tokenize", "--model", INSTRUCT, "--data", shared / name, status=1)
    assert cause in done.stderr


THOUGHT = "<think>\nPonder.\n</think>\n\nBecause.<|im_end|>"


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call><|im_end|>'


@pytest.mark.parametrize(
    ("name", "template", "expected"),
    [
        ("questions.csv", None, ['Oak, or "elm".<|im_end|>', "Wren.<|im_end|>"]),
        ("message-lists.jsonl", None, ["Oak.<|im_end|>"]),
        ("tools-string.jsonl", None, ["b<|im_end|>"]),
        ("weight-zero.jsonl", None, ["Eight.<|im_end|>"]),
        ("system.jsonl", None, ["Arr.<|im_end|>"]),
        ("plain.jsonl", "qwen3", ["<think>\n\n</think>\n\nHello.<|im_end|>"]),
        ("think-inline.jsonl", "qwen3", [THOUGHT]),
        ("reasoning-field.jsonl", "qwen3", [THOUGHT]),
        ("call.jsonl", "qwen2_5", [call("weather", '{"city": "Zürich"}')]),
        (
            "call-result-answer.jsonl",
            "qwen2_5",
            [call("weather", '{"city": "Zürich"}'), "It is 22.<|im_end|>"],
        ),
        (
            "result-object.jsonl",
            "qwen2_5",
            [call("weather", '{"city": "Rome"}'), "It is 22.<|im_end|>"],
        ),
        (
            "null-calls.jsonl",
            "llama3_2",
            ['{"name": "weather", "parameters": {"city": "Zürich"}}<|eot_id|>', "Hello.<|eot_id|>"],
        ),
        (
            "string-arguments.jsonl",
            "qwen2_5",
            [
                call("lamp", '{"level": 20}'),
                call("lamp", '{"step": 1e-05, "id": 12345678901234567890123}'),
            ],
        ),
    ],
)
def test_an_awkward_file_trains_its_answers(anetrain, shared, reference, name, template, expected):
    examples = tokenize(anetrain, shared / "faults" / name, template=template)
    trained = [stretches(reference, row["token_ids"], row["trained"]) for row in examples]
    assert sum(trained, []) == expected


@pytest.mark.parametrize("template", ["qwen2_5", "llama3_1"])
def test_a_result_that_is_an_object_is_written_as_transformers_writes_it(
    anetrain, shared, reference, template
):
    path, source = shared / "faults/result-object.jsonl", (FOLDER / f"{template}.jinja").read_text()
    [row], [example] = rows_of(path), tokenize(anetrain, path, template=template)
    ids = reference.apply_chat_template(row["messages"], row["tools"], chat_template=source)
    assert example["token_ids"] == ids["input_ids"]


@pytest.mark.parametrize("compression", ["snappy", "zstd", "gzip"])
def test_parquet_from_datasets_equals_the_json_that_it_came_from(
    anetrain, shared, compression, tmp_path
):
    for name in ["glaive_toolcall_en_demo.json", "reason_tool_use_demo_50.jsonl"]:
        path, saved = shared / "data/llamafactory" / name, tmp_path / "rows.parquet"
        datasets.Dataset.from_list(rows_of(path)).to_pandas().to_parquet(
            saved, compression=compression, row_group_size=7
        )
        expected = tokenize(anetrain, path, template="qwen3")
        assert tokenize(anetrain, saved, template="qwen3") == expected


def test_what_pandas_writes_of_a_table_gives_the_same_tokens(anetrain, shared, tmp_path):
    path, fields = (
        shared / "data/banking/train.csv",
        ["--prompt-field=text", "--completion-field=category"],
    )
    table = pandas.read_csv(path)
    table.to_csv(tmp_path / "a.tsv.gz", sep="\t")
    table.to_csv(tmp_path / "b.csv", sep=";", encoding="utf-8-sig", lineterminator="\r\n")
    table.to_json(tmp_path / "c.json", orient="records")
    datasets.Dataset.from_pandas(table).to_parquet(tmp_path / "d.parquet")
    expected = tokenize(anetrain, path, *fields)
    assert len(expected) == 160
    for saved in tmp_path.iterdir():
        assert tokenize(anetrain, saved, *fields) == expected, saved.name


@pytest.mark.parametrize(
    "names",
    [
        [f"data/{split}-00000-of-00001.txt" for split in ["train", "validation", "test", "more"]],
        [f"{split}-00000-of-00001.txt" for split in ["train", "validation", "test"]],
        ["wiki.train.txt", "wiki.valid.txt", "wiki.test.txt", "notes.txt"],
        ["TinyStories-train.txt", "TinyStories-valid.txt", "contest.txt"],
        ["training/a.txt", "training/b/c.txt", "dev/a.txt", "my_eval/a.txt"],
        ["a/train1.txt", "b/train_2.txt", "val.txt", "testing set.txt"],
        ["one.txt", "more/two.txt"],
    ],
)
def test_splits_are_those_that_datasets_finds(anetrain, names, tmp_path):
    for name in [*names, "README.md"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    found = DataFilesDict.from_patterns(get_data_patterns(str(tmp_path)), str(tmp_path))
    for split, paths in found.items():
        examples = anetrain.json(
            "tokenize", "--model", "tiny", "--data", tmp_path, "--split", split
        )
        ours = {bytes(example["token_ids"]).decode() for example in examples}
        assert ours == {path.removeprefix(f"{tmp_path}/") for path in paths}


@pytest.mark.parametrize("objective", ["dpo", "kto"])
def test_public_preferences_have_the_tokens_of_their_chats(anetrain, shared, reference, objective):
    path, expected = shared / f"data/llamafactory/{objective}_en_demo.json", []
    roles = {"human": "user", "gpt": "assistant", "system": "system"}
    for row in rows_of(path):
        if objective == "kto":
            expected.append((row["messages"], row["label"]))
            continue
        for side in ("chosen", "rejected"):
            said = [*row["conversations"], row[side]]
            expected.append(
                ([turn(roles[it["from"]], it["value"]) for it in said], side == "chosen")
            )

    lines = tokenize(anetrain, path, "--objective", objective)
    for line, (messages, label) in zip(lines, expected, strict=True):
        text = reference.apply_chat_template(messages, tokenize=False).removesuffix("\n")
        assert (line["token_ids"], line["label"]) == (reference(text).input_ids, label)
        trained = [id for id, on in zip(line["token_ids"], line["trained"], strict=True) if on]
        assert reference.decode(trained).strip() == messages[-1]["content"].lstrip() + "<|im_end|>"
