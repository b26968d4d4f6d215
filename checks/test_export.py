"""Each export, loaded by the program that it is for."""

import json
import subprocess

import gguf
import numpy as np
import pytest
import torch
from checkpoints import (
    FAMILIES,
    LATER_FAMILIES,
    SEQ,
    loss_on,
    random_model,
    relative_error,
    write_tokens,
)
from mil_oracle import infer_package
from mil_replay import replay
from safetensors.torch import load_file
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

TEXT = "First Citizen: we're 12345 strong,\n\n  and don't FEAR the café's naïve 東京 king!\tGo."
QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TORCH_TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
# llama.cpp's own kernels round keys and values to f16 unless told otherwise.
EXACT = ("-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", 1, "-c", 256, "--no-warmup")


def llama_cpp(tool, model, *options):
    command = [f"llama-{tool}", "-m", *map(str, (model, *options))]
    done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, check=False)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]
    return done.stdout.decode(errors="replace")


def their_ids(model, text):
    return json.loads(llama_cpp("tokenize", model, "--ids", "--no-escape", "-p", text))


def their_logits(model, text):
    """The ids of a text, and the logits that follow it."""
    folder = model.with_suffix(".logits")
    llama_cpp("debug", model, "-p", text, "--save-logits", "--logits-output-dir", folder, *EXACT)
    ids = np.fromfile(folder / f"llamacpp-{model.stem}-tokens.bin", np.int32)
    return ids.tolist(), np.fromfile(folder / f"llamacpp-{model.stem}.bin", np.float32)


def their_greedy_text(model, prompt, tokens):
    options = ("-p", prompt, "-n", tokens, "--temp", 0, "-no-cnv", *EXACT)
    return llama_cpp("completion", model, *options).strip()


@pytest.fixture
def export(anetrain, tmp_path):
    def export(model, kind, name, *options):
        anetrain("export", "--model", model, "--format", kind, "--out", tmp_path / name, *options)
        return tmp_path / name

    return export


@pytest.fixture
def our_ids(anetrain, tmp_path):
    def our_ids(model, text, *options):
        (tmp_path / "text.txt").write_text(text)
        lines = anetrain.json(
            "tokenize", "--model", model, "--data", tmp_path / "text.txt", *options
        )
        return [token for line in lines for token in line["token_ids"]]

    return our_ids


@pytest.fixture
def our_greedy_text(anetrain):
    def our_greedy_text(model, prompt, tokens):
        options = ("--prompt", prompt, "--max-tokens", tokens, "--temperature", 0)
        return anetrain("generate", "--model", model, *options).stdout.strip()

    return our_greedy_text


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])
@pytest.mark.parametrize("family", ["llama3", "qwen2", "qwen3"])
def test_transformers_gets_our_loss(anetrain, export, tmp_path, family, dtype):
    # Weights that the type can hold must come through unchanged.
    source = random_model(family, kept_by_anetrain=[1, "two"]).to(TORCH_TYPES[dtype]).float()
    source.save_pretrained(tmp_path / "start")
    out = export(tmp_path / "start", "hf", "out", "--dtype", dtype)
    model = AutoModelForCausalLM.from_pretrained(out, dtype="auto")
    assert model.dtype == TORCH_TYPES[dtype]
    assert model.config.kept_by_anetrain == [1, "two"]
    for name, value in source.state_dict().items():
        assert torch.equal(model.state_dict()[name], value.to(model.dtype)), name

    windows = write_tokens(tmp_path / "ids.bin", 101)
    ours = anetrain.json("eval", "--model", out, "--data", tmp_path / "ids.bin", "--seq", SEQ)[-1]
    assert ours["loss"] == pytest.approx(loss_on(model.float(), windows).item(), rel=1e-5)


def exported_weights(out):
    """Every weight in a folder or a GGUF file, by name."""
    if out.is_dir():
        return {name: w.double() for name, w in load_file(out / "model.safetensors").items()}
    tensors = gguf.GGUFReader(out).tensors
    return {t.name: torch.tensor(gguf.dequantize(t.data, t.tensor_type)).double() for t in tensors}


@pytest.mark.parametrize("is_adapter", [False, True])
@pytest.mark.parametrize(
    ("kind", "dtype"),
    [("hf", "bf16"), ("hf", "f16"), ("gguf", "bf16"), ("gguf", "f16"), ("gguf", "int8")],
)
def test_a_light_tuning_survives_rounding(anetrain, export, tmp_path, kind, dtype, is_adapter):
    # The base lies on the grid of the type, as a published model does.
    base = random_model("qwen3", hidden_size=256, intermediate_size=512, head_dim=16)
    base.to(TORCH_TYPES.get(dtype, torch.bfloat16)).save_pretrained(tmp_path / "base")
    write_tokens(tmp_path / "ids.bin", 101)
    # Adam moves each weight by the rate, here about a tenth of the step between typical weights.
    rate = (3e-6 if dtype == "f16" else 2e-5) * (4 if is_adapter else 1)
    anetrain(
        *("train", "--model", tmp_path / "base", "--data", tmp_path / "ids.bin", "--seq", SEQ),
        *("--steps", 1, "--warmup", 0, "--lr", rate, "--weight-decay", 0, "--val-fraction", 0),
        *("--out", tmp_path / "run", "--device", "cpu", *["--lora-rank", 4] * is_adapter),
    )

    def change(dtype):
        before, after = (
            exported_weights(export(tmp_path / name, kind, f"{name}-{dtype}", "--dtype", dtype))
            for name in ["base", "run"]
        )
        return torch.cat([(after[name] - before[name]).flatten() for name in before])

    exact, rounded = change("f32"), change(dtype)
    share_left = float(rounded @ exact / (exact @ exact))
    # In Q8_0 a few of the base's weights lie halfway between two codes. Any change tips those over.
    assert 0.95 < share_left < (1.1 if dtype == "int8" else 1.05)


@pytest.mark.parametrize("family", ["llama3", "linear", "qwen3"])
def test_either_layout_of_rope_alone_gives_transformers_the_same_logits(export, tmp_path, family):
    source, ids = random_model(family), torch.arange(60)[None]
    source.save_pretrained(tmp_path / "start")
    out = export(tmp_path / "start", "hf", "out")
    config = json.loads((out / "config.json").read_text())
    for unknown in [[], ["rope_parameters"], ["rope_theta", "rope_scaling"]]:
        seen = {key: value for key, value in config.items() if key not in unknown}
        (out / "config.json").write_text(json.dumps(seen))
        assert torch.equal(
            AutoModelForCausalLM.from_pretrained(out)(ids).logits, source(ids).logits
        )


def test_a_model_of_bytes_takes_its_tokenizer_along(export):
    ids = list(TEXT.encode())
    assert AutoTokenizer.from_pretrained(export("tiny", "hf", "out")).encode(TEXT) == ids
    assert their_ids(export("tiny", "gguf", "out.gguf"), TEXT) == ids


def test_a_tokenizer_that_we_train_gives_the_same_ids_everywhere(
    anetrain, export, shared, tmp_path
):
    words = tmp_path / "words"
    anetrain("tokenizer", "--data", shared / "data/tinyshakespeare.txt", "--out", words)
    ids = AutoTokenizer.from_pretrained(words).encode(TEXT)
    assert len(ids) < len(TEXT.encode()) * 2 / 3
    assert AutoTokenizer.from_pretrained(words).decode(ids) == TEXT
    assert their_ids(export("tiny", "gguf", "out.gguf", "--tokenizer", words), TEXT) == ids


@pytest.fixture(scope="module")
def tokenizers(shared, tmp_path_factory):
    """Small tokenizers that split text as Qwen's and Llama 3's do."""
    text = (shared / "data/tinyshakespeare.txt").read_text()[:20_000] + TEXT * 30
    files = {}
    for name, split in [("qwen", QWEN_SPLIT), ("llama", QWEN_SPLIT.replace("}|", "}{1,3}|"))]:
        tokenizer = Tokenizer(models.BPE(ignore_merges=name == "llama"))
        spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        splitting = pre_tokenizers.Split(Regex(split), "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([splitting, spelling])
        tokenizer.decoder = decoders.ByteLevel()
        options = {"initial_alphabet": spelling.alphabet(), "special_tokens": ["<|endoftext|>"]}
        tokenizer.train_from_iterator([text], trainers.BpeTrainer(vocab_size=500, **options))
        files[name] = tmp_path_factory.mktemp(name) / "tokenizer.json"
        tokenizer.save(str(files[name]))
    return files


MANY_HEADS = {"hidden_size": 256, "num_attention_heads": 32, "num_key_value_heads": 4}
BLOCKS = {"hidden_size": 96, "intermediate_size": 128, "head_dim": 16}
# llama.cpp has no window for these, so their files end the context there.
WITHIN_LLAMA_CPP = dict.fromkeys(["mistral_window", "ministral"], {"sliding_window": 128})
# Products in f16, bf16 and Q8_0 round their activations too.
GGUF_CASES = [
    *((family, {}, "f32", 1e-4) for family in FAMILIES),
    *(
        # llama.cpp's GELU is a table in f16.
        (family, WITHIN_LLAMA_CPP.get(family, {}), "f32", 1e-3 if "gemma" in family else 1e-4)
        for family in LATER_FAMILIES
    ),
    ("llama", MANY_HEADS, "f16", 5e-3),
    ("qwen2", {}, "bf16", 0.03),
    ("qwen3", BLOCKS, "int8", 0.05),
    ("llama3", {"intermediate_size": 64}, "int8", 0.05),
]


@pytest.mark.parametrize(("family", "sizes", "dtype", "tolerance"), GGUF_CASES)
def test_llama_cpp_gets_the_ids_and_logits_of_each_family(
    export, tokenizers, tmp_path, family, sizes, dtype, tolerance
):
    # The vocabulary is padded beyond the tokenizer's, as Qwen's is.
    model = random_model(family, vocab_size=509, **sizes)
    model.save_pretrained(tmp_path / "start")
    tokenizer = tokenizers["qwen" if "qwen" in family else "llama"]
    out = export(tmp_path / "start", "gguf", "out.gguf", "--dtype", dtype, "--tokenizer", tokenizer)

    ids, logits = their_logits(out, TEXT)
    assert ids == Tokenizer.from_file(str(tokenizer)).encode(TEXT).ids
    assert relative_error(logits, model(torch.tensor([ids])).logits[0, -1]) < tolerance
    vectors = [tensor for tensor in gguf.GGUFReader(out).tensors if len(tensor.shape) == 1]
    assert {tensor.tensor_type.name for tensor in vectors} == {"F32"}


def test_an_added_token_that_has_no_row_is_left_out_of_a_gguf(export, tokenizers, tmp_path):
    """As Gemma 3's token for images is."""
    tokenizer = Tokenizer.from_file(str(tokenizers["llama"]))
    random_model("gemma3", vocab_size=tokenizer.get_vocab_size()).save_pretrained(tmp_path / "in")
    tokenizer.add_special_tokens(["<image>"])
    tokenizer.save(str(tmp_path / "in/tokenizer.json"))
    assert (
        their_ids(export(tmp_path / "in", "gguf", "out.gguf"), TEXT) == tokenizer.encode(TEXT).ids
    )


@pytest.mark.parametrize("name", ["out.gguf", "Phi-3.gguf"])
@pytest.mark.parametrize("strips", [False, True])
def test_the_spaces_after_phi_3s_special_tokens_do_not_depend_on_the_files_name(
    export, tokenizers, tmp_path, name, strips
):
    tokenizer, text = Tokenizer.from_file(str(tokenizers["llama"])), "<|user|>\nFirst"
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"] * strips)
    tokenizer.add_special_tokens([AddedToken("<|user|>", rstrip=strips)])
    random_model("phi3", vocab_size=509).save_pretrained(tmp_path / "in")
    tokenizer.save(str(tmp_path / "in/tokenizer.json"))
    assert their_ids(export(tmp_path / "in", "gguf", name), text) == tokenizer.encode(text).ids


def test_q8_0_has_the_bytes_of_the_reference_quantiser(export):
    exact, rounded = (
        gguf.GGUFReader(export("tiny", "gguf", f"{dtype}.gguf", "--dtype", dtype)).tensors
        for dtype in ["f32", "int8"]
    )
    matrices = [pair for pair in zip(exact, rounded, strict=True) if len(pair[0].shape) == 2]
    assert len(matrices) == 29
    for source, ours in matrices:
        expected = gguf.quantize(source.data, gguf.GGMLQuantizationType.Q8_0)
        assert np.array_equal(ours.data, expected), ours.name


def test_llama_cpp_continues_a_fine_tuned_smollm2_as_we_do(
    anetrain, export, our_ids, our_greedy_text, shared, tmp_path
):
    name, run = "HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "run"
    (tmp_path / "train.txt").write_text((shared / "data/tinyshakespeare.txt").read_text()[:2000])
    anetrain(
        *("train", "--model", name, "--data", tmp_path / "train.txt", "--out", run, "--seq", 32),
        *("--batch", 1, "--steps", 3, "--lora-rank", 4, "--lr", 0.002, "--val-fraction", 0),
    )
    out = export(run, "gguf", "tuned.gguf", "--dtype", "f16")
    text = f"<|im_start|>{TEXT}"
    assert their_ids(out, text) == our_ids(run, text)
    assert their_greedy_text(out, "First Citizen:", 24) == our_greedy_text(
        run, "First Citizen:", 24
    )
    template = gguf.GGUFReader(out).fields["tokenizer.chat_template"].contents()
    assert template == AutoTokenizer.from_pretrained(name).chat_template


def test_transformers_gets_the_template_and_generation_settings(export, tmp_path):
    start = tmp_path / "start"
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.save_pretrained(start)
    random_model("llama3", vocab_size=len(tokenizer)).save_pretrained(start)
    GenerationConfig(do_sample=True, temperature=0.3, eos_token_id=[2, 7]).save_pretrained(start)

    out, chat = export(start, "hf", "out"), [{"role": "user", "content": TEXT}]
    rendered = AutoTokenizer.from_pretrained(out).apply_chat_template(chat)
    assert rendered == tokenizer.apply_chat_template(chat)
    settings = AutoModelForCausalLM.from_pretrained(out).generation_config
    assert (settings.do_sample, settings.temperature, settings.eos_token_id) == (True, 0.3, [2, 7])


def test_a_llama2c_model_comes_back_byte_for_byte(export, shared):
    original = shared / "data/stories260K.bin"
    assert export(original, "llama2c", "direct.bin").read_bytes() == original.read_bytes()

    again = export(export(original, "hf", "folder"), "llama2c", "again.bin")
    ours, theirs = (np.fromfile(path, np.float32) for path in [again, original])
    # The file ends with RoPE's tables, which a Hugging Face folder does not keep.
    tables = 512 * 8
    assert ours[:-tables].tobytes() == theirs[:-tables].tobytes()
    assert np.allclose(ours[-tables:], theirs[-tables:], atol=1e-5)


def test_a_llama2c_model_tells_its_story_in_transformers_and_llama_cpp(export, our_ids, shared):
    original = shared / "data/stories260K.bin"
    story = (shared / "data/stories260K-greedy.txt").read_text().strip()
    folder, file = export(original, "hf", "folder"), export(original, "gguf", "out.gguf")
    tokenizer, prompt = AutoTokenizer.from_pretrained(folder), "Once upon a time"
    assert their_ids(file, TEXT) == tokenizer.encode(TEXT) == our_ids(original, TEXT)

    model = AutoModelForCausalLM.from_pretrained(folder)
    ids = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=40)
    for text in [tokenizer.decode(ids[0, 1:]), their_greedy_text(file, prompt, 40)]:
        assert len(text) > 80 and story.startswith(text.strip()), text


# The reference does not round, and int8 itself moves these logits by about 4%.
@pytest.mark.parametrize(("dtype", "tolerance"), [("f16", 5e-3), ("int8", 0.05)])
def test_a_package_as_coremltools_reads_it_has_our_types_and_logits(
    anetrain, export, tmp_path, dtype, tolerance
):
    model = random_model("qwen3", num_hidden_layers=1)
    model.save_pretrained(tmp_path / "start")
    windows = write_tokens(tmp_path / "ids.bin", 101)
    options = ("--dtype", dtype, "--seq", SEQ, "--data", tmp_path / "ids.bin")
    spec, main = infer_package(export(tmp_path / "start", "coreml", "out.mlpackage", *options))

    ports = [*spec.description.input, *spec.description.output]
    shapes = {port.name: list(port.type.multiArrayType.shape) for port in ports}
    assert shapes == {"token_ids": [1, SEQ], "logits": [1, SEQ, 101]}
    ops = [op.op_type for op in main.operations]
    counts = ops.count("quantize"), ops.count("constexpr_affine_dequantize")
    assert counts == ((4, 7) if dtype == "int8" else (0, 0))

    ids = windows[:1, :SEQ]
    inputs = {main.inputs["token_ids"]: ids.numpy().astype(np.int32)}
    [logits] = replay(anetrain, tmp_path, main.operations, main.outputs, inputs)
    assert relative_error(logits, model(ids).logits) < tolerance
