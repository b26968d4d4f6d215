"""Exports in 4 bits: as good as the peers' own, and with the tuning still in them."""

import subprocess

import gguf
import mlx_oracle
import pytest
import torch
from checkpoints import SEQ, random_model, relative_error, write_tokens
from test_export import TEXT, export, exported_weights, their_logits
from test_families import save_with_tokenizer

__all__ = ["export"]


def wide_model(width=256, **changes):
    sizes = {"hidden_size": width, "intermediate_size": 512, "num_attention_heads": 4}
    return random_model("qwen3", head_dim=64, **sizes | changes)


def squared_error(actual, exact):
    return sum(float((actual[name] - exact[name]).square().sum()) for name in exact)


@pytest.mark.parametrize(("width", "tied"), [(256, False), (96, True)])
def test_q4_k_m_has_the_types_of_llama_quantize_and_no_more_error(export, tmp_path, width, tied):
    wide_model(width, num_hidden_layers=9, tie_word_embeddings=tied).save_pretrained(
        tmp_path / "in"
    )
    exact = export(tmp_path / "in", "gguf", "f32.gguf", "--dtype", "f32")
    ours, theirs = (
        export(tmp_path / "in", "gguf", "ours.gguf", "--dtype", "int4"),
        tmp_path / "q.gguf",
    )
    subprocess.run(["llama-quantize", exact, theirs, "Q4_K_M"], check=True, capture_output=True)

    def types(file):
        reader = gguf.GGUFReader(file)
        tensors = {tensor.name: tensor.tensor_type.name for tensor in reader.tensors}
        return reader.fields["general.file_type"].contents(), tensors

    assert types(ours) == types(theirs)
    errors = [squared_error(exported_weights(it), exported_weights(exact)) for it in [ours, theirs]]
    print(errors)
    assert errors[0] < 1.03 * errors[1]


def test_llama_cpp_reads_and_runs_q4_k_m(export, tmp_path):
    model = wide_model(
        vocab_size=save_with_tokenizer("llama", tmp_path / "in")[0].config.vocab_size
    )
    model.save_pretrained(tmp_path / "in")
    out, widened = (
        export(tmp_path / "in", "gguf", "out.gguf", "--dtype", "int4"),
        tmp_path / "w.gguf",
    )
    command = ["llama-quantize", "--allow-requantize", out, widened, "F32"]
    subprocess.run(command, check=True, capture_output=True)
    ours = exported_weights(out)
    for name, values in exported_weights(widened).items():
        assert relative_error(values, ours[name]) < 1e-6
    # With quantised weights, llama.cpp rounds each product's input to 8 bits.
    assert relative_error(*(their_logits(file, TEXT)[1] for file in [out, widened])) < 0.1


def test_int4_has_less_error_than_mlxs_own_groups_of_32(export, tmp_path):
    model = wide_model().to(torch.bfloat16)
    model.save_pretrained(tmp_path / "in")
    mlx_oracle.convert(export(tmp_path / "in", "hf", "spelt"), tmp_path / "theirs", 4, "bfloat16")
    ours = export(tmp_path / "in", "mlx", "ours", "--dtype", "int4")
    layers = {name: w.float() for name, w in model.state_dict().items() if "proj" in name}
    errors = [
        squared_error(mlx_oracle.dequantized(it), layers) for it in [ours, tmp_path / "theirs"]
    ]
    print(errors)
    assert errors[0] < errors[1]


@pytest.mark.parametrize(
    ("base", "kind", "dtype"),
    [
        *((base, kind, "int4") for base in ["bf16", "int4", "mlx"] for kind in ["gguf", "mlx"]),
        *(
            (base, kind, "int8")
            for base, kind in [("int8", "mlx"), ("int4", "gguf"), ("int4", "mlx")]
        ),
        ("merged before", "mlx", "int4"),
        ("mlx", "mlx", None),
    ],
)
def test_a_light_tuning_survives_quantising(anetrain, export, tmp_path, base, kind, dtype):
    """Rounding to the nearest code would keep almost none of it on a quantised base."""
    wide_model(intermediate_size=2048).to(torch.bfloat16).save_pretrained(tmp_path / "base")
    start, kept = (
        tmp_path / "base",
        ("--base-dtype", {"merged before": "int4", "mlx": "auto"}.get(base, base)),
    )
    if base == "mlx":
        mlx_oracle.convert(
            export(start, "hf", "spelt"), start := tmp_path / "mlx", 4, "float16", group=64
        )
    write_tokens(tmp_path / "ids.bin", 101)
    # This moves a weight by about a twentieth of a step.
    rate = 4e-4 if base == "int8" else 4e-3
    anetrain(
        *("train", "--model", start, *kept, "--data", tmp_path / "ids.bin", "--seq", SEQ),
        *("--steps", 1, "--warmup", 0, "--lr", rate, "--val-fraction", 0, "--lora-rank", 4),
        *("--out", tmp_path / "run", "--device", "cpu"),
    )
    tuned = (
        export(tmp_path / "run", "hf", "merged") if base == "merged before" else tmp_path / "run"
    )

    def change(dtype):
        typed = ("--dtype", dtype) if dtype else ()
        read = exported_weights if kind == "gguf" else mlx_oracle.dequantized
        before = read(export(start, kind, f"before-{dtype}", *typed, *kept))
        after = read(export(tuned, kind, f"after-{dtype}", *typed))
        return torch.cat(
            [(after[name] - before[name]).flatten().double() for name in sorted(before)]
        )

    exact, rounded = change("f32"), change(dtype)
    share = float(rounded @ exact / (exact @ exact))
    print(base, kind, dtype, share, float(rounded.norm() / exact.norm()))
    # The lowest and the highest code of a group can move only one way.
    assert 0.9 < share < 1.05
