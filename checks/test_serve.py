"""`serve`, through the `openai` client and against `transformers`."""

import json
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import openai
import psutil
import pytest
import torch
from serving import serving, stream_all
from transformers import AutoModelForCausalLM, AutoTokenizer

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "What is the capital of France?",
    "Write a poem about the sea.",
    "Say hello in Japanese, with an emoji.",
    "List three primes.",
    "Why is the sky blue? " * 12,
    "Write a Python function that adds two numbers.",
    "Yes or no: is ice cold?",
    "Übersetze: good morning",
]
TOKENS = 24


@pytest.fixture(scope="module")
def client(anetrain):
    with serving(anetrain.binary, "serve", "--model", INSTRUCT) as served:
        yield served.client


@pytest.fixture(scope="module")
def greedy():
    """For each question: the text, and the tokens of the prompt and of the answer."""
    tokenizer = AutoTokenizer.from_pretrained(INSTRUCT)
    model = AutoModelForCausalLM.from_pretrained(INSTRUCT, dtype=torch.float32)

    def answer(question):
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        length = prompt["input_ids"].shape[1]
        ids = model.generate(**prompt, max_new_tokens=TOKENS, do_sample=False)[0, length:]
        # A character that the limit cuts in two is left out.
        text = tokenizer.decode(ids, skip_special_tokens=True).rstrip("\ufffd")
        return text, length, len(ids)

    return list(map(answer, QUESTIONS))


def test_eight_streams_at_once_get_the_greedy_text_of_transformers(client, greedy):
    answers = stream_all(client, QUESTIONS, TOKENS)
    assert [(text, it.prompt_tokens, it.completion_tokens) for text, it in answers] == greedy
    # All have the template's system message, which only the first has to read.
    assert sum(it.prompt_tokens_details.cached_tokens >= 20 for _, it in answers) >= 7


def test_the_client_reads_models_whole_answers_and_errors(client, greedy):
    assert [model.id for model in client.models.list()] == [INSTRUCT]
    ask = {"model": INSTRUCT, "messages": [{"role": "user", "content": QUESTIONS[0]}]}
    [whole] = client.chat.completions.create(**ask, temperature=0, stop=" is").choices
    assert (whole.message.content, whole.finish_reason) == (greedy[0][0].split(" is")[0], "stop")

    def drawn(seed):
        reply = client.completions.create(model=INSTRUCT, prompt="Once upon a", n=2, seed=seed)
        return [choice.text for choice in reply.choices]

    assert drawn(1) == drawn(1) != drawn(2) and len(set(drawn(1))) == 2
    tool = {"type": "function", "function": {"name": "now"}}
    for fields, param in [({"tools": [tool]}, "tools"), ({"top_p": 3}, "top_p")]:
        with pytest.raises(openai.BadRequestError) as refusal:
            client.chat.completions.create(**ask, **fields)
        assert refusal.value.param == param


def visit(port, number):
    """One of ten kinds of request. Returns its status, or None if the client left."""
    good = {"prompt": f"{number} " * (number % 40 + 1), "max_tokens": 1 + number % 9}
    bodies = [good, good | {"stream": True}, good | {"n": 3, "stop": "e"}, good, good]
    bodies += ["{bad", good | {"prompt": "x" * 900}, "x" * (5 << 20)]
    if number % 10 < len(bodies):
        body, http = bodies[number % 10], HTTPConnection("127.0.0.1", port, timeout=120)
        http.request("POST", "/v1/completions", body if isinstance(body, str) else json.dumps(body))
        with http.getresponse() as response:
            text = response.read()
            assert response.status == 200 or json.loads(text)["error"]["message"]
        http.close()
        return response.status
    # It leaves in the middle of an answer, or in the middle of its own body.
    body = json.dumps(good | {"stream": True, "max_tokens": 200})
    head = (
        f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    with socket.create_connection(("127.0.0.1", port)) as leaving:
        leaving.sendall((head + (body if number % 10 == 8 else body[:9])).encode())
        if number % 10 == 8:
            assert leaving.recv(12).endswith(b"200")
    return None


def test_two_thousand_requests_good_and_bad_leave_memory_flat(anetrain):
    with (
        serving(anetrain.binary, "serve", "--model", "tiny") as served,
        ThreadPoolExecutor(12) as pool,
    ):
        process, statuses, sizes = psutil.Process(served.pid), Counter(), []
        for first in range(0, 2000, 500):
            statuses.update(pool.map(lambda it: visit(served.port, it), range(first, first + 500)))
            sizes.append(process.memory_info().rss / (1 << 20))
        print("resident MiB after each 500:", [round(size, 1) for size in sizes])
        assert statuses == {200: 1000, 400: 400, 413: 200, None: 400}
        # Keeping two of the oversized bodies, or 6 kB of each request, would be more.
        assert sizes[-1] < sizes[0] + 8
        assert served.client.completions.create(model="", prompt="a").usage.completion_tokens == 16
        assert process.num_fds() < 32
