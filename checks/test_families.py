"""The families beyond Llama's layer, on rows that are longer than a window and than a chunk."""

import json

import pytest
import torch
from anetrain import Model
from checkpoints import (
    LATER_FAMILIES,
    config_of,
    loss_on,
    random_model,
    randomize,
    relative_error,
    write_tokens,
)
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from test_export import TEXT, their_logits
from test_generate import SETUPS, assert_greedy, greedy
from test_models import ONE_PLAIN_STEP, RATE, gradient_errors
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    PreTrainedTokenizerFast,
)

SEQ = 75
DEVICES = [("cpu", 1e-4), ("sim:m1", 0.03), ("sim:m4", 0.03)]
each_family = pytest.mark.parametrize("family", LATER_FAMILIES)


@pytest.fixture
def windows(tmp_path):
    return write_tokens(tmp_path / "ids.bin", 101, SEQ)


@pytest.fixture
def run(runner):
    """Nothing may leave the device."""
    return runner(SEQ, "--strict")


@pytest.fixture
def check_gradients(run, windows, tmp_path):
    def check(model, device, tolerance, *options, rate=RATE):
        model.save_pretrained(tmp_path / "start")
        expected = loss_on(model, windows)
        expected.backward()
        step = [rate if word == RATE else word for word in ONE_PLAIN_STEP]
        loss = run("train", "start", "--device", device, *step, *options)
        assert loss == pytest.approx(expected.item(), rel=tolerance / 10)
        stepped = AutoModelForCausalLM.from_pretrained(tmp_path / "run/model")
        errors = gradient_errors(*(dict(it.named_parameters()) for it in [model, stepped]), rate)
        print(device, max(errors.values()), max(errors, key=errors.get))
        assert max(errors.values()) < tolerance, {n: e for n, e in errors.items() if e > tolerance}

    return check


@pytest.mark.parametrize(("device", "tolerance"), DEVICES)
@each_family
def test_the_loss_and_every_gradient_match(check_gradients, family, device, tolerance):
    check_gradients(random_model(family), device, tolerance)


@pytest.mark.parametrize("options", ["--recompute", "--ane-form plain"])
@pytest.mark.parametrize("family", ["lfm2", "qwen3_5", "gemma4"])
def test_the_other_forms_keep_the_gradients(check_gradients, family, options):
    check_gradients(random_model(family), "sim:m1", 0.03, *options.split())


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("phi3", {"original_max_position_embeddings": 128, "sliding_window": 9}),
        ("lfm2", {"conv_bias": True, "conv_L_cache": 5}),
        ("qwen3_5", {"linear_value_head_dim": 35, "attention_bias": True}),
        ("granite4", {"position_embedding_type": "nope"}),
        ("gemma3", {"final_logit_softcapping": 30.0}),
    ],
)
@pytest.mark.parametrize(("device", "tolerance"), DEVICES[:2])
def test_options_of_a_family(check_gradients, family, changes, device, tolerance):
    check_gradients(random_model(family, **changes), device, tolerance)


def largest_output(module, model, windows):
    seen = []
    with module.register_forward_hook(lambda _, __, out: seen.append(out.abs().max().item())):
        loss_on(model, windows)
    return seen[0]


def test_gemma_3s_residual_stream_of_104_000_holds(check_gradients, windows):
    """As in the published model, gains of thousands write it, and small ones read it."""
    model = random_model("gemma3", num_hidden_layers=4, layer_types=None)
    layers = model.model.layers
    with torch.no_grad():
        for index, layer in enumerate(layers):
            for norm in [layer.post_attention_layernorm, layer.post_feedforward_layernorm]:
                norm.weight += 1
                norm.weight *= 30 * 3**index
                norm.weight[7] *= 8
        for _ in range(4):
            factor = 104_000 / largest_output(layers[-1], model, windows)
            for layer in layers:
                layer.post_attention_layernorm.weight *= factor
                layer.post_feedforward_layernorm.weight *= factor
    assert largest_output(layers[-1], model, windows) == pytest.approx(104_000, rel=0.02)
    # A smaller step would be lost in the rounding of those gains.
    check_gradients(model, "sim:m1", 0.03, rate=2**26)


def test_the_delta_rule_holds_with_small_values_and_the_widest_decays(check_gradients):
    """Heads of the published size. Their values are small and unequal, and their decays run from
    nearly none to nearly whole."""
    model = random_model("qwen3_5", linear_key_head_dim=128, linear_value_head_dim=128)
    mixer = model.model.layers[0].linear_attn
    with torch.no_grad():
        values = mixer.in_proj_qkv.weight[2 * mixer.key_dim :].view(6, 128, -1)
        values *= torch.tensor([0.3, 0.01, 0.1, 0.03, 0.01, 0.3])[:, None, None]
        mixer.A_log.copy_(torch.tensor([0.01, 0.1, 1, 4, 16, 16]).log())
        mixer.dt_bias.copy_(torch.tensor([-7, 3, -7, -3, -7, -1]))
    check_gradients(model, "sim:m1", 0.03)


def test_logits_near_gemma_4s_cap_hold(check_gradients, windows):
    model = random_model("gemma4", final_logit_softcapping=30.0)
    with torch.no_grad():
        model.model.norm.weight *= 8
    assert 25 < model(windows).logits.max() < 30
    check_gradients(model, "sim:m1", 0.03)


@pytest.mark.parametrize(("device", "tolerance"), DEVICES[:2])
@each_family
def test_an_adapter_gets_pefts_gradients_and_goes_back_to_peft(
    anetrain, run, windows, tmp_path, family, device, tolerance
):
    def base():
        return AutoModelForCausalLM.from_pretrained(tmp_path / "base")

    random_model(family).save_pretrained(tmp_path / "base")
    linears = [n for n, it in base().named_modules() if isinstance(it, torch.nn.Linear)]
    targets = sorted({name.split(".")[-1] for name in linears if ".layers." in name})
    settings = LoraConfig(r=4, lora_alpha=2, init_lora_weights=False, target_modules=targets)
    model = get_peft_model(base(), settings)
    model.save_pretrained(tmp_path / "adapter")
    loss_on(model, windows).backward()
    lora = ("--lora-rank", 4, "--lora-alpha", 2)
    run("train", "adapter", "--device", device, *lora, *ONE_PLAIN_STEP)
    trained = {n.replace(".default", ""): p for n, p in model.named_parameters() if p.requires_grad}
    errors = gradient_errors(trained, load_file(tmp_path / "run/adapter/adapter_model.safetensors"))
    assert max(errors.values()) < tolerance, errors
    if device != "cpu":
        return

    fresh = ("--steps", 3, "--lr", 0.01, "--val-fraction", 0, "--out", tmp_path / "fresh")
    data = ("--data", tmp_path / "ids.bin", "--seq", SEQ)
    anetrain("train", "--model", tmp_path / "base", *data, *lora, *fresh)
    for kind in ["peft", "hf"]:
        anetrain(
            "export", "--model", tmp_path / "fresh", "--format", kind, "--out", tmp_path / kind
        )
    expected = loss_on(PeftModel.from_pretrained(base(), tmp_path / "peft"), windows).item()
    assert expected < loss_on(base(), windows).item() - 0.01
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    losses = [run("eval", "fresh"), loss_on(merged, windows).item()]
    assert losses == pytest.approx([expected] * 2, rel=1e-5)
    assert run("eval", "fresh", "--device", "gpu") == pytest.approx(expected, rel=1e-3)


def save_with_tokenizer(family, folder):
    """A token for each byte, and a chat template."""
    spelling = pre_tokenizers.ByteLevel(add_prefix_space=False)
    pieces = {piece: index for index, piece in enumerate(sorted(spelling.alphabet()))}
    plain = Tokenizer(models.BPE(pieces, []))
    plain.pre_tokenizer, plain.decoder = spelling, decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=plain, eos_token="<end>")
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}:{{ m.content }}<end>{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    tokenizer.save_pretrained(folder)
    model = random_model(family, vocab_size=len(tokenizer))
    model.save_pretrained(folder)
    return model, tokenizer


@each_family
def test_examples_that_share_a_row_get_their_own_losses(anetrain, tmp_path, family):
    model, tokenizer = save_with_tokenizer(family, tmp_path)
    # Each is longer than Phi-3's short context, as the row is.
    texts = ["".join(chr(40 + (n + 7 * at * at) % 80) for at in range(n)) for n in [18, 41, 23, 37]]
    lines = [json.dumps({"prompt": text[:1], "completion": text[1:]}) for text in texts]
    (tmp_path / "data.jsonl").write_text("\n".join(lines))
    options = ("--model", tmp_path, "--data", tmp_path / "data.jsonl", "--seq", 200)
    total = count = 0
    for example in anetrain.json("tokenize", *options):
        ids, trained = torch.tensor(example["token_ids"]), torch.tensor(example["trained"][1:])
        logits = model(ids[None, :-1]).logits[0]
        total += torch.nn.functional.cross_entropy(
            logits[trained], ids[1:][trained], reduction="sum"
        )
        count += trained.sum()
    for device, tolerance in [("cpu", 1e-5), ("sim:m1", 1e-3), ("gpu", 1e-3)]:
        step = ("--steps", 1, "--batch", 1, "--val-fraction", 0, "--out", tmp_path / device[:3])
        command = ("eval",) if device == "gpu" else ("train", *step)
        events = anetrain.json(*command, *options, "--device", device)
        loss = [event["loss"] for event in events if "loss" in event][-1]
        assert loss == pytest.approx((total / count).item(), rel=tolerance), device


@pytest.mark.parametrize("setup", ["cpu", "sim", "gpu"])
@each_family
def test_cached_decoding_equals_a_full_pass(anetrain, tmp_path, family, setup):
    (model, tokenizer), (options, tolerance) = save_with_tokenizer(family, tmp_path), SETUPS[setup]
    prompt = "".join(chr(33 + index * 37 % 90) for index in range(120))
    result = greedy(anetrain, tmp_path, prompt, 20, *options)
    assert len(result["token_ids"]) > 10
    assert_greedy(model, tokenizer.encode(prompt), result["token_ids"], tolerance)

    questions = ["What is in the first turn?", "And in the second?"]
    chat = ("--model", tmp_path, "--chat", "--temperature", 0, "--max-tokens", 9, *options)
    answers = anetrain.json("generate", *chat, input="\n\n".join(questions))
    messages = []
    for question, answer in zip(questions, answers, strict=True):
        messages.append({"role": "user", "content": question})
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert answer["prompt_tokens"] == len(ids)
        assert_greedy(model, ids, answer["token_ids"], tolerance)
        messages.append({"role": "assistant", "content": answer["text"]})


def test_a_mistral_that_lists_its_layer_types_is_a_ministral(run, windows, tmp_path):
    model = random_model("ministral")
    model.save_pretrained(tmp_path / "start")
    config = tmp_path / "start/config.json"
    config.write_text(config.read_text().replace('"ministral"', '"mistral"'))
    assert run("eval", "start") == pytest.approx(loss_on(model, windows).item(), rel=1e-5)


def test_a_short_prompt_gets_the_short_rope_after_a_long_one(anetrain, tmp_path):
    model, tokenizer = save_with_tokenizer("phi3", tmp_path)
    rows = [json.dumps({"prompt": prompt}) for prompt in ["long " * 9, "abcde"]]
    (tmp_path / "rows.jsonl").write_text("\n".join(rows))
    data = ("--data", tmp_path / "rows.jsonl", "--prompt-field", "prompt")
    options = ("--chat-template", "none", "--temperature", 0, "--max-tokens", 8)
    answer = anetrain.json("generate", "--model", tmp_path, *data, *options)[1]
    assert_greedy(model, tokenizer.encode("abcde"), answer["token_ids"], 1e-5)
    both = Model(tmp_path).generate(["long " * 9, "abcde"], temperature=0, max_tokens=8)
    assert both[1].token_ids == answer["token_ids"]


@pytest.mark.parametrize("lora", [(), ("--lora-rank", 4)], ids=["full", "lora"])
def test_gemma_4s_tables_all_grow_for_the_tokens_of_a_chat(anetrain, run, windows, tmp_path, lora):
    _, tokenizer = save_with_tokenizer("gemma4", tmp_path / "base")
    (tmp_path / "base/chat_template.jinja").unlink()
    turns = [{"role": "user", "content": "Say it"}, {"role": "assistant", "content": "It"}]
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": turns}))
    data = ("--data", tmp_path / "chats.jsonl", "--val-fraction", 0, "--steps", 2, *lora)
    anetrain("train", "--model", tmp_path / "base", *data, "--out", tmp_path / "tuned")
    anetrain("export", "--model", tmp_path / "tuned", "--format", "hf", "--out", tmp_path / "hf")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    assert model.model.embed_tokens_per_layer.num_embeddings == len(tokenizer) + 2
    assert run("eval", "tuned") == pytest.approx(loss_on(model, windows).item(), rel=1e-5)


VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 4}
OUTER = {
    "gemma3": ("gemma3", VISION),
    "gemma4": ("gemma4", VISION | {"num_key_value_heads": 2, "head_dim": 8}),
    "ministral3": ("mistral3", VISION | {"model_type": "pixtral"}),
    "qwen3_5": ("qwen3_5", VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 60}),
}


@pytest.mark.parametrize("family", OUTER)
def test_a_text_model_is_tuned_inside_its_vision_model(anetrain, run, windows, tmp_path, family):
    def load(name):
        model, report = AutoModelForImageTextToText.from_pretrained(
            tmp_path / name, output_loading_info=True
        )
        assert not any(report.values()), report
        return model

    outer, vision = OUTER[family]
    text = config_of(family, pad_token_id=0).to_dict()
    config = AutoConfig.for_model(outer, text_config=text, vision_config=dict(vision))
    torch.manual_seed(0)
    base = randomize(AutoModelForImageTextToText.from_config(config))
    base.save_pretrained(tmp_path / "base")
    (tmp_path / "base/preprocessor_config.json").write_text('{"size": 16}')
    before = loss_on(base, windows).item()
    assert run("eval", "base") == pytest.approx(before, rel=1e-5)

    data = ("--model", tmp_path / "base", "--data", tmp_path / "ids.bin", "--seq", SEQ)
    for name, lora in [("full", ()), ("lora", ("--lora-rank", 4))]:
        steps = ("--steps", 3, "--lr", 0.003, "--val-fraction", 0, "--out", tmp_path / name)
        assert "text model" in anetrain("train", *data, *steps, *lora).stderr
        out = tmp_path / f"{name}-hf"
        anetrain("export", "--model", tmp_path / name, "--format", "hf", "--out", out)
        assert (out / "preprocessor_config.json").exists()
        tuned, ours = load(out.name), run("eval", name)
        assert loss_on(tuned, windows).item() == pytest.approx(ours, rel=1e-5) != before
        for key, value in base.state_dict().items():
            if "language_model" not in key and "lm_head" not in key:
                assert torch.equal(tuned.state_dict()[key], value), key
    anetrain("export", "--model", tmp_path / "lora", "--format", "peft", "--out", tmp_path / "peft")
    adapted = PeftModel.from_pretrained(load("base"), tmp_path / "peft")
    assert relative_error(adapted(windows).logits, tuned(windows).logits) < 1e-5


def test_granite_4s_published_weights(anetrain, shared, tmp_path):
    name, text = "ibm-granite/granite-4.0-350m", (shared / "data/tinyshakespeare.txt").read_text()
    (tmp_path / "text.txt").write_text(text[:400])
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    [example] = anetrain.json("tokenize", "--model", name, "--data", tmp_path / "text.txt")
    with torch.no_grad():
        expected = loss_on(model, torch.tensor([example["token_ids"]])).item()
    for device, tolerance in [("cpu", 1e-5), ("sim:m1", 3e-3)]:
        options = ("--data", tmp_path / "text.txt", "--seq", 128, "--device", device)
        loss = anetrain.json("eval", "--model", name, *options)[-1]["loss"]
        assert loss == pytest.approx(expected, rel=tolerance), device

    # Its activations pass 65,504, so a file in f16 would give no logits at all.
    anetrain("export", "--model", name, "--format", "gguf", "--out", tmp_path / "out.gguf")
    ids, logits = their_logits(tmp_path / "out.gguf", TEXT)
    assert ids == AutoTokenizer.from_pretrained(name).encode(TEXT)
    assert relative_error(logits, model(torch.tensor([ids])).logits[0, -1]) < 0.03


def test_each_published_config_plans_with_its_work_on_the_engine(anetrain, shared):
    configs = sorted((shared / "data/configs").glob("*.json"))
    assert len(configs) >= 10
    for config in configs:
        options = ("--device", "sim:m1", "--lora-rank", 8, "--batch", 1, "--seq", 256)
        [plan] = anetrain.json("plan", "--model", config, *options)
        assert plan["ane_flop_share"] >= 0.9, config.name
