"""Chat models as GGUF files: their prompts and where they stop, in llama.cpp and in Ollama."""

import json
import os
import subprocess
import time
from http.client import HTTPConnection

import gguf
import pytest
import torch
from checkpoints import random_model
from serving import free_port
from test_export import EXACT, llama_cpp, their_ids
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoTokenizer, GenerationConfig, PreTrainedTokenizerFast

# llama.cpp stops at some tokens by their names alone. It knows none of these.
START, END, TURN, OVER = "<|open|>", "<|close|>", "<|turn|>", "<|over|>"
OTHER_STOPS = ["<|stop1|>", "<|stop2|>", "<|stop3|>"]

EACH_TURN = "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|over|>\n{% endfor %}"
OPEN_ANSWER = "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
PLAIN = EACH_TURN + OPEN_ANSWER
AWKWARD = 'Say """hi""" {{ .System }} \\n `x`\nPARAMETER stop "a"\n\t東京 \u200b\x1b🙂 '


def with_default_system(text):
    default = json.dumps(f"<|turn|>system\n{text}<|over|>\n", ensure_ascii=False)
    return f"{{% if messages[0].role != 'system' %}}{{{{ {default} }}}}{{% endif %}}{PLAIN}"


def with_system_inside(question):
    """As Llama 2 and Mistral write a system message, inside the first or the last question."""
    return (
        "{{ bos_token }}{% set has = messages[0].role == 'system' %}"
        "{% for m in (messages[1:] if has else messages) %}{% if m.role == 'user' %}[INST]"
        f"{{% if has and loop.{question} %}}{{{{ messages[0].content }}}}: {{% endif %}}"
        "{{ m.content }}[/INST]{% else %}{{ m.content }}<|over|>{% endif %}{% endfor %}"
    )


TEMPLATES = {
    "plain": PLAIN,
    "started": "{{ bos_token }}" + PLAIN,
    "awkward": with_default_system(AWKWARD),
    "system_first": with_system_inside("first"),
    "system_last": with_system_inside("last"),
}


def chat_tokenizer(template, around=f"{START} $A"):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    # Ollama's own engine wants at least one merge.
    pieces = {piece: id for id, piece in enumerate([*alphabet, "zz"])}
    tokenizer = Tokenizer(models.BPE(pieces, [("z", "z")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([START, END, TURN, OVER, *OTHER_STOPS])
    markers = [(marker, tokenizer.token_to_id(marker)) for marker in [START, END]]
    tokenizer.post_processor = processors.TemplateProcessing(single=around, special_tokens=markers)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token=START, eos_token=END, chat_template=template
    )


@pytest.fixture
def export_chat(anetrain, tmp_path):
    def export_chat(tokenizer, family="llama3"):
        """Exports a model that writes `A`, ends its turn, and then writes `B` for ever."""
        sizes = {"hidden_size": 64, "num_attention_heads": 2, "max_position_embeddings": 1024}
        model = random_model(
            family, vocab_size=len(tokenizer), tie_word_embeddings=False, head_dim=32, **sizes
        )
        a, b, over = tokenizer.convert_tokens_to_ids(["A", "B", OVER])
        with torch.no_grad():
            # With its layers silent, the model sees only the last token.
            for name, parameter in model.named_parameters():
                parameter.fill_(1.0 if "norm" in name else 0.0)
            channels = torch.zeros(len(tokenizer), dtype=torch.long)
            channels[[a, over, b]] = torch.tensor([1, 2, 2])
            model.model.embed_tokens.weight.copy_(torch.eye(64)[channels])
            model.lm_head.weight[[a, over, b], [0, 1, 2]] = 5.0
        start, out = tmp_path / "start", tmp_path / "a model.gguf"
        model.save_pretrained(start)
        tokenizer.save_pretrained(start)
        # The end of a turn is not among them, as in a base model that was given a template.
        stops = [id for stop in OTHER_STOPS if (id := tokenizer.vocab.get(stop))]
        GenerationConfig(eos_token_id=stops or None).save_pretrained(start)
        anetrain("export", "--model", start, "--format", "gguf", "--out", out)
        return out

    return export_chat


class Ollama:
    """A server of our own, with its own folder, on a free port of the loopback interface."""

    def __init__(self, home):
        self.host = f"127.0.0.1:{free_port()}"
        self.env = {"PATH": os.environ["PATH"], "HOME": str(home), "OLLAMA_HOST": self.host}
        self.env |= {"OLLAMA_NO_CLOUD": "1", "OLLAMA_MAX_LOADED_MODELS": "1"}
        with (home / "log").open("w") as log:
            self.server = subprocess.Popen(
                ["ollama", "serve"], env=self.env, stdout=log, stderr=log
            )

    def run(self, *args):
        return subprocess.run(["ollama", *args], env=self.env, capture_output=True, check=False)

    def create(self, modelfile):
        done = self.run("create", "checked", "-f", modelfile)
        assert done.returncode == 0, done.stderr

    def chat(self, messages, **fields):
        options = {"temperature": 0, "num_predict": 6, "num_thread": 1}
        request = {"model": "checked", "messages": messages, "stream": False, "options": options}
        connection = HTTPConnection(self.host, timeout=120)
        connection.request("POST", "/api/chat", json.dumps(request | fields))
        answer = json.load(connection.getresponse())
        assert "error" not in answer, answer
        return answer

    def prompt(self, messages):
        return self.chat(messages, _debug_render_only=True)["_debug_info"]["rendered_template"]


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    ollama = Ollama(tmp_path_factory.mktemp("ollama"))
    try:
        deadline = time.monotonic() + 60
        while ollama.run("list").returncode != 0:
            assert time.monotonic() < deadline, "Ollama did not start"
            time.sleep(0.2)
        yield ollama
    finally:
        ollama.server.terminate()
        ollama.server.wait()


def chats():
    turns = [
        {"role": ["user", "assistant"][turn % 2], "content": f'Turn {turn}: "{{{{ x }}}}"\nis over'}
        for turn in range(7)
    ]
    system = [{"role": "system", "content": "Be brief."}]
    return [first + turns[start:] for first in [[], system] for start in [6, 4, 0, 5]]


def assert_ollama_writes_the_prompts_of(tokenizer, ollama):
    for messages in chats():
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        # Ollama adds the start token after it has run the template, and counts it.
        assert ollama.prompt(messages) == text.removeprefix(START)
        count = len(tokenizer.encode(text, add_special_tokens=False))
        assert ollama.chat(messages)["prompt_eval_count"] == count


@pytest.mark.parametrize("name", TEMPLATES)
def test_ollama_writes_each_prompt_as_transformers_does(export_chat, ollama, name):
    tokenizer = chat_tokenizer(TEMPLATES[name])
    ollama.create(f"{export_chat(tokenizer)}.Modelfile")
    assert_ollama_writes_the_prompts_of(tokenizer, ollama)


def test_ollama_keeps_the_default_system_message_of_smollm2(export_chat, ollama):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    ollama.create(f"{export_chat(tokenizer)}.Modelfile")
    assert "named SmolLM" in ollama.prompt(chats()[0])
    assert_ollama_writes_the_prompts_of(tokenizer, ollama)


# Ollama runs Qwen3 on an engine of its own, and Llama on llama.cpp.
@pytest.mark.parametrize("family", ["llama3", "qwen3"])
def test_the_end_of_a_turn_stops_llama_cpp_and_ollama(export_chat, ollama, tmp_path, family):
    out = export_chat(chat_tokenizer(PLAIN), family)
    options = ("-p", "Hi", "-n", 6, "--temp", 0, "-no-cnv", "--no-display-prompt", *EXACT)
    assert llama_cpp("completion", out, *options).strip() == "A [end of text]"
    assert "BBB" in llama_cpp("completion", out, *options, "--ignore-eos", "-p", "B")

    (tmp_path / "bare").write_text(f"FROM {out}")
    for modelfile in [f"{out}.Modelfile", tmp_path / "bare"]:
        ollama.create(modelfile)
        answer = ollama.chat(chats()[0])
        assert (answer["message"]["content"], answer["done_reason"]) == ("A", "stop")


def test_llama_cpp_continues_a_prompt_though_the_tokenizer_ends_each_text(export_chat):
    tokenizer = chat_tokenizer(None, around=f"{START} $A {END}")
    out = export_chat(tokenizer)
    assert their_ids(out, "Hi") == tokenizer.encode("Hi")[:-1]
    assert "HiA" in llama_cpp("completion", out, "-p", "Hi", "-n", 1, "--temp", 0, *EXACT)


def test_named_templates_have_the_keys_that_the_gguf_package_writes(export_chat, tmp_path):
    templates = {"default": PLAIN, "tool_use": "{{ tools }}" + PLAIN, "rag-2": "Sources" + PLAIN}
    ours = export_chat(chat_tokenizer(templates))
    writer = gguf.GGUFWriter(tmp_path / "theirs.gguf", "llama")
    writer.add_chat_template([{"name": name, "template": text} for name, text in templates.items()])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()

    def template_keys(path):
        fields = gguf.GGUFReader(path).fields.items()
        keys = {key: field.contents() for key, field in fields if "chat_template" in key}
        return keys | {"tokenizer.chat_templates": sorted(keys["tokenizer.chat_templates"])}

    assert template_keys(ours) == template_keys(tmp_path / "theirs.gguf")
    assert their_ids(ours, "Hi")
